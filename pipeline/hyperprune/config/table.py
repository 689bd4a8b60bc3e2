"""Reading a CSV of image paths, labels and clients, as people and spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hyperprune.config.data import UNNAMED, Columns
from hyperprune.config.federated import PartitionConfig
from hyperprune.config.listing import (
    CLIENT_WORDS,
    SPLIT_NAMES,
    Listing,
    check_clients,
    check_count,
    is_image,
    no_clients,
)
from hyperprune.config.text import decode
from hyperprune.errors import InputError, some

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_TABLE_BYTES = 500_000_000
# Headers, best first, compared without case, spaces and punctuation.
_PATH = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "imagefile", "photo")
_LABEL = ("label", "class", "classname", "labelname", "category", "target", "classid", "labelid", "y")
_SPLIT = ("split", "set", "subset", "partition", "dataset", "usage", "phase")
_CLIENT = tuple(word + end for word in CLIENT_WORDS for end in ("", "id", "name", "no", "number", "index"))
_NO_VALUE = re.compile(r"|-+|[–—?]|NA|None|(?i:n/a|nan|null|\\n|<na>)|#[A-Z/0]+[!?]?")
_NUMBER = re.compile(r"[-+−]?\d+([.,]\d+|[\s'’]\d{3})*([eE][-+]?\d+)?")
# Not 1.000 or 1,000, which may be one or a thousand.
_WHOLE = re.compile(r"\+?\d{1,18}([.,]0(0|000+)?)?|\d([.,]\d+)?[eE]\+?0?\d")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u202a\u202c\x1a"))
_EXAMPLE = "Begin with the line path,label or path,label,split, and give one image on each line."


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _Entry(NamedTuple):
    line: int
    label: str
    split: str
    client: str  # empty where the data's own clients are not used


class _Layout(NamedTuple):
    header: _Row | None
    first_line: int
    width: int
    path: int
    label: int
    split: int | None
    client: int | None


def list_table(table: Path, partition: PartitionConfig | None = None, columns: Columns = UNNAMED) -> Listing:
    """Paths are relative to the table. Labels that are whole numbers come in their plainest spelling."""
    text = _text(table)
    delimiter = max(",;\t|", key=lambda mark: _fit(text, mark))
    layout = _layout(table, list(islice(_rows(table, text, delimiter), 100)))
    if partition is None or partition.partition not in (None, "own"):
        layout = layout._replace(client=None)
    elif layout.client is None and partition.partition == "own":
        raise no_clients(table)
    elif layout.header and layout.client is not None:
        _check_once(table, layout.header.cells, layout.client)
        if layout.client == layout.label:
            name = layout.header.cells[layout.client]
            raise InputError(
                f"{table}: has no labels beside the clients in {name!r}. Add a column named label."
            )
    listing, problems, repeats = Listing(), [], []
    seen: dict[str, _Entry] = {}
    for row in _rows(table, text, delimiter):
        if row.line < layout.first_line or (layout.header and row.cells == layout.header.cells):
            continue
        try:
            path, entry = _entry(table.parent, row, layout)
        except ValueError as problem:
            problems.append(f"line {row.line}: {problem}")
            continue
        earlier = seen.setdefault(path, entry)
        line = earlier.line
        if line == row.line:
            listing.splits.setdefault(entry.split, []).append((path, entry.label))
            check_count(len(seen), table)
        elif earlier[1:] == entry[1:]:
            repeats.append(f"line {row.line} repeats line {line}")
        else:
            differs = "label or split" if earlier.client == entry.client else "client"
            problems.append(f"line {row.line}: has the image of line {line}, with another {differs}")
    if problems := problems or _misspelt(seen, "label") + _misspelt(seen, "client"):
        raise InputError(
            f"{table}: these lines cannot be used:\n{some(problems, 20)}\n"
            f"Correct or delete them. Paths are relative to {table.parent}."
        )
    if "train" not in listing.splits:
        raise InputError(f"{table}: lists no training images. {_EXAMPLE}")
    if repeats:
        listing.notices.append(f"{table}: an image that is listed twice is used once:\n{some(repeats, 3)}")
    if partition and layout.header and layout.client is not None:
        listing.clients = {path: entry.client for path, entry in seen.items()}
        listing.reading = f"{table}: the column {layout.header.cells[layout.client]!r} names the clients."
        check_clients(listing, partition, table)
    return listing


def _text(table: Path) -> str:
    try:
        if table.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{table}: is over {MAX_TABLE_BYTES // 10**6} MB, the limit. List fewer images.")
        raw = table.read_bytes()
    except OSError as error:
        raise InputError(f"{table}: cannot be read ({error.strerror}). Check the path.") from None
    text = decode(raw).rstrip("\0")
    if raw.startswith(b"PK\x03\x04") or "\0" in text:
        raise InputError(f"{table}: is not text. In the spreadsheet, save it as CSV.")
    return text.translate(_INVISIBLE)


def _rows(table: Path, text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that hold something, without comments and without the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0].startswith("#") and _is_comment(cells)):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{table}, line {line}: {error}. Look for a quote that is not closed.") from None


def _is_comment(cells: list[str]) -> bool:
    """A header may begin with "#", and so may a file's name."""
    names_file = not cells[0].startswith("# ") and any(map(is_image, cells))
    return not names_file and not (len(cells) > 1 and _column(cells, _LABEL) is not None)


def _fit(text: str, delimiter: str) -> int:
    """How many of the first lines this delimiter divides into a path and more, or into a header."""
    lines = [line.split(delimiter) for line in text[:20_000].splitlines()]
    rows = [[cell.strip().strip('"') for cell in line] for line in lines]
    return sum(any(map(is_image, row)) + 100 * (_column(row, _LABEL) is not None) for row in rows if row[1:])


