"""Finding the videos in a folder: files, or folders of frames, with the class and split of each."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from hyperprune.datasets.folders import contents, is_image, walk
from hyperprune.datasets.splits import find_splits, said, splits_of, words_of
from hyperprune.errors import InputError, some

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".ogv"),
    *(".ts", ".mts", ".m2ts"),
)
# With a number, these name a recording, or whoever is in it.
RECORDING_WORDS = (
    *("rec", "recording", "session", "sess", "person", "subject", "subj", "participant", "patient", "actor"),
    *("signer", "speaker", "user", "episode", "match", "game"),
)


class Entry(NamedTuple):
    name: str  # the path below the data's root
    path: str
    label: str
    frames: int | None = None  # as a list gives them
    place: str = ""  # a list's file and line


@dataclass
class VideoListing:
    splits: dict[str, list[Entry]]
    classes: list[str]
    notices: list[str] = field(default_factory=list)
    reading: str = ""  # for the log: what was taken for the classes and splits


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def flow_root(root: Path) -> Path:
    """Where flow lies in the parallel trees u/ and v/, the first stands for both."""
    return root / "u" if (root / "u").is_dir() and (root / "v").is_dir() else root


def twin(entry: Entry) -> Path | None:
    """The folder in v/ that belongs to one in u/."""
    tree = Path(entry.path.removesuffix(entry.name))
    return tree.with_name("v") / entry.name if tree.name == "u" and tree.with_name("v").is_dir() else None


def list_video_folder(source: Path, named: list[str] | None = None) -> VideoListing:
    """`source/CLASS/...`, or `source/SPLIT/CLASS/...`. `named` is `data.split_folders`."""
    root, listing = flow_root(source), VideoListing({}, [])
    splits = find_splits(root, listing.notices, lambda folder: _is_class(folder, root), named)
    listing.reading = said(root, splits)
    for split, parent in sorted(splits.items()):
        folders, files = contents(parent)
        if loose := [Path(path).name for path in files if is_video(path)]:
            listing.notices.append(
                f"{parent}: these are in no class folder, so are left out:\n{some(loose, 3)}"
            )
        for folder in folders:
            label = unicodedata.normalize("NFC", folder.name)
            if found := [Entry(str(path.relative_to(root)), str(path), label) for path in _videos_in(folder)]:
                listing.splits.setdefault(split, []).extend(found)
            else:
                listing.notices.append(f"{folder}: has no videos, so is left out.")
    listing.classes = sorted({entry.label for entry in listing.splits.get("train", [])})
    if len(listing.classes) < 2:
        advice = (
            f"{splits['train']}: has fewer than two class folders with videos. Name a folder that holds "
            "CLASS/clip.mp4 or CLASS/clip/00001.jpg, or name a list file."
        )
        raise InputError(f"{advice}\n{some(listing.notices, 3)}".rstrip())
    for split, entries in listing.splits.items():
        if unseen := sorted({entry.label for entry in entries} - set(listing.classes)):
            raise InputError(
                f"{splits[split]}: these classes have no training videos:\n{some(map(repr, unseen))}\n"
                "Correct their names, or add videos of them."
            )
    return listing


def _is_class(folder: Path, root: Path) -> bool:
    """Inside a class, `rec08/` is a recording, though every class may have one."""
    words = words_of(folder.name)
    inside = folder.parent != root and not splits_of([folder.parent.name])
    return not (inside and any(word in RECORDING_WORDS for word in words[:-1])) and any(_videos_in(folder))


def _videos_in(top: Path) -> Iterator[Path]:
    """Images beside videos are thumbnails, and a folder named after a video holds that video's frames."""
    taken: set[Path] = set()
    for parent, group in groupby(walk(top), lambda path: path.rpartition("/")[0]):
        folder, files = Path(parent), list(group)
        if videos := [Path(file) for file in files if is_video(file)]:
            taken.update(video.with_suffix("") for video in videos)
            yield from videos
        elif folder != top and folder not in taken and any(map(is_image, files)):
            yield folder
