"""Reading a table of images or videos: each line's file, label and split, checked."""

import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from hyperprune.config.data import UNNAMED, Columns
from hyperprune.config.federated import PartitionConfig
from hyperprune.datasets.cells import NO_VALUE
from hyperprune.datasets.columns import Layout, check_classes, find_columns, without_labels
from hyperprune.datasets.entries import Entries
from hyperprune.datasets.folders import is_image
from hyperprune.datasets.listing import UNLABELLED, Listing, check_clients, check_count, no_clients
from hyperprune.datasets.sheet import LABEL_HEADER, Row, Sheet, lines_of, read_text
from hyperprune.errors import InputError, some

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_NUMBER = re.compile(r"[-+−]?\d+([.,]\d+|[\s'’]\d{3})*([eE][-+]?\d+)?")
# Not 1.000 or 1,000, which may be one or a thousand.
_WHOLE = re.compile(r"\+?\d{1,18}([.,]0(0|000+)?)?|\d([.,]\d+)?[eE]\+?0?\d")
_MOST_PROBLEMS = 1000
_HINTS = {  # by what a problem says
    "with another label": " For several labels to an example, set task=multilabel.",
    "plain whole number": " To predict numbers, set task=regression; for tags, task=multilabel.",
}


class Files(NamedTuple):
    """What a table's lines name."""

    kind: str  # image or video
    find: Callable[[str], str | None]  # the path of what a cell names, if that exists
    suffixed: Callable[[str], bool]
    start: str  # for messages: where paths start


