"""The rows and cells of a table or list file, as people and spreadsheets save it. Nothing is repaired."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hyperprune.config.text import decode
from hyperprune.errors import InputError

MAX_TABLE_BYTES = 500_000_000
MAX_LINES = 10_000_000
MAX_LINE_BYTES = 1_000_000
MAX_COLUMNS = 2_000
_SAMPLE = 100  # lines in which the header and the delimiter are looked for
# Headers, compared without case, spaces and punctuation.
PATH_HEADER = re.compile(
    r"(image|img|photo|picture|video|clip|frame|file)?_?(path|file|filename|name|dir)s?|(image|img|photo|picture|video|clip|folder)s?"
)
LABEL_HEADER = re.compile(r"(label|class|category|target)(s?|name|id|idx|index)")
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u202a\u202c\x1a]")
_LINE = re.compile(r"([^\r\n]*)([\r\n]*)")


class Row(NamedTuple):
    line: int
    cells: list[str]


class _Form(NamedTuple):
    mark: str  # the delimiter
    last: int = 0  # if that is a space: the cells at a line's end, before which the path may have spaces

    def cells(self, line: str) -> list[str]:
        """Of one line, leniently."""
        if self.last:
            return [cell.strip('"') for cell in line.strip().rsplit(None, self.last)]
        cells = next(csv.reader([line[:100_000]], delimiter=self.mark, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]


_FORMS = (*map(_Form, ",;\t|"), _Form(" ", 2), _Form(" ", 1), _Form(" ", 3))


def key_of(header: str) -> str:
    return re.sub(r"[\W_]", "", header[:200].lower())


def is_count(cell: str) -> bool:
    return cell[:1].isdecimal() and not any(map(str.isalpha, cell))


class Sheet:
    """`weight` is 2 for a cell that names one of the files, 1 for one that only looks so, and else 0."""

    def __init__(self, path: Path, weight: Callable[[str], int]) -> None:
        self.path, self._text = path, read_text(path)
        self.weight = cache(
            lambda cell: 0 if PATH_HEADER.fullmatch(key_of(cell)) or cell == "frames" else weight(cell)
        )
        lines = list(islice(((n, line) for n, line in lines_of(self._text) if line.strip(" ,;\t|")), _SAMPLE))
        self._form = max(_FORMS, key=lambda form: self._fit([form.cells(line) for _, line in lines]))
        rows = [Row(number, self._form.cells(line)) for number, line in lines]
        start = next((i for i, row in enumerate(rows) if self._names_file(row.cells)), len(rows))
        body = [row for row in rows[start:] if not _is_comment(row.cells)]
        headed, self._first = self._top(rows[:start], body)
        self.header = _trimmed(next(self._records()).cells) if headed else []
        self._least = len(self.header) or _usual(len(_trimmed(row.cells)) for row in body)
        self.width = len(self.header) or _usual(len(row.cells) for row in body)
        if self.width > MAX_COLUMNS:
            raise InputError(
                f"{path}: has over {MAX_COLUMNS:,} columns, the limit. Keep those that are needed."
            )
        self.delimiter = self._form.mark
        self.opening = lines[0][1][:100] if lines else ""
        self.sample = list(islice(self.rows(), _SAMPLE))

    def rows(self) -> Iterator[Row]:
        """Those below the header, each of `width` cells."""
        for line, written in self._records():
            cells = _trimmed(written)
            if not cells or cells == self.header:
                continue
            if len(cells) > self.width or len(written) < self._least:
                more = len(cells) > self.width
                fix = "Quote a value that holds the delimiter" if more else "Give every column a cell"
                raise InputError(
                    f"{self.path}, line {line}: has {len(cells if more else written)} cells, "
                    f"not {self.width}: {self._form.mark.join(cells)[:100]!r}. {fix}."
                )
            for cell in (cell for cell in cells if "\n" in cell):
                if any(self._names_file(self._form.cells(part)) for part in cell.split("\n")[1:]):
                    raise InputError(
                        f"{self.path}, line {line}: a quote takes in the next rows. Close or remove it."
                    )
            yield Row(line, cells + [""] * (self.width - len(cells)))

    def name(self, column: int) -> str:
        return repr(self.header[column]) if self.header and self.header[column] else f"column {column + 1}"

    def _records(self) -> Iterator[Row]:
        form, numbers = self._form, []

        def lines() -> Iterator[str]:
            padding = re.compile(rf'" +(?=[{form.mark}]|$)')
            for number, line in lines_of(self._text):
                comment = line.startswith("#") and _is_comment(form.cells(line))
                if number == self._first or (number > self._first and not comment):
                    numbers.append(number)
                    yield line if form.last else padding.sub('"', line) + "\n"

        reader = csv.reader(lines(), delimiter=form.mark, skipinitialspace=not form.last, strict=True)
        try:
            for cells in map(form.cells, lines()) if form.last else reader:
                yield Row(numbers[0], [cell.strip() for cell in cells])
                numbers.clear()
        except csv.Error as error:
            long = f", or a cell has over {csv.field_size_limit():,} characters, the limit" * (
                "limit" in str(error)
            )
            raise InputError(
                f"{self.path}, line {numbers[0]}: a quote is not closed where its cell ends{long}. "
                "Correct the line."
            ) from None

    def _names_file(self, cells: list[str]) -> bool:
        return len(cells) > 1 and not _is_comment(cells) and any(map(self.weight, cells[:50]))

    def _fit(self, rows: list[list[str]]) -> tuple[int, bool, int]:
        """How well a form divides lines: into a file and more, under a header, and all alike."""
        rows = [cells for cells in rows if cells[1:]]
        files = sum(max(map(self.weight, cells[:50])) for cells in rows)
        return files, any(map(_has_label, rows)), max(Counter(map(len, rows)).values(), default=0)

    def _top(self, above: list[Row], body: list[Row]) -> tuple[bool, int]:
        """Whether there is a header, and the line on which the table begins, below any title."""
        for row in reversed(above):
            prose = self._form.last or row.cells[0].startswith("#")
            has_path = any(PATH_HEADER.fullmatch(key_of(cell)) for cell in row.cells)
            if row.cells[1:] and _has_label(row.cells) and (has_path or not prose):
                return True, row.line
        first, width = body[0].line if body else MAX_LINES + 1, _usual(len(row.cells) for row in body)
        for row in reversed([row for row in above if not _is_comment(row.cells)]):
            if len(row.cells) == width and _is_like(row.cells, body):
                first = row.line  # its file is missing, which must not make it a title
            elif len(row.cells) == width and _trimmed(row.cells)[1:] and not self._form.last:
                return True, row.line
        return False, first


def _has_label(cells: list[str]) -> bool:
    return any(LABEL_HEADER.fullmatch(key_of(cell)) for cell in cells[:MAX_COLUMNS])


def _is_like(cells: list[str], body: list[Row]) -> bool:
    """Whether a row is data: it has a file's name, numbers where the others do, or one of their values."""
    columns = [{row.cells[i] for row in body if len(row.cells) == len(cells)} for i in range(len(cells))]
    counts = [
        is_count(cell) for cell, values in zip(cells, columns, strict=True) if all(map(is_count, values))
    ]
    known = any(
        cell and cell in values and not is_count(cell) for cell, values in zip(cells, columns, strict=True)
    )
    repeated = any(row.cells == cells for row in body)  # the header of a second, appended table
    file = any(re.search(r"\w\.[A-Za-z]\w{2,3}$", cell) for cell in cells) and len(_trimmed(cells)) > 1
    return not repeated and (known or file or (bool(counts) and all(counts)))


