"""Telling which names and folders stand for the training, validation and test splits."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from hyperprune.datasets.folders import contents
from hyperprune.errors import InputError, suggest

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = SPLIT_NAMES | {"validate": "val", "holdout": "test", "eval": "eval", "evaluation": "eval"}
_ORDERS = {1: ("train",), 2: ("train", "test"), 3: ("train", "val", "test")}
_YEAR = re.compile(r"(19|20)\d\d")
_ASK = (
    "Name the splits, as data.split_folders=[TRAIN,TEST] or [TRAIN,VAL,TEST] or [TRAIN], "
    "or set data.split_folders=[] if these folders are the classes."
)


def words_of(name: str) -> list[str]:
    """`seg_train`, `Train Images` and `trainSet2` each have the word `train`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_plain(name: str) -> bool:
    """Whether it is a split's word, and no more."""
    return name.lower() in _WORDS


def splits_of(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that has one split's word in it. `eval` is whichever the others leave."""
    found = {}
    for name in names:
        words = [re.sub(r"(set|data)$", "", word) for word in words_of(name)]
        if len(splits := {_WORDS[word] for word in words if word in _WORDS}) == 1:
            found[name] = splits.pop()
    free = [split for split in ("val", "test") if split not in found.values()]
    return {
        name: free[0] if split == "eval" else split
        for name, split in found.items()
        if split != "eval" or free
    }


def find_splits(
    root: Path, notices: list[str], is_class: Callable[[Path], bool], named: list[str] | None = None
) -> dict[str, Path]:
    """The folder of each split. Without split folders, `root` is the training split.

    `is_class` tells whether a folder has examples, if taken for a class. `named` is `data.split_folders`.
    """
    folders = [folder for folder in contents(root)[0] if is_class(folder)]
    splits = _by_name(root, folders, is_class) if named is None else _as_named(root, folders, named)
    if not splits and named is None:
        _check_not_splits(root, folders, is_class)
    if splits and (others := [folder for folder in folders if folder not in splits.values()]):
        notices.append(f"{root}: these are no split, so are left out: {_listed(others)}")
    return splits or {"train": root}


def said(root: Path, splits: dict[str, Path]) -> str:
    """How `root` was read, for the log."""
    if splits["train"] == root:
        return f"{root}: each folder is a class, and none is a split."
    parts = [f"{split} is {splits[split].name}/" for split in _ORDERS[3] if split in splits]
    return f"{root}: {', '.join(parts)}; each folder inside is a class."


def _as_named(root: Path, folders: list[Path], named: list[str]) -> dict[str, Path]:
    known, names = {folder.name: folder for folder in folders}, [name.rstrip("/") for name in named]
    if len(names) > 3 or len(set(names)) < len(names):
        raise InputError(f"data.split_folders: {named} is not up to three different folders. {_ASK}")
    for name in names:
        if name not in known:
            raise InputError(
                f"data.split_folders: {root} has no folder {name!r} with examples. {suggest(name, known)}"
            )
    return {split: known[name] for split, name in zip(_ORDERS.get(len(names), ()), names, strict=True)}


def _by_name(root: Path, folders: list[Path], is_class: Callable[[Path], bool]) -> dict[str, Path]:
    """Nothing if the names are those of classes: a `train` beside a `bus`, or a `test_tube`."""
    words = splits_of(folder.name for folder in folders)
    plain = {split for name, split in words.items() if is_plain(name)}
    # Beside test/, test_unlabelled/ is something else.
    claims = [f for f in folders if f.name in words and (is_plain(f.name) or words[f.name] not in plain)]
    others = [folder for folder in folders if folder not in claims]
    splits = {words[folder.name]: folder for folder in reversed(claims)}
    if "train" not in splits:
        for folder in claims:
            if is_plain(folder.name) and _classes(folder, is_class):
                raise InputError(f"{root}: has {folder.name}/ but no train/. {_ASK}")
        return {}
    train, classes = splits["train"], _classes(splits["train"], is_class)
    paired = len(splits) > 1 and (
        not others
        or plain >= splits.keys()
        or any(len(classes & _classes(folder, is_class)) > 1 for folder in claims if folder != train)
    )
    if not paired and (not classes or (len(folders) > 1 and "train" not in plain and len(classes) < 2)):
        return {}
    for folder in claims:
        if (first := splits[words[folder.name]]) != folder:
            raise InputError(f"{root}: has both {first.name}/ and {folder.name}/. {_ASK}")
    rivals = [f for f in others if (inner := _classes(f, is_class)) and (inner & classes or not paired)]
    if rivals := rivals or ([] if paired or "train" in plain else others):
        raise InputError(f"{root}: cannot tell what {_listed(rivals)} is, beside {_listed(claims)}. {_ASK}")
    return splits


def _check_not_splits(root: Path, folders: list[Path], is_class: Callable[[Path], bool]) -> None:
    """Where the same names recur one level down, those may be the classes. Years and dates are not."""
    inner = [one for folder in folders[:20] for one in contents(folder)[0] if not _YEAR.match(one.name)]
    uses = Counter(one.name for one in inner)
    recurring = list(
        {one.name: one for one in inner if 2 * uses[one.name] > max(len(folders[:20]), 2)}.values()
    )
    if len(recurring) < 2 or not any(map(is_class, recurring)):
        return
    found = f"{root}: {_listed(folders)} hold the same folders, {_listed(recurring)}"
    if "train" in splits_of(one.name for one in recurring).values():
        raise InputError(
            f"{found}, so the splits lie inside the classes. Arrange them as SPLIT/CLASS/, or list the files "
            "in a table. For clients, set federated.partition=own. To pool them, set data.split_folders=[]."
        )
    raise InputError(
        f"{found}, so either may be the classes. {_ASK} For clients, set federated.partition=own."
    )


def _classes(folder: Path, is_class: Callable[[Path], bool]) -> set[str]:
    return {inner.name for inner in contents(folder)[0] if is_class(inner)}


def _listed(folders: list[Path]) -> str:
    return ", ".join(f"{folder.name}/" for folder in folders[:5]) + (", ..." if folders[5:] else "")