class Record(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None  # where a column gives it
    frames: int | None
    client: str  # empty where the data's own clients are not used


class Table(NamedTuple):
    records: dict[str, Record]  # by the file's real path
    layout: Layout
    reading: str
    notices: list[str]


def list_table(table: Path, partition: PartitionConfig | None = None, columns: Columns = UNNAMED) -> Listing:
    """Paths are relative to the table. Labels that are whole numbers come in their plainest spelling."""
    if columns.labelled is False and partition is None:
        return _list_pictures(table, columns)
    own = partition is not None and partition.partition in (None, "own")
    read = read_table(table, images_beside(table), columns, clients=own)
    listing = Listing(notices=read.notices, reading=read.reading)
    for record in read.records.values():
        if (split := record.split or "train") not in listing.splits:
            listing.splits[split] = Entries()
        listing.splits[split].append(record.path, record.label)
    if partition and read.layout.client is not None:
        listing.clients = {record.path: record.client for record in read.records.values()}
        check_clients(listing, partition, table)
    elif partition and partition.partition == "own":
        raise no_clients(table)
    return listing


def _list_pictures(table: Path, columns: Columns) -> Listing:
    """Without labels: a table's paths and splits, or a path on each line."""
    files, text = images_beside(table), read_text(table)
    rows: Iterator[Row] = (Row(n, [line.strip().strip('"')]) for n, line in lines_of(text) if line.strip())
    top = list(islice(rows, 2))
    if any(files.find(row.cells[0]) for row in top):
        headed = not (files.suffixed(top[0].cells[0]) or files.find(top[0].cells[0]))
        rows, layout, said = chain(top[headed:], rows), Layout(0, 0, None, {}, None, None), ""
    else:
        sheet = open_sheet(table, files)
        rows, layout = sheet.rows(), without_labels(sheet, columns, LABEL_HEADER)[0]
        said = f", with paths from {sheet.name(layout.path)}"
        said += "" if layout.split is None else f" and splits from {sheet.name(layout.split)}"
    listing = Listing(labelled=False, reading=f"{table}: read as pictures without labels{said}.")
    seen: dict[str, tuple[int, str]] = {}
    problems, real = [], real_path()
    for row in rows:
        try:
            path, split = placed(row, layout, files)
        except ValueError as problem:
            problems.append(f"line {row.line}: {problem}")
        else:
            line, own = seen.setdefault(real(path), (row.line, split := split or "train"))
            if line == row.line:
                listing.splits.setdefault(split, Entries()).append(path, UNLABELLED)
            elif own != split:
                problems.append(f"line {row.line}: has the image of line {line}, with another split")
        if len(problems) == _MOST_PROBLEMS:
            break
        check_count(len(seen), table)
    if problems:
        raise bad_lines(table, problems, files.start)
    if "train" not in listing.splits:
        raise InputError(f"{table}: lists no training images. Add some, or set data.split_column=none.")
    return listing


def images_beside(table: Path) -> Files:
    return Files("image", partial(_locate, table.parent), is_image, f"Paths are relative to {table.parent}.")


def open_sheet(table: Path, files: Files) -> Sheet:
    sheet = Sheet(table, lambda cell: _weight(files, cell))
    if not sheet.sample:
        found = f" It begins {sheet.opening!r}." if sheet.opening and not sheet.header else ""
        raise InputError(
            f"{table}: lists no {files.kind}s that exist and have a label.{found} "
            f"Begin with the line path,label, and give one {files.kind} on each line. {files.start}"
            + " For paths without labels, set data.labelled=false."
            * (files.kind == "image")
        )
    return sheet


def real_path() -> Callable[[str], str]:
    """Gives a file's real path: the very string where that is real already, so that it is held once."""
    real = cache(os.path.realpath)

    def resolved(path: str) -> str:
        folder, name = os.path.split(path)
        file = os.path.realpath(path) if os.path.islink(path) else f"{real(folder)}/{name}"  # noqa: PTH114
        return path if file == path else file

    return resolved


def read_table(
    table: Path, files: Files, columns: Columns, clients: bool = False, trains: bool = True
) -> Table:
    """`trains` says that the classes and the training split are to come from this table."""
    sheet = open_sheet(table, files)
    layout = find_columns(sheet, columns, files.kind == "video", clients)
    records: dict[str, Record] = {}
    problems, repeats, real = [], [], real_path()
    for row in sheet.rows():
        try:
            record = _record(row, layout, files)
        except ValueError as problem:
            problems.append(f"line {row.line}: {problem}")
            if len(problems) == _MOST_PROBLEMS:
                break
            continue
        earlier = records.setdefault(real(record.path), record)
        if differs := [key for key in Record._fields[2:] if getattr(earlier, key) != getattr(record, key)]:
            other = differs[0].replace("frames", "frame count")
            problems.append(
                f"line {row.line}: has the {files.kind} of line {earlier.line}, with another {other}"
            )
        elif earlier is not record:
            repeats.append(f"line {row.line} repeats line {earlier.line}")
        check_count(len(records), table)
    settings = "data.path_column, data.label_column or data.split_column (which may be none)"
    taken = f"It was read with {layout.said(sheet)}. For other columns, set {settings}."
    if problems := problems or _misspelt(records, "label") + _misspelt(records, "client"):
        hints = (hint for sign, hint in _HINTS.items() if any(sign in each for each in problems))
        raise bad_lines(table, problems, f"{files.start}\n{taken}{''.join(hints) * (files.kind == 'image')}")
    if trains and not any(record.split in (None, "train") for record in records.values()):
        raise InputError(f"{table}: lists no training {files.kind}s. {taken}")
    if trains and columns.label is None:
        check_classes(sheet, layout.label, [record.label for record in records.values()])
    notices = [f"{table}: what is listed twice is used once:\n{some(repeats, 3)}"] if repeats else []
    return Table(records, layout, f"{table}: {layout.said(sheet)}.", notices)


def bad_lines(table: Path, problems: list[str], advice: str) -> InputError:
    return InputError(
        f"{table}: these lines cannot be used:\n{some(problems, 20)}\nCorrect or delete them. {advice}"
    )


def _weight(files: Files, cell: str) -> int:
    """A video may be a folder of frames, and so have any name."""
    suffixed = files.suffixed(cell)
    return 2 if cell and (suffixed or files.kind == "video") and files.find(cell) else int(suffixed)


def placed(row: Row, layout: Layout, files: Files) -> tuple[str, str | None]:
    """Its file and its split. Raises ValueError with what is wrong."""
    cells = row.cells
    if any(
        "\n" in cells[column] for column in (layout.path, layout.label, layout.client) if column is not None
    ):
        raise ValueError("a value runs over several lines; look for a quote that is not closed")
    if not (written := cells[layout.path]):
        raise ValueError("has no path")
    if not (path := files.find(written)):
        raise ValueError(f"there is no {'file' if files.kind == 'image' else 'video'} {written[:200]!r}")
    split = None
    if layout.split is not None and not (split := layout.splits.get(cells[layout.split])):
        raise ValueError(f"the split is {cells[layout.split][:60]!r}, not train, val or test")
    return path, split


def _record(row: Row, layout: Layout, files: Files) -> Record:
    (path, split), cells, frames = placed(row, layout, files), row.cells, None
    if layout.frames is not None and not (frames := whole(cells[layout.frames])):
        raise ValueError(f"the frame count is {cells[layout.frames][:60]!r}, not a whole number from 1")
    client = "" if layout.client is None else _client(cells[layout.client])
    return Record(row.line, path, sys.intern(_label(cells[layout.label])), split, frames, sys.intern(client))


def _locate(base: Path, written: str) -> str | None:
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
    return None


def whole(written: str) -> int | None:
    if _WHOLE.fullmatch(written) and (number := Decimal(written.replace(",", "."))) == int(number):
        return int(number)
    return None


def _label(written: str) -> str:
    if NO_VALUE.fullmatch(written):
        raise ValueError(f"has no label ({written!r}); if that is a class, rename it")
    if (number := whole(written)) is not None:
        return str(number)
    if _NUMBER.fullmatch(written):
        raise ValueError(f"the label {written[:60]!r} is neither a name nor a plain whole number from 0")
    return _name(written, "label")


def _client(written: str) -> str:
    """A name as it is written, but 7.0 is 7, as a spreadsheet may have added the decimals."""
    if NO_VALUE.fullmatch(written):
        raise ValueError(f"has no client ({written!r})" + ("; if that is one, rename it" if written else ""))
    if not written.isdecimal() and (number := whole(written)) is not None:
        return str(number)
    return _name(written, "client")


def _name(written: str, kind: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(written.split()))
    if min(name) < " ":
        raise ValueError(f"the {kind} {written[:60]!r} has a control character")
    return name


def _misspelt(records: dict[str, Record], kind: str) -> list[str]:
    return misspelt({getattr(record, kind): record.line for record in reversed(records.values())}, kind)


def misspelt(lines: dict[str, int], kind: str) -> list[str]:
    """Words that differ only in case, quotes or a full stop would be two classes. Single letters may be."""
    first: dict[str, str] = {}
    problems = []
    for name in sorted(lines, key=lines.__getitem__):
        plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").strip(".\"'“”‘’")
        if (other := first.setdefault(plain, name)) != name and len(name + other) > 2:
            problems.append(
                f"line {lines[name]}: the {kind} {name!r} is {other!r} on line {lines[other]}; "
                "spell them alike"
            )
    return problems
