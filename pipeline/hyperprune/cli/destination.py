"""The folder into which `predict` writes masks or boxes. It replaces only what it wrote there itself."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from hyperprune.errors import InputError
from hyperprune.files import replacing

_RECORD = ".hyperprune-predicted"  # a line for each file that was written: its checksum, and its name as JSON


class Destination:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def require_free(self, names: Iterable[str], pictures: Iterable[Path]) -> None:
        """Before anything is written. A file that was edited since is the user's."""
        given, written = {path.resolve() for path in pictures}, _written(self.folder)
        for name in names:
            if not os.path.lexists(file := self.folder / name):
                continue
            if file.resolve() in given:
                raise InputError(f"--output: {file} is one of the pictures to answer. Choose another folder.")
            if not file.is_file() or _checksum(file.read_bytes()) not in written.get(name, ()):
                raise InputError(
                    f"--output: {file} would be replaced, and is not as predict wrote it. "
                    "Choose another folder, or move that file."
                )

    def holds(self, name: str, content: bytes) -> bool:
        return (file := self.folder / name).is_file() and file.read_bytes() == content

    def write(self, name: str, content: bytes) -> Path:
        file = self.folder / name
        try:
            with replacing(file) as scratch, (self.folder / _RECORD).open("a", encoding="ascii") as record:
                scratch.write_bytes(content)
                record.write(f"{_checksum(content)} {json.dumps(name)}\n")
        except OSError as error:
            raise InputError(f"--output: {file} cannot be written ({error.strerror}). Change it.") from None
        return file


def without_predictions(paths: Iterable[Path], folder: Path) -> list[Path]:
    """Of the pictures that were found in `folder`, those that `predict` did not write there."""
    written = cache(_written)
    return [
        path
        for path in paths
        if not any(
            path.relative_to(folder / inner).as_posix() in written(folder / inner)
            for inner in path.relative_to(folder).parents
        )
    ]


def stems(names: Mapping[Path, Path]) -> dict[Path, str]:
    """What each picture's results are called: its name without the suffix, and more of it where two agree."""

    def shared(paths: Iterable[Path]) -> set[str]:
        return {name for name, count in Counter(str(each).casefold() for each in paths).items() if count > 1}

    if shared(names.values()):
        whole = {path: path.parent.resolve() / path.name for path in names}
        root = os.path.commonpath([each.parent for each in whole.values()])
        names = {path: each.relative_to(root) for path, each in whole.items()}
    alike, taken, found = shared(name.with_suffix("") for name in names.values()), Counter[str](), {}
    for path, name in names.items():
        stem = (name if str(name.with_suffix("")).casefold() in alike else name.with_suffix("")).as_posix()
        taken[stem.casefold()] += 1  # some file systems take A and a for one name
        found[path] = stem if (count := taken[stem.casefold()]) == 1 else f"{stem}~{count}"
    return found


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _written(folder: Path) -> dict[str, set[str]]:
    """The checksums, by name."""
    found: dict[str, set[str]] = {}
    lines = (folder / _RECORD).read_bytes().splitlines() if (folder / _RECORD).is_file() else []
    for checksum, _, name in (line.partition(b" ") for line in lines):
        try:
            found.setdefault(json.loads(name), set()).add(checksum.decode())
        except ValueError:  # a line that a full disk cut short
            continue
    return found