def _column(cells: list[str], names: tuple[str, ...]) -> int | None:
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    return next((keys.index(key) for name in names for key in (name, f"{name}s") if key in keys), None)


def _layout(table: Path, rows: list[_Row]) -> _Layout:
    """Find the header under any title, and the columns by their names, or else by what they hold."""
    start = next((i for i, row in enumerate(rows) if any(map(is_image, row.cells))), len(rows))
    above, body = [row for row in rows[:start] if row.cells[1:]], rows[start:]
    header = next((row for row in reversed(above) if _column(row.cells, _LABEL) is not None), None)
    if header is None and above and body:
        header = above[-1]
    names = header.cells if header else []
    width = len(names) if header else max((len(row.cells) for row in body), default=0)

    pictures = [column for column, cell in enumerate(body[0].cells) if is_image(cell)] if body else []
    path = _column(names, _PATH)
    if pictures and path not in pictures:
        path = pictures[0]
    if path is None:
        raise InputError(f"{table}: has no column of image paths beside one of labels. {_EXAMPLE}")

    others = [column for column in range(width) if column != path and any(row.cell(column) for row in body)]
    label, client = _column(names, _LABEL), _column(names, _CLIENT)
    splits = [c for c in others if c != label and all(row.cell(c).lower() in SPLIT_NAMES for row in body)]
    splits = [column for column in splits if column != client]
    split = splits[0] if len(splits) == 1 else _column(names, _SPLIT[:1] if not splits else _SPLIT)
    if split is None and splits:
        raise InputError(f"{table}: several columns could be the split. Name one of them split.")
    if split is None and (named := _column(names, _SPLIT)) is not None:
        split = named if any(row.cell(named).lower() in SPLIT_NAMES for row in body) else None
    if label is None:
        left = [column for column in others if column != split and (not header or names[column])]
        left = [column for column in left if column != client] or left
        if len(left) != 1:
            found = f"its columns are {', '.join(names)}" if header else "it has no header"
            raise InputError(f"{table}: cannot tell which column has the labels; {found}. {_EXAMPLE}")
        label = left[0]
    for column in (path, label) if header else ():
        _check_once(table, names, column)
    client = None if client == path else client
    return _Layout(header, header.line + 1 if header else body[0].line, width, path, label, split, client)


def _check_once(table: Path, names: list[str], column: int) -> None:
    if names[column] and [name.lower() for name in names].count(names[column].lower()) > 1:
        raise InputError(f"{table}: has two columns named {names[column]!r}. Rename or delete one.")


def _entry(base: Path, row: _Row, layout: _Layout) -> tuple[str, _Entry]:
    """A row's file, and what it says of it. Raises ValueError with what is wrong."""
    if len(row.cells) > layout.width:
        raise ValueError(f"has {len(row.cells)} cells, not {layout.width}; quote a value that has a comma")
    if any(
        "\n" in row.cell(column)
        for column in (layout.path, layout.label, layout.client)
        if column is not None
    ):
        raise ValueError("a value runs over several lines; look for a quote that is not closed")
    path = _locate(base, row.cell(layout.path))
    written = "train" if layout.split is None else row.cell(layout.split)
    if written.lower() not in SPLIT_NAMES:
        raise ValueError(f"the split is {written!r}, not train, val or test")
    client = "" if layout.client is None else _client(row.cell(layout.client))
    return path, _Entry(row.line, _label(row.cell(layout.label)), SPLIT_NAMES[written.lower()], client)


def _locate(base: Path, written: str) -> str:
    """The file, also if its path was written on Windows or its accents were composed on a Mac."""
    for spelling in (written, written.replace("\\", "/")):
        for name in (
            spelling,
            unicodedata.normalize("NFC", spelling),
            unicodedata.normalize("NFD", spelling),
        ):
            path = base / os.fsdecode(name.encode())  # UTF-8 on disk, whatever the locale
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises if the name is too long)
                return str(path)
    raise ValueError(f"there is no file {written[:200]!r}" if written else "has no path")


def _label(written: str) -> str:
    if _NO_VALUE.fullmatch(written):
        raise ValueError(f"has no label ({written!r}); if that is a class, rename it")
    if _WHOLE.fullmatch(written) and (number := Decimal(written.replace(",", "."))) == int(number):
        return str(int(number))
    if _NUMBER.fullmatch(written):
        raise ValueError(f"the label {written!r} is neither a name nor a plain whole number from 0")
    return _name(written, "label")


def _client(written: str) -> str:
    """A name as it is written, but 7.0 is 7, as a spreadsheet may have added the decimals."""
    if _NO_VALUE.fullmatch(written):
        raise ValueError(f"has no client ({written!r})" + ("; if that is one, rename it" if written else ""))
    decimals = _WHOLE.fullmatch(written) and not written.isdecimal()
    if decimals and (number := Decimal(written.replace(",", "."))) == int(number):
        return str(int(number))
    return _name(written, "client")


def _name(written: str, kind: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(written.split()))
    if min(name) < " ":
        raise ValueError(f"the {kind} {written!r} has a control character")
    return name


def _misspelt(seen: dict[str, _Entry], kind: str) -> list[str]:
    """Words that differ only in case would be two classes or clients. Single letters may be just that."""
    lines = {getattr(entry, kind): entry.line for entry in reversed(seen.values())}
    first: dict[str, str] = {}
    return [
        f"line {lines[name]}: the {kind} {name!r} is {other!r} on line {lines[other]}; spell them alike"
        for name in sorted(lines, key=lines.__getitem__)
        if len(name) > 1 and (other := first.setdefault(name.casefold(), name)) != name
    ]
