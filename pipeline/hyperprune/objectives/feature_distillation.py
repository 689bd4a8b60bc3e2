"""Distilling the last feature map, after the hints of Romero et al., FitNets, ICLR 2015.

A cut network's channels are some of its teacher's, so they are compared as they are, with no layer between.
The map of a teacher that sees larger pictures is pooled to the student's. A network with several pathways
has a last map in each.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from hyperprune.objectives.distillation import Wrapped, relative_error
from hyperprune.protocols import Batch, Forward, Metrics
from hyperprune.structure import Cut
from hyperprune.structure.copying import duplicate, in_mode
from hyperprune.structure.hooks import watching
from hyperprune.structure.resize import EXTRA_TOKENS, Regrid, Size, resizes_in

Run = Callable[[Any], Any]  # feeds one batch to the network that it is given
Recorded = tuple[dict[str, Any], dict[str, Any]]  # our maps and theirs, by path


class Maps(Protocol):
    """Where two networks' features answer to each other."""

    @property
    def ours(self) -> Mapping[str, nn.Module]: ...

    def recording(self) -> AbstractContextManager[Recorded]: ...

    def error(self, maps: Recorded) -> Tensor: ...


FindMaps = Callable[[nn.Module, nn.Module, Cut, Run], Maps | None]  # of a student, its teacher and its cut


def map_error(ours: Tensor, theirs: Tensor) -> Tensor:
    theirs, axes = theirs.float(), list(range(1, theirs.ndim))
    return relative_error((ours.float() - theirs).square().sum(axes), theirs.square().sum(axes))


@dataclass(frozen=True)
class FeatureMaps:
    """The last map of each pathway."""

    ours: Mapping[str, nn.Module]  # by path, the layer that gives each pathway's map
    theirs: Mapping[str, nn.Module]
    reader: str  # the weight that takes the map in, perhaps pooled or flattened
    final: bool  # whether that weight is the network's last
    axis: int = 1
    kept: Tensor | None = None  # the teacher's channels that the student still has, if not all
    pooling: Regrid | None = None

    @contextmanager
    def recording(self) -> Iterator[Recorded]:
        """Run both networks inside this, and pass what it yields to `error`."""
        maps: Recorded = {}, {}
        with (
            watching(self.ours, lambda path, _, __, output: maps[0].update({path: output})),
            watching(self.theirs, lambda path, _, __, output: maps[1].update({path: output})),
        ):
            yield maps

    def error(self, maps: Recorded) -> Tensor:
        """The mean over pathways and examples of ‖ours − theirs‖² / ‖theirs‖²."""
        return torch.stack([self._error(maps[0][path], maps[1][path]) for path in self.ours]).mean()

    def _error(self, ours: Tensor, theirs: Tensor) -> Tensor:
        theirs = theirs if self.kept is None else theirs.index_select(self.axis, self.kept)
        return map_error(
            ours, self.pooling(theirs.float(), F.adaptive_avg_pool2d) if self.pooling else theirs
        )


@dataclass(frozen=True)
class FeatureDistillation(Wrapped):
    """Adds the error of the feature map to an objective that runs both networks."""

    maps: Maps
    weight: float
    gates: Tensor | None = None  # in a search, those of the map's channels

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        with self.maps.recording() as (ours, theirs):
            metrics = self.objective.loss(forward, batch)
        if min(len(ours), len(theirs)) < len(self.maps.ours):  # this batch took another branch
            return metrics
        if self.gates is not None:
            ours = {path: _under(self.gates, each) for path, each in ours.items()}
        error = self.maps.error((ours, theirs))
        return metrics | {"loss": metrics["loss"] + self.weight * error, "feature_error": error}


def _under(gates: Tensor, features: Tensor) -> Tensor:
    """Channels come first or last. A reader of the flattened map has a gate for each entry."""
    if features.shape[1] == len(gates):
        return features * gates.view(-1, *[1] * (features.ndim - 2))
    if features.shape[-1] == len(gates):
        return features * gates
    return features * gates.view(features.shape[1:]) if features[0].numel() == len(gates) else features


