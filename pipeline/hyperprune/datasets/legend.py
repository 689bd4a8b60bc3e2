"""A `classes.txt` beside masks: a name on each line, alone or after its value or colour."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from hyperprune.datasets.sheet import lines_of, read_text
from hyperprune.errors import InputError

CLASSES = "classes.txt"
COLOURED = 2**40  # a colour is this plus its three bytes, which no grey value reaches
_GAP, _NUMBER = r"(?:\s*[:,;=]\s*|\s+)", r"(\d{1,9})(?:\.0+)?"
_NAME = r"(.*[^\W\d].*?)"
_KEYED = [  # all lines must have the same form
    re.compile(pattern)
    for key in (_GAP.join([_NUMBER] * 3), _NUMBER)
    for pattern in (rf"{key}{_GAP}{_NAME}", rf"{_NAME}{_GAP}{key}:*")
]
_HEADER = re.compile(
    r"((class(es)?|labels?|names?|ids?|index|values?|pixel|colou?r|r\W+g\W+b|rgb)[\W_]*){1,8}", re.IGNORECASE
)


class Legend(NamedTuple):
    path: Path
    names: list[str]
    values: list[int] | None  # unless they count from 0


def value_of(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOURED + (red << 16 | green << 8 | blue)


def shown(value: int) -> str:
    """As `classes.txt` would give it."""
    return " ".join(map(str, (value - COLOURED).to_bytes(3))) if value >= COLOURED else str(value)


def read_legend(path: Path) -> Legend:
    text = re.sub(r'["\0]', "", read_text(path))  # spreadsheets quote their cells
    stripped = ((number, " ".join(line.split()).rstrip(",; ")) for number, line in lines_of(text))
    # labelme's first line stands for −1.
    lines = {number: line for number, line in stripped if line not in ("", "__ignore__") and line[0] != "#"}
    if len(lines) > 1 and _HEADER.fullmatch(lines[min(lines)]):
        del lines[min(lines)]
    if len(lines) == 1:
        _check_one_name(path, lines[min(lines)])
    if not lines:
        raise InputError(f"{path}: names no class. Write a name on each line, or remove the file.")
    names, values = _keyed(path, list(lines.values())) or (list(lines.values()), None)
    names = [unicodedata.normalize("NFC", re.sub(r"^'(.+)'$", r"\1", name)) for name in names]
    for items, kind in ((names, "name"), ([*map(shown, values or ())], "value")):
        first: dict[str, int] = {}
        for number, item in zip(lines, items, strict=False):
            # Several values may be given one name, which joins them.
            if first.setdefault(item, number) != number and not (values and kind == "name"):
                raise InputError(
                    f"{path}, line {number}: has the {kind} {item!r}, as line {first[item]} has. "
                    "Give each class its own."
                )
    return Legend(path, names, values)


def _check_one_name(path: Path, line: str) -> None:
    if ("," in line or ";" in line) and not any(each.fullmatch(line) for each in _KEYED):
        raise InputError(f"{path}: has all its names on one line. Give each class a line.")


def _keyed(path: Path, lines: list[str]) -> tuple[list[str], list[int]] | None:
    for pattern in _KEYED:
        rows = [match.groups() for match in map(pattern.fullmatch, lines) if match]
        if len(rows) < len(lines):
            continue
        first = not rows[0][0].isdecimal()
        names = [row[0 if first else -1].rstrip(":,;= ") for row in rows]
        keys = [[*map(int, row[1:] if first else row[:-1])] for row in rows]
        if len(keys[0]) == 1:
            # In "grade 1" and "grade 2", the number is part of the name.
            return None if first and len(set(names)) < max(len(names), 2) else (names, [k[0] for k in keys])
        if max(map(max, keys)) > 255:
            raise InputError(f"{path}: has a colour beyond 255. Write each as R G B, from 0 to 255.")
        return names, [value_of(*key) for key in keys]
    counted = [line for line in lines if _KEYED[2].fullmatch(line)]
    if len(lines) > len(counted) > max(len(lines) / 2, 1):
        odd = next(line for line in lines if line not in counted)
        raise InputError(
            f"{path}: {odd!r} has no value before it, as most lines have. Add that, or remove it."
        )
    return None
