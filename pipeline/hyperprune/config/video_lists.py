"""Reading the list files of TSN, TSM, Kinetics and UCF-101."""

import csv
import os
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hyperprune.config.data import GENERATED_VIDEOS, UNNAMED, Columns
from hyperprune.config.listing import SPLIT_NAMES
from hyperprune.config.table import MAX_TABLE_BYTES, TABLE_SUFFIXES
from hyperprune.config.text import decode
from hyperprune.config.video import FilesConfig
from hyperprune.config.video_listing import Entry, VideoListing, flow_root, list_video_folder
from hyperprune.errors import InputError, some

CATEGORIES = "category.txt"
_FORMS = "`folder frames label`, `folder,frames,label` or `id,class name,folder,frames`"
_WHOLE = re.compile(r"([0-9]{1,9})(?:[.,]00?)?")
_TRAIN = re.compile(r"train(ing)?", re.IGNORECASE)
_HEADINGS = {"frames", "label", "folder", "class", "path"}
_MOST_CLASSES = 100_000


class _Line(NamedTuple):
    folder: str
    frames: int
    label: int | str


def list_videos(source: Path, files: FilesConfig, columns: Columns = UNNAMED) -> VideoListing:
    """What `data.source` holds, be it a folder or the training list."""
    if source.is_dir():
        return list_video_folder(source)
    if not source.is_file() or source.suffix.lower() not in (*TABLE_SUFFIXES, ".list", ".lst", ""):
        problem = "is of a kind that is not read as videos" if source.exists() else "does not exist"
        raise InputError(
            f"data.source: {source} {problem}. "
            f"Give a folder of class folders, a list file, or {GENERATED_VIDEOS}."
        )
    root = Path(files.root) if files.root else source.parent
    if not root.is_dir():
        raise InputError(
            f"video.root: {root} is not a folder. Name the one that the list's lines start from."
        )
    lists, notices = _lists_beside(source), []
    lines = {split: _read(path) for split, path in lists.items()}
    if "val" in lines and len(lines.get("test", {})) > 1 and len(_labels(lines["test"])) == 1:
        notices.append(f"{lists['test']}: gives every video the same label, so is left out.")
        del lines["test"]
    classes, origin = _classes(source, root, lines)
    splits = {split: _entries(lists[split], lines[split], root, classes, origin) for split in lines}
    trained = {entry.label for entry in splits["train"]}
    if len(trained) < 2:
        raise InputError(f"{source}: has only the class {min(trained)!r}. Give at least two classes.")
    if absent := [name for name in classes if name not in trained]:
        notices.append(f"{source}: labels start at 0, and these have no training videos:\n{some(absent)}")
    return VideoListing(splits, classes, notices)


def _lists_beside(source: Path) -> dict[str, Path]:
    """The other splits' lists are named as the training list is, with their own word for `train`."""
    lists = {"train": source}
    for word, split in SPLIT_NAMES.items():
        for spelling in (word, word.title(), word.upper()):
            if (path := source.with_name(_TRAIN.sub(spelling, source.name))) != source and path.is_file():
                lists.setdefault(split, path)
    return lists


def _text(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path}: is too large for a list. Check the path.")
        text = decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    return [line.strip().strip("\ufeff\u200b\x1a\0") for line in re.split(r"\r*\n|\r", text)]


def _read(path: Path) -> dict[int, _Line]:
    """By line number. The form is the one that fits most of the first lines."""
    texts = {n: text for n, text in enumerate(_text(path), 1) if text.strip(",;\t") and text[:2] != "# "}
    forms: list[Callable[[str], _Line | None]] = [
        *(partial(_delimited, mark=mark, named=named) for named in (False, True) for mark in ",;\t"),
        _spaced,
    ]
    sample = list(texts.values())[:100]
    form = max(forms, key=lambda form: sum(form(text) is not None for text in sample))
    if sample and not form(sample[0]) and len(_HEADINGS & set(re.split(r"[\W_]+", sample[0].lower()))) > 1:
        del texts[min(texts)]
    lines = {number: line for number, text in texts.items() if (line := form(text))}
    if bad := [f"line {number}: {text[:100]!r}" for number, text in texts.items() if number not in lines]:
        raise InputError(
            f"{path}: these lines cannot be read:\n{some(bad, 20)}\n"
            f"Write them all as one of {_FORMS}, with whole numbers."
        )
    if not lines:
        raise InputError(f"{path}: lists no videos. Write a line for each, as {_FORMS}.")
    return lines