def feature_maps(student: nn.Module, teacher: nn.Module, cut: Cut, run: Run) -> FeatureMaps | None:
    """Of a `student` that `cut` made from the teacher's architecture. None if it has no map to compare."""
    shapes = dict(_calls(student, run))
    calls = [call for call in _calls(teacher, run) if shapes.get(call[0]) or not cut.removes(call[0])]
    weighted = [i for i, (path, _) in enumerate(calls) if _mixes(teacher.get_submodule(path))]
    maps = [i for i in range(max(weighted, default=0)) if sum(size > 1 for size in calls[i][1][1:]) > 1]
    if not maps:
        return None
    last = maps[-1]
    path, whole = calls[last]
    shape = shapes.get(path, ())
    if dict(calls)[path] != whole or len(shape) != len(whole):
        return None
    reader, *later = (f"{calls[i][0]}.weight" for i in weighted if i > last)
    paths = [path] if later else [each for each in _in_each_pathway(teacher, path) if shapes.get(each)]
    ours, theirs = ({each: net.get_submodule(each) for each in paths} for net in (student, teacher))
    found = FeatureMaps(ours, theirs, reader, not later)
    if resizes := resizes_in(cut.edits):
        resized = Cut({}, {}, edits=resizes).apply(duplicate(teacher, share_weights=True))
        if (smaller := dict(_calls(resized, run))[path]) != whole:
            if not (pooling := _pooling(whole, smaller, resizes[-1].shrink.given)):
                return None
            found, whole = replace(found, pooling=pooling), smaller
    if shape == whole:
        return found
    axis, *others = (axis for axis, size in enumerate(shape) if size != whole[axis])
    # The layer that reads the map knows its channels, or else the one that wrote it.
    writer = [(f"{calls[i][0]}.weight", 0) for i in weighted if i <= last][-1:]
    for weight, side in [] if others else [(reader, 1), *writer]:
        lost = cut.tensors.get(weight)
        if lost and (lost.dense[side], lost.shape[side]) == (whole[axis], shape[axis]):
            device = next(student.parameters()).device
            return replace(found, axis=axis, kept=torch.tensor(lost.kept[side], device=device))
    return None


def _in_each_pathway(model: nn.Module, path: str) -> list[str]:
    """`path`, and that of the same layer in any other of the `PATHWAYS` that a network names."""
    for name, module in model.named_modules():
        pathways = [f"{name}.{each}.".lstrip(".") for each in getattr(module, "PATHWAYS", ())]
        for own in filter(path.startswith, pathways):
            return [each + path.removeprefix(own) for each in pathways]
    return [path]


def _pooling(large: tuple[int, ...], small: tuple[int, ...], picture: Size) -> Regrid | None:
    """From the shapes of one map at two sizes of the picture."""
    axis, *others = (axis for axis, size in enumerate(small) if size != large[axis])
    if len(large) > 3:
        axis = min(axis, len(large) - 2)
        before, after = ((shape[axis], shape[axis + 1]) for shape in (large, small))
        return Regrid(axis, None, before, after) if axis and set(others) <= {axis + 1} else None
    for extra in range(min(EXTRA_TOKENS + 1, small[axis])) if axis and not others else ():
        grids = [_grid(shape[axis] - extra, picture) for shape in (large, small)]
        if grids[0] and grids[1]:
            return Regrid(axis, extra, grids[0], grids[1])
    return None


def _grid(tokens: int, picture: Size) -> Size | None:
    """The one that has so many, and about the picture's shape."""
    ratio = picture[1] / picture[0]
    grids = [(height, tokens // height) for height in range(1, tokens + 1) if tokens % height == 0]
    return next((grid for grid in grids if abs(grid[1] - ratio * grid[0]) < max(1, ratio)), None)


def _mixes(layer: nn.Module) -> bool:
    """Whether it has a kernel or a matrix, and not just a scale."""
    return isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.ndim > 1


@torch.no_grad()
def _calls(model: nn.Module, run: Run) -> list[tuple[str, tuple[int, ...]]]:
    """The modules in the order in which they return, with the shapes that they give."""
    calls = []

    def note(path: str, _: nn.Module, __: Any, output: Any) -> None:
        calls.append((path, tuple(output.shape) if isinstance(output, Tensor) else ()))

    passed_over = (torch.jit.ScriptModule, _DropoutNd)  # the one takes no hooks, and the other adds noise
    layers = {path: each for path, each in model.named_modules() if not isinstance(each, passed_over)}
    with in_mode(model, False), watching(layers, note):
        run(model)
    return calls
