"""Gate-weighted forms of the torch functions that combine the channels of an activation.

With hard gates, each gives on the kept channels what the plain function gives in the cut network.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.structure.graph import CallKey
from hyperprune.structure.stand_ins import ADDITIONS

TINY = 1e-12


@dataclass(frozen=True)
class Reduction:
    """How one call combines the entries of its first argument. Axes count from the end."""

    axis: int  # holds the channels
    dims: tuple[int, ...]  # all that are combined, `axis` among them
    correction: float = 0  # of a variance


def adds_tensors(function: str, args: Sequence[Any]) -> bool:
    """Such calls are counted as "add", since they may end a residual branch."""
    return function in ADDITIONS and len(args) == 2 and all(isinstance(x, Tensor) for x in args)


class CallCounter:
    """Names each call of a torch function in the same way on every forward pass."""

    def __init__(self, paths: Mapping[nn.Module, str], outermost: str = "") -> None:
        self.paths, self.outermost = paths, outermost
        self.seen = Counter[tuple[str, str]]()

    def next(self, function: str) -> CallKey:
        caller = self._running_module(), function
        self.seen[caller] += 1
        return *caller, self.seen[caller]

    def _running_module(self) -> str:
        # Reading the stack costs only the few calls that ask; hooks would slow every module.
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "_call_impl" and frame.f_locals["self"] in self.paths:
                return self.paths[frame.f_locals["self"]]
            frame = frame.f_back
        return self.outermost


@dataclass
class GatedCall:
    """A call's first argument `x`, its gates shaped to multiply it, and the plain function."""

    x: Tensor
    gates: Tensor
    reduction: Reduction
    plain: Callable[..., Any]

    def average(self, x: Tensor) -> Tensor:
        axis = self.reduction.axis
        if others := [dim for dim in self.reduction.dims if dim != axis]:
            x = x.mean(others, keepdim=True)
        return (x * (self.gates / self.gates.sum().clamp_min(TINY))).sum(axis, keepdim=True)

    def standardise(
        self, eps: float, weight: Tensor | None, bias: Tensor | None, centre: bool = True
    ) -> Tensor:
        x = self.x.to(self.gates.dtype)  # at least float32, also under autocast
        if centre:
            x = x - self.average(x)
        scale = (self.average(x * x) + eps).rsqrt()
        if weight is not None:
            scale = scale * weight
        return (x * scale if bias is None else torch.addcmul(bias, x, scale)).to(self.x.dtype)

    def per_channel(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.view(-1, *[1] * (self.x.ndim - 2))

    def plain_on(self, x: Tensor, args: Any, kwargs: Any) -> Any:
        return self.plain(x.to(self.x.dtype), *args, **kwargs)


def _layer_norm(
    call: GatedCall,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
    **__: Any,
) -> Tensor:
    return call.standardise(eps, weight, bias)


def _rms_norm(call: GatedCall, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    return call.standardise(
        torch.finfo(call.gates.dtype).eps if eps is None else eps, weight, None, centre=False
    )


def _group_norm(
    call: GatedCall, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    weight, bias = call.per_channel(weight), call.per_channel(bias)
    if num_groups == 1:
        return call.standardise(eps, weight, bias)
    groups = call.x.unflatten(1, (num_groups, -1))  # all of them have the gates of the first
    weight, bias = (None if t is None else t.unflatten(0, (num_groups, -1)) for t in (weight, bias))
    return (
        replace(call, x=groups, gates=call.gates[: groups.shape[2]])
        .standardise(eps, weight, bias)
        .flatten(1, 2)
    )


def _batch_norm(
    call: GatedCall, *args: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, **_: Any
) -> Tensor:
    """As weight standardisation uses it: no running statistics, and channels on a reduced axis."""
    if len(args) > 6:  # torch.batch_norm, whose arguments are positional
        weight, bias, eps = args[0], args[1], args[6]
    return call.standardise(eps, call.per_channel(weight), call.per_channel(bias))


def _sum(call: GatedCall, *args: Any, **kwargs: Any) -> Any:
    return call.plain_on(call.x * call.gates, args, kwargs)


def _mean(call: GatedCall, *args: Any, **kwargs: Any) -> Any:
    return call.plain_on(call.x * (call.gates / call.gates.mean().clamp_min(TINY)), args, kwargs)


def _variance(call: GatedCall, *args: Any, **kwargs: Any) -> Any:
    """Move closed channels to the mean, and stretch the rest to make up for them."""
    entries = math.prod(call.x.shape[dim] for dim in call.reduction.dims)
    correction = call.reduction.correction
    stretch = ((entries - correction) / (entries * call.gates.mean() - correction).clamp_min(TINY)).sqrt()
    mean = call.average(call.x)
    return call.plain_on(mean + (call.x - mean) * (call.gates * stretch), args, kwargs)


def _max(call: GatedCall, *args: Any, **kwargs: Any) -> Any:
    lowest = call.x.detach().amin(call.reduction.dims, keepdim=True)
    return call.plain_on(call.x * call.gates + lowest * (1 - call.gates), args, kwargs)


def _min(call: GatedCall, *args: Any, **kwargs: Any) -> Any:
    highest = call.x.detach().amax(call.reduction.dims, keepdim=True)
    return call.plain_on(call.x * call.gates + highest * (1 - call.gates), args, kwargs)


def _softmax(call: GatedCall, *args: Any, **kwargs: Any) -> Any:
    shift = call.gates.clamp_min(TINY).log().masked_fill(call.gates <= 0, -math.inf)
    return call.plain_on(call.x + shift, args, kwargs)


GATED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "mean": _mean,
    "softmax": _softmax,
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], _variance),
    **dict.fromkeys(["max", "amax"], _max),
    **dict.fromkeys(["min", "amin"], _min),
    **dict.fromkeys(["sum", "norm", "linalg_norm", "linalg_vector_norm", "normalize"], _sum),
    # Products are gated here only when neither factor is a plain weight.
    **dict.fromkeys(["linear", "matmul", "__matmul__", "mm", "bmm", "conv1d", "conv2d", "conv3d"], _sum),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], _sum),
}
