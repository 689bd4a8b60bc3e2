"""Reconstruction: refitting a cut network's layers, one after another, to the dense network's outputs.

The regression is that of He, Zhang and Sun, ICCV 2017. Here one forward pass does it: each layer is solved as
its input arrives, so it also makes up for the errors of those before it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.protocols import Batch
from hyperprune.structure import Cut
from hyperprune.structure.compensation import kind_of
from hyperprune.structure.hooks import watching
from hyperprune.structure.regression import Rows, chunks, ridge_fit
from hyperprune.structure.sums import Sums, Term

_MOST_INPUTS = 4608  # of one output; the work grows with their cube
_CONVOLUTIONS = nn.Conv2d | nn.Conv3d
ROWS, _COLUMNS = 2**15, 2**10  # at most, in one layer's regression; with more columns, it has fewer rows
_ACTIVATIONS = 2**25  # at most, in one layer's output
_TARGETS = 2**25  # at most, of all layers together
_FAINT = 1e-2  # of a layer's mean squared gain
_ROUNDING = 1e-5  # a layer whose outputs are this near stays as it is
Run = Callable[[], Any]


def _fits(layer: Any) -> bool:
    if kind_of(layer) in (nn.Conv2d, nn.Conv3d):
        plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        # A kernel's length in time does not count: the fewer rows of a wide regression bound its work.
        return plain and layer.in_channels * math.prod(layer.kernel_size[-2:]) <= _MOST_INPUTS
    return type(layer) is nn.Linear and layer.in_features <= _MOST_INPUTS


@torch.no_grad()
def examples_for(dense: nn.Module, run: Run, examples: int = 1, few: bool = False) -> int:
    """How many examples `refit` should get, given a function that feeds `dense` a few `examples`."""
    sizes = [1]
    layers = {p: m for p, m in dense.named_modules() if isinstance(m, _CONVOLUTIONS | nn.Linear)}

    def note(_: str, layer: nn.Module, __: Any, output: Tensor) -> None:
        # A transformer holds more at once: its attention, and an activation that is not in place.
        sizes.append(output.numel() * (2 if isinstance(layer, nn.Linear) and output.ndim > 2 else 1))

    with watching(layers, note):
        run()
    room = _ACTIVATIONS * examples // max(sizes)
    return max(16, min(128, room // 2) if few else min(1024, room))


@dataclass(frozen=True)
class _Target:
    """What the dense network gives at some places of a layer's output, or of the sum that it is added to."""

    shape: torch.Size  # of the output, less its channels
    places: tuple[Tensor, ...]
    ranks: Tensor  # the order in which those were drawn
    inputs: int  # of each value
    values: Tensor
    summed: bool = False

    def thinned(self, rows: float) -> "_Target":
        """With at most so many `rows` for each input."""
        if (kept := self.ranks < rows * self.inputs).all():
            return self
        places = tuple(each[kept] for each in self.places)
        return replace(self, places=places, ranks=self.ranks[kept], values=self.values[kept])


