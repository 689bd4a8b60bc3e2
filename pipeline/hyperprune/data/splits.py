"""Fixing which examples are trained on, validated on and tested on."""

import logging
from typing import NamedTuple

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.errors import InputError

TEST_SHARE = 0.2
log = logging.getLogger("hyperprune")


class Part(NamedTuple):
    origin: str  # the source's split
    indices: np.ndarray


def make_splits(labels: dict[str, np.ndarray], config: DataConfig) -> dict[str, Part]:
    """The source's own splits, with those that it lacks held out of its training split."""
    parts = {name: Part(name, np.arange(len(values))) for name, values in labels.items()}
    train = parts["train"].indices
    for number, (name, share) in enumerate([("test", TEST_SHARE), ("val", config.validation)]):
        if name not in parts:
            count = max(round(share * len(train)), 1) if share else 0
            held = stratified(labels["train"][train], count, [config.split_seed, number], spare=True)
            if count and not held.any():
                fix = "Add images." if name == "test" else "Add images, or set data.validation=0."
                raise InputError(f"data.source: has too few images of each class for a {name} split. {fix}")
            parts[name], train = Part("train", train[held]), train[~held]
    if "test" not in labels:
        log.info("The data has no test split, so %d images are held out as one.", len(parts["test"].indices))
    if config.limit is not None and config.limit < len(train):
        train = train[stratified(labels["train"][train], config.limit, [config.split_seed, 2], spare=False)]
    return parts | {"train": Part("train", train)}


def stratified(labels: np.ndarray, count: int, seed: list[int], spare: bool) -> np.ndarray:
    """A mask of `count` random examples, with the classes in proportion.

    Each class's examples are spread evenly over [0, 1] in random order, and the lowest are taken. One of
    each class is never taken if `spare`, and is taken first otherwise, so that training sees every class.
    """
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    position = (np.arange(len(order)) - np.repeat(starts, sizes) + 0.5) / np.repeat(sizes, sizes)
    if spare:
        position[starts + sizes - 1] = np.inf
        count = min(count, len(labels) - len(sizes))
    else:
        position[starts] = 0
    mask = np.zeros(len(labels), bool)
    mask[order[np.argsort(position, kind="stable")[:count]]] = True
    return mask
