"""Pairing pictures with their masks: `[CLIENT/][SPLIT/]images/` beside `masks/`, with equal stems."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hyperprune.config.data import Columns
from hyperprune.config.federated import PartitionConfig
from hyperprune.datasets.entries import Entries, Paths
from hyperprune.datasets.folders import contents, is_image, walk
from hyperprune.datasets.legend import CLASSES, Legend, read_legend
from hyperprune.datasets.listing import Listing, check_clients, check_count, list_unlabelled
from hyperprune.datasets.splits import is_plain, splits_of
from hyperprune.errors import InputError, some

_IMAGES = ("images", "image", "imgs", "img", "img_dir")
_MASKS = ("masks", "mask", "labels", "annotations", "ann_dir")  # the first that is there counts
_ENDING = re.compile(r"[_.-](mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_ORDERS = {1: ("train",), 2: ("train", "test"), 3: ("train", "val", "test")}
_DEPTH = 2  # folders above images/: a client's and a split's
_ASK = "Name the splits, as data.split_folders=[TRAIN,TEST] or [TRAIN,VAL,TEST] or [TRAIN], or [] for none."


@dataclass
class MaskListing(Listing):
    masks: dict[str, Paths] = field(default_factory=dict)  # by split, one for each picture
    legend: Legend | None = None


class _Place(NamedTuple):
    """A folder of pictures, and that of their masks."""

    images: Path
    masks: Path
    split: str | None
    client: str | None


def list_masks(root: Path, columns: Columns, partition: PartitionConfig | None) -> MaskListing:
    if not (root.is_dir() and _holds_pictures(root, _DEPTH)):
        raise InputError(
            f"data.source: {root} has no images/ beside masks/, which task=segmentation reads. Name a folder "
            "that has [SPLIT/]images/NAME.jpg and [SPLIT/]masks/NAME.png."
        )
    listing = MaskListing()
    places = list(_places(root, None, None, columns.folders, listing.notices))
    if columns.folders and not any(place.split for place in places):
        raise InputError(f"data.split_folders: {root} has no folder {columns.folders[0]!r}. Check the name.")
    own = bool(partition and partition.partition in (None, "own"))
    if partition and partition.partition == "own" and not any(place.client for place in places):
        places = [inner for place in places for inner in _clients_inside(place, root)]
    sites = {place.client for place in places} - {None}
    if own and sites and (bare := [place.images for place in places if not place.client]):
        raise InputError(f"{bare[0]}: is in no client's folder, as the other pictures are. Move it into one.")
    _fill(listing, places, own and bool(sites), root)
    if partition and listing.clients:
        check_clients(listing, partition, root)
    _add_legend(listing, root, places)
    shown = [f"{p.images.relative_to(root)}/ with {p.masks.relative_to(root)}/" for p in places]
    said = [f"{place.split or 'train'} is {text}" for place, text in zip(places, shown, strict=True)]
    listing.reading = f"{root}: {'; '.join(said[:6] + ['...'] * bool(said[6:]))}."
    if len(sites) > 1:
        fate = "are the clients" if own else "are pooled and dealt anew" if partition else "are pooled"
        listing.reading += f" The {len(sites):,} folders of pictures {fate}."
    return listing


def _named(folders: list[Path], names: tuple[str, ...]) -> Path | None:
    found = {folder.name.lower(): folder for folder in folders}
    return next((found[name] for name in names if name in found), None)


def _holds_pictures(folder: Path, depth: int) -> bool:
    inner = contents(folder)[0]
    return bool(_named(inner, _IMAGES)) or (depth > 0 and any(_holds_pictures(f, depth - 1) for f in inner))


def _places(
    folder: Path, split: str | None, client: str | None, named: list[str] | None, notices: list[str]
) -> Iterator[_Place]:
    inner, depth = contents(folder)[0], _DEPTH - bool(split) - bool(client)
    images, masks = _named(inner, _IMAGES), _named(inner, _MASKS)
    below = [f for f in inner if depth and f not in (images, masks) and _holds_pictures(f, depth - 1)]
    if images and below and not (named and {name.rstrip("/") for name in named} <= {f.name for f in below}):
        if masks and any(_named(contents(each)[0], _MASKS) for each in below):
            raise InputError(
                f"{folder}: has pictures and masks of its own, and so has {below[0].name}/ inside it. "
                f"Move its own into a folder such as train/, or set data.split_folders to those inside."
            )
        if masks:
            notices.append(f"{folder}: these folders have no masks, so are left out: {_listed(below)}")
    elif below:
        images = None
    if images and not masks:
        leave = ", or leave this split out with data.split_folders" * bool(split)
        raise InputError(f"{folder}: has {images.name}/ and no masks/. Add the masks{leave}.")
    if images and masks:
        yield from _within(_Place(images, masks, split, client), named, notices)
        return
    splits = {} if split else _splits(folder, below, named, notices)
    for other in (each for each in inner if each not in below and _has_images(each)):
        if named is None and splits and is_plain(other.name):
            raise InputError(f"{other}: has no images/ beside masks/, as {splits['train']} has. Add those.")
        notices.append(f"{other}: has no images/ beside masks/, so is left out.")
    for name, each in splits.items():
        yield from _places(each, name, client, named, notices)
    for each in () if splits else below:
        wraps = len(below) == 1 and not (split or client) and not _named(contents(each)[0], _IMAGES)
        yield from _places(each, split, None if wraps else client or _name_of(each), named, notices)


def _within(place: _Place, named: list[str] | None, notices: list[str]) -> Iterator[_Place]:
    """`images/` may hold the splits, or clients that do. Other subfolders only sort the pictures."""
    images, masks, split, client = place
    folders, files = contents(images)
    folders, loose = [*filter(_has_images, folders)], [*filter(is_image, files)]
    splits = {} if split else _splits(images, folders, named, notices)
    deeper = not (split or splits or client or named == []) and any(
        inner.name in named if named else is_plain(inner.name)
        for each in folders
        for inner in contents(each)[0]
    )
    if loose and (deeper or (splits and named is None)):
        raise InputError(f"{loose[0]}: lies beside the splits, and in none. Move it into one.")
    for name, each in splits.items():
        # The masks of all splits may lie together.
        own = _named(contents(masks)[0], (each.name.lower(),)) or _same_split(masks, name) or masks
        yield _Place(each, own, name, client)
    for each in folders if deeper else ():
        if not (masks / each.name).is_dir():
            raise InputError(f"{masks}: has no {each.name}/, as {images} has. Arrange both alike.")
        yield from _within(_Place(each, masks / each.name, None, _name_of(each)), named, notices)
    if not (splits or deeper):
        yield place


def _has_images(folder: Path) -> bool:
    return any(map(is_image, walk(folder)))


def _name_of(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)


def _same_split(parent: Path, split: str) -> Path | None:
    words = splits_of(folder.name for folder in contents(parent)[0])
    names = [name for name, own in words.items() if own == split]
    return parent / names[0] if len(names) == 1 else None


def _splits(
    parent: Path, folders: list[Path], named: list[str] | None, notices: list[str]
) -> dict[str, Path]:
    """The splits among `folders`, or nothing if these are something else."""
    known = {folder.name: folder for folder in folders}
    if named is not None:
        names = [name.rstrip("/") for name in named]
        if len(names) > 3 or len(set(names)) < len(names):
            raise InputError(f"data.split_folders: {named} is not up to three different folders. {_ASK}")
        if not known.keys() & set(names):
            return {}
        if absent := [name for name in names if name not in known]:
            raise InputError(
                f"data.split_folders: {parent} has no folder {absent[0]!r} with pictures. "
                f"It has {_listed(folders)}."
            )
        if others := [folder for folder in folders if folder.name not in names]:
            notices.append(f"{parent}: these are no split, so are left out: {_listed(others)}")
        return {split: known[name] for split, name in zip(_ORDERS[len(names)], names, strict=True)}
    words = splits_of(known)
    if "train" not in words.values():
        if plain := [*filter(is_plain, words)]:
            raise InputError(f"{parent}: has {plain[0]}/ but no train/. {_ASK}")
        return {}
    splits = {split: known[name] for name, split in reversed(words.items())}
    if others := [folder for folder in folders if folder not in splits.values()]:
        raise InputError(
            f"{parent}: cannot tell what {_listed(others)} is, beside {_listed([*splits.values()])}. {_ASK}"
        )
    return {split: splits[split] for split in _ORDERS[3] if split in splits}


def _clients_inside(place: _Place, root: Path) -> list[_Place]:
    """Of `images/CLIENT/` beside `masks/CLIENT/`."""
    folders, files = contents(place.images)
    if not folders or any(map(is_image, files)):
        raise InputError(
            f"federated.partition: is own, and {root} names no clients. Give a folder for each client "
            "(site1/images/ beside site1/masks/), or use iid, dirichlet or shards."
        )
    return [_Place(each, place.masks / each.name, place.split, _name_of(each)) for each in folders]


def _fill(listing: MaskListing, places: list[_Place], own_clients: bool, root: Path) -> None:
    missing, offered, used = [], dict[str, None](), set[str]()
    for place in places:
        pictures = list_unlabelled(place.images, "data.source")
        listing.notices += pictures.notices
        masks = [*filter(is_image, walk(place.masks))] if place.masks.is_dir() else []
        offered |= dict.fromkeys(masks)
        split = place.split or "train"
        for picture, mask in _paired(list(pictures.splits["train"].paths), masks, place):
            if mask is None:
                missing.append(picture)
                continue
            if mask in used:
                raise InputError(f"{mask}: would be the mask of two pictures, such as {picture}. Rename one.")
            used.add(mask)
            listing.splits.setdefault(split, Entries()).append(picture, "")
            listing.masks.setdefault(split, Paths()).append(mask)
            if own_clients:
                listing.clients[picture] = str(place.client)
        check_count(len(used), root)
    orphans = [mask for mask in offered if mask not in used]
    if missing:
        spare = f" These masks have no picture:\n{some(orphans, 3)}" * bool(orphans)
        raise InputError(
            f"{root}: {len(missing):,} of {len(missing) + len(used):,} pictures have no mask:\n"
            f"{some(missing)}\nGive each a mask with its stem, as NAME.png for NAME.jpg, or remove it.{spare}"
        )
    if orphans:
        listing.notices.append(f"{len(orphans):,} masks have no picture, so are left out:\n{some(orphans)}")
    listing.sidecars = Paths(mask for split in sorted(listing.masks) for mask in listing.masks[split])


def _paired(pictures: list[str], masks: list[str], place: _Place) -> Iterator[tuple[str, str | None]]:
    """By their paths without the suffix. Where only one of the folders has subfolders, by their stems."""
    own, theirs = _stems(pictures, place.images), _stems(masks, place.masks)
    if not any(os.sep in stem for stem in own) or not any(os.sep in stem for stem in theirs):
        own, theirs = ([stem.rpartition(os.sep)[2] for stem in each] for each in (own, theirs))
    if set(own).isdisjoint(theirs):  # NAME_mask.png, or NAME.jpg.png
        theirs = [_ENDING.sub("", stem.rpartition(".")[0] if is_image(stem) else stem) for stem in theirs]
    wanted = set(own)
    for files, stems, kind in ((pictures, own, "pictures"), (masks, theirs, "masks")):
        named = defaultdict(list)
        for file, stem in zip(files, stems, strict=True):
            named[stem].append(file)
        if twins := [" and ".join(each) for stem, each in named.items() if each[1:] and stem in wanted]:
            raise InputError(
                f"These {kind} have the same stem, so it is unclear which belong together:\n{some(twins)}\n"
                "Remove or rename one of each."
            )
    return zip(pictures, map(dict(zip(theirs, masks, strict=True)).get, own), strict=True)


def _stems(files: list[str], folder: Path) -> list[str]:
    start = f"{folder}{os.sep}"
    return [unicodedata.normalize("NFC", file.removeprefix(start).rpartition(".")[0]) for file in files]


def _add_legend(listing: MaskListing, root: Path, places: list[_Place]) -> None:
    """It may lie in any folder down to the masks, and all that do must agree."""
    folders = {f for place in places for f in (place.masks, *place.masks.parents) if f.is_relative_to(root)}
    files = [
        Path(f) for each in sorted(folders) for f in contents(each)[1] if Path(f).name.lower() == CLASSES
    ]
    for file in files:
        legend = read_legend(file)
        if listing.legend and legend[1:] != listing.legend[1:]:
            raise InputError(
                f"{file}: differs from {listing.legend.path}. Number the classes alike in all masks, and "
                f"keep one {CLASSES}."
            )
        listing.legend = listing.legend or legend
        listing.sidecars.append(str(file))


def _listed(folders: list[Path]) -> str:
    return ", ".join(f"{folder.name}/" for folder in folders[:5]) + (", ..." if folders[5:] else "")
