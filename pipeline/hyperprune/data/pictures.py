"""Sources whose examples are image files: class folders and tables."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from hyperprune.config.listing import Listing
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.images import BrokenImageError, fitted, opened, size_of
from hyperprune.data.info import Shape
from hyperprune.errors import InputError, some

T = TypeVar("T")
_AT_ONCE = 256
_MOST_NAMED = 1000
log = logging.getLogger("hyperprune")


def read_listing(listing: Listing, place: str, numbers: bool) -> Collection:
    """With `numbers`, labels that are all digits are class numbers. Otherwise they sort as names."""
    for notice in listing.notices:
        log.warning("%s", notice)
    if listing.reading:
        log.info("%s", listing.reading)
    entries = [entry for split in listing.splits.values() for entry in split]
    numbers = numbers and all(label.isdecimal() for _, label in entries)
    everything = [path for path, _ in entries]

    def read(paths: list[str], indices: np.ndarray, stored: Shape) -> np.ndarray:
        try:
            return np.stack(list(_each(partial(_pixels, stored=stored), [paths[index] for index in indices])))
        except BrokenImageError as error:
            _refuse(place, everything, error)

    splits = {}
    for name, split in listing.splits.items():
        paths = [path for path, _ in split]
        labels = np.array([int(label) if numbers else label for _, label in split])
        try:
            sizes = np.array(list(_shown(_each(_size, paths), len(paths), f"listing {name}")))
        except BrokenImageError as error:
            _refuse(place, everything, error)
        clients = np.array([listing.clients[path] for path in paths]) if listing.clients else None
        splits[name] = Examples(place, labels, sizes, partial(read, paths), clients, paths)
    return Collection(splits, arrays=False, labelled=listing.labelled)


def _size(path: str) -> Shape:
    with opened(path) as image:
        return size_of(image)


def _pixels(path: str, stored: Shape) -> np.ndarray:
    with opened(path) as image:
        return fitted(image, stored)


def _problem(path: str) -> str | None:
    try:
        _pixels(path, (8, 8, 3))
    except BrokenImageError as error:
        return error.summary
    return None


def _refuse(place: str, paths: list[str], first: BrokenImageError) -> NoReturn:
    """One image is broken, so try them all, and the user can mend them in one go."""
    problems = list(filter(None, _shown(_each(_problem, paths), len(paths), "checking"))) or [first.summary]
    raise InputError(
        f"{place}: {len(problems):,} of {len(paths):,} images cannot be used:\n"
        f"{some(problems, _MOST_NAMED)}\nReplace or remove them."
    ) from None


def _each(function: Callable[[str], T], paths: Sequence[str]) -> Iterator[T]:
    """`map`, on the job's threads. Pillow lets go of the interpreter while it decodes."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(paths), _AT_ONCE):
            yield from pool.map(function, paths[start : start + _AT_ONCE])


def _shown(items: Iterator[T], total: int, doing: str) -> Iterator[T]:
    return iter(tqdm(items, total=total, desc=doing, unit="image", leave=False, disable=None))
