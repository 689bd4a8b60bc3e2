"""The edit that lowers a model's resolution: it shrinks its pictures itself, so callers see no change."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.errors import InputError
from hyperprune.structure.calls import map_tensors
from hyperprune.structure.edits import Edit, joined

Size = tuple[int, int]
EXTRA_TOKENS = 8  # class and register tokens, at most
# The hook's key. Torch numbers hooks from 0 in each process, and would overwrite one that was unpickled.
_HOOK = -1
_UP = 1 + 2**-22  # so that a side times its scale is not rounded down, in float32 either


@dataclass(frozen=True)
class Shrink:
    """A forward pre-hook. Pictures of the size `given` become `size`, and others shrink in proportion."""

    channels: int
    given: Size
    size: Size

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(self.shrunk, (args, kwargs))

    def shrunk(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or not x.is_floating_point() or x.shape[1] != self.channels:
            return x
        # By scales, it is a single ONNX node with a known shape. Bicubic would take fifty times as long.
        scales = [_UP * new / old for new, old in zip(self.size, self.given, strict=True)]
        return F.interpolate(x, scale_factor=scales, mode="bilinear")


def shrink_of(model: nn.Module) -> Any:
    """The model's `Shrink`, or None."""
    return model._forward_pre_hooks.get(_HOOK)


def locates(model: nn.Module) -> bool:
    """Whether it says `answers_in_input_pixels`, as a detector does.

    Its outputs may then be as many as the places that it looks at, and mean the same at any size.
    """
    return any(getattr(each, "answers_in_input_pixels", False) is True for each in model.modules())


@dataclass(frozen=True)
class Regrid:
    """From one grid of places to another, in a tensor that has an entry for each."""

    axis: int
    extra: int | None  # tokens before the flattened grid; None if it lies along `axis` and the next
    before: Size
    after: Size

    def __call__(self, x: Tensor, resample: Callable[[Tensor, Size], Tensor]) -> Tensor:
        """`resample` takes and gives N×C×H×W."""
        axes = self.axis, self.axis + 1
        if self.extra is not None:
            first, grid = x.tensor_split([self.extra], self.axis)
            grid = replace(self, extra=None)(grid.unflatten(self.axis, self.before), resample)
            return torch.cat([first, grid.flatten(*axes)], self.axis)
        x = x.movedim(axes, (-2, -1))
        small = resample(x.reshape(1, -1, *self.before), self.after)
        return small.reshape(*x.shape[:-2], *self.after).movedim((-2, -1), axes)


@dataclass(frozen=True)
class Positions(Regrid):
    """Of a position embedding, or of the indices into one."""

    name: str

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.before if self.extra is None else (self.extra + math.prod(self.before),)

    def lengths_in(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.shape[self.axis : self.axis + len(self.lengths)])

    def resampled(self, tensor: Tensor) -> Tensor:
        x = tensor.detach()
        if x.is_floating_point():
            x = self(x.float(), partial(F.interpolate, mode="bicubic", antialias=True)).to(x.dtype)
        else:
            x = x.narrow(self.axis, 0, (self.extra or 0) + math.prod(self.after))
        x = x.clone(memory_format=torch.contiguous_format)
        return nn.Parameter(x, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else x


@dataclass(frozen=True)
class Resize:
    """It replaces an earlier one. What lay in a branch that has been removed is passed over."""

    kind: ClassVar[str] = "resize"

    shrink: Shrink
    positions: tuple[Positions, ...] = ()
    sizes: tuple[tuple[str, int | Size], ...] = ()  # attributes that hold the input's size or a grid's
    path: str = ""  # of the module that takes the pictures; the names above start there

    def misfits(self, modules: Mapping[str, nn.Module]) -> list[str]:
        if self.path not in modules:
            return [f"{self.path}: no such module"]
        return [
            self._misfit(each)
            for each in self.positions
            if isinstance(tensor := _held(modules[self.path], each.name), Tensor)
            if each.lengths_in(tensor) < each.lengths  # an earlier resize may bring a longer one down
        ]

    def _misfit(self, positions: Positions) -> str:
        grid = "×".join(map(str, positions.before))
        return f"{joined(self.path, positions.name)}: does not hold the positions of a {grid} grid"

    def apply(self, model: nn.Module) -> None:
        model = model.get_submodule(self.path)
        for each in self.positions:
            if not isinstance(tensor := _held(model, each.name), Tensor):
                continue
            if each.lengths_in(tensor) != each.lengths:
                raise InputError(f"{self._misfit(each)}. Pass the model as it was built for pruning.")
            _replace(model, tensor, each.resampled(tensor))
        for name, size in self.sizes:
            if type(old := _held(model, name)) in (int, list, tuple):
                path, _, attribute = name.rpartition(".")
                vars(model.get_submodule(path))[attribute] = (
                    size if isinstance(size, int) else type(old)(size)
                )
        model._forward_pre_hooks[_HOOK], model._forward_pre_hooks_with_kwargs[_HOOK] = self.shrink, True

    def under(self, path: str) -> Self:
        return replace(self, path=joined(path, self.path))

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            **_listed(asdict(self.shrink)),
            "positions": [_listed(asdict(each)) for each in self.positions],
            "sizes": _listed(dict(self.sizes)),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        shrink = Shrink(_whole(content["channels"]), _size(content["given"]), _size(content["size"]))
        positions = tuple(
            Positions(
                _whole(each["axis"], 0),
                None if each["extra"] is None else _whole(each["extra"], 0),
                *_falling(_size(each["before"]), _size(each["after"])),
                str(each["name"]),
            )
            for each in content["positions"]
        )
        _falling(shrink.given, shrink.size)
        sizes = [
            (name, (_size if isinstance(x, list) else _whole)(x)) for name, x in content["sizes"].items()
        ]
        return cls(shrink, positions, tuple(sizes), str(content["path"]))


def resizes_in(edits: Iterable[Edit]) -> tuple[Resize, ...]:
    return tuple(edit for edit in edits if isinstance(edit, Resize))


def _held(model: nn.Module, name: str) -> Any:
    path, _, attribute = name.rpartition(".")
    try:
        return getattr(model.get_submodule(path), attribute)
    except AttributeError:
        return None


def _replace(model: nn.Module, old: Tensor, new: Tensor) -> None:
    """Under all of its names."""
    for module in model.modules():
        for name, held in {**vars(module), **module._parameters, **module._buffers}.items():
            if held is old:
                setattr(module, name, new)
                if isinstance(module, nn.Embedding):
                    module.num_embeddings = len(new)


def _listed(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in entries.items()}


def _whole(value: Any, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"the resize has {value!r} for a size")
    return value


def _size(value: Any) -> Size:
    height, width = map(_whole, value)
    return height, width


def _falling(before: Size, after: Size) -> tuple[Size, Size]:
    if after[0] > before[0] or after[1] > before[1]:
        raise ValueError(f"the resize grows from {list(before)} to {list(after)}")
    return before, after
