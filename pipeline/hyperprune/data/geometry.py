"""Choosing the input's size, how a model's inputs are made of the stored images, and their augmentation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyperprune.config.data import MAX_SIDE, SCALES, SPATIAL, DataConfig
from hyperprune.data.examples import Collection
from hyperprune.data.framing import Framing, Size, Transform
from hyperprune.data.info import Augmentation, DataInfo, Shape
from hyperprune.data.tones import Tones
from hyperprune.errors import InputError

SMALL = 64  # up to this side, images are shifted as CIFAR's are; above it, they are cropped as photos
PHOTO_CROP = 0.875
STORED_SIDE = 320
_MOST_PIXELS = 480 * 640  # of an input with masks or boxes, unless a size is set
_STRIDE = 32  # of the usual backbones
STRIP = 2  # pictures that are this many times as long as they are wide are never cut to a square


class Intake(NamedTuple):
    """What the model asks of its inputs."""

    size: Size  # that it was made for
    fixed: bool = False  # it takes no other
    published: Transform | None = None  # of its weights
    trained_with: dict[str, Any] | None = None  # the `preprocess` of the model folder that gives its weights
    labels: Sequence[str] = ()  # of a head whose order the classes are to keep
    strict: bool = False  # whether arrays are framed as `trained_with` says, too
    # The user's own model can be tried: an example's shape and its outputs → why it fails, if it does.
    failure: Callable[[tuple[int, ...], int], str | None] | None = None

    def frames(self, size: Sequence[int], config: DataConfig) -> bool:
        """Whether arrays of this size are to be treated as pictures."""
        if not (self.strict and "framing" in (self.trained_with or {})):
            return False
        framing = Framing.of(self.trained_with or {})
        return not framing.resize == framing.crop == tuple(size) == (config.size or framing.crop)


class Geometry(NamedTuple):
    framing: Framing
    depth: int  # the channels that are stored
    shape: Shape  # C×H×W
    strips: bool = False


def choose_geometry(source: Collection, config: DataConfig, tones: Tones, intake: Intake) -> Geometry:
    sizes = source.splits["train"].sizes
    own = int(sizes[:, 2].max()) + (tones.alpha == "channel")
    if config.channels not in (None, own) and not {own, config.channels} <= {1, 3}:
        raise InputError(
            f"data.channels: {own}-channel images cannot be given {config.channels} channels. "
            "Only grey (1) and colour (3) convert; remove the setting."
        )
    channels, sizes = config.channels or own, sizes[:, :2]
    depth, size = min(own, channels), config.size or (intake.size if intake.fixed else None)
    if source.arrays:
        height, width = sizes[0].tolist()
        side = max(min(height, width), STORED_SIDE)  # for `data.unlabelled`
        framing = Framing((height, width), (height, width), side=side)
        size = size or framing.crop
        return Geometry(framing, depth, (channels, *size))
    if source.splits["train"].layer:
        size = size or _own_size(sizes)
        side = max(2 * min(size), *size, STORED_SIDE)  # so that few pictures are resampled twice
        return Geometry(Framing(size, size, "squash", side=side), depth, (channels, *size))
    strips = bool(np.median(sizes.max(1) / sizes.min(1)) >= STRIP)
    natural = _natural_size(sizes, intake.size, strips)
    size = size or natural
    framing = _framing(sizes, size, config, intake, natural if strips else None)
    side = framing.side or _stored_side(sizes, framing, config)
    return Geometry(framing._replace(side=side), depth, (channels, *size), strips)


def _own_size(sizes: np.ndarray) -> Size:
    """The size that most pictures have. Without one, or where it is large, a round one near the median."""
    distinct, counts = np.unique(sizes, axis=0, return_counts=True)
    usual = distinct[counts.argmax()]
    if 2 * counts.max() > len(sizes) and usual.prod() <= _MOST_PIXELS and usual.max() <= MAX_SIDE:
        return int(usual[0]), int(usual[1])
    area, aspect = min(np.median(sizes.prod(1)), _MOST_PIXELS), np.median(np.log(sizes[:, 1] / sizes[:, 0]))
    return _rounded(np.sqrt(area * np.exp([-aspect, aspect])).tolist())


def _rounded(size: Sequence[float]) -> Size:
    height, width = (min(max(int(side / _STRIDE + 0.5), 1) * _STRIDE, MAX_SIDE) for side in size)
    return height, width


def natural_side(median: int, most: int) -> int:
    return min(most, (median + 16) // 32 * 32 if median > SMALL else median)


def _natural_size(sizes: np.ndarray, usual: Size, strips: bool) -> Size:
    """The median shorter side, up to the model's, with the strips' aspect or else the model's."""
    side = natural_side(int(np.median(sizes.min(1))), min(usual))
    aspect = math.exp(np.median(np.log(sizes[:, 1] / sizes[:, 0]))) if strips else usual[1] / usual[0]
    length = min(round(side * max(aspect, 1 / aspect)), MAX_SIDE)
    return (side, length) if aspect > 1 else (length, side)


