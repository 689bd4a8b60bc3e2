"""Checking labels, and numbering the classes."""

import logging
from typing import Any

import numpy as np

from hyperprune.data.examples import Collection
from hyperprune.errors import InputError, some

MAX_CLASSES = 100_000
log = logging.getLogger("hyperprune")


def checked_labels(values: Any, place: str) -> np.ndarray:
    """One whole number or name for each example, from N, N×1 or one-hot N×K values."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(f"{place}: has shape {labels.shape}. Give one class for each image.")
    if labels.dtype.kind == "S":
        return np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind == "O" and all(isinstance(label, str) for label in labels):
        return labels.astype(str)
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{place}: has labels of type {labels.dtype}. Give whole numbers or names.")
    numbers = labels.astype(np.float64)
    if len(bad := np.flatnonzero(~((numbers >= 0) & (numbers < 2**63) & (numbers == np.floor(numbers))))):
        raise InputError(
            f"{place}: label {bad[0]} is {labels[bad[0]]}, which is no class. "
            "Give whole numbers from 0, or names, and leave unlabelled images out."
        )
    return labels.astype(np.int64)


def number_classes(source: Collection) -> tuple[list[str], dict[str, np.ndarray]]:
    """The classes' names, and each split's labels as indices into them."""
    labels = {name: split.labels for name, split in source.splits.items()}
    place = source.splits["train"].place
    if len({values.dtype.kind for values in labels.values()}) > 1:
        raise InputError(f"{place}: some splits have names as labels and some numbers. Use one kind in all.")
    values = np.unique(np.concatenate(list(labels.values())))
    trained = np.unique(labels["train"])
    if len(trained) < 2 and source.labelled:
        raise InputError(f"{place}: has only the class {str(trained[0])!r}. Give at least two classes.")
    if len(values) > MAX_CLASSES:
        raise InputError(f"{place}: has {len(values):,} classes, over {MAX_CLASSES:,}. Check the labels.")
    if values.dtype.kind != "U":
        if source.classes and values[-1] < len(source.classes):
            return source.classes, labels
        # Indices with a few gaps are a sample of a larger set, on which the weights may have been trained.
        if values[0] == 0 and values[-1] < 2 * len(values):
            if absent := sorted(set(range(values[-1] + 1)) - set(trained.tolist())):
                log.warning("%s: no training images of these classes:\n%s", place, some(map(str, absent)))
            return [str(index) for index in range(values[-1] + 1)], labels
        log.info("%s: the labels are not 0 to %d, so are numbered in rising order.", place, len(values) - 1)
    for name, split in source.splits.items():
        if len(unseen := np.setdiff1d(split.labels, trained)):
            raise InputError(
                f"{split.place}: these classes of the {name} split have no training images:\n"
                f"{some(repr(str(value)) for value in unseen)}\nCorrect their names, or add images of them."
            )
    return [str(value) for value in values], {k: np.searchsorted(values, v) for k, v in labels.items()}