@torch.no_grad()
def refit(
    dense: nn.Module, small: nn.Module, cut: Cut, run_dense: Run, run_small: Run, rows: int = ROWS
) -> None:
    """Both networks are in eval mode, and the two functions feed them the same batch at the same size.

    Under a cut with edits, a layer that writes into a residual sum is fitted to that sum, and so supplies
    what removed branches added to it. Each regression has at most so many `rows`.
    """
    layers: dict[str, Any] = {
        path: layer for path, layer in small.named_modules() if _fits(layer) and layer.weight.requires_grad
    }
    targets = _targets(dense, layers, cut, run_dense, rows)
    waiting: dict[str, Tensor] = {}  # the inputs of layers that are solved at their sums

    def solve(path: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if not (inputs and isinstance(inputs[0], Tensor)):  # called by keyword, or by a removed branch
            return
        if isinstance(layer, _BatchNorm):
            _recentre(layer, inputs[0])
        elif path in targets and targets[path].summed:
            waiting[path] = inputs[0]
        elif (target := targets.pop(path, None)) and (read := _reader(layer, inputs[0], target)):
            weight = layer.weight.flatten(1)
            found = [
                F.linear(read(each), weight, layer.bias)
                for each in chunks(0, len(target.ranks), target.inputs)
            ]
            layer.weight += _change(read, torch.cat(found), target).reshape(layer.weight.shape)

    def added(terms: Sequence[tuple[Term, Tensor]], add: Callable[[], Tensor]) -> Tensor:
        total = add()
        for term in [term for term, _ in terms if term.path in waiting]:
            layer, x, target = layers[term.path], waiting.pop(term.path), targets.pop(term.path)
            if read := _reader(layer, x, target):
                stream = total.permute(term.order)
                # A channel that is scaled almost to nothing would need huge weights.
                inverse = term.gain / (term.gain.square() + _FAINT * term.gain.square().mean()).clamp_min(
                    1e-30
                )
                change = inverse[:, None] * _change(read, stream[target.places], target)
                layer.weight += (change := change.reshape(layer.weight.shape))
                stream += term.gain * _product(layer, x, change)
        return total

    norms = {p: m for p, m in small.named_modules() if isinstance(m, _BatchNorm)}
    if cut.edits:  # a sum changes layers whose norms have run already, so those get a pass of their own
        with watching(layers, solve, before=True), _following(Sums(added), layers):
            run_small()
    if norms or not cut.edits:
        with watching(norms if cut.edits else layers | norms, solve, before=True):
            run_small()


@torch.no_grad()
def refit_head(
    dense: nn.Module, small: nn.Module, batches: Iterable[Batch], run: Callable[[Any, Batch], Any]
) -> bool:
    """Fit the last linear layer to what `dense` gives at any size. Says whether there was one to fit."""
    layers = {path: layer for path, layer in small.named_modules() if _fits(layer)}
    seen: list[tuple[str, tuple[Tensor, ...], Tensor]] = []
    rows, residuals = [], []

    def note(path: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[:] = [(path, tuple(map(Tensor.clone, inputs)), output.clone())] if output.ndim == 2 else []

    for batch in batches:
        with watching(layers, note):
            run(small, batch)
        if not seen:
            return False
        path, inputs, found = seen.pop()
        with watching({path: dense.get_submodule(path)}, note):
            run(dense, batch)
        layers = {path: layers[path]}
        if not (inputs and seen and seen[0][2].shape == found.shape and layers[path].weight.requires_grad):
            return False
        rows.append(inputs[0])
        residuals.append(seen.pop()[2] - found)
    layers[path].weight += ridge_fit(torch.cat(rows).__getitem__, torch.cat(residuals)).T
    return True


def _targets(
    dense: nn.Module, layers: Mapping[str, Any], cut: Cut, run: Run, rows: int
) -> dict[str, _Target]:
    """Of those `layers` that are called once."""
    gone = {path: layer for path, layer in dense.named_modules() if _fits(layer) and cut.removes(path)}
    targets: dict[str, _Target] = {}
    calls: Counter[str] = Counter()
    ends: dict[str, Tensor] = {}  # of each sum that is a target, a few whole rows by which to know it again
    per_input = float(rows)

    def remember(path: str, layer: nn.Module, _: Any, output: Tensor) -> None:
        nonlocal per_input
        if output.ndim != layer.weight.ndim if isinstance(layer, _CONVOLUTIONS) else output.ndim < 2:
            return
        output = output.movedim(1, -1) if isinstance(layer, _CONVOLUTIONS) else output
        inputs = layers[path].weight[0].numel()
        drawn = torch.randperm(output[..., 0].numel(), generator=torch.Generator().manual_seed(0))
        count = min(rows, rows * _COLUMNS // inputs, math.ceil(per_input * inputs))
        chosen, ranks = drawn[:count].to(output.device).sort()
        places = torch.unravel_index(chosen, output.shape[:-1])
        values = output[places][:, _kept(cut, path)]
        targets[path] = _Target(output.shape[:-1], places, ranks, inputs, values)
        calls[path] += 1
        while sum(each.values.numel() for each in targets.values()) > _TARGETS and per_input > 1:
            per_input *= 0.8
            targets.update((path, each.thinned(per_input)) for path, each in targets.items())

    def aim(path: str, stream: Tensor) -> None:
        targets[path] = replace(
            targets[path], values=stream[targets[path].places][:, _kept(cut, path)], summed=True
        )
        ends[path] = _glimpse(stream)

    def added(terms: Sequence[tuple[Term, Tensor]], add: Callable[[], Tensor]) -> Tensor:
        # Of a branch and a projecting shortcut, the one with more weights can make up for more.
        term, other = max(terms, key=lambda each: dense.get_parameter(f"{each[0].path}.weight").numel())
        before, stream = _glimpse(other.permute(term.order)), (total := add()).permute(term.order)
        if term.path in targets:
            aim(term.path, stream)
        elif term.path in gone:  # the last branch that stays answers for those after it
            for path, end in list(ends.items()):
                same = end.equal(before) or end.relu().equal(before)
                if same and targets[path].shape == stream.shape[:-1]:
                    aim(path, stream)
        return total

    ours = {path: dense.get_submodule(path) for path in layers}
    with watching(ours, remember), _following(Sums(added), ours | gone if cut.edits else {}):
        run()
    return {path: target for path, target in targets.items() if calls[path] == 1}


@contextmanager
def _following(sums: Sums, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    with watching(layers, sums.follow), sums if layers else nullcontext():
        yield


def _kept(cut: Cut, path: str) -> list[int] | slice:
    lost = cut.tensors.get(f"{path}.weight")
    return list(lost.kept[0]) if lost and 0 in lost.kept else slice(None)


def _glimpse(stream: Tensor) -> Tensor:
    return stream[(slice(2),) * (stream.ndim - 1)].clone()


def _reader(layer: Any, x: Tensor, target: _Target) -> Rows | None:
    """What the layer multiplies at the target's places. None if the cut took whole rows, such as heads."""
    x = _patches(layer, x) if isinstance(layer, _CONVOLUTIONS) else x
    if x.shape[: len(target.shape)] != target.shape:
        return None
    return lambda chunk: x[tuple(each[chunk] for each in target.places)].flatten(1)


def _change(read: Rows, found: Tensor, target: _Target) -> Tensor:
    residual = target.values - found
    if residual.norm() > _ROUNDING * target.values.norm():
        return ridge_fit(read, residual).T
    return found.new_zeros(found.shape[1], target.inputs)


def _product(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """With the channels last."""
    return layer._conv_forward(x, weight, None).movedim(1, -1) if weight.ndim > 2 else F.linear(x, weight)


def _patches(layer: Any, x: Tensor) -> Tensor:
    """A view of what the kernel reads at each place: N×H×W×C×kh×kw, with time ahead of each H in 3-D."""
    x = F.pad(x, [side for each in reversed(layer.padding) for side in (each, each)])
    windows = zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)
    for axis, (size, step, stride) in enumerate(windows, 2):
        x = x.unfold(axis, (size - 1) * step + 1, stride)[..., ::step]
    return x.movedim(1, 1 + len(layer.kernel_size))


def _recentre(norm: Any, x: Tensor) -> None:
    """Take the batch's statistics and keep the function, so that training starts from what was fitted."""
    if norm.affine and norm.track_running_stats:
        var, mean = torch.var_mean(x, [0, *range(2, x.ndim)])
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        norm.bias += gain * (mean - norm.running_mean)
        norm.weight.copy_(gain * (var + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(var)
