"""The smaller pictures that a model can work on, and what has to change in it for each.

Position embeddings are found in the traced graph, and attributes that hold a size by their names and values.
A trial run rejects a wrong guess.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hyperprune.accelerators import double
from hyperprune.errors import InputError
from hyperprune.structure.calls import Call, Example, tensors_in
from hyperprune.structure.copying import duplicate, named_tensors
from hyperprune.structure.cut import Cut
from hyperprune.structure.edits import joined
from hyperprune.structure.graph import Graph, Value
from hyperprune.structure.macs import CONVOLUTIONS, FORMULAS, dense_macs
from hyperprune.structure.recording import record
from hyperprune.structure.resize import EXTRA_TOKENS, Positions, Resize, Shrink, Size, locates, shrink_of
from hyperprune.structure.trial import warmed_up

_SHARES = 0.5, 0.88  # of the side
_FEWEST, _MOST = 3, 5  # sizes to choose from
_SKEW = 0.03  # of the aspect ratio, at most, where the strides allow
_CHANNELS, _SIDE = 16, 8  # a picture has at most and at least so many
_COLUMNS = 8
_STRIDED = {*CONVOLUTIONS, "max_pool2d", "avg_pool2d"}
_SIDES = re.compile(r"img|image|grid|resolution|(input|feat\w*|map)_(size|shape|hw)|height|width|(^|_)[hw]$")
_COUNTS = re.compile(r"patches|tokens|positions|seq")
_NEITHER = re.compile(r"patch_(size|height|width|[hw]$)|window|kernel|stride|dim|chan|prefix|reg|cls|class")


def smaller_sizes(model: nn.Module, example: Example | Call) -> list[Size]:
    """A few falling heights and widths at which `model` does less work, and gives outputs of the same shapes.

    None if it takes one size only, if its input is no picture, or if its outputs follow that input's size,
    unless it `locates`.
    """
    if not (survey := _Survey.of(model, example)):
        return []
    tried = survey.sizes()
    sizes = [size for size in tried if survey.resize(size)]
    # Within one stride of the full size, the last map may keep its shape by rounding alone.
    near = all(min(survey.shrink.size) - min(size) < survey.stride for size in sizes)
    return [] if near and sizes != tried and not locates(model) else sizes


def resizing(model: nn.Module, example: Example | Call, size: Size) -> Cut:
    """The cut that makes `model`, or any cut of it, shrink pictures like `example` to `size`."""
    height, width = size
    survey = _Survey.of(model, example)
    if not (survey and (edit := survey.resize((height, width)))):
        raise InputError(
            f"The model cannot work on smaller pictures of {height}×{width}. Leave out the resolution lever."
        )
    return Cut({}, {}, edits=(edit,))


@torch.no_grad()
def follows_scale(model: nn.Module, example: Call, resize: Cut) -> bool:
    """Whether, on a real `example`, some output is in pixels, as a place or an area is.

    Where its last axis is short, each column is tried alone, since a box may come with its score.
    """
    full, small = (cut.apply(duplicate(model, share_weights=True)).eval() for cut in (Cut({}, {}), resize))
    before, after = shrink_of(full), shrink_of(small)
    ratio = (before.size if before else after.given)[0] / after.size[0]
    for theirs, ours in zip(*(tensors_in(example.copy().on(each)) for each in (full, small)), strict=True):
        columns = theirs.shape[-1] if theirs.ndim > 1 and theirs.shape[-1] <= _COLUMNS else 1
        theirs, ours = (double(x).reshape(-1, columns) for x in (theirs, ours))
        same, *scaled = ((ratio**power * ours - theirs).norm(dim=0) for power in range(3))
        if (torch.minimum(*scaled) < same / 2).any():
            return True
    return False


class _Grid(NamedTuple):
    """The places of a feature map, or the patches behind a row of tokens."""

    size: Size
    stride: int

    def less(self, pixels: Size) -> Size:
        return self.size[0] - pixels[0] // self.stride, self.size[1] - pixels[1] // self.stride


class _Table(NamedTuple):
    name: str
    axis: int
    extra: int | None
    grid: _Grid


@dataclass(frozen=True)
class _Survey:
    model: nn.Module
    passes: list[tuple[Call, bool, Graph]]  # in eval mode, and in training mode if it runs there
    shrink: Shrink  # what it does so far
    maps: list[_Grid]
    tables: list[_Table]

    @classmethod
    def of(cls, model: nn.Module, example: Example | Call) -> "_Survey | None":
        call = Call.of(model, example)
        shapes = {x.shape[1:] for x in call.tensors if x.ndim == 4 and x.is_floating_point()}
        if len(shapes) != 1:
            return None
        channels, height, width = shapes.pop()
        if channels > _CHANNELS or min(height, width) < _SIDE:
            return None
        passes = []
        for training in (False, True):
            for inputs in (call.resized(1 + training), call):
                if (graph := _run(model, inputs, training)).error is None:
                    passes.append((inputs, training, graph))
                    break
            if not passes:
                return None
        graph = passes[0][2]
        if not any(output.ndim for output in graph.outputs):  # a loss hides the shapes behind it
            return None
        size = height, width
        if earlier := shrink_of(model):
            size = tuple(earlier.shrunk(torch.empty(0, channels, height, width)).shape[2:])
        maps = _maps(graph, size)
        if locates(model) or any(output.shape[2:] == (height, width) for output in graph.outputs):
            maps = list(dict.fromkeys(_halved(grid, size) for grid in maps))
        tables = list({table.name: table for table in _tables(model, graph, size, maps)}.values())
        return cls(model, passes, Shrink(channels, (height, width), size), maps, tables)

    @property
    def stride(self) -> int:
        return max((grid.stride for grid in self.maps), default=1)

    def sizes(self) -> list[Size]:
        """Multiples of the network's stride, or of a part of it where those are too few."""
        full, least = self.shrink.size, math.lcm(*(table.grid.stride for table in self.tables))
        steps = [math.lcm(least, self.stride)]
        while steps[-1] > least:
            half = steps[-1] // 2
            steps.append(half if half % least == 0 else least)
        short, long = min(full), max(full)
        for step in steps:
            sides = [n for n in range(step, short, step) if _SHARES[0] <= n / short <= _SHARES[1]][::-1]
            if len(sides) >= _FEWEST:
                break
        sizes = []
        for place in np.linspace(0, len(sides) - 1, min(len(sides), _MOST)):
            side = sides[round(place)]
            exact = long * side / short
            others = [each * round(exact / each) for each in steps if each <= step]
            other = next((n for n in others if abs(n / exact - 1) <= _SKEW), others[-1])
            sizes.append((side, other) if full[0] == short else (other, side))
        return sizes

    def resize(self, size: Size) -> Resize | None:
        shrink, full = Shrink(self.shrink.channels, self.shrink.given, size), self.shrink.size
        lost = full[0] - size[0], full[1] - size[1]
        if min(size) < 1 or min(lost) < 0:
            return None
        positions = tuple(
            Positions(axis, extra, grid.size, grid.less(lost), name)
            for name, axis, extra, grid in self.tables
        )
        sizes = tuple(self._attributes(lost))
        # A model that adapts its embedding itself does so in each call, and may just cut it short.
        attempts = [(positions, sizes), (positions, ())] * bool(positions) + [((), ()), ((), sizes)]
        edits = (Resize(shrink, *attempt) for attempt in dict.fromkeys(attempts))
        return next(filter(self._works, edits), None)

    def _attributes(self, lost: Size) -> Iterator[tuple[str, int | Size]]:
        grids = [*self.maps, *(table.grid for table in self.tables), _Grid(self.shrink.size, 1)]
        pairs = {grid.size: grid.less(lost) for grid in grids}
        sides = {old: new for before, after in pairs.items() for old, new in zip(before, after, strict=True)}
        counts = {
            math.prod(before) + extra: math.prod(after) + extra
            for extra in range(EXTRA_TOKENS, -1, -1)
            for before, after in pairs.items()
        }
        for path, module in self.model.named_modules():
            for name, held in () if type(module).__module__.startswith("torch.nn") else vars(module).items():
                side, count = (bool(each.search(name.lower())) for each in (_SIDES, _COUNTS))
                if _NEITHER.search(name.lower()):
                    continue
                if type(held) is int and (new := (count and counts.get(held)) or (side and sides.get(held))):
                    yield joined(path, name), new
                elif (side or count) and type(held) in (list, tuple) and list(map(type, held)) == [int, int]:
                    yield from [(joined(path, name), pairs[tuple(held)])] if tuple(held) in pairs else []

    def _works(self, edit: Resize) -> bool:
        if any(min(each.after) < 1 for each in edit.positions):
            return False
        for inputs, training, dense in self.passes:
            graph = _run(self.model, inputs, training, edit)
            if graph.error is not None or self._shapes(graph) != self._shapes(dense):
                return False
            if not training and sum(map(dense_macs, graph.nodes)) >= sum(map(dense_macs, dense.nodes)):
                return False
            if _uneven_pools(graph) > _uneven_pools(dense):
                return False
        return True

    def _shapes(self, graph: Graph) -> list[tuple[int, ...]]:
        """As far as a resize has to keep them."""
        return [x.shape[:1] if locates(self.model) else x.shape for x in graph.outputs]


