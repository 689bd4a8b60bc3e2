"""What decoding picture files gave, kept in `output` so that no run there decodes them again.

A run makes its files in its own folder, and the store holds hard links to them. So no run needs the store.
"""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hyperprune.data.info import FORMAT
from hyperprune.errors import InputError
from hyperprune.files import digest, lock, read_json, write_json
from hyperprune.plan.contents import of_files
from hyperprune.plan.jobs import PREPARE
from hyperprune.plan.revisions import REVISIONS

STORE = ".pictures"
_MARK, _RECORD = "made-by-hyperprune", "entry.json"
log = logging.getLogger("hyperprune")


def shared(
    output: Path,
    key: Any,
    files: list[Path],
    make: Callable[[], None],
    holds: Callable[[], bool] = lambda: True,
) -> bool:
    """Have the `files` that `make` writes from what `key` stands for. True if the store had them.

    `holds` tells afterwards whether the key still stands for it.
    """
    _remove(files)
    entry = output / STORE / digest([FORMAT, REVISIONS[PREPARE].number, key])
    with ExitStack() as stack:
        try:
            _claim(output / STORE)
            stack.enter_context(lock(entry.with_suffix(".lock"), wait=True))
        except OSError as error:
            log.warning(
                "%s: cannot be used (%s), so the pictures are not shared.", entry.parent, error.strerror
            )
            usable = False
        else:
            usable = True
        if usable and _take(entry, files):
            return True
        make()
        if usable and holds():
            with suppress(OSError):  # this run has what it needs
                _give(entry, files)
    return False


def free_unused(output: Path) -> int:
    """Delete what no run folder links to, and return its size in bytes."""
    freed, store = 0, output / STORE
    for entry in list(store.glob("*/")) if (store / _MARK).is_file() else ():
        with suppress(OSError), lock(entry.with_suffix(".lock"), wait=False):
            held = [path.stat() for path in entry.iterdir()]
            if all(status.st_nlink == 1 for status in held):
                shutil.rmtree(entry)
                freed += sum(status.st_size for status in held)
    return freed


def link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copyfile(source, target)


def _claim(store: Path) -> None:
    """The folder appears together with its mark, so that one without it is somebody else's."""
    if not os.path.lexists(store):
        with TemporaryDirectory(prefix=STORE, dir=store.parent) as scratch, suppress(OSError):
            (made := Path(scratch, STORE)).mkdir()
            (made / _MARK).touch()
            made.rename(store)  # fails if another run was quicker
    if not (store / _MARK).is_file():
        raise FileExistsError(0, "hyperprune did not make it")


def _take(entry: Path, files: list[Path]) -> bool:
    with suppress(OSError, InputError):
        recorded = read_json(entry / _RECORD, FORMAT).get("contents")
        for file in files:
            link(entry / file.name, file)
        if of_files(files) == recorded:
            return True
    _remove(files)
    return False


def _remove(files: list[Path]) -> None:
    """So that nothing is written through a link."""
    for file in files:
        file.unlink(missing_ok=True)


def _give(entry: Path, files: list[Path]) -> None:
    """The record comes last, so that an entry which a kill cut short counts as none."""
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir()
    for file in files:
        link(file, entry / file.name)
    write_json(entry / _RECORD, {"contents": of_files(files)}, FORMAT)
