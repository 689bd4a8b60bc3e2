"""Sources whose examples are image files: class folders and tables."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from hyperprune.data.decoding import BrokenImageError, LargeImageError, decoded, opened, size_of, undeclared
from hyperprune.data.examples import Collection, Examples, Originals
from hyperprune.data.images import drafted, scaled_down
from hyperprune.data.info import Shape
from hyperprune.data.looks import FIELDS, Look, look
from hyperprune.data.originals import checksum, verified_picture
from hyperprune.data.shared import shared
from hyperprune.data.threads import in_order
from hyperprune.data.tones import Tones
from hyperprune.datasets.entries import Paths
from hyperprune.datasets.listing import Listing
from hyperprune.errors import InputError, some
from hyperprune.plan.contents import of_files

T = TypeVar("T")
_SURVEYED = np.dtype([("sizes", np.int64, 3), ("looks", FIELDS), ("checksums", np.uint64)])
_MOST_NAMED = 1000
_TIMED = 2000  # pictures, after which a long pass says how long it will take
log = logging.getLogger("hyperprune")


def read_listing(
    listing: Listing, place: str, numbers: bool, survey: Path, output: Path | None
) -> Collection:
    """With `numbers`, labels that are all digits are class numbers. Otherwise they sort as names.

    What a look at each picture tells is kept in the file `survey`, which the runs of an `output` share.
    """
    for notice in listing.notices:
        log.warning("%s", notice)
    numbers = numbers and all(all(map(str.isdecimal, split.labels)) for split in listing.splits.values())
    _have_survey(place, listing.paths(), survey, output)
    names = sorted(listing.splits)
    with np.load(survey) as seen:
        ends = np.cumsum([len(listing.splits[name]) for name in names])[:-1]
        sizes, looks, checksums = (
            dict(zip(names, np.split(seen[key], ends), strict=True))
            for key in ("sizes", "looks", "checksums")
        )
    splits = {}
    for name, entries in listing.splits.items():
        paths, originals = entries.paths, Originals(entries.paths, checksums[name])
        if listing.names:
            labels = _rows(entries.labels, len(listing.names), listing.flags)
        else:
            labels = np.array([*map(int, entries.labels)] if numbers else entries.labels)
        clients = np.array([listing.clients[path] for path in paths]) if listing.clients else None
        read = partial(_read, originals)
        splits[name] = Examples(place, labels, sizes[name], looks[name], read, clients, paths, originals)
    reading = [listing.reading] if listing.reading else []
    return Collection(
        splits, False, listing.names or None, labelled=listing.labelled, listed=True, reading=reading
    )


def _rows(labels: list[str], count: int, flags: bool) -> np.ndarray:
    """From each example's `INDEX:VALUE` pairs. An unknown flag is −1."""
    rows = np.zeros((len(labels), count), np.int8 if flags else np.float64)
    for row, pairs in zip(rows, labels, strict=True):
        for index, value in (pair.split(":") for pair in pairs.split()):
            row[int(index)] = -1 if flags and value == "nan" else float(value)
    return rows


def _read(files: Originals, indices: np.ndarray, depth: int, tones: Tones, side: int) -> Iterator[np.ndarray]:
    def pixels(number: int) -> np.ndarray:
        row = indices[number]
        return verified_picture(files.paths[row], int(files.checksums[row]), depth, tones, side)

    return in_order(pixels, len(indices))


def stored_picture(path: str | Path, depth: int, tones: Tones, side: int) -> np.ndarray:
    with opened(path) as image:
        return scaled_down(*drafted(image, side), depth, tones, side)


def surveyed(image: Image.Image) -> tuple[Shape, Look]:
    channels, values = size_of(image)[2], decoded(image)
    return (values.shape[0], values.shape[1], channels), look(values, undeclared(image))


def surveyed_file(path: str | Path) -> tuple[Shape, Look, int]:
    """With the checksum of the file."""
    try:
        with Path(path).open("rb") as file, opened(path, file) as image:
            return *surveyed(image), checksum(file)
    except OSError as error:
        raise BrokenImageError(path, f"cannot be read ({error.strerror})") from None


def _have_survey(place: str, paths: Paths, survey: Path, output: Path | None) -> None:
    make = partial(_survey, place, paths, survey)
    if output is None:
        return make()
    contents = of_files(paths)
    shared(
        output, [contents, survey.name, _SURVEYED.names], [survey], make, lambda: of_files(paths) == contents
    )


def _survey(place: str, paths: Paths, survey: Path) -> None:
    def header(index: int) -> Shape:
        with opened(paths[index]) as image:
            return size_of(image)

    found, done = np.zeros(len(paths), _SURVEYED), 0
    try:  # all headers come first, so that an image over the limit is refused at once
        for _ in in_order(header, len(paths)):
            pass
        for seen in shown_pass(
            in_order(lambda row: surveyed_file(paths[row]), len(paths)), len(paths), "reading"
        ):
            found[done] = seen
            done += 1
    except LargeImageError:
        raise
    except BrokenImageError as error:
        _refuse(place, paths, done, error)
    np.savez(survey, sizes=found["sizes"], looks=found["looks"], checksums=found["checksums"])


def _problem(path: str) -> str | None:
    try:
        stored_picture(path, 3, Tones(), 8)
    except BrokenImageError as error:
        return error.summary
    return None


def _refuse(place: str, paths: Paths, sound: int, first: BrokenImageError) -> NoReturn:
    """One image is broken, so try all after the `sound` ones, and the user can mend them in one go."""
    rest = len(paths) - sound
    tried = shown_pass(in_order(lambda number: _problem(paths[sound + number]), rest), rest, "checking")
    problems = list(filter(None, tried)) or [first.summary]
    raise InputError(
        f"{place}: {len(problems):,} of {len(paths):,} images cannot be used:\n"
        f"{some(problems, _MOST_NAMED)}\nReplace or remove them."
    ) from None


def shown_pass(items: Iterator[T], total: int, doing: str) -> Iterator[T]:
    """A bar on a terminal, and for a long wait a line that a job's log shows too."""
    start = time.monotonic()
    for number, item in enumerate(
        tqdm(items, total=total, desc=doing, unit="image", leave=False, disable=None)
    ):
        if number == _TIMED and (minutes := (time.monotonic() - start) / 60 * total / number) > 2:
            log.info(
                "%s %s pictures, which will take about %.0f min.", doing.capitalize(), f"{total:,}", minutes
            )
        yield item