def _uneven_pools(graph: Graph) -> int:
    """ONNX has no operator for these. They stretch a map to fit a flattening head, as in VGG."""
    pools = [node for node in graph.nodes if node.op.lstrip("_").startswith("adaptive_")]
    return sum(any(a % b for a, b in zip(n.first.shape, n.output.shape, strict=True)) for n in pools)


def _run(model: nn.Module, inputs: Call, training: bool, edit: Resize | None = None) -> Graph:
    with torch.inference_mode(False):
        twin = _with_buffers(model).train(training)
        if edit:
            edit.apply(twin)
    warmed_up(twin, inputs, training)
    return record(twin, inputs, strict=False)


def _with_buffers(model: nn.Module) -> nn.Module:
    """A disposable copy, in which tensors that are plain attributes have names too."""
    twin = duplicate(model, share_weights=True)
    for module in twin.modules():
        for name in [name for name, held in vars(module).items() if type(held) is Tensor]:
            module._buffers[name] = vars(module).pop(name)
    return twin


def _maps(graph: Graph, size: Size) -> list[_Grid]:
    grids = []
    for node in graph.nodes:
        if node.op in _STRIDED and node.output.live and node.output.ndim == 4:
            height, width = node.output.shape[2:]
            if min(height, width) > 1 and (ratio := size[0] / height) >= 1:
                exact = ratio % 1 == 0 and ratio * width == size[1]
                grids.append(_Grid((height, width), int(ratio) if exact else 2 ** round(math.log2(ratio))))
    return list(dict.fromkeys(grids))


