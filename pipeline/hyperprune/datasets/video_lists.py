"""The list files of TSN, TSM, Kinetics and UCF-101, and other tables of videos."""

import os
import re
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path

from hyperprune.config.data import GENERATED_VIDEOS, UNNAMED, Columns
from hyperprune.config.video import FilesConfig
from hyperprune.datasets.sheet import lines_of, read_text
from hyperprune.datasets.splits import SPLIT_NAMES
from hyperprune.datasets.table import TABLE_SUFFIXES, Files, Record, Table, bad_lines, read_table
from hyperprune.datasets.video_listing import Entry, VideoListing, flow_root, is_video, list_video_folder
from hyperprune.errors import InputError, some

CATEGORIES = "category.txt"
_TRAIN = re.compile(r"train(ing)?", re.IGNORECASE)
_MOST_CLASSES = 100_000


def list_videos(source: Path, files: FilesConfig, columns: Columns = UNNAMED) -> VideoListing:
    """What `data.source` holds, be it a folder or the training list."""
    if source.is_dir():
        return list_video_folder(source, columns.folders)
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
    roots = list(dict.fromkeys([root, flow_root(root)]))
    videos = Files("video", partial(_find, roots), is_video, f"Paths start at {root} (video.root).")
    own = read_table(source, videos, columns)
    splits: dict[str, dict[str, Record]] = {}
    for file, record in own.records.items():
        splits.setdefault(record.split or "train", {})[file] = record
    lists, readings, notices = dict.fromkeys(splits, source), [own.reading], own.notices
    for split, path in _lists_beside(source).items():
        if split not in splits:
            table = read_table(path, videos, columns._replace(split="none"), trains=False)
            if split == "test" and "val" in splits and len(table.records) > 1 == len(_labels(table.records)):
                notices.append(f"{path}: gives every video the same label, so is left out.")
                continue
            splits[split], lists[split] = table.records, path
            readings.append(f"The {split} split is {table.reading}")
            notices += table.notices
    classes, origin = _classes(source, root, splits)
    if columns.label is None:
        _check_numbers(source, own, origin)
    _check_apart(splits, lists)
    entries = {split: _entries(lists[split], splits[split], roots, classes, origin) for split in splits}
    trained = {entry.label for entry in entries["train"]}
    if len(trained) < 2:
        raise InputError(f"{source}: has only the class {min(trained)!r}. Give at least two classes.")
    if absent := [name for name in classes if name not in trained]:
        notices.append(f"{source}: labels start at 0, and these have no training videos:\n{some(absent)}")
    return VideoListing(
        entries, classes, notices, reading=" ".join([*readings, f"The classes are those of {origin}."])
    )


def _lists_beside(source: Path) -> dict[str, Path]:
    """The other splits' lists are named as the training list is, with their own word for `train`."""
    lists: dict[str, Path] = {}
    for word, split in SPLIT_NAMES.items():
        for spelling in (word, word.title(), word.upper()):
            if (path := source.with_name(_TRAIN.sub(spelling, source.name))) != source and os.path.lexists(
                path
            ):
                lists.setdefault(split, path)
    return lists


def _labels(records: dict[str, Record]) -> set[str]:
    return {record.label for record in records.values()}


def _classes(source: Path, root: Path, splits: dict[str, dict[str, Record]]) -> tuple[list[str], str]:
    """Their names, and for messages where those come from. Where most labels are numbers, all must be."""
    if 2 * sum(record.label.isdecimal() for record in splits["train"].values()) < len(splits["train"]):
        return sorted(_labels(splits["train"])), source.name
    for path in (source.with_name(CATEGORIES), root / CATEGORIES):
        if os.path.lexists(path):
            names = [" ".join(line.split()) for _, line in lines_of(read_text(path)) if line.strip()]
            if twice := [name for name, uses in Counter(names).items() if uses > 1]:
                raise InputError(f"{path}: has {twice[0]!r} twice. Give each class a name of its own.")
            return names, CATEGORIES
    numbers = [int(label) for each in splits.values() for label in _labels(each) if label.isdecimal()]
    count = 1 + max((number for number in numbers if number < _MOST_CLASSES), default=0)
    return list(map(str, range(count))), "the lists"


def _check_numbers(source: Path, table: Table, origin: str) -> None:
    """Labels start at 0, or at 1 by mistake. Numbers that are all larger may be frame counts."""
    labels = _labels(table.records)
    if origin == "the lists" and all(label.isdecimal() and int(label) > 1 for label in labels):
        raise InputError(
            f"{table.reading} But labels start at 0, and the least of these is {min(map(int, labels))}, "
            f"so they may be frame counts. Set data.label_column to the labels' column in {source.name}."
        )


def _check_apart(splits: dict[str, dict[str, Record]], lists: dict[str, Path]) -> None:
    """The validation list may serve as the test list too. No other video is in two lists."""
    for first, second in [("train", "val"), ("train", "test"), ("val", "test")]:
        earlier = splits.get(first, {})
        if shared := [
            f"line {record.line}: has the video of {lists[first].name}, line {earlier[file].line}"
            + (", with another label" if earlier[file].label != record.label else "")
            for file, record in splits.get(second, {}).items()
            if file in earlier and (first == "train" or earlier[file].label != record.label)
        ]:
            raise bad_lines(lists[second], shared, "Keep each video in one list.")


def _entries(
    path: Path, records: dict[str, Record], roots: list[Path], classes: list[str], origin: str
) -> list[Entry]:
    names = {name: name for name in classes}
    if origin == CATEGORIES:
        names |= {str(number): name for number, name in enumerate(classes)}
    if unknown := [record for record in records.values() if record.label not in names]:
        problems = [
            f"line {record.line}: {record.label} is not among the {len(classes)} classes of {origin}"
            for record in unknown
        ]
        raise bad_lines(path, problems, "Labels start at 0.")
    return [
        Entry(
            _name(roots, record.path),
            record.path,
            names[record.label],
            record.frames,
            f"{path}, line {record.line}",
        )
        for record in records.values()
    ]


def _name(roots: list[Path], path: str) -> str:
    """A video's path below the root, or below u/ in it."""
    return min((path.removeprefix(f"{root}/") for root in roots), key=len)


def _find(roots: list[Path], written: str) -> str | None:
    """Lists of flow say 42 for the folder 000042."""
    plain = os.path.normpath(written.replace("\\", "/"))
    spellings = [plain, plain.zfill(6), *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
    for root in roots if plain.strip("./") else []:
        for name in dict.fromkeys(spellings):
            if os.path.exists(path := root / name):  # noqa: PTH110  Path.exists raises on overlong names
                return str(path)
    return None
