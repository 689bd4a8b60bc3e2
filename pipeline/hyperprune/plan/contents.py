"""Digests of files' contents. A run folder remembers them, so that a file is read again only once touched."""

import hashlib
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.pool import ThreadPool
from pathlib import Path

from hyperprune.config.paths import STATE
from hyperprune.datasets.entries import Paths
from hyperprune.errors import InputError
from hyperprune.files import read_json, write_json
from hyperprune.plan.jobs import FORMAT

_MEMORY = STATE / "digests.json"
_SETTLED_NS = 2 * 10**9  # a file that is younger could change again without a change in its times
_ANNOUNCED_BYTES = 5 * 10**9
# From a digest of paths, sizes and times to the digest of the contents.
_recalled: dict[str, str] = {}
_used: dict[str, str] = {}


def recall(run: Path) -> None:
    with suppress(InputError, KeyError):
        _recalled.update(read_json(run / _MEMORY, FORMAT)["digests"])


def remember(run: Path) -> None:
    if _used != _recalled:
        write_json(run / _MEMORY, {"digests": _used}, FORMAT)


def of_files(paths: Sequence[Path] | Paths) -> str:
    """Depends on the contents and their order alone. What is no readable file counts as a gap."""
    outside, size, newest = hashlib.sha256(), 0, 0
    for path in paths:
        outside.update(ascii(str(path)).encode())
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (a Path for each of millions takes longer)
            outside.update(ascii((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
            size, newest = size + status.st_size, max(newest, status.st_ctime_ns)
    signature, settled = outside.hexdigest()[:32], time.time_ns() - newest > _SETTLED_NS
    found = _used.get(signature) or _recalled.get(signature) or _read(paths, size)
    if settled:
        _used[signature] = found
    return found


def _read(paths: Sequence[Path] | Paths, size: int) -> str:
    if size > _ANNOUNCED_BYTES:
        print(f"Reading {size / 1e9:.0f} GB once, to tell later whether it has changed.", file=sys.stderr)
    if len(paths) < 256:
        return hashlib.sha256(b"".join(map(_of_file, paths))).hexdigest()[:16]
    total = hashlib.sha256()
    rest: Iterator[Path | str] = iter(paths)
    with ThreadPool(8) as pool:
        while some := list(islice(rest, 4096)):
            total.update(b"".join(pool.map(_of_file, some, chunksize=32)))
    return total.hexdigest()[:16]


def _of_file(name: Path | str) -> bytes:
    with suppress(OSError):
        if stat.S_ISREG((path := Path(name)).stat().st_mode):  # a pipe or a device may never end
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return b"gap"
