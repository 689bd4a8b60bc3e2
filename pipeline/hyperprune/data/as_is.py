"""Deciding whether arrays reach the user's model as they are, or are pictures."""

from dataclasses import replace

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.data.arrays import axes_of
from hyperprune.data.copies import told_apart
from hyperprune.data.examples import Array, Collection
from hyperprune.data.geometry import Intake, fallback_sizes
from hyperprune.data.info import Shape
from hyperprune.data.reading import by
from hyperprune.errors import InputError

_SAMPLED = 64  # examples that show whether the values are 8-bit levels


def expecting(config: DataConfig, intake: Intake) -> DataConfig:
    """With `arrays` set, where the model alone decides that. A model folder keeps to how it was trained."""
    if intake.trained_with is None:
        return config if intake.failure else replace(config, arrays="pictures")
    return replace(
        config, arrays=config.arrays or ("as_is" if "values" in intake.trained_with else "pictures")
    )


def settled(source: Collection, outputs: int, config: DataConfig, intake: Intake) -> Collection:
    """`source` under the reading that is taken. The model is tried with this number of `outputs`."""
    arrays = {name: split.array for name, split in source.splits.items() if split.array}
    if not arrays:
        if config.arrays == "as_is" or "values" in (intake.trained_with or {}):
            key = "model.weights" if "values" in (intake.trained_with or {}) else "data.arrays"
            raise InputError(
                f"{key}: is for arrays as they are, and data.source is read as pictures. "
                "Give a .npz or a function with arrays of one shape, or remove the setting."
            )
        return told_apart(source, config.copies)
    if why := _why_pictures(source, arrays["train"], outputs, config, intake):
        source.reading.append(f"The arrays are read as pictures, since {why} (data.arrays).")
        splits = {
            name: replace(arrays[name].pictures(), labels=split.labels, name=split.name)
            for name, split in source.splits.items()
        }
        return told_apart(replace(source, splits=splits), config.copies)
    for key in config.for_pictures:
        raise InputError(
            f"{key}: is for pictures, and these arrays reach the model as they are. Remove it"
            f"{', or set data.arrays=pictures' * bool(_picture_shape(arrays['train'], config))}."
        )
    return told_apart(source, config.copies)


def _why_pictures(
    source: Collection, array: Array, outputs: int, config: DataConfig, intake: Intake
) -> str | None:
    def failure(shape: tuple[int, ...]) -> str | None:
        return intake.failure(shape, outputs) if intake.failure else None

    def takes_pictures(channels: int, height: int, width: int) -> bool:
        sizes = (
            [config.size] if config.size else [(height, width), *fallback_sizes((height, width), intake.size)]
        )
        counts = [config.channels] if config.channels else [channels, *[3] * (channels == 1)]
        return any(not failure((count, *size)) for size in sizes for count in counts)

    shape = tuple(array.rows.shape[1:])
    picture = None if config.arrays else _picture_shape(array, config)
    if problem := failure(shape):
        if picture and takes_pictures(*picture):
            return f"the model does not take {by(['N', *shape])} as it is"
        raise InputError(
            f"model.name: the model fails on the arrays, which it gets as {by(['N', *shape])} ({problem}).\n"
            "No axis is added or moved, so give them the shape that it takes."
            + " If they are pictures, set data.arrays=pictures."
            * (len(shape) in (2, 3))
        )
    looks = np.concatenate([split.looks for split in source.splits.values()])
    bright = looks["low"].min() >= 0 and looks["high"].max() <= 255
    usual = picture is not None and picture[0] in (1, 3) and bright
    if not (picture and (usual or config.value_range) and takes_pictures(*picture)):
        return None
    shifted = picture != shape and not {"crop", "flip"}.isdisjoint(config.augment or ())
    if given := config.for_pictures or ["data.augment"] * shifted:
        return f"{given[0]} is set"
    if _are_levels(array):
        return "their values are those of 8 bits"
    if picture != shape:
        raise InputError(
            f"data.arrays: the model takes the arrays both as they are ({by(['N', *shape])}) and as pictures "
            f"({by(['N', *picture])}). Set it to as_is to keep their values, or to pictures to have them "
            "rounded to 8 bits, normalised and shifted at random."
        )
    return None


def _picture_shape(array: Array, config: DataConfig) -> Shape | None:
    """The C×H×W that the model would get, if the examples can be pictures."""
    if len(shape := tuple(array.rows.shape[1:])) not in (2, 3):
        return None
    own, layout = (*shape, 1)[:3], config.layout if len(shape) == 3 else "hwc"
    try:
        height, width, channels = (own[axis] for axis in axes_of(own, layout, "", array.tensors))
    except InputError:
        return None
    return channels, height, width


def _are_levels(array: Array) -> bool:
    """Whether the values are bytes in another type, or bytes over 255, as `ToTensor` gives."""
    for index in np.unique(np.linspace(0, array.rows.shape[0] - 1, _SAMPLED, dtype=np.int64)):
        values = array.rows[index[None]].astype(np.float64)
        if (values % 1).any() and (
            values.max() > 1 or np.abs(values * 255 - (values * 255).round()).max() > 1e-3
        ):
            return False
    return True
