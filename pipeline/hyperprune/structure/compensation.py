"""Letting the kept channels stand in for the removed ones, by least squares."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from hyperprune.accelerators import double
from hyperprune.protocols import Batch
from hyperprune.structure import Cut
from hyperprune.structure.hooks import watching

_CHANNEL_AXIS = {nn.Linear: -1, nn.Conv1d: -2, nn.Conv2d: -3, nn.Conv3d: -4}
_WIDEST = 4096  # the work grows with the cube of a layer's inputs
_RIDGE = 1e-3


def kind_of(layer: nn.Module) -> type:
    """Its exact class, as a subclass may do more with its weights than multiply by them.

    One that only sets a convolution's arguments, as in torchvision's 3-D networks, counts as its base.
    """
    for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        same = (
            getattr(type(layer), name, None) is getattr(kind, name) for name in ("forward", "_conv_forward")
        )
        if all(same) and not is_parametrized(layer):
            return kind
    return type(layer)


@torch.no_grad()
def compensate(
    dense: nn.Module, small: nn.Module, cut: Cut, batches: Iterable[Batch], run: Callable[[Batch], Any]
) -> None:
    """Fold into each layer of `small` the best linear guess of the inputs that it lost.

    `run` feeds a batch to `dense`, whose activations give the guess.
    """
    layers = {
        path: layer
        for path, layer in dense.named_modules()
        if kind_of(layer) in _CHANNEL_AXIS and getattr(layer, "groups", 1) == 1
        if (lost := cut.tensors.get(f"{path}.weight")) and 1 in lost.kept and lost.dense[1] <= _WIDEST
    }
    grams: dict[str, Tensor] = {}

    def gather(path: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not inputs:  # it was called by keyword
            return
        x = inputs[0].movedim(_CHANNEL_AXIS[kind_of(layer)], -1)
        x = x.reshape(-1, x.shape[-1])
        grams[path] = grams.get(path, 0) + double(x.T @ x)

    with watching(layers, gather, before=True):
        for batch in batches if layers else ():
            run(batch)
    for path, gram in grams.items():
        kept, weight = cut.tensors[f"{path}.weight"].kept, cast(Tensor, layers[path].weight)
        rows = weight[list(kept[0])] if 0 in kept else weight
        guess = _guess(gram, list(kept[1])).to(weight.dtype).to(weight.device)
        small.get_parameter(f"{path}.weight").copy_(torch.einsum("oi...,ki->ok...", rows, guess))


def _guess(gram: Tensor, kept: list[int]) -> Tensor:
    """M that minimises ‖X[:, kept]·M − X‖², given XᵀX. The ridge pulls towards plain removal."""
    ridge = (_RIDGE * gram.diagonal()[kept].mean()).clamp_min(1e-30)
    rows = (gram + ridge * torch.eye(len(gram), dtype=gram.dtype, device=gram.device))[kept]
    return torch.linalg.solve(rows[:, kept], rows)
