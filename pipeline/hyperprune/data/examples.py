"""What every kind of source is read into."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hyperprune.data.info import Shape


@dataclass
class Examples:
    """One split, as the source gives it. Pixels are read later, a few images at a time."""

    place: str  # for messages
    labels: np.ndarray  # whole numbers or names
    sizes: np.ndarray  # each image's H, W and C
    read: Callable[[np.ndarray, Shape], np.ndarray]  # indices and an H×W×C → bytes of that shape
    clients: np.ndarray | None = None  # each image's client by name, where the data's own are used
    files: list[str] | None = None  # each image's path, for folders and tables


@dataclass
class Collection:
    splits: dict[str, Examples]  # "train", and perhaps "val" and "test"
    arrays: bool  # the images have one size, which is kept
    classes: list[str] | None = None  # the names of labels 0, 1, ..., where the source has them
    flip: bool | None = None  # whether a mirror image keeps its class, where that is known
    labelled: bool = True  # if not, there is only "train", of one class
