"""Checking labels, and numbering the classes."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hyperprune.data.examples import Collection
from hyperprune.errors import InputError, some

MAX_CLASSES = 100_000
_MISSING = re.compile(r"|-+|\?|(?i:nan|n/a|#n/a|<na>|null)")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
Check = Callable[[Any, str], np.ndarray]  # from a split's labels as given, and their place, to a task's own


def checked_labels(values: Any, place: str) -> np.ndarray:
    """One whole number or name for each example, from N, N×1 or one-hot N×K values."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(
            f"{place}: has shape {labels.shape}. Give one class for each image. "
            "For a row of 0 and 1 each, set task=multilabel, and for numbers to predict task=regression."
        )
    if labels.dtype.kind == "O":  # as a column of a data frame is, with None or NaN for what it lacks
        if gaps := [index for index, label in enumerate(labels) if label is None or str(label) == "<NA>"]:
            raise _no_class(place, gaps[0], labels[gaps[0]])
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "SU":
        return _checked_names(
            np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels, place
        )
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{place}: has labels of type {labels.dtype}. Give whole numbers or names.")
    numbers = labels.astype(np.float64)
    if len(bad := np.flatnonzero(~((numbers >= 0) & (numbers < 2**63) & (numbers == np.floor(numbers))))):
        raise _no_class(place, bad[0], labels[bad[0]])
    return labels.astype(np.int64)


def _checked_names(labels: np.ndarray, place: str) -> np.ndarray:
    labels = np.char.strip(labels)
    names, first = np.unique(labels, return_index=True)
    if gaps := [index for name, index in zip(names.tolist(), first, strict=True) if _MISSING.fullmatch(name)]:
        raise _no_class(place, min(gaps), repr(str(labels[min(gaps)])))
    if all(map(_NUMBER.fullmatch, names.tolist())) and ((numbers := labels.astype(np.float64)) % 1).any():
        _check_repeated(numbers, place)
    return labels


def _no_class(place: str, index: Any, label: Any) -> InputError:
    return InputError(
        f"{place}: label {index} is {label}, which is no class. "
        "Give whole numbers from 0, or names, and leave unlabelled images out."
        + " To predict numbers, set task=regression."
        * isinstance(label, np.floating)
    )


def _check_repeated(numbers: np.ndarray, place: str) -> None:
    """Many numbers that hardly recur, and that do not count from 0 or 1, are a quantity such as an age."""
    values = np.unique(numbers)
    counted = values[0] in (0, 1) and values[-1] < 2 * len(values) and not (values % 1).any()
    if len(values) > 10 and len(numbers) < 10 * len(values) and not counted:
        raise InputError(
            f"{place}: its {len(numbers):,} labels are {len(values):,} different numbers from "
            f"{values[0]:g} to {values[-1]:g}, which look like measurements, not classes. Group them into "
            "classes, or if each is one, give them as names. To predict them, set task=regression."
        )


def number_classes(source: Collection) -> tuple[list[str], dict[str, np.ndarray]]:
    """The classes' names, and each split's labels as indices into them."""
    labels = {name: split.labels for name, split in source.splits.items()}
    place = source.splits["train"].place
    if len({values.dtype.kind for values in labels.values()}) > 1:
        raise InputError(f"{place}: some splits have names as labels and some numbers. Use one kind in all.")
    distinct = {name: np.unique(own) for name, own in labels.items()}
    values, trained = np.unique(np.concatenate(list(distinct.values()))), distinct["train"]
    if len(trained) < 2 and source.labelled:
        raise InputError(f"{place}: has only the class {str(trained[0])!r}. Give at least two classes.")
    if len(values) > MAX_CLASSES:
        raise InputError(f"{place}: has {len(values):,} classes, over {MAX_CLASSES:,}. Check the labels.")
    if values.dtype.kind != "U":
        if source.classes and values[-1] < len(source.classes):
            return source.classes, labels
        if source.splits["train"].files is None:  # a table's column is chosen by its header
            _check_repeated(np.concatenate(list(labels.values())), place)
        # Indices with a few gaps are a sample of a larger set, on which the weights may have been trained.
        if values[0] == 0 and values[-1] < 2 * len(values):
            return [str(index) for index in range(values[-1] + 1)], labels
        source.reading.append(f"The labels are not 0 to {len(values) - 1}, so are numbered in rising order.")
    for name, split in source.splits.items():
        if len(unseen := np.setdiff1d(distinct[name], trained)):
            raise InputError(
                f"{split.place}: these classes of the {name} split have no training images:\n"
                f"{some(repr(str(value)) for value in unseen)}\nCorrect their names, or add images of them."
            )
    return [str(value) for value in values], {k: np.searchsorted(values, v) for k, v in labels.items()}
