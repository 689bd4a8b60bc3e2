"""Reconstruction: refitting a cut network's layers, one after another, to the dense network's outputs.

The regression is that of He, Zhang and Sun, ICCV 2017. Here one forward pass does it: each layer is solved as
its input arrives, so it also makes up for the errors of those before it.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.structure import Cut
from hyperprune.structure.hooks import watching

_MOST_INPUTS = 4608  # of one output; the work grows with their cube
_ROWS, _ENTRIES = 2**15, 2**25  # at most, in one layer's regression
_ACTIVATIONS = 2**25  # at most, in one layer's output
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0)
_ROUNDING = 1e-5  # a layer whose outputs are this near stays as it is
Run = Callable[[], Any]


def _fits(layer: nn.Module) -> bool:
    """By exact class: a subclass may do more with its weights than multiply by them."""
    if type(layer) is nn.Conv2d:
        plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return plain and layer.weight[0].numel() <= _MOST_INPUTS
    return type(layer) is nn.Linear and layer.in_features <= _MOST_INPUTS


@torch.no_grad()
def examples_for(dense: nn.Module, run: Run, examples: int = 1) -> int:
    """How many examples `refit` should get, given a function that feeds `dense` a few `examples`."""
    sizes = [1]
    layers = {p: m for p, m in dense.named_modules() if isinstance(m, nn.Conv2d | nn.Conv3d | nn.Linear)}
    with watching(layers, lambda *call: sizes.append(call[-1].numel())):
        run()
    return min(1024, max(16, _ACTIVATIONS * examples // max(sizes)))


@torch.no_grad()
def refit(dense: nn.Module, small: nn.Module, cut: Cut, run_dense: Run, run_small: Run) -> None:
    """Both networks are in eval mode, and the two functions feed them the same batch."""
    layers: dict[str, Any] = {
        path: layer for path, layer in small.named_modules() if _fits(layer) and layer.weight.requires_grad
    }
    wanted: dict[str, tuple[torch.Size, tuple[Tensor, ...], Tensor]] = {}
    calls: Counter[str] = Counter()

    def remember(path: str, layer: nn.Module, _: Any, output: Tensor) -> None:
        if output.ndim != 4 if isinstance(layer, nn.Conv2d) else output.ndim < 2:
            return
        output = output.movedim(-3, -1) if isinstance(layer, nn.Conv2d) else output
        count = min(_ROWS, _ENTRIES // small.get_parameter(f"{path}.weight")[0].numel())
        drawn = torch.randperm(output[..., 0].numel(), generator=torch.Generator().manual_seed(0))
        places = torch.unravel_index(drawn[:count].sort().values.to(output.device), output.shape[:-1])
        lost = cut.tensors.get(f"{path}.weight")
        kept = list(lost.kept[0]) if lost and 0 in lost.kept else slice(None)
        wanted[path] = output.shape[:-1], places, output[places][:, kept]
        calls[path] += 1

    def solve(path: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if not inputs:  # it was called by keyword
            return
        if isinstance(layer, _BatchNorm):
            _recentre(layer, inputs[0])
        elif calls[path] == 1:
            shape, places, target = wanted.pop(path)
            x = _patches(layer, inputs[0]) if isinstance(layer, nn.Conv2d) else inputs[0]
            if x.shape[: len(shape)] != shape:  # the cut took whole rows, such as attention heads
                return
            x = x[places].flatten(1)
            residual = target - F.linear(x, layer.weight.flatten(1), layer.bias)
            if residual.norm() > _ROUNDING * target.norm():
                layer.weight += _correction(x, residual).T.reshape(layer.weight.shape)

    with watching({path: dense.get_submodule(path) for path in layers}, remember):
        run_dense()
    norms = {p: m for p, m in small.named_modules() if isinstance(m, _BatchNorm)}
    with watching(layers | norms, solve, before=True):
        run_small()


def _patches(layer: Any, x: Tensor) -> Tensor:
    """A view of what the kernel reads at each place: N×H×W×C×kh×kw."""
    (top, left), (down, across) = layer.padding, layer.dilation
    x = F.pad(x, (left, left, top, top))
    for axis, size, step, stride in zip((2, 3), layer.kernel_size, layer.dilation, layer.stride, strict=True):
        x = x.unfold(axis, (size - 1) * step + 1, stride)
    return x[..., ::down, ::across].permute(0, 2, 3, 1, 4, 5)


def _correction(x: Tensor, residual: Tensor) -> Tensor:
    """Ridge regression. The last eighth of the rows chooses the ridge, or no change at all."""
    edge = len(x) - len(x) // 8
    gram, moment = (x[:edge].T @ x[:edge]).double(), (x[:edge].T @ residual[:edge]).double()
    diagonal, candidates = gram.diagonal().clone(), [torch.zeros_like(moment, dtype=x.dtype)]
    for ridge in _RIDGES:
        gram.diagonal().copy_(diagonal + ridge * diagonal.mean())
        factor, failed = torch.linalg.cholesky_ex(gram)
        if not failed:
            candidates.append(torch.cholesky_solve(moment, factor).to(x.dtype))
    return min(candidates, key=lambda change: float((x[edge:] @ change - residual[edge:]).square().sum()))


def _recentre(norm: Any, x: Tensor) -> None:
    """Take the batch's statistics and keep the function, so that training starts from what was fitted."""
    if norm.affine and norm.track_running_stats:
        var, mean = torch.var_mean(x, [0, *range(2, x.ndim)])
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        norm.bias += gain * (mean - norm.running_mean)
        norm.weight.copy_(gain * (var + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(var)
