"""The images of `data.unlabelled`, which are stored beside the splits."""

import logging
from pathlib import Path

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.data.examples import Collection
from hyperprune.data.info import SURVEY, UNLABELLED
from hyperprune.data.pictures import read_listing
from hyperprune.data.splits import Part
from hyperprune.datasets.listing import list_unlabelled
from hyperprune.errors import InputError

log = logging.getLogger("hyperprune")


def read_unlabelled(
    config: DataConfig, source: Collection, held_out: list[Part], depth: int, into: Path, output: Path | None
) -> tuple[Collection, Part] | None:
    """The folder's images, and those of them that are not among the `held_out` images of `source`."""
    if config.unlabelled is None:
        return None
    folder = Path(config.unlabelled)
    if depth not in (1, 3) and config.alpha != "channel":
        raise InputError(
            f"data.unlabelled: image files are grey or colour, and data.source has {depth} channels. "
            "Remove the setting."
        )
    listing = list_unlabelled(folder, "data.unlabelled")
    if folder.resolve().is_relative_to(Path(config.source).resolve()) and (
        folder.name in source.splits["train"].labels.tolist()
    ):
        log.warning("data.unlabelled: %s is also read as a class. If it is none, move it elsewhere.", folder)
    images = read_listing(listing, str(folder), False, into / f"{UNLABELLED}-{SURVEY}", output)
    held = np.isin(
        images.splits["train"].digests,
        np.concatenate([source.splits[name].digests[rows] for name, rows in held_out]),
    )
    if held.any():
        source.reading.append(f"Left out of data.unlabelled, as validation or test images: {held.sum():,}.")
    return None if held.all() else (images, Part("train", np.flatnonzero(~held)))
