"""Reconstruction: refitting a cut network's layers, one after another, to the dense network's outputs.

The regression is that of He, Zhang and Sun, ICCV 2017. Here one forward pass does it: each layer is solved as
its input arrives, so it also makes up for the errors of those before it. A layer that the levels of a pyramid
share is solved for all of them at once, in a pass of its own.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.protocols import Batch
from hyperprune.structure import Cut
from hyperprune.structure.compensation import kind_of
from hyperprune.structure.hooks import watching
from hyperprune.structure.proposals import proposes, same_proposals
from hyperprune.structure.regression import Rows, chunks, ridge_fit
from hyperprune.structure.resize import locates
from hyperprune.structure.sums import Sums, Term

_MOST_INPUTS = 4608  # of one output; the work grows with their cube
_CONVOLUTIONS = nn.Conv2d | nn.Conv3d
ROWS, _COLUMNS = 2**15, 2**10  # at most, in one layer's regression; with more columns, it has fewer rows
_ACTIVATIONS = 2**25  # at most, in one layer's output
_TARGETS = 2**25  # at most, of all layers together
_FAINT = 1e-2  # of a layer's mean squared gain
_ROUNDING = 1e-5  # a layer whose outputs are this near stays as it is
_SHARED = 24  # at most, of the layers that take a pass each
_HEAD_ROWS = 2**12  # from each batch, where the head gives a map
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

    regions = any(map(proposes, dense.modules()))  # the pooled ones are larger than any layer's output

    def note(_: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        sizes.extend(x.numel() for x in inputs if regions)
        # A transformer holds more at once: its attention, and an activation that is not in place.
        sizes.append(output.numel() * (2 if isinstance(layer, nn.Linear) and output.ndim > 2 else 1))

    with watching(layers, note):
        run()
    room = _ACTIVATIONS * examples // max(sizes)
    return max(min(16, max(2, 4 * room)), min(128, room // 2) if few else min(1024, room))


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
        return self.first(rows * self.inputs)

    def first(self, count: float) -> "_Target":
        if (kept := self.ranks < count).all():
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
    with same_proposals(dense, small):
        calls = _targets(dense, layers, cut, run_dense, rows)
        shared = [(path, each) for path, each in calls.items() if len({x.shape for x in each}) > 1]
        once = {path: calls.pop(path)[0] for path in list(calls) if len(calls[path]) == 1}
        _refit_in_one_pass(small, layers, once, cut, run_small)
        for path, levels in shared[-_SHARED:]:
            _refit_shared(layers[path], levels, run_small, rows)


def _refit_in_one_pass(
    small: nn.Module, layers: Mapping[str, Any], targets: dict[str, _Target], cut: Cut, run_small: Run
) -> None:
    waiting: dict[str, Tensor] = {}  # the inputs of layers that are solved at their sums
    largest: dict[str, int] = {}  # of each norm's inputs; the top of a pyramid has too few places to tell

    def solve(path: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if not (inputs and isinstance(inputs[0], Tensor)):  # called by keyword, or by a removed branch
            return
        if isinstance(layer, _BatchNorm):
            if inputs[0].numel() >= largest.get(path, 0):
                largest[path] = inputs[0].numel()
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
        with watching(norms if cut.edits else {**layers, **norms}, solve, before=True):
            run_small()


class _Seen(BaseException):
    """Ends a pass early. It is no `Exception`, so that it gets past the model's own handlers."""


