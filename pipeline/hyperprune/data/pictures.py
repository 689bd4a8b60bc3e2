"""Sources whose examples are image files: class folders and tables."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from hyperprune.data.decoding import BrokenImageError, LargeImageError, decoded, opened, size_of, undeclared
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.images import fitted
from hyperprune.data.info import Shape
from hyperprune.data.looks import Look, gathered, look
from hyperprune.data.tones import Tones
from hyperprune.datasets.listing import Listing
from hyperprune.errors import InputError, some

T = TypeVar("T")
_AT_ONCE = 256
_MOST_NAMED = 1000
log = logging.getLogger("hyperprune")


def read_listing(listing: Listing, place: str, numbers: bool) -> Collection:
    """With `numbers`, labels that are all digits are class numbers. Otherwise they sort as names."""
    for notice in listing.notices:
        log.warning("%s", notice)
    entries = [entry for split in listing.splits.values() for entry in split]
    numbers = numbers and all(label.isdecimal() for _, label in entries)
    everything = [path for path, _ in entries]

    def read(paths: list[str], indices: np.ndarray, stored: Shape, tones: Tones) -> np.ndarray:
        pixels = partial(_pixels, stored=stored, tones=tones)
        return np.stack(list(_each(pixels, [paths[index] for index in indices])))

    files = {name: [path for path, _ in split] for name, split in listing.splits.items()}
    try:  # all headers come first, so that an image over the limit is refused at once
        sizes = {name: np.array(list(_each(_size, paths))) for name, paths in files.items()}
        looks = {
            name: gathered(_shown(_each(_look, paths), len(paths), f"reading {name}"))
            for name, paths in files.items()
        }
    except LargeImageError:
        raise
    except BrokenImageError as error:
        _refuse(place, everything, error)
    splits = {}
    for name, paths in files.items():
        labels = np.array([int(label) if numbers else label for _, label in listing.splits[name]])
        clients = np.array([listing.clients[path] for path in paths]) if listing.clients else None
        splits[name] = Examples(place, labels, sizes[name], looks[name], partial(read, paths), clients, paths)
    reading = [listing.reading] if listing.reading else []
    return Collection(splits, arrays=False, labelled=listing.labelled, reading=reading)


def _size(path: str) -> Shape:
    with opened(path) as image:
        return size_of(image)


def _look(path: str) -> Look:
    with opened(path) as image:
        return look(decoded(image), undeclared(image))


def _pixels(path: str, stored: Shape, tones: Tones) -> np.ndarray:
    with opened(path) as image:
        return fitted(image, stored, tones)


def _problem(path: str) -> str | None:
    try:
        _pixels(path, (8, 8, 3), Tones())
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
