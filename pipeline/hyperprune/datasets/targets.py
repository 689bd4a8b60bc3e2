"""Reading a table whose labels are tags, columns of 0 and 1, or numbers to predict."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hyperprune.config.data import Columns
from hyperprune.datasets.cells import NO_VALUE, decimal_of, flag, number, tag_reader
from hyperprune.datasets.columns import CLIENT, Layout, column_names, spelt, without_labels
from hyperprune.datasets.entries import Entries
from hyperprune.datasets.listing import Listing, check_count
from hyperprune.datasets.sheet import LABEL_HEADER, Row, Sheet, key_of
from hyperprune.datasets.splits import words_of
from hyperprune.datasets.table import bad_lines, images_beside, misspelt, open_sheet, placed, real_path, whole
from hyperprune.errors import InputError, some

MAX_LABELS = 100_000
_TAGS = re.compile(rf"\w*(tags|labels)|tag|classes|categories|{LABEL_HEADER.pattern}")
_IDS = re.compile(r"(row|serial|image|img|file)?(id|idx|index|no|nr|number)|row|k?fold|uuid")
_NUMERIC = re.compile(r"[^\w\s]{0,2} ?\d[\d.,'’\s]*([eE][-+]?\d+)? ?(\W|[A-Za-z]{1,3})?|[-+]?inf")
_MOST_PROBLEMS = 1000

Labels = dict[str, float]  # an example's by name, where NaN is unknown and what is left out is 0


class _Reader(NamedTuple):
    read: Callable[[list[str]], Labels]  # of a row's cells; raises ValueError with what is wrong
    said: str
    names: list[str] | None = None  # None for tags, of which a file's rows may each give some


def list_targets(table: Path, named: Columns) -> Listing:
    """Each entry's label is its `INDEX:VALUE` pairs, where the indices are into the listing's `names`."""
    files = images_beside(table)
    sheet = open_sheet(table, files)
    layout, given, free = without_labels(sheet, named, _TAGS)
    cells = _cells(sheet, given or free)
    tags = named.task == "multilabel"
    columns = given or (_label_columns if tags else _target_columns)(sheet, cells)
    layout = layout._replace(label=columns[0], more=tuple(columns[1:]))
    reader = (_label_reader if tags else _target_reader)(sheet, layout, {k: cells[k] for k in columns}, named)
    records: dict[str, tuple[Row, str, str, Labels]] = {}
    problems, repeats, real = [], [], real_path()
    for row in sheet.rows():
        try:
            (path, split), labels = placed(row, layout, files), reader.read(row.cells)
            first, _, earlier, own = records.setdefault(real(path), (row, path, split or "train", labels))
            if earlier != (split or "train") or (reader.names and repr(own) != repr(labels)):
                raise ValueError(f"has the image of line {first.line}, with another split or other labels")
        except ValueError as problem:
            problems.append(f"line {row.line}: {problem}")
            if len(problems) == _MOST_PROBLEMS:
                break
            continue
        if first is not row and reader.names:
            repeats.append(f"line {row.line} repeats line {first.line}")
        own |= labels
        row.cells.clear()
        check_count(len(records), table)
    lines = {name: row.line for row, _, _, labels in reversed(records.values()) for name in labels if name}
    taken = f"{layout.said(sheet)}{reader.said}"
    if problems := problems or ([] if reader.names else misspelt(lines, "tag")):
        settings = "data.path_column, data.label_column or data.split_column (which may be none)"
        raise bad_lines(
            table, problems, f"{files.start}\nIt was read with {taken}. For others, set {settings}."
        )
    listing = Listing(reading=f"{table}: {taken}.", names=reader.names or _in_order(lines, table), flags=tags)
    listing.notices += [f"{table}: what is listed twice is used once:\n{some(repeats, 3)}"] * bool(repeats)
    places = {name: index for index, name in enumerate(listing.names)} | {"": 0}
    for _, path, split, labels in records.values():
        unknown = "" in labels and named.missing == "drop"
        pairs = sorted((places[name], value) for name, value in labels.items() if name)
        label = "0:nan" if unknown else " ".join(f"{index}:{value}" for index, value in pairs if value)
        listing.splits.setdefault(split, Entries()).append(path, label)
    if "train" not in listing.splits:
        raise InputError(f"{table}: lists no training images. It was read with {taken}.")
    return listing


def _cells(sheet: Sheet, columns: list[int]) -> dict[int, Counter[str]]:
    """What each column holds, apart from what marks a gap."""
    cells: dict[int, Counter[str]] = {column: Counter() for column in columns}
    for row in sheet.rows():
        for column, uses in cells.items():
            uses[row.cells[column]] += 1
    return {
        k: Counter({c: n for c, n in uses.items() if not NO_VALUE.fullmatch(c)}) for k, uses in cells.items()
    }


def _mostly(uses: Counter[str], holds: Callable[[str], object], share: float) -> bool:
    """A slip in a few cells must not take a column out of use."""
    return sum(count for cell, count in uses.items() if holds(cell)) > share * uses.total()


def _are_flags(uses: Counter[str], share: float) -> bool:
    return _mostly(uses, lambda cell: flag(cell) is not None, share)


def _is_id(sheet: Sheet, column: int) -> bool:
    header = sheet.header[column] if sheet.header else ""
    return bool(_IDS.fullmatch(key_of(header))) or words_of(header)[-1:] in (["id"], ["idx"]) or header == "#"


def _headed(sheet: Sheet, pattern: re.Pattern[str], columns: Iterable[int]) -> list[int]:
    return [column for column in columns if sheet.header and pattern.fullmatch(key_of(sheet.header[column]))]


def _ask(sheet: Sheet, found: list[int], likely: list[int], what: str) -> InputError:
    if not found:
        return InputError(f"{sheet.path}: has no column of {what}. Add one, or name it in data.label_column.")
    return InputError(
        f"{sheet.path}: cannot tell which of these columns hold the {what}: {column_names(sheet, found)}. "
        f"Name them, as in data.label_column=[{','.join(spelt(sheet, column) for column in likely[:12])}]."
    )


def _label_columns(sheet: Sheet, cells: dict[int, Counter[str]]) -> list[int]:
    """One of tags, or all those of 0 and 1."""
    flags = [column for column, uses in cells.items() if _are_flags(uses, 0.5) and not _is_id(sheet, column)]
    others = [column for column, uses in cells.items() if uses and column not in flags]
    tagged = _headed(sheet, _TAGS, others)
    others = tagged or [column for column in others if not _is_id(sheet, column)]
    if flags and not tagged and (flags[1:] or not others):
        return flags
    if len(others) != 1 or flags:
        raise _ask(sheet, sorted(others + flags), others[:1], "tags, or 0 and 1")
    return others


def _target_columns(sheet: Sheet, cells: dict[int, Counter[str]]) -> list[int]:
    """Those that are headed so, or else all of numbers that are not headed as identifiers."""
    found = [
        k for k, uses in cells.items() if _mostly(uses, _NUMERIC.fullmatch, 0.5) and not _is_id(sheet, k)
    ]
    if headed := _headed(sheet, re.compile(r"(label|target)s?"), found):
        return headed

    def counts(uses: Counter[str]) -> bool:
        numbers = [whole(cell) or 0 for cell in uses]
        distinct = len(set(numbers)) == uses.total() > 2
        return distinct and max(numbers) - min(numbers) < 1.2 * len(numbers)

    doubtful = [k for k in found if counts(cells[k])] + _headed(sheet, CLIENT, found)
    if not found or (doubtful and found[1:]):
        raise _ask(sheet, found, [k for k in found if k not in doubtful] or found, "numbers to predict")
    return found


def _names(sheet: Sheet, columns: Iterable[int]) -> dict[int, str]:
    names = {k: (sheet.header[k] if sheet.header else "") or str(i) for i, k in enumerate(columns)}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise InputError(f"{sheet.path}: has two columns named {twice[0]!r}. Rename or delete one.")
    return names


def _unknown(cell: str, name: str, named: Columns, zero: str) -> float:
    if named.missing not in ("drop", "zero"):
        raise ValueError(
            f"has {cell!r} for {name}; set data.missing_labels=drop to leave out such examples, "
            f"or data.missing_labels=zero if it means {zero}"
        )
    return math.nan


def _label_reader(sheet: Sheet, layout: Layout, cells: dict[int, Counter[str]], named: Columns) -> _Reader:
    uses = cells[layout.label]
    if len(cells) == 1 and not (
        _are_flags(uses, 0.9) and not _headed(sheet, re.compile(r"\w*(tags|labels)"), cells)
    ):
        return _tag_reader(sheet, layout, list(uses), named)
    names, flag_of = _names(sheet, cells), cache(flag)

    def value(cell: str, name: str) -> float:
        if (found := flag_of(cell)) is None and not NO_VALUE.fullmatch(cell):
            raise ValueError(f"has {cell[:60]!r} for {name!r}, not 0 or 1")
        return _unknown(cell, repr(name), named, "absent") if found is None or found < 0 else found

    def read(row: list[str]) -> Labels:
        return {name: found for k, name in names.items() if (found := value(row[k], name))}

    return _Reader(read, "", list(names.values()))


def _tag_reader(sheet: Sheet, layout: Layout, cells: list[str], named: Columns) -> _Reader:
    column, place = layout.label, f"{sheet.path}, {sheet.name(layout.label)}"
    files = Counter(path for path, _ in {(row.cells[layout.path], row.cells[column]) for row in sheet.rows()})
    tags_of, said = tag_reader(cells, named.tag_separator, max(files.values()) > 1, place)

    def vector(cell: str) -> list[int | None]:
        return [*map(flag, cell if re.fullmatch("[01]+", cell) else re.findall(r"[^\s,;|\[\]()]+", cell))]

    vectors = {cell: vector(cell) for cell in cells}
    lengths = {len(each) for each in vectors.values()}
    if len(lengths) == 1 and min(lengths) > 1 and all({*each} <= {0, 1} for each in vectors.values()):
        names = [str(index) for index in range(min(lengths))]

        def flags(row: list[str]) -> Labels:
            if (cell := row[column]) not in vectors:
                return {"0": _unknown(cell, "its labels", named, "none")}
            return {name: 1 for name, present in zip(names, vectors[cell], strict=True) if present}

        return _Reader(flags, f"; each cell has 0 or 1 for {len(names)} labels", names)

    def read(row: list[str]) -> Labels:
        cell = row[column]
        if cell and named.missing != "keep" and (NO_VALUE.fullmatch(cell) or cell == "-1"):
            return {"": _unknown(cell, "its tags", named, "no tags (or keep, if it is a tag)")}
        return {tag if (index := whole(tag)) is None else str(index): 1 for tag in tags_of(cell)}

    return _Reader(read, f"; the tags are {said} (data.tag_separator)")


def _target_reader(sheet: Sheet, layout: Layout, cells: dict[int, Counter[str]], named: Columns) -> _Reader:
    names, written = _names(sheet, cells), [cell for uses in cells.values() for cell in uses]
    decimal = named.decimal or decimal_of(written, sheet.delimiter == ";", str(sheet.path))

    def value(cell: str, name: str) -> float:
        if NO_VALUE.fullmatch(cell):
            return _unknown(cell, repr(name), named, "0")
        if (found := number(cell, decimal)) is None:
            raise ValueError(f"has {cell[:60]!r} for {name!r}, not a plain number with a decimal {decimal}")
        return found

    said = f"; the decimal mark is a {decimal} (data.decimal)" * any("," in cell for cell in written)
    return _Reader(
        lambda row: {name: value(row[k], name) for k, name in names.items()}, said, [*names.values()]
    )


def _in_order(tags: Iterable[str], table: Path) -> list[str]:
    """Indices with a few gaps are a sample of a larger set, on which the weights may have been trained."""
    names = sorted(tags)
    if not 0 < len(names) <= MAX_LABELS:
        raise InputError(
            f"{table}: has {len(names):,} different tags, not 1 to {MAX_LABELS:,}. Check the column."
        )
    if not all(name.isdecimal() and len(name) < 19 for name in names):
        return names
    indices = sorted(map(int, names))
    return [
        *map(str, range(indices[-1] + 1) if indices[0] == 0 and indices[-1] < 2 * len(names) else indices)
    ]