def _refit_shared(layer: Any, levels: Sequence[_Target], run: Run, rows: int) -> None:
    """Every level gives as many rows as any other, as far as it has them."""
    ranks = torch.cat([each.ranks for each in levels]).sort().values
    count = min(rows, rows * _COLUMNS // levels[0].inputs)
    levels = [each.first(int(ranks[count])) for each in levels] if len(ranks) > count else levels
    parts: list[Tensor] = []

    def gather(_: str, __: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if read := inputs and _reader(layer, inputs[0], levels[len(parts)]):
            parts.append(read(slice(None)))
        if not read or len(parts) == len(levels):
            raise _Seen

    with watching({"": layer}, gather, before=True), suppress(_Seen):
        run()
    if len(parts) == len(levels):
        order = torch.cat([each.places[0] for each in levels]).argsort(stable=True)  # the last are held out
        x, values = torch.cat(parts), torch.cat([each.values for each in levels])[order]
        parts.clear()
        found = F.linear(x, layer.weight.flatten(1), layer.bias)[order]
        change = _change(lambda chunk: x[order[chunk]], found, replace(levels[0], values=values))
        layer.weight += change.reshape(layer.weight.shape)


@torch.no_grad()
def refit_head(
    dense: nn.Module, small: nn.Module, batches: Iterable[Batch], run: Callable[[Any, Batch], Any]
) -> bool:
    """Fit the last layer to what `dense` gives at any size. Says whether there was one to fit.

    That is a linear layer, or the convolution behind an output that is a map. A detector has none: at another
    size, another level of its pyramid answers for each object.
    """
    if locates(small):
        return False
    layers = {path: layer for path, layer in small.named_modules() if _fits(layer)}
    seen: list[tuple[str, tuple[Tensor, ...], Tensor]] = []
    rows, residuals = [], []

    def note(path: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        fit = output.ndim == 2 or (output.ndim == 4 and isinstance(layer, nn.Conv2d))
        seen[:] = [(path, tuple(map(Tensor.clone, inputs)), output.clone())] if fit else []

    for batch in batches:
        with watching(layers, note):
            answer = run(small, batch)
        if not seen:
            return False
        path, inputs, found = seen.pop()
        if found.ndim == 4 and not _is_map_of(answer, found):
            return False
        with watching({path: dense.get_submodule(path)}, note):
            run(dense, batch)
        layers = {path: layers[path]}
        if not (inputs and seen and layers[path].weight.requires_grad):
            return False
        x, wanted = inputs[0], seen.pop()[2]
        if wanted.shape[:2] != found.shape[:2]:
            return False
        if found.ndim == 4:
            wanted = F.interpolate(wanted, found.shape[2:], mode="bilinear")
            places, _ = _drawn(found[:, 0], _HEAD_ROWS)
            x = _patches(layers[path], x)[places].flatten(1)
            wanted, found = (each.movedim(1, -1)[places] for each in (wanted, found))
        rows.append(x)
        residuals.append(wanted - found)
    change = ridge_fit(torch.cat(rows).__getitem__, torch.cat(residuals)).T
    layers[path].weight += change.reshape(layers[path].weight.shape)
    return True


def _is_map_of(answer: Any, output: Tensor) -> bool:
    return isinstance(answer, Tensor) and answer.ndim == 4 and answer.shape[:2] == output.shape[:2]


def _drawn(grid: Tensor, count: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """So many places of `grid`, in its own order, and the order in which they were drawn."""
    drawn = torch.randperm(grid.numel(), generator=torch.Generator().manual_seed(0))
    chosen, ranks = drawn[:count].to(grid.device).sort()
    return torch.unravel_index(chosen, grid.shape), ranks


def _targets(
    dense: nn.Module, layers: Mapping[str, Any], cut: Cut, run: Run, rows: int
) -> dict[str, list[_Target]]:
    """For each of `layers` its calls, unless it is called again on the shape of its first."""
    gone = {path: layer for path, layer in dense.named_modules() if _fits(layer) and cut.removes(path)}
    targets: dict[str, _Target] = {}
    earlier: dict[str, list[_Target]] = {}  # the calls before that in `targets`
    repeated: set[str] = set()
    ends: dict[str, Tensor] = {}  # of each sum that is a target, a few whole rows by which to know it again
    per_input = float(rows)

    def remember(path: str, layer: nn.Module, _: Any, output: Tensor) -> None:
        nonlocal per_input
        if output.ndim != layer.weight.ndim if isinstance(layer, _CONVOLUTIONS) else output.ndim < 2:
            return
        output = output.movedim(1, -1) if isinstance(layer, _CONVOLUTIONS) else output
        inputs = layers[path].weight[0].numel()
        count = min(rows, rows * _COLUMNS // inputs, math.ceil(per_input * inputs))
        places, ranks = _drawn(output[..., 0], count)
        values = output[places][:, _kept(cut, path)]
        if path in targets:
            earlier.setdefault(path, []).append(targets[path])
            if path in repeated or earlier[path][0].shape == output.shape[:-1]:
                repeated.add(path)
                del earlier[path]
        targets[path] = _Target(output.shape[:-1], places, ranks, inputs, values)
        while held() > _TARGETS and per_input > 1:
            per_input *= 0.8
            targets.update((path, each.thinned(per_input)) for path, each in targets.items())
            earlier.update((path, [x.thinned(per_input) for x in each]) for path, each in earlier.items())

    def held() -> int:
        return sum(each.values.numel() for each in chain(targets.values(), *earlier.values()))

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
    calls = {path: [*earlier.get(path, ()), last] for path, last in targets.items() if path not in repeated}
    return {path: each for path, each in calls.items() if len(each) == 1 or not any(x.summed for x in each)}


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
