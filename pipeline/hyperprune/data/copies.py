"""Images that a source holds twice: in two of its splits, or under two labels."""

import numpy as np

from hyperprune.data.examples import Collection, Examples
from hyperprune.data.reading import WORDS
from hyperprune.data.splits import Labels, Part
from hyperprune.errors import InputError, some

_NAMED = 3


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
                "Give that split other images, or remove it to have one held out."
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
            "Give each image one class."
        )
    source.reading.append(f"Left out, as images in two classes ({mask.sum():,}):\n{pairs}")
    return mask


def _pairs(split: Examples, rows: np.ndarray, other: Examples) -> str:
    twins = [int(np.argmax(other.digests == split.digests[row])) for row in rows[:_NAMED]]
    named = [
        f"{split.where(row)} = {other.where(twin)}" for row, twin in zip(rows.tolist(), twins, strict=False)
    ]
    return some(named + [""] * (len(rows) - len(named)), _NAMED)
