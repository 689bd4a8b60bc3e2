"""A delivery's turn at the store. Its time is limited, but that of its uploads is not. Imports no MLflow."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from hyperprune.config.paths import STATE
from hyperprune.files import lock

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_SILENCE, _PER_MB = 60, 3  # seconds without a word, in which a proxy or the server may be passing a file on
_QUIET = 15  # seconds of an upload before the user is told of it


class Turn:
    """Two passes at once would both create the runs that the store lacks."""

    def __init__(self, run: Path, seconds: float) -> None:
        self._state, self._seconds = run / STATE, seconds

    def __enter__(self) -> "Turn":
        self._deadline = time.monotonic() + self._seconds
        while not (held := self._try("delivery.lock")):
            if idle := self._try("upload.lock"):
                idle.close()
                self.check("another delivery is still under way")
            else:
                with self._unhurried("Waiting for an upload to MLflow to end."):
                    lock(self._state / "upload.lock", wait=True).close()
            time.sleep(0.1)
        self._held, self._deadline = held, time.monotonic() + self._seconds
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def check(self, problem: str = "the store is too slow") -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError(problem)

    @contextmanager
    def uploading(self, size: int) -> Iterator[None]:
        """For `size` bytes, which may take any time for as long as they move."""
        usual, megabytes = os.environ[TIMEOUT], size // 10**6
        os.environ[TIMEOUT] = str(max(int(usual), _SILENCE + _PER_MB * megabytes))
        notice = f"Uploading {megabytes or 'under 1'} MB to MLflow."
        try:
            with lock(self._state / "upload.lock", wait=True), self._unhurried(notice):
                yield
        finally:
            os.environ[TIMEOUT] = usual

    @contextmanager
    def _unhurried(self, notice: str) -> Iterator[None]:
        timer, start = threading.Timer(_QUIET, print, [notice], {"file": sys.stderr}), time.monotonic()
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._deadline += time.monotonic() - start

    def _try(self, name: str) -> IO[str] | None:
        try:
            return lock(self._state / name, wait=False)
        except BlockingIOError:
            return None