def _is_comment(cells: list[str]) -> bool:
    return bool(cells) and (cells[0][:2] in ("#", "# ") or (cells[0][:1] == "#" and not any(cells[1:])))


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _usual(widths: Iterable[int]) -> int:
    uses = Counter(widths)
    return max(uses, key=lambda width: (uses[width], width), default=0)


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not empty, with their numbers."""
    number = 1
    for line, ends in map(re.Match.groups, _LINE.finditer(text)):
        if line:
            yield number, line
        number += ends.count("\n") or len(ends)


def read_text(path: Path) -> str:
    try:
        _check_size(path)
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: is a workbook, not text. In the spreadsheet, save it as CSV.")
    return _INVISIBLE.sub("", decode(raw, path).rstrip("\0"))


def _check_size(path: Path) -> None:
    """A block at a time, so that what is too large never fills the memory."""
    if not path.is_file() and path.exists():
        raise InputError(f"{path}: is not a plain file. Check the path.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: is over {MAX_TABLE_BYTES // 10**6} MB, the limit. List fewer files.")
    lines = length = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 2**14), b""):
            end = max(block.rfind(b"\n"), block.rfind(b"\r"))
            length = len(block) - end - 1 + (length if end < 0 else 0)
            lines += block.count(b"\n") or block.count(b"\r")
            if length > MAX_LINE_BYTES:
                raise InputError(
                    f"{path}, line {lines + 1}: is over 1 MB long, the limit. Give each file a line."
                )
            if lines > MAX_LINES:
                raise InputError(f"{path}: has over {MAX_LINES:,} lines, the limit. List fewer files.")
