"""Finding the files that label files name, though the set has moved or came from another system."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from hyperprune.datasets.folders import contents, is_image
from hyperprune.datasets.splits import splits_of, words_of
from hyperprune.errors import InputError

PICTURE_WORDS = ("images", "image", "imgs", "img", "jpegimages", "pngimages", "pictures", "photos", "frames")
LABEL_WORDS = ("labels", "label", "annotations", "annotation", "annots", "anns", "ann", "xmls", "xml", "json")
_SAMPLED = 50


def plain(name: str) -> str:
    """A file's name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def parted(path: str) -> tuple[str, str]:
    """The folder and the name. A `Path` for each of a large set's files would take seconds."""
    folder, _, name = path.rpartition(os.sep)
    return folder, name


def stem_of(path: str) -> str:
    return plain(parted(path)[1].rpartition(".")[0])


def is_for(words: Sequence[str], folder: str) -> bool:
    """Whether a folder's name has one of the `words`, as `train_images` has."""
    return any(word in words for word in words_of(folder))


def subject_of(folder: str) -> tuple[str, ...]:
    """What is left of a path without those words, and so is equal for train/images and train/labels."""
    return tuple(word for word in words_of(folder) if word not in PICTURE_WORDS + LABEL_WORDS)


def parts_of(written: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", written.strip().strip('"')) if part not in ("", ".")]


def tails(written: str, keep_split: bool = False) -> list[Path]:
    """A path, and then ever less of its start. With `keep_split`, valid/images never becomes images."""
    parts = parts_of(written)
    splits = splits_of(parts) if keep_split else {}
    most = max((index for index, part in enumerate(parts) if part in splits), default=len(parts) - keep_split)
    whole = [Path("/", *parts)] if written.lstrip(' "').startswith("/") else []
    return whole + [Path(*parts[start:]) for start in range(max(most, 0) + 1)]


def joined(base: Path, tail: Path) -> Path:
    return Path(os.path.normpath(base / tail))


class Finder:
    """Looks for pictures by the paths that a file gives them, and lists each folder only once."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, str]] = {}

    def find(
        self, file: str, written: Sequence[str], bases: Sequence[Path], others: Sequence[Path] = ()
    ) -> list[str | None]:
        """Each picture's path, if it exists. The first of `bases` that fits counts, or just one of `others`.

        Those written with one folder are sought in one, so that none is taken for a namesake elsewhere.
        """
        groups: dict[str, dict[int, str]] = {}
        for index, text in enumerate(written):
            folder, _, name = text.strip().strip('"').replace("\\", "/").rpartition("/")
            groups.setdefault(folder, {})[index] = name
        found: list[str | None] = [None] * len(written)
        for folder, names in groups.items():
            sample = list(names.values())[:: max(len(names) // _SAMPLED, 1)]
            home = self._home(file, tails(folder), sample, bases, others)
            for index, name in names.items():
                found[index] = self._in(home, name)
        return found

    def _home(
        self, file: str, ends: list[Path], names: list[str], bases: Sequence[Path], others: Sequence[Path]
    ) -> Path:
        counts: dict[Path, int] = {}
        for folder in (joined(base, end) for end in ends for base in bases):
            counts[folder] = self._count(folder, names)
            if 2 * counts[folder] > len(names):
                return folder
        rest = {folder: self._count(folder, names) for folder in (joined(b, e) for e in ends for b in others)}
        best = max(counts := counts | rest, key=counts.__getitem__)
        if counts[best] and (
            rivals := [each for each in rest if each != best and rest[each] == counts[best]]
        ):
            raise InputError(
                f"{file}: its pictures, such as {names[0]}, may be those in {best} or in {rivals[0]}. "
                "Rename the right folder to images."
            )
        return best

    def _count(self, folder: Path, names: Iterable[str]) -> int:
        return sum(self._in(folder, name) is not None for name in names)

    def _in(self, folder: Path, name: str) -> str | None:
        if folder not in self._folders:
            exists = os.path.isdir(folder)  # noqa: PTH112 (`Path` raises for another user's home)
            own = {
                parted(path)[1]: path for path in (contents(folder)[1] if exists else ()) if is_image(path)
            }
            self._folders[folder] = {plain(each): path for each, path in own.items()} | own
        known = self._folders[folder]
        return known.get(name) or known.get(plain(name)) or known.get(plain(unquote(name)))
