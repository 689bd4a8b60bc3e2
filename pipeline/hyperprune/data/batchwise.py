"""Augmentation of the batches that train weights: vertical flips, MixUp, CutMix and the user's own.

MixUp: Zhang et al., ICLR 2018. CutMix: Yun et al., ICCV 2019.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.accelerators import seeded
from hyperprune.data.jitter import flipped
from hyperprune.data.layers import LAYERS, Layer
from hyperprune.errors import InputError
from hyperprune.files import seed_of
from hyperprune.plan.parts import Part, kind_of, parameters_of
from hyperprune.protocols import Batch, Source

KEY = "data.augment"
Change = Callable[[Tensor, Any], tuple[Tensor, Any]]  # of inputs and their labels
_MIXES = {"mixup": ("MixUp", 0.2), "cutmix": ("CutMix", 1.0)}  # with α as in torchvision's recipe
_TRIALS = 24  # of a function that may move pictures only now and then
_LABELS = ("labels", "label", "targets", "target", "y")


def changes_for(
    names: Sequence[str], classes: int, key: str = KEY, task: str = "classification"
) -> list[Change]:
    """In the order of `names`, but for MixUp and CutMix, of which each batch gets one, at the end."""
    layer = LAYERS.get(task)
    changes: list[Change] = [
        partial(_vflip, key, layer) if name == "vflip" else OwnChange(Part(key, name), layer, classes)
        for name in names
        if name not in _MIXES
    ]
    mixes = [name for name in _MIXES if name in names]
    return changes + [_pasted if layer else partial(_mixed, key, mixes, classes)] * bool(mixes)


def changed(changes: Sequence[Change], batch: Batch, seed: int) -> Batch:
    inputs, labels, total = batch
    with seeded(seed, inputs.device):
        for change in changes:
            inputs, labels = change(inputs, labels)
    return Batch(inputs, labels, total)


@dataclass(frozen=True)
class Augmented:
    """What the engine is given. Its stream "train" is changed; no other one trains weights."""

    source: Source
    change: Callable[[Batch, int], Batch]  # takes a seed
    who: object  # the process or the client, since each has examples of its own

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        batches = self.source.feed(batch_size, seed, stream, start)
        seeds = (seed_of(KEY, seed, number, self.who) for number in itertools.count(start))
        return map(self.change, batches, seeds) if stream == "train" else batches

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        return self.source.batches(split, batch_size)


def augmented(changes: Sequence[Change], who: object, source: Source) -> Source:
    return Augmented(source, partial(changed, changes), who) if changes else source


def _require_pictures(key: str, name: str, inputs: Tensor) -> None:
    if inputs.ndim < 4:
        raise InputError(
            f"{key}: {name} needs a height and a width, and the inputs have {kind_of(inputs[0])}. Remove it."
        )


def _vflip(key: str, layer: Layer | None, inputs: Tensor, labels: Any) -> tuple[Tensor, Any]:
    from torchvision.transforms.v2.functional import vertical_flip

    _require_pictures(key, "vflip", inputs)
    chosen = torch.rand(len(inputs), *[1] * (inputs.ndim - 1), device=inputs.device) < 0.5
    if layer:
        return flipped(inputs, labels, chosen, 0, layer)
    return torch.where(chosen, vertical_flip(inputs), inputs), labels


def _pasted(inputs: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """CutMix: each example gets the same window of the one before it, with that one's mask."""
    area, *centre = torch.rand(3).tolist()
    window = [
        slice(max(round(side * (middle - area**0.5 / 2)), 0), round(side * (middle + area**0.5 / 2)))
        for middle, side in zip(centre, masks.shape[1:], strict=True)
    ]
    inputs, masks = inputs.clone(), masks.clone()
    for each in (inputs, masks):
        each[..., window[0], window[1]] = each[..., window[0], window[1]].roll(1, 0)
    return inputs, masks


def _mixed(key: str, names: Sequence[str], classes: int, inputs: Tensor, labels: Any) -> tuple[Tensor, Any]:
    """Each example with the one before it. Classes become rows of probabilities, and rows are blended."""
    from torchvision.transforms import v2

    if "cutmix" in names:
        _require_pictures(key, "cutmix", inputs)
    kind, alpha = _MIXES[names[int(torch.randint(len(names), ()))]]
    count, rows = len(inputs), inputs.new_zeros(len(inputs), 1)
    if labels is not None:
        indices = labels.ndim == 1 and not labels.is_floating_point()
        labels = F.one_hot(labels.long(), classes) if indices else labels
        labels = labels if labels.is_floating_point() else labels.float()
        rows = labels.reshape(count, -1)
    # The frames of a clip, or the slices of a volume, go as further channels.
    planes = inputs.flatten(1, -3) if inputs.ndim > 3 else inputs.reshape(count, 1, 1, -1)
    planes, rows = getattr(v2, kind)(alpha=alpha)(planes, rows)
    return _like(inputs, planes.reshape(inputs.shape)), None if labels is None else rows.view_as(labels)


