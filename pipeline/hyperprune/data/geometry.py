"""Choosing the size at which images are stored, cropped and given to the network, and their augmentation."""

from typing import NamedTuple

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.data.examples import Collection
from hyperprune.data.info import Augmentation, Shape
from hyperprune.data.tones import Tones
from hyperprune.errors import InputError

SMALL = 64  # up to this side, images are shifted as CIFAR's are; above it, they are cropped as photos
PHOTO_CROP = 0.875


class Geometry(NamedTuple):
    stored: Shape  # H×W×C
    crop: tuple[int, int]
    shape: Shape  # C×H×W


def choose_geometry(
    source: Collection, config: DataConfig, tones: Tones, model_size: int, fixed_size: bool
) -> Geometry:
    sizes = source.splits["train"].sizes
    own = int(sizes[:, 2].max()) + (tones.alpha == "channel")
    if config.channels not in (None, own) and not {own, config.channels} <= {1, 3}:
        raise InputError(
            f"data.channels: {own}-channel images cannot be given {config.channels} channels. "
            "Only grey (1) and colour (3) convert; remove the setting."
        )
    channels = config.channels or own
    depth = min(own, channels)
    side = config.image_size or (model_size if fixed_size else None)
    if source.arrays:
        height, width = sizes[0, :2].tolist()
        return Geometry((height, width, depth), (height, width), (channels, side or height, side or width))
    if side is None:
        median = int(np.median(sizes[:, :2].min(1)))
        side = min(model_size, (median + 16) // 32 * 32 if median > SMALL else median)
    first = int(sizes[0, 0])
    if first <= side and (sizes[:, :2] == first).all() and config.centre_crop is None:
        # These were cut to size already, so they are taken whole, like arrays.
        return Geometry((first, first, depth), (first, first), (channels, side, side))
    stored = round(side / (config.centre_crop or (PHOTO_CROP if side > SMALL else 1)))
    return Geometry((stored, stored, depth), (side, side), (channels, side, side))


def choose_augmentation(source: Collection, config: DataConfig, geometry: Geometry) -> Augmentation:
    side = min(geometry.stored[:2])
    if config.augment is not None:
        crop, flip = "crop" in config.augment, "flip" in config.augment
    else:
        crop, flip = True, source.flip
    if not crop:
        return Augmentation(flip)
    if config.padding is None and not source.arrays and min(geometry.crop) > SMALL:
        return Augmentation(flip, min_area=config.min_area)
    if config.padding is not None and config.padding >= side:
        raise InputError(
            f"data.padding: a shift of {config.padding} would leave nothing of an image {side} pixels "
            f"across. Use about {max(side // 8, 1)}."
        )
    return Augmentation(flip, padding=side // 8 if config.padding is None else config.padding)
