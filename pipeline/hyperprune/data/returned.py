"""Making sense of what a user's data function returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from hyperprune.data.npz import array_role
from hyperprune.datasets.splits import SPLIT_NAMES
from hyperprune.errors import InputError

_ORDERS = {1: ("train",), 2: ("train", "test"), 3: ("train", "val", "test")}
_FORMS = (
    'Return {"train": ..., "test": ...}, (train, test) or (train, val, test), where each is a dataset of '
    "(image, label) or a pair (images, labels)."
)


@dataclass
class Pairs:
    """Images and labels side by side, as a dataset."""

    images: Any
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.images[index], self.labels[index]


def datasets_of(returned: Any, place: str, labelled: bool = True) -> dict[str, Any]:
    """Each split as something with a length, whose items are examples."""
    named = isinstance(returned, Mapping)
    splits = _by_name(returned, place, labelled) if named else _by_position(returned, place, labelled)
    if splits.get("train") is None:
        raise InputError(f"{place}: returned no training split. {_FORMS}")
    return {name: _dataset(part, f"{place}: {name}") for name, part in splits.items() if part is not None}


def class_names(dataset: Any) -> list[str] | None:
    """The names that torchvision's datasets carry, unless the labels are changed on the way."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None) is not None:
        return None
    return [str(name) for name in names]


def _by_name(returned: Mapping[Any, Any], place: str, labelled: bool) -> dict[str, Any]:
    found: dict[str, dict[str, Any]] = {}
    for key, value in returned.items():
        split, role = array_role(str(key)) or (SPLIT_NAMES.get(str(key).lower()), "both")
        if split is None:
            raise InputError(f"{place}: returned the key {key!r}, which is no split. {_FORMS}")
        own = found.setdefault(split, {})
        if role in own or (own and "both" in (role, *own)):
            raise InputError(f"{place}: returned two {split} splits. Keep one.")
        own[role] = value
    for split, own in found.items():
        if own.keys() == {"x"} and not labelled:
            own["both"] = own["x"]
        elif "both" not in own and len(own) < 2:
            raise InputError(f"{place}: returned only one of x_{split} and y_{split}. Return both.")
    return {split: own["both"] if "both" in own else (own["x"], own["y"]) for split, own in found.items()}


def _by_position(returned: Any, place: str, labelled: bool) -> dict[str, Any]:
    if not labelled and isinstance(returned, tuple) and len(returned) in _ORDERS and _are_alike(*returned):
        return dict(zip(_ORDERS[len(returned)], returned, strict=True))
    if (
        not isinstance(returned, tuple | list)
        or _is_pair(returned)
        or (returned and _is_example(returned[0]))
        or (len(returned) > 6 and _is_pair(returned[0]))  # examples whose label is a row
    ):
        return {"train": returned}
    parts = list(returned)
    if len(parts) in (4, 6) and _are_labels(parts[-1]):
        half = len(parts) // 2  # x, y, x, y as Keras has them, or x, x, y, y as scikit-learn does
        keras = _are_labels(parts[1]) and not _are_alike(*parts[:2])
        images, labels = (parts[::2], parts[1::2]) if keras else (parts[:half], parts[half:])
        parts = list(zip(images, labels, strict=True))
    if len(parts) not in _ORDERS:
        raise InputError(f"{place}: returned {len(parts)} things. {_FORMS}")
    return dict(zip(_ORDERS[len(parts)], parts, strict=True))


def _dataset(part: Any, place: str) -> Any:
    if isinstance(part, DataLoader):
        indices = getattr(part.sampler, "indices", None)  # SubsetRandomSampler is a common way to split
        part = part.dataset if indices is None else Subset(part.dataset, indices)
    if _is_pair(part):
        images, labels = part[0], np.asarray(part[1])
        if len(images) != len(labels):
            raise InputError(
                f"{place}: has {len(labels)} labels for {len(images)} images. Give one for each."
            )
        part = Pairs(images.to_numpy() if hasattr(images, "iloc") else images, labels)
    indexed = hasattr(part, "__len__") and hasattr(part, "__getitem__")
    if not indexed or isinstance(part, IterableDataset | str | Mapping):
        raise InputError(f"{place}: is a {type(part).__name__}, not a dataset with len() and [i]. {_FORMS}")
    if not len(part):
        raise InputError(f"{place}: is empty. Give it images, or leave the split out.")
    return part


def _are_alike(*parts: Any) -> bool:
    """Whether they are arrays whose rows have one shape, as the inputs of several splits are."""
    shapes = {tuple(getattr(part, "shape", ())[1:]) for part in parts}
    return len(shapes) == 1 and () not in shapes


def _is_pair(part: Any) -> bool:
    return isinstance(part, tuple | list) and len(part) == 2 and _are_labels(part[1])


def _are_labels(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return bool(values) and (_is_label(values[0]) or (len(values) > 3 and _is_row(values[0])))
    return isinstance(values, range) or getattr(values, "ndim", None) in (1, 2)


def _is_label(value: Any) -> bool:
    return isinstance(value, Number | str) or getattr(value, "ndim", None) == 0


def _is_row(value: Any) -> bool:
    """Of several labels."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(x, Number) for x in value)


def _is_example(item: Any) -> bool:
    return isinstance(item, Mapping) or (
        isinstance(item, tuple | list) and len(item) > 1 and _is_label(item[1])
    )
