"""Sources whose examples are image files: class folders and tables."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from hyperprune.data.decoding import BrokenImageError, LargeImageError, decoded, opened, size_of, undeclared
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.images import drafted, scaled_down
from hyperprune.data.info import Shape
from hyperprune.data.looks import Look, gathered, look
from hyperprune.data.shared import shared
from hyperprune.data.tones import Tones
from hyperprune.datasets.listing import Listing
from hyperprune.errors import InputError, some

T = TypeVar("T")
_AT_ONCE = 256
_MOST_NAMED = 1000
log = logging.getLogger("hyperprune")


def read_listing(
    listing: Listing, place: str, numbers: bool, survey: Path, output: Path | None
) -> Collection:
    """With `numbers`, labels that are all digits are class numbers. Otherwise they sort as names.

    What a look at each picture tells is kept in the file `survey`, which the runs of an `output` share.
    """
    for notice in listing.notices:
        log.warning("%s", notice)
    entries = [entry for _, split in sorted(listing.splits.items()) for entry in split]
    numbers = numbers and all(label.isdecimal() for _, label in entries)
    everything = [Path(path) for path, _ in entries]

    def read(
        paths: list[str], indices: np.ndarray, depth: int, tones: Tones, side: int
    ) -> Iterator[np.ndarray]:
        pixels = partial(stored_picture, depth=depth, tones=tones, side=side)
        return _each(pixels, [paths[index] for index in indices])

    shared(output, everything, survey.name, [survey], lambda: _survey(place, [*map(str, everything)], survey))
    files = {name: [path for path, _ in split] for name, split in listing.splits.items()}
    names = sorted(files)
    with np.load(survey) as seen:
        ends = np.cumsum([len(files[name]) for name in names])[:-1]
        sizes, looks = (
            dict(zip(names, np.split(seen[key], ends), strict=True)) for key in ("sizes", "looks")
        )
    splits = {}
    for name, paths in files.items():
        labels = np.array([int(label) if numbers else label for _, label in listing.splits[name]])
        clients = np.array([listing.clients[path] for path in paths]) if listing.clients else None
        splits[name] = Examples(place, labels, sizes[name], looks[name], partial(read, paths), clients, paths)
    reading = [listing.reading] if listing.reading else []
    return Collection(splits, arrays=False, labelled=listing.labelled, files=everything, reading=reading)


def stored_picture(path: str | Path, depth: int, tones: Tones, side: int) -> np.ndarray:
    with opened(path) as image:
        return scaled_down(*drafted(image, side), depth, tones, side)


def surveyed(image: Image.Image) -> tuple[Shape, Look]:
    channels, values = size_of(image)[2], decoded(image)
    return (values.shape[0], values.shape[1], channels), look(values, undeclared(image))


def _survey(place: str, paths: list[str], survey: Path) -> None:
    def seen(function: Callable[[Image.Image], T], path: str) -> T:
        with opened(path) as image:
            return function(image)

    try:  # all headers come first, so that an image over the limit is refused at once
        list(_each(partial(seen, size_of), paths))
        found = list(_shown(_each(partial(seen, surveyed), paths), len(paths), "reading"))
    except LargeImageError:
        raise
    except BrokenImageError as error:
        _refuse(place, paths, error)
    np.savez(survey, sizes=[size for size, _ in found], looks=gathered(each for _, each in found))


def _problem(path: str) -> str | None:
    try:
        stored_picture(path, 3, Tones(), 8)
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
