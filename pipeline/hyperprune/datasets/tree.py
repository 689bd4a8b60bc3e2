"""One walk through a set of boxes, which every format then searches."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hyperprune.config.text import decode
from hyperprune.datasets.annotations import is_names_file
from hyperprune.datasets.folders import is_image, walk
from hyperprune.datasets.locating import parted
from hyperprune.errors import InputError


@dataclass
class Tree:
    root: Path

    @cached_property
    def _files(self) -> list[str]:
        return list(walk(self.root))

    def ending(self, *suffixes: str) -> list[str]:
        return [file for file in self._files if file.lower().endswith(suffixes)]

    @cached_property
    def pictures(self) -> dict[str, list[str]]:
        """By folder."""
        return by_folder([file for file in self._files if is_image(file)])

    @cached_property
    def names_files(self) -> list[str]:
        likely = self.ending("s.txt", "map.txt", "list.txt", ".names", ".labels")
        return [file for file in likely if is_names_file(file)]


def by_folder(files: list[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for file in files:
        folders.setdefault(parted(file)[0], []).append(file)
    return folders


def bytes_of(file: str) -> bytes:
    try:
        if not Path(file).is_file():
            raise InputError(f"{file}: is not a plain file, or is a link to none. Restore or remove it.")
        return Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). Check the path.") from None


def text_of(file: str) -> str:
    """Of a file that may be one long line."""
    return decode(bytes_of(file), Path(file))


def glimpse(file: str) -> bytes:
    """Enough to tell a file's format by its ASCII words, whatever its encoding."""
    return bytes_of(file).replace(b"\0", b"")
