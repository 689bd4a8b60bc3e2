"""The observers and fake quantisers of a model that is prepared for quantisation.

Each leaves a channel where it was, so the tracer stays outside them. Those with a range for each channel hold
it in tensors that are cut with the channels, and that get their length only in the first forward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantizeBase, ObserverBase, disable_fake_quant, disable_observer

from hyperprune.structure.copying import named_tensors
from hyperprune.structure.edits import joined

QUANTISERS = (FakeQuantizeBase, ObserverBase)
_RANGES = ("scale", "zero_point", "min_val", "max_val")
_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric, torch.per_channel_affine_float_qparams)


def ranges_of(quantiser: Any) -> dict[str, Tensor]:
    """Its tensors that have an entry for each channel."""
    if getattr(quantiser, "qscheme", None) not in _PER_CHANNEL:
        return {}
    return {name: x for name, x in named_tensors(quantiser).items() if name.rpartition(".")[2] in _RANGES}


def unsized_ranges(model: nn.Module) -> set[str]:
    """The names of those that have yet to see their channels."""
    return {name for name, tensor in _ranges(model) if tensor.numel() <= 1}


def _ranges(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        if isinstance(module, QUANTISERS):
            yield from ((joined(path, name), tensor) for name, tensor in ranges_of(module).items())


def size_ranges(model: nn.Module, used: nn.Module) -> None:
    """Take those from a copy that has run. The ranges of activations as a whole stay unset."""
    ours, theirs = named_tensors(model), named_tensors(used)
    for name in unsized_ranges(model) & ours.keys():
        ours[name].data = theirs[name].data


def without_rounding(model: nn.Module) -> nn.Module:
    """Switch its fake quantisers off, in place."""
    return model.apply(disable_fake_quant).apply(disable_observer)
