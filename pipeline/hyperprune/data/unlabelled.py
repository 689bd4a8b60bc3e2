"""The images of `data.unlabelled`, which are stored beside the splits."""

import logging
from contextlib import suppress
from pathlib import Path

from hyperprune.config.data import DataConfig
from hyperprune.config.listing import list_unlabelled
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.info import UNLABELLED, Shape
from hyperprune.data.pictures import read_listing
from hyperprune.data.splits import Part
from hyperprune.errors import InputError

log = logging.getLogger("hyperprune")


def read_unlabelled(
    config: DataConfig, source: Collection, held_out: list[Part], stored: Shape
) -> Examples | None:
    """The folder's images, if there are any besides the `held_out` files of `source`."""
    if config.unlabelled is None:
        return None
    folder = Path(config.unlabelled)
    if stored[2] not in (1, 3):
        raise InputError(
            f"data.unlabelled: image files are grey or colour, and data.source has {stored[2]} channels. "
            "Remove the setting."
        )
    listing = list_unlabelled(folder, "data.unlabelled")
    if folder.resolve().is_relative_to(Path(config.source).resolve()) and (
        folder.name in source.splits["train"].labels.tolist()
    ):
        log.warning("data.unlabelled: %s is also read as a class. If it is none, move it elsewhere.", folder)
    held = {
        _identity(files[index])
        for origin, indices in held_out
        if (files := source.splits[origin].files)
        for index in indices
    }
    listed = listing.splits.pop("train")
    kept = [entry for entry in listed if _identity(entry[0]) not in held]
    if left_out := len(listed) - len(kept):
        log.info("data.unlabelled: %d images are validation or test images, so are left out.", left_out)
    if not kept:
        return None
    listing.splits[UNLABELLED] = kept
    return read_listing(listing, str(folder), numbers=False).splits[UNLABELLED]


def _identity(file: str) -> tuple[int, int] | Path:
    """The same for all names of one file, links included. Some file systems give no inode numbers."""
    with suppress(OSError):  # the file is named when it is decoded
        if (status := Path(file).stat()).st_ino:
            return status.st_dev, status.st_ino
        return Path(file).resolve()
    return Path(file)