def _like(inputs: Tensor, values: Tensor) -> Tensor:
    """With the type, the device and the memory layout of `inputs`."""
    return torch.empty_like(inputs).copy_(values.detach())


class OwnChange:
    """`(images)` or `(images, labels)`, which returns the images, or the images and their labels."""

    def __init__(self, part: Part, layer: Layer | None = None, classes: int = 0) -> None:
        self._layer, self._classes = layer, classes
        self.part, second = part, parameters_of(part.instance)[1:2]
        self._labelled = any(each.default is each.empty or each.name in _LABELS for each in second)

    def __call__(self, inputs: Tensor, labels: Any) -> tuple[Tensor, Any]:
        part, function = self.part, self.part.instance
        with part.running():
            if isinstance(function, torch.nn.Module):
                function.to(inputs.device)
            if wrapped := self._layer if _is_transform(function) else None:
                given = wrapped.transformed(function, inputs, labels)
            else:
                given = function(inputs, labels) if self._labelled else function(inputs)
        paired = (wrapped or self._labelled) and isinstance(given, tuple | list) and len(given) == 2
        images, own = map(_tensor, given) if paired else (_tensor(given), labels)
        if not isinstance(images, Tensor) or images.shape != inputs.shape:
            raise part.fault(
                f"returns {kind_of(images)} for a batch of {kind_of(inputs)}. Return a batch of that shape."
            )
        if images.is_floating_point() != inputs.is_floating_point():
            raise part.fault(f"returns {images.dtype} for {inputs.dtype}. Return the type that it gets.")
        if isinstance(labels, Tensor):
            if not isinstance(own, Tensor) or own.shape[:1] != labels.shape[:1]:
                raise part.fault(f"returns {kind_of(own)} as labels. Return a row for each example.")
            own = own.to(labels.device)
        return _like(inputs, images), own

    def check_layer(self, batch: Batch) -> None:
        """Refuse a function that spoils masks or boxes, or that moves pictures without them."""
        if not (layer := self._layer):
            return
        inputs, labels, total = batch
        count, size = min(len(inputs), 2), (inputs.shape[2], inputs.shape[3])
        noise = torch.rand(count, 1, *size, generator=torch.Generator().manual_seed(0)).to(inputs.device)
        noise, marks = 0.1 + 0.35 * noise, layer.lopsided(count, size).to(inputs.device)
        for seed in range(_TRIALS):
            given = changed([self], Batch(inputs[:count].clone(), labels[:count].clone(), total), seed).labels
            if fix := layer.fault(given, labels[:count], self._classes):
                raise self.part.fault(f"returns {layer.noun} that cannot be learnt from. {fix}")
            seen, own, _ = changed(
                [self], Batch(noise.repeat(1, inputs.shape[1], 1, 1), marks.clone(), total), seed
            )
            if torch.equal(own, marks) and _has_moved(noise[:, 0], seen.mean(1)):
                raise self.part.fault(
                    f"moves the pictures and not their {layer.noun}. Take (images, labels) and return both "
                    "moved, or use a transform of torchvision.transforms.v2."
                )


def _is_transform(function: Any) -> bool:
    from torchvision.transforms import v2

    return isinstance(function, v2.Transform)


def _has_moved(before: Tensor, after: Tensor) -> bool:
    """Whether any N×H×W noise matches itself far better with some shift than with none."""
    # Only the sign of the detail counts, so that no erased patch outweighs the rest.
    detail = after - F.avg_pool2d(after, 9, 1, 4, count_include_pad=False)
    after = detail.sign() * (detail.abs() > 1e-4)
    first, second = (torch.fft.rfft2(each - each.mean((1, 2), keepdim=True)) for each in (before, after))
    matches = torch.fft.irfft2(first * second.conj(), before.shape[1:]).abs().flatten(1)
    return bool(((2 * matches[:, 0] < matches.amax(1)) & (after.abs().mean((1, 2)) > 0.2)).any())


def _tensor(value: Any) -> Any:
    return torch.from_numpy(np.ascontiguousarray(value)) if isinstance(value, np.ndarray) else value