def _spaced(text: str) -> _Line | None:
    cells = text.rsplit(None, 2)
    return _line(*cells) if len(cells) == 3 else None


def _delimited(text: str, mark: str, named: bool) -> _Line | None:
    try:
        row = next(csv.reader([text.strip(mark)], delimiter=mark, skipinitialspace=True), [])
    except csv.Error:
        return None
    cells = [cell.strip() for cell in row]
    if not named:
        return _line(*cells) if len(cells) == 3 else None
    if len(cells) == 4 and cells[1] and (line := _line(cells[2], cells[3], "0")):
        return line._replace(label=unicodedata.normalize("NFC", cells[1]))
    return None


def _line(folder: str, frames: str, label: str) -> _Line | None:
    count, number = _WHOLE.fullmatch(frames), _WHOLE.fullmatch(label)
    return _Line(folder, int(count[1]), int(number[1])) if folder and count and number else None


def _labels(lines: dict[int, _Line]) -> set[int | str]:
    return {line.label for line in lines.values()}


def _classes(source: Path, root: Path, lines: dict[str, dict[int, _Line]]) -> tuple[list[str], str]:
    """Their names, and for messages where those come from."""
    if names := sorted(label for label in _labels(lines["train"]) if isinstance(label, str)):
        seen: dict[str, str] = {}
        for name in names:
            plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if seen.setdefault(plain, name) != name:
                raise InputError(f"{source}: has the classes {seen[plain]!r} and {name!r}. Spell them alike.")
        return names, source.name
    for path in (source.with_name(CATEGORIES), root / CATEGORIES):
        if path.is_file():
            names = list(filter(None, _text(path)))
            if len(set(names)) < len(names):
                twice = max(names, key=names.count)
                raise InputError(f"{path}: has {twice!r} twice. Give each class a name of its own.")
            return names, CATEGORIES
    numbers = [label for each in lines.values() for label in _labels(each) if isinstance(label, int)]
    count = 1 + max((number for number in numbers if number < _MOST_CLASSES), default=0)
    return list(map(str, range(count))), "the lists"


def _entries(path: Path, lines: dict[int, _Line], root: Path, classes: list[str], origin: str) -> list[Entry]:
    names: dict[int | str, str] = {key: name for i, name in enumerate(classes) for key in (i, name)}
    entries, problems = [], []
    roots = list(dict.fromkeys([root, flow_root(root)]))
    for number, line in lines.items():
        if line.label not in names:
            problems.append(
                f"line {number}: {line.label!r} is not among the {len(classes)} classes of {origin}"
            )
        elif not line.frames:
            problems.append(f"line {number}: {line.folder} has 0 frames")
        elif found := _find(roots, line):
            entries.append(Entry(*found, names[line.label], line.frames, f"{path}, line {number}"))
        else:
            problems.append(f"line {number}: {line.folder} does not exist")
    if problems:
        raise InputError(
            f"{path}: these lines cannot be used:\n{some(problems, 20)}\n"
            f"Correct or delete them. Labels start at 0, and paths at {root} (video.root)."
        )
    return entries


def _find(roots: list[Path], line: _Line) -> tuple[str, str] | None:
    """The video's name and path. Lists of flow say 42 for the folder 000042."""
    plain = os.path.normpath(line.folder.strip('"').replace("\\", "/"))
    spellings = [plain, plain.zfill(6), *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
    for root in roots:
        for name in spellings:
            if os.path.exists(path := root / name):  # noqa: PTH110  Path.exists raises on overlong names
                return name, str(path)
    return None
