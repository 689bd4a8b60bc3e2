"""Replaced results. They move, whole, to `superseded/TIME/`, which is laid out as the run folder is."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hyperprune.config.jobs import RECORD, REPORT, STATE, SUMMARY_FILES, SUPERSEDED
from hyperprune.files import lock, sync


def supersede(run: Path, names: list[str]) -> None:
    """Move those of these files and folders that hold anything out of the way."""
    if not (names := [each for each in names if (run / each).is_file() or any((run / each).glob("*"))]):
        return
    with lock(run / STATE / "superseded.lock", wait=True):
        home = _home(run / SUPERSEDED, [*names, REPORT])
        for each in names:
            (home / each).parent.mkdir(parents=True, exist_ok=True)
            (run / each).rename(home / each)
            sync((home / each).parent)


def _home(folder: Path, names: list[str]) -> Path:
    """The newest folder, until it has one of `names`. A report is replaced last, and so closes it."""
    newest = max(folder.glob("[0-9]*Z"), default=None)
    if newest and not any((newest / name).exists() for name in names):
        return newest
    while (new := folder / time.strftime("%Y-%m-%dT%H%M%SZ", time.gmtime())).exists():
        time.sleep(0.2)
    return new


def written_by_us(run: Path) -> Iterator[Path]:
    """The files under `superseded/` that a job wrote, and that still have the size that it gave them."""
    for record in list((run / SUPERSEDED).rglob(RECORD)):
        folder, stamps = record.parent, list(record.parent.glob(".done-*"))
        for listing in (record, *stamps):  # a forced job loses its stamp; release 0.1 listed files only there
            with suppress(OSError, ValueError, KeyError, TypeError):
                sizes = json.loads(listing.read_bytes())["sizes"]
                files = [path for path in folder.rglob("*") if path.is_file()]
                yield from (f for f in files if sizes.get(str(f.relative_to(folder))) == f.stat().st_size)
                yield from (record, *stamps)
                if folder.name == REPORT:
                    yield from (path for name in SUMMARY_FILES if (path := folder.parent / name).is_file())
                break
