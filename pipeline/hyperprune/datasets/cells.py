"""What a table's cells say as tags, flags or numbers. Where that is in doubt, a setting must say."""

import ast
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

from hyperprune.errors import InputError

NO_VALUE = re.compile(r"|-+|[–—?]|NA|None|(?i:n/a|n\.a\.|nan|null|\\n|<na>)|#[A-Z/0]+[!?]?")
_SEPARATORS = {"semicolon": ";", "comma": ",", "pipe": "|", "slash": "/", "plus": "+", "space": None}
_WORDS = dict.fromkeys(("true", "yes", "t", "y", "x"), 1) | dict.fromkeys(("false", "no", "f", "n"), 0)
_FLAG = re.compile(r"([-−+]?[01])([.,]0*)?([eE][-+]?0+)?")
_NUMBERS = {
    name: re.compile(
        rf"[-−+]?((\d+|[1-9]\d{{0,2}}(([{group}\s'’])\d{{3}})(\4\d{{3}})*)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
_QUOTED = re.compile(r"""("([^"\\]|\\.)*"|'([^'\\]|\\.)*')""")


def flag(cell: str) -> int | None:
    """1, 0 or −1."""
    match = _FLAG.fullmatch(cell)
    return int(match[1].replace("−", "-")) if match else _WORDS.get(cell.lower())


def number(cell: str, decimal: str) -> float | None:
    if not _NUMBERS[decimal].fullmatch(cell):
        return None
    digits = re.sub(r"[\s'’,]" if decimal == "point" else r"[\s'’.]", "", cell)
    return float(digits.replace(",", ".").replace("−", "-"))


def decimal_of(cells: Collection[str], commas_usual: bool, place: str) -> str:
    """The mark under which most of them are numbers. With `commas_usual`, 1.234 may be over a thousand."""
    unread = {name: sum(not pattern.fullmatch(cell) for cell in cells) for name, pattern in _NUMBERS.items()}
    if unread["point"] != unread["comma"]:
        return min(unread, key=unread.__getitem__)
    for cell in cells:
        point, comma = number(cell, "point"), number(cell, "comma")
        if None not in (point, comma) and point != comma and ("," in cell or commas_usual):
            raise InputError(
                f"{place}: {cell!r} may be {point:.15g} or {comma:.15g}. "
                "Set data.decimal=point for the first, or data.decimal=comma for the second."
            )
    return "point"


def tag_reader(
    cells: Collection[str], separator: str | None, repeated: bool, place: str
) -> tuple[Callable[[str], list[str]], str]:
    """What gives the tags in each of the `cells`, and how. `repeated` files have several rows."""
    plain = [cell for cell in cells if not _is_list(cell)]
    if cells and not plain:
        return partial(_tags, separator=separator or "comma"), "lists"
    separator = separator or _separator(plain, repeated, place)
    said = "one in each cell" if separator == "none" else f"separated by {separator}s"
    return partial(_tags, separator=separator), said


def _is_list(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "()", "{}")


def _tags(cell: str, separator: str) -> list[str]:
    """Raises ValueError with what is wrong."""
    if not _is_list(cell):
        parts = [cell] if separator == "none" else cell.split(_SEPARATORS[separator])
    elif _QUOTED.match(inner := cell[1:-1].strip()):  # Python's, JSON's, or NumPy's without commas
        if _QUOTED.sub("", inner).strip(", \n"):
            raise ValueError(f"{cell[:60]!r} is no list of tags")
        try:
            parts = [ast.literal_eval(match[0]) for match in _QUOTED.finditer(inner)]
        except SyntaxError:
            raise ValueError(f"{cell[:60]!r} is no list of tags") from None
    else:
        parts = re.split(r"[,;]" if re.search("[A-Za-z]", inner) else r"[,;\s]", inner)
    tags = [unicodedata.normalize("NFC", " ".join(part.split())) for part in parts if part.strip()]
    if any(min(tag) < " " for tag in tags):
        raise ValueError(f"{cell[:60]!r} has a control character")
    return tags


def _separator(cells: list[str], repeated: bool, place: str) -> str:
    def ask(cell: str, *choices: str) -> InputError:
        return InputError(
            f"{place}: cannot tell how many tags {cell[:60]!r} holds. "
            f"Set data.tag_separator to {' or '.join(choices)}, whichever lies between tags."
        )

    marks = {"semicolon": ";", "pipe": "|", "comma": ","}
    used = {name: own for name, mark in marks.items() if (own := [cell for cell in cells if mark in cell])}
    if len(used) > 1:
        raise ask(max(cells, key=lambda cell: sum(mark in cell for mark in marks.values())), *used)
    spaced = [cell.split() for cell in cells if cell.split()[1:]]
    if spaced and not (used or repeated):
        if phrase := _phrase([cell.split() for cell in cells]):
            raise ask(phrase, "space", "none")
        return "space"
    separator = next(iter(used), "none")
    tags = {tag for cell in cells if cell.isprintable() for tag in _tags(cell, separator)}
    for name in ("space", "slash", "plus"):
        for tag in sorted(tags):
            if (parts := [part.strip() for part in tag.split(_SEPARATORS[name])])[1:] and tags.issuperset(
                parts
            ):
                raise ask(tag, name, separator)
    return separator


def _phrase(cells: list[list[str]]) -> str | None:
    """Two words that never occur apart, as those of one tag would not."""
    after, before = defaultdict(set), defaultdict(set)
    for words in cells:
        for one, other in zip(["", *words], [*words, ""], strict=True):
            after[one].add(other)
            before[other].add(one)
    pairs = ((one, *others) for one, others in after.items() if len(others) == 1)
    together = (pair for pair in pairs if all(pair) and len(before[pair[1]]) == 1)
    return next((" ".join(pair) for pair in together if not "".join(pair).isdecimal()), None)