def _halved(grid: _Grid, size: Size) -> _Grid:
    """With the stride of the halvings that make it, if any do: 180×240 gives 6×8 by 32, and not by 30."""
    stride = 2 ** round(math.log2(grid.stride))
    return grid._replace(stride=stride) if tuple(-(-n // stride) for n in size) == grid.size else grid


def _tables(model: nn.Module, graph: Graph, size: Size, maps: list[_Grid]) -> Iterator[_Table]:
    """The model's own tensors that are added to activations, place by place."""
    strides = [n for n in range(1, min(size) // 2 + 1) if size[0] % n == size[1] % n == 0]
    grids = [*maps, *(_Grid((size[0] // n, size[1] // n), n) for n in strides)]
    tensors = named_tensors(_with_buffers(model))
    sources: dict[Value, list[Value]] = {}  # of what does not depend on the input
    for node in graph.nodes:
        fixed = [
            source for x in node.inputs if not x.live for source in ([x] if x.name else sources.get(x, []))
        ]
        live = [x for x in node.inputs if x.live]
        if not live and node.op not in FORMULAS and node.op != "index":
            sources.update(dict.fromkeys(node.outputs, fixed))
        elif live and node.op == "add":
            present = [grid for grid in grids if _places(node.output.shape, [grid])]
            for source in fixed:
                tensor = tensors[str(source.name)]
                indices = not tensor.is_floating_point()
                if indices and tensor.flatten().tolist() != list(range(tensor.numel())):
                    continue
                if locates(model) and source.shape[-1:] in ((2,), (4,)):  # anchors, which are in pixels
                    continue
                if indices or sum(length > 1 for length in source.shape) > 1:  # or else it is a bias
                    yield from (
                        _Table(str(source.name), *each) for each in _places(source.shape, present)[:1]
                    )


def _places(shape: tuple[int, ...], grids: list[_Grid]) -> list[tuple[int, int | None, _Grid]]:
    """The ways in which axes of `shape` can hold one of `grids`, the likeliest first."""
    if len(shape) > 3:  # not tokens, so that a mask or a bias of attention is never taken for positions
        axes = (2, 1) if len(shape) == 4 else ()
        return [(axis, None, grid) for axis in axes for grid in grids if shape[axis : axis + 2] == grid.size]
    largest = sorted(grids, key=lambda grid: -math.prod(grid.size))
    found = [(axis, n - math.prod(grid.size), grid) for axis, n in enumerate(shape) for grid in largest]
    return [each for each in found if 0 <= each[1] <= EXTRA_TOKENS]
