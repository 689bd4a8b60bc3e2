"""Finding the images in a folder, and the class and split that its subfolders give each."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hyperprune.config.jobs import STATE
from hyperprune.errors import InputError, some

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm"),
)
MAX_IMAGES = 5_000_000
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_UNREAD_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found", "mlflow-artifacts")


@dataclass
class Listing:
    """Each split's image files, with their labels as written."""

    splits: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def images_in(folder: Path) -> list[Path]:
    """The image files at any depth, in a fixed order, without hidden files and hyperprune's results."""
    return [Path(path) for path in _walk(folder) if is_image(path)]


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_folder(root: Path) -> Listing:
    """`root/CLASS/...`, or `root/SPLIT/CLASS/...`."""
    listing = Listing()
    folders = _contents(root)[0]
    splits: dict[str, Path] = {}
    for folder in folders:
        if (split := SPLIT_NAMES.get(folder.name.lower())) and splits.setdefault(split, folder) != folder:
            raise InputError(f"{root}: has both {splits[split].name}/ and {folder.name}/. Keep one of them.")
    others = [f"{item.name}/" for item in folders if item not in splits.values() and _has_images(item)]
    nested = [folder.name for folder in splits.values() if _contents(folder)[0]]
    if "train" not in splits and nested:
        raise InputError(f"{root}: has {nested[0]}/ but no train/. Put the training classes in train/.")
    if "train" not in splits or (others and not nested):  # beside bus/ and car/, train/ is a class
        splits = {"train": root}
    elif others:
        listing.notices.append(f"{root}: not named train, val or test, so left out: {', '.join(others)}")
    for split, folder in sorted(splits.items()):
        if entries := _classes(folder, listing.notices):
            listing.splits[split] = entries
        check_count(sum(map(len, listing.splits.values())), root)
    labels = {label for _, label in listing.splits.get("train", [])}
    if len(labels) < 2:
        found = f"only the class folder {min(labels)}/" if labels else "no class folder with images"
        raise InputError(
            f"{splits['train']}: has {found}. Name a folder with a subfolder for each class (cat/1.jpg, "
            "dog/2.jpg), or a CSV of paths and labels." + "".join(f"\n{text}" for text in listing.notices)
        )
    return listing


def check_count(count: int, place: Path) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{place}: has over {MAX_IMAGES:,} images, which is the limit. Use a part of them.")


def _classes(parent: Path, notices: list[str]) -> list[tuple[str, str]]:
    folders, files = _contents(parent)
    if loose := [Path(path).name for path in files if is_image(path)]:
        notices.append(f"{parent}: these images are in no class folder, so are left out:\n{some(loose, 3)}")
    entries: list[tuple[str, str]] = []
    unread = []
    for folder in folders:
        label, before = unicodedata.normalize("NFC", folder.name), len(entries)
        for path in _walk(folder):
            if is_image(path):
                entries.append((path, label))
                check_count(len(entries), parent)
            elif path.lower().endswith(_UNREAD_SUFFIXES):
                unread.append(path)
        if len(entries) == before and not any(folder.glob(f"*/{STATE}")):
            notices.append(f"{folder}: has no images, so is left out.")
    if unread:
        notices.append(f"These formats are not read. Convert them to JPEG or PNG:\n{some(unread, 3)}")
    return entries


def _has_images(folder: Path) -> bool:
    return any(map(is_image, _walk(folder)))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) not in above:
        folders, files = _contents(folder)
        yield from files
        for inner in folders:
            yield from _walk(inner, (*above, real))


def _contents(folder: Path) -> tuple[list[Path], list[str]]:
    """The visible subfolders and files. A run's folder is left out, since its plots are images too."""
    try:
        with os.scandir(folder) as found:
            entries = sorted((entry for entry in found if entry.name[0] != "."), key=lambda entry: entry.name)
        folders = [Path(entry) for entry in entries if entry.is_dir() and entry.name not in _SYSTEM_FOLDERS]
        files = [entry.path for entry in entries if not entry.is_dir()]
        return [inner for inner in folders if not os.path.lexists(inner / STATE)], files
    except OSError as error:
        raise InputError(f"{folder}: cannot be read ({error.strerror}). Check the path.") from None
