"""Telling the split of a folder, list or label file from the names on the way to it."""

import re
from collections.abc import Iterable
from pathlib import Path

from hyperprune.datasets.splits import is_plain, splits_of
from hyperprune.errors import InputError, suggest

Place = tuple[str, ...]  # the names that lead to it from the set's folder, without a suffix
_ORDERS = {1: ("train",), 2: ("train", "test"), 3: ("train", "val", "test")}
_TRAINVAL = re.compile(r"train[\W_]*val", re.IGNORECASE)
_ASK = "Name the splits, as data.split_folders=[TRAIN,TEST] or [TRAIN,VAL,TEST], or [] to draw them anew."


def place_of(folder: str | Path, root: Path) -> Place:
    return Path(folder).relative_to(root).parts if Path(folder).is_relative_to(root) else (Path(folder).name,)


def is_trainval(name: str) -> bool:
    return bool(_TRAINVAL.search(name))


def names_split(name: str) -> bool:
    return bool(splits_of([name])) or is_trainval(name)


def split_places(
    given: Iterable[Place], named: list[str] | None, root: Path, notices: list[str]
) -> dict[Place, str]:
    """The split of each place that is used. `named` is `data.split_folders`."""
    places = sorted(set(given))
    if named:
        return _as_named(places, [name.rstrip("/") for name in named], root)
    telling = {place: _telling(place) for place in places}
    names = set(filter(None, telling.values()))
    if named is not None or not names or len(set(telling.values())) == 1:
        return dict.fromkeys(places, "train")
    words = splits_of(name for name in sorted(names) if not is_trainval(name))
    if "train" not in words.values():
        words |= dict.fromkeys(filter(is_trainval, sorted(names)), "train")
    if "train" not in words.values():
        raise InputError(f"{root}: cannot tell which of {_listed(places)} is for training. {_ASK}")
    plainly = {split for name, split in words.items() if is_plain(name)}
    words = {name: split for name, split in words.items() if is_plain(name) or split not in plainly}
    for name, split in words.items():
        rivals = [other for other in words if words[other] == split and other.lower() != name.lower()]
        if rivals:
            raise InputError(f"{root}: has both {name} and {rivals[0]}. {_ASK}")
    splits = {place: words[name] for place, name in telling.items() if name in words}
    if others := [place for place in places if place not in splits and not is_trainval(telling[place])]:
        notices.append(f"{root}: these are no split, so are left out: {_listed(others)}.")
    return splits


def said(splits: dict[Place, str], suffix: str) -> str:
    """For the log."""
    parts = [
        f"{split} is {_listed(own, suffix)}"
        for split in _ORDERS[3]
        if (own := [place for place in splits if splits[place] == split])
    ]
    return "; ".join(parts)


def _telling(place: Place) -> str:
    """The name that gives the split: train in train/test_tubes/, and also in training_data/train/."""
    names = [name for name in place if names_split(name)]
    plain = [name for name in names if is_plain(name) or name.lower() == "trainval"]
    return (plain or names or [""])[-1]


def _as_named(places: list[Place], named: list[str], root: Path) -> dict[Place, str]:
    if len(named) > 3 or len(set(named)) < len(named):
        raise InputError(f"data.split_folders: {named} is not up to three different names. {_ASK}")
    splits: dict[Place, str] = {}
    for split, name in zip(_ORDERS[len(named)], named, strict=True):
        own = [place for place in places if f"/{name}/" in f"/{'/'.join(place)}/"]
        own = own or [place for place in places if place and place[-1].endswith(f"_{name}")]
        if not own:
            known = {part for place in places for part in place}
            fix = suggest(name, known) if known else "Remove it."
            raise InputError(f"data.split_folders: {root} has no folder, list or file {name!r}. {fix}")
        if any(place in splits for place in own):
            raise InputError(f"data.split_folders: {name!r} overlaps another of {named}. {_ASK}")
        splits |= dict.fromkeys(own, split)
    return splits


def _listed(places: list[Place], suffix: str = "") -> str:
    names = [("/".join(place) or ".") + suffix for place in places]
    return ", ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)
