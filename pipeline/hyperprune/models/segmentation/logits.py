"""The forward hook by which any segmenter returns one tensor of logits, at the size of the picture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.structure.calls import tensors_in
from hyperprune.structure.hooks import READOUT
from hyperprune.structure.resize import shrink_of

_NAMES = "out", "logits"


def main_output(outputs: Any) -> Any:
    """Under "out" or "logits", or else the first. The others are auxiliary."""
    if isinstance(outputs, Mapping) and outputs:
        return main_output(outputs[min(outputs, key=lambda name: (name not in _NAMES, "aux" in str(name)))])
    return main_output(outputs[0]) if isinstance(outputs, tuple | list) and outputs else outputs


@dataclass(frozen=True)
class PerPixel:
    classes: int

    def __call__(self, net: nn.Module, args: Any, kwargs: Any, outputs: Any) -> Any:
        logits = main_output(outputs)
        if isinstance(logits, Tensor) and logits.ndim == 3 and self.classes == 2:  # one logit, squeezed
            logits = logits[:, None]
        if not isinstance(logits, Tensor) or logits.ndim != 4:
            return logits  # `prepare` says what is wrong
        size = tuple(next(tensors_in((args, kwargs))).shape[-2:])
        if shrink := shrink_of(net):  # whose pre-hook has replaced the caller's picture
            sides = zip(size, shrink.given, shrink.size, strict=True)
            size = tuple(round(side * given / small) for side, given, small in sides)
        if tuple(logits.shape[2:]) != size:
            logits = F.interpolate(logits, size, mode="bilinear")
        if self.classes == 2 and logits.shape[1] == 1:  # the softmax of these is the sigmoid of that
            logits = torch.cat([-0.5 * logits, 0.5 * logits], 1)
        return logits


def per_pixel(net: nn.Module, classes: int, options: Mapping[str, Any]) -> nn.Module:
    net._forward_hooks[READOUT], net._forward_hooks_with_kwargs[READOUT] = PerPixel(classes), True
    return net
