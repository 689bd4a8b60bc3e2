"""What the formats of boxes are read into, and the rules that they share."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from hyperprune.datasets.sheet import lines_of, read_text
from hyperprune.errors import InputError, some

BACKGROUND = ("background", "_background_", "__background__")
_NAMES_FILE = re.compile(r"_?classes\.txt|label(s|map|_list)\.txt|.+\.names|_darknet\.labels", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d+)[\s:,;]+(\S.*)")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))([eE]-?\d+)?")  # not 1,234
_MOST_NAMED = 30
Id = int | str


class Box(NamedTuple):
    corners: tuple[float, ...]  # x1, y1, x2, y2
    name: str
    place: Id  # its line, number or id in its file
    crowd: bool = False


class Picture(NamedTuple):
    path: str
    file: str  # that has its boxes
    boxes: list[Box]
    size: tuple[float, float] | None = None  # width and height, where the file states them
    id: Id | None = None


@dataclass
class Annotations:
    """A set's pictures and boxes, as they are written."""

    splits: dict[str, list[Picture]]
    classes: list[str]  # none if no file lists them
    unit: str  # what `Box.place` counts
    reading: str
    notices: list[str]
    origin: str = "the training split"  # what lists the classes
    relative: bool = False  # corners are shares of the picture's width and height
    class_ids: dict[str, Id] = field(default_factory=dict)


class BoxFiles(Protocol):
    """A set whose files have been found. Planning stops there, as parsing them all may take a minute."""

    def files(self) -> Iterable[str]:
        """All that decide the pictures, splits, classes and boxes."""

    def read(self) -> Annotations: ...


class Problems:
    """Faults of the label files, gathered so that the user can mend them in one go."""

    def __init__(self) -> None:
        self._by_fix: dict[str, list[str]] = {}

    def add(self, place: str, cause: str, fix: str) -> None:
        self._by_fix.setdefault(fix, []).append(f"{place}: {cause}")

    def check(self) -> None:
        if count := sum(map(len, self._by_fix.values())):
            lists = (f"{some(found, _MOST_NAMED)}\n{fix}" for fix, found in self._by_fix.items())
            faults = "a fault" if count == 1 else f"{count:,} faults"
            raise InputError("\n".join([f"data.source: the labels have {faults}:", *lists]))


def number(value: object) -> float:
    """NaN for what is no number."""
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        text = str(value).strip()
        return float(text.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(text) else math.nan


def stated_size(width: object, height: object) -> tuple[float, float] | None:
    """Tools write 0 or nothing where they do not know it."""
    size = number(width), number(height)
    return size if size[0] > 0 and size[1] > 0 else None


def extent(points: list[float]) -> tuple[float, ...]:
    """The box around a polygon's x, y, x, y, ..."""
    if any(map(math.isnan, points)):
        return (math.nan,) * 4
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def class_name(text: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(text)).split())


def is_names_file(path: str) -> bool:
    return bool(_NAMES_FILE.fullmatch(Path(path).name))


def listed_classes(files: Iterable[str]) -> list[str]:
    """The classes of classes.txt and its like. A tool may have added to one split's copy of it."""
    lists = {file: _names_in(file) for file in files}
    longest = max(lists, key=lambda file: len(lists[file]), default="")
    for file, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise InputError(f"{file}: lists other classes than {longest}. Make them equal, or remove one.")
    return lists.get(longest, [])


def _names_in(file: str) -> list[str]:
    text = read_text(Path(file)).strip()
    lines = [(at, class_name(line)) for at, line in lines_of(text) if line.strip()]
    if text.startswith("# label:"):  # CVAT's, with a colour after each name
        return [name.partition(":")[0] for _, name in lines[1:]]
    numbered = [found for _, name in lines if (found := _NUMBERED.fullmatch(name))]
    if [int(found[1]) for found in numbered] == list(range(len(lines))):
        return [found[2] for found in numbered]
    for index, (at, name) in enumerate(lines):
        if at != index + 1:
            raise InputError(
                f"{file}, line {index + 1}: is empty, which leaves the number of {name!r} in doubt. "
                "Remove the line, or put a name on it."
            )
    return [name for _, name in lines]
