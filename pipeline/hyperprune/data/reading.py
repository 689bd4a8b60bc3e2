"""Saying what was understood of a source, in a few lines."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hyperprune.data.examples import Collection
from hyperprune.data.framing import Framing
from hyperprune.data.info import Augmentation, DataInfo, Shape
from hyperprune.data.splits import Part
from hyperprune.data.tones import BACKGROUNDS, Tones

WORDS = {"train": "training", "val": "validation", "test": "test"}
_MOST_NAMED = 20


def class_lines(classes: list[str], labels: Mapping[str, np.ndarray]) -> list[str]:
    """The classes in their order, and those that a split lacks. `labels` index them, by split."""
    lines = [f"Classes ({len(classes):,}): {listed(classes)}."]
    for split, word in WORDS.items():
        if len(labels[split]) and len(absent := np.setdiff1d(np.arange(len(classes)), labels[split])):
            lines.append(f"Classes with no {word} example: {listed(classes[index] for index in absent)}.")
    return lines


def split_line(info: DataInfo, source: Collection, parts: dict[str, list[Part]], limit: int | None) -> str:
    said = []
    for split, count in info.counts.items():
        origins = {origin for origin, indices in parts[split] if len(indices)}
        words = [
            f"held out of {source.splits[origin].name} by content"
            if origin == "train" != split
            else f"from {source.splits[origin].name}"
            for origin in sorted(origins)
        ]
        words += ["thinned to data.limit"] * (split == "train" and count == limit)
        said.append(f"{count:,} {split} ({', '.join(words)})" if count else f"no {split}")
    return f"Splits: {', '.join(said + [f'{info.unlabelled:,} unlabelled'] * bool(info.unlabelled))}."


def value_line(source: Collection, tones: Tones) -> str:
    looks = np.concatenate([split.looks for split in source.splits.values()])
    said = ["8 bits, 0 to 255"] * (not looks["deep"].all())
    if tones.range and looks["deep"].any():
        some = "" if looks["deep"].all() else f" in {looks['deep'].sum():,} deeper images"
        said.append(f"{tones.range[0]:g} to {tones.range[1]:g}{some}, scaled to 8 bits (data.value_range)")
    if holes := looks["holes"].sum():
        said.append(f"NaN is black and infinity is clipped in {holes:,} images")
    if tones.alpha in BACKGROUNDS:
        said.append(f"transparency is laid on {tones.alpha} (data.alpha)")
    elif tones.alpha:
        said.append(
            f"the extra band is {'a channel' if tones.alpha == 'channel' else 'left out'} (data.alpha)"
        )
    return f"Values: {'; '.join(said)}."


def preprocessing_line(preprocess: dict[str, Any], how: Augmentation, shape: Shape, sizes: np.ndarray) -> str:
    """`sizes` are the source's own."""
    framing = Framing.of(preprocess)
    verb = {"center": "scaled to cover", "squash": "scaled whole to", "border": "scaled to fit into"}
    steps = [f"stored with a shorter side of {framing.side}"] * bool(
        0 < framing.side < sizes[:, :2].min(1).max()
    )
    if (sizes[:, :2] != framing.resize).any():
        steps.append(f"{verb[framing.mode]} {by(framing.resize)} ({framing.interpolation})")
    if framing.crop != framing.resize or (framing.mode == "center" and (sizes[:, :2] != framing.crop).any()):
        steps.append(f"cropped to the middle {by(framing.crop)}")
    steps += [f"resized to {by(shape[1:])}"] * (framing.crop != tuple(shape[1:]))
    return (
        f"Preprocessing: {', '.join(steps) or 'whole images'}, as inputs of {by(shape)}. "
        f"Augmentation: {augmentation_words(how)} (data.augment)."
    )


def augmentation_words(how: Augmentation) -> str:
    changes = [f"random crops of {how.min_area:.0%} or more"] if how.min_area is not None else []
    changes += [f"shifts of up to {how.padding} px"] * bool(how.padding)
    if how.scales:
        changes.append(f"scale jitter of {how.scales[0]:g} to {how.scales[1]:g} with shifts")
    return ", ".join([*changes, "flips" if how.flip else "no flips"])


def by(sizes: Iterable[object]) -> str:
    return "×".join(map(str, sizes))


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED:,} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more
