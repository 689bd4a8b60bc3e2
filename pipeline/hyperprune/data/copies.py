"""Images that a source holds twice: in two of its splits, or under two labels."""

from dataclasses import replace

import numpy as np

from hyperprune.data.examples import ArrayRows, Collection, Examples
from hyperprune.data.reading import WORDS
from hyperprune.data.splits import Labels, Part
from hyperprune.errors import InputError, some

_NAMED = 3
_SAMPLED, _MOST_FEATURES = 2000, 4096
_CHANCE = 0.01  # the twins that a row has by chance alone, from which repeats are no sign of copying


def told_apart(source: Collection, copies: bool | None) -> Collection:
    """`source` with a digest of its own for each example, if equal ones are no `copies` of each other."""
    if (array := source.splits["train"].array) is None:
        if copies is False:
            raise InputError("data.copies: is for arrays as they are, and these are pictures. Remove it.")
        return source
    digests = np.concatenate([split.digests for split in source.splits.values()])
    repeats = len(digests) - len(np.unique(digests))
    if copies or not repeats or (copies is None and not _repeat_by_chance(array.rows)):
        return source
    why = ", as rows with so few values repeat by chance" * (copies is None)
    source.reading.append(f"{repeats:,} examples equal another, and each counts{why} (data.copies).")
    splits = {name: replace(split, looks=split.looks.copy()) for name, split in source.splits.items()}
    for name, split in splits.items():
        random = np.random.default_rng([*name.encode()])
        split.digests[:] = random.integers(2**64, size=len(split.looks), dtype=np.uint64)
    return replace(source, splits=splits)


def _repeat_by_chance(rows: ArrayRows) -> bool:
    """Whether they are feature rows that would, even if their columns were independent."""
    if len(rows.shape) != 2 or rows.shape[0] < 2 or rows.shape[1] > _MOST_FEATURES:
        return False
    sample = rows[np.unique(np.linspace(0, rows.shape[0] - 1, _SAMPLED, dtype=np.int64))]
    counts = (np.unique(column, return_counts=True)[1] for column in sample.T)
    alike = [(each * (each - 1)).sum() / (len(sample) * (len(sample) - 1)) for each in counts]
    return bool(rows.shape[0] * np.prod(alike) >= _CHANCE)


def usable(source: Collection, labels: Labels, classes: list[str]) -> dict[str, Part]:
    """The source's splits, less the copies of images that are scored later, and those with two labels.

    A test split stays whole, so that its scores compare with other people's.
    """
    splits = source.splits
    kept = {name: np.ones(len(split.labels), bool) for name, split in splits.items()}
    for name, later in (("val", "test"), ("train", "test"), ("train", "val")):
        if name not in kept or later not in kept:
            continue
        scored = splits[later].digests[kept[later]]
        copies = kept[name] & np.isin(splits[name].digests, scored)
        if not copies.any():
            continue
        pairs = _pairs(splits[name], np.flatnonzero(copies), splits[later])
        if name == "val" and 2 * copies.sum() > len(copies):
            del kept[name]
            source.reading.append(f"The validation split repeats the test split, so is not used:\n{pairs}")
            continue
        if name == "train" and 2 * (seen := np.isin(scored, splits[name].digests).sum()) > len(scored):
            raise InputError(
                f"data.source: {seen:,} of the {len(scored):,} {WORDS[later]} images are training images "
                f"too, so cannot be scored as unseen:\n{pairs}\n"
                f"Give that split other images, or remove it to have one held out.{_or_kept(source)}"
            )
        kept[name] &= ~copies
        source.reading.append(
            f"Left out of {WORDS[name]}, as copies of {WORDS[later]} images ({copies.sum():,}):\n{pairs}"
        )
    kept["train"] &= ~_contradictory(source, labels["train"], kept["train"], classes)
    if len(lost := np.setdiff1d(labels["train"], labels["train"][kept["train"]])):
        raise InputError(
            "data.source: every training image of these classes is also in another split or class:\n"
            f"{some(repr(classes[label]) for label in lost)}\nAdd images of them, or remove the copies."
            + _or_kept(source)
        )
    return {name: Part(name, np.flatnonzero(mask)) for name, mask in kept.items()}


def unseen(source: Collection, parts: dict[str, list[Part]]) -> dict[str, list[Part]]:
    """The clients' splits, less any image that another client has in a later split."""
    scored, result = np.empty(0, np.uint64), {}
    for name in ("test", "val", "train"):
        digests = [source.splits[origin].digests[indices] for origin, indices in parts[name]]
        repeated = np.isin(together := np.concatenate(digests), scored)
        masks = np.split(repeated, np.cumsum([len(own) for own in digests])[:-1])
        result[name] = [
            Part(origin, rows[~mask]) for (origin, rows), mask in zip(parts[name], masks, strict=True)
        ]
        scored = np.concatenate([scored, together])
        if repeated.any():
            source.reading.append(
                f"Left out of {WORDS[name]}, as images that other clients hold out: {repeated.sum():,}."
            )
    return {name: result[name] for name in parts}


def _contradictory(
    source: Collection, labels: np.ndarray, among: np.ndarray, classes: list[str]
) -> np.ndarray:
    """A mask of the training images that have two labels. No class may be mostly those."""
    train = source.splits["train"]
    rows = np.flatnonzero(among)
    rows = rows[np.lexsort((labels[rows], train.digests[rows]))]
    ones, others = rows[:-1], rows[1:]
    clash = (train.digests[ones] == train.digests[others]) & (labels[ones] != labels[others])
    mask = among & np.isin(train.digests, train.digests[ones[clash]])
    if not mask.any():
        return mask
    pairs = some(
        (
            f"{train.where(one)} ({classes[labels[one]]}) = {train.where(other)} ({classes[labels[other]]})"
            for one, other in zip(ones[clash].tolist(), others[clash].tolist(), strict=True)
        ),
        _NAMED,
    )
    if (2 * np.bincount(labels, mask) > np.bincount(labels)).any():
        raise InputError(
            f"data.source: {mask.sum():,} images, among them most of a class, are in two classes:\n{pairs}\n"
            f"Give each image one class.{_or_kept(source)}"
        )
    source.reading.append(f"Left out, as images in two classes ({mask.sum():,}):\n{pairs}")
    return mask


def _or_kept(source: Collection) -> str:
    return " If equal examples are separate measurements, set data.copies=false." * source.as_is


def _pairs(split: Examples, rows: np.ndarray, other: Examples) -> str:
    twins = [int(np.argmax(other.digests == split.digests[row])) for row in rows[:_NAMED]]
    named = [
        f"{split.where(row)} = {other.where(twin)}" for row, twin in zip(rows.tolist(), twins, strict=False)
    ]
    return some(named + [""] * (len(rows) - len(named)), _NAMED)