def fallback_sizes(own: Size, usual: Size) -> list[Size]:
    """To try in turn if the model fails on the data's own size. A strip is widened before it is squeezed."""
    sizes = [usual]
    if max(own) >= STRIP * min(own):
        sizes = [(max(own[0], 32), max(own[1], 32)), *sizes * (max(own) <= 4 * max(usual))]
    return [size for size in dict.fromkeys(sizes) if size != tuple(own)]


def other_sizes(info: DataInfo, config: DataConfig, intake: Intake) -> list[Size]:
    """Those of `fallback_sizes` that the data and the settings allow."""
    if info.as_is or config.image_size or intake.fixed:
        return []
    own = info.shape[-2:]
    rounded = [_rounded(own)] * (info.task in SPATIAL and _rounded(own) != own)
    return list(dict.fromkeys(rounded + fallback_sizes(own, intake.size)))


def _framing(
    sizes: np.ndarray, size: Size, config: DataConfig, intake: Intake, strip: Size | None
) -> Framing:
    """`strip` is the size that would suit the pictures, if they are strips."""
    transform = intake.published or Transform((0, 0), PHOTO_CROP)
    if "stored" in (intake.trained_with or {}):
        earlier = Framing.of(intake.trained_with or {})
        # A model of small images enlarged them, which is no reason to shrink these first.
        shrinks = min(earlier.crop) < min(*size, np.median(sizes.min(1)))
        if size == intake.size and not (config.centre_crop or shrinks or (strip and config.size)):
            if strip and earlier.mode == "center" and max(earlier.crop) < STRIP * min(earlier.crop):
                raise InputError(
                    "data.image_size: the pictures are strips, of which the given model would see only the "
                    f"middle. Set it to [{strip[0]},{strip[1]}] to have them seen whole, or set "
                    f"data.centre_crop={earlier.crop[0] / earlier.resize[0]:.3g} to keep to the middle."
                )
            return earlier
        transform = Transform((0, 0), earlier.crop[0] / earlier.resize[0], *earlier[2:5])
    _, share, mode, interpolation, fill = transform
    if config.centre_crop:
        resize = round(size[0] / config.centre_crop), round(size[1] / config.centre_crop)
        return Framing(resize, size, "center", interpolation)
    height, width = sizes[0].tolist()
    # Pictures that were cut to size already are taken whole, and enlarged on the device, like arrays.
    cut = (sizes == sizes[0]).all() and height <= size[0] and height * size[1] == width * size[0]
    whole = (height, width) if cut else size
    if strip:
        return Framing(whole, whole, "squash", interpolation)
    if size != transform.size and (cut or min(size) <= SMALL):
        return Framing(whole, whole, mode, interpolation, fill)
    down = math.floor if intake.published else round
    return Framing((down(size[0] / share), down(size[1] / share)), size, mode, interpolation, fill)


def _stored_side(sizes: np.ndarray, framing: Framing, config: DataConfig) -> int:
    """It follows from the data settings, and grows in steps only where the model needs more."""
    stated = min(2 * min(config.size or (MAX_SIDE,)), STORED_SIDE)
    needed = round(np.median(sizes.min(1) * (framing.resize / sizes).max(1)))
    return stated if needed <= stated else math.ceil(2 * needed / STORED_SIDE) * STORED_SIDE // 2


def choose_augmentation(source: Collection, config: DataConfig, geometry: Geometry) -> Augmentation:
    side = min(geometry.framing.resize)
    if config.augment is not None:
        crop, flip = "crop" in config.augment, "flip" in config.augment
    else:
        crop, flip = True, source.flip
    if not crop:
        return Augmentation(flip)
    if source.splits["train"].layer:
        return Augmentation(flip, scales=list(config.scale_range or SCALES))
    if (
        config.padding is None
        and not (source.arrays or geometry.strips)
        and min(geometry.framing.crop) > SMALL
    ):
        return Augmentation(flip, min_area=config.min_area)
    if config.padding is not None and config.padding >= side:
        raise InputError(
            f"data.padding: a shift of {config.padding} would leave nothing of an image {side} pixels "
            f"across. Use about {max(side // 8, 1)}."
        )
    return Augmentation(flip, padding=side // 8 if config.padding is None else config.padding)
