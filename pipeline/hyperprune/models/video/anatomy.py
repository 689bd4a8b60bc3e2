"""Finding a backbone's stem, residual blocks and head by watching one forward pass, whatever their names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hyperprune.errors import InputError, gist
from hyperprune.structure.calls import tensors_in
from hyperprune.structure.copying import in_mode

_SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__")


@dataclass
class Call:
    path: str
    module: nn.Module
    input: Any
    output: Any = None


@dataclass
class Anatomy:
    channels_last: bool  # whether the backbone's code runs in that layout
    calls: list[Call] = field(default_factory=list)  # in the order in which they start; the backbone first
    # The first convolution of each residual branch, and the module that adds the branch to its skip.
    branches: dict[str, Call] = field(default_factory=dict)

    def of_kind(self, kind: Any) -> list[Call]:
        return [call for call in self.calls if isinstance(call.module, kind)]

    @property
    def stem(self) -> str:
        return self.of_kind(_ConvNd | nn.Linear)[0].path

    @property
    def first_norm(self) -> str | None:
        return next((call.path for call in self.of_kind(_BatchNorm)), None)

    def blocks(self) -> list[Call]:
        """The residual blocks, and those of their class without a skip. Empty unless each feeds the next."""
        blocks = self.of_kind(tuple({type(call.module) for call in self.branches.values()}))
        chained = all(a.output is b.input for a, b in pairwise(blocks))
        return blocks if chained and all(b.path and torch.is_tensor(b.output) for b in blocks) else []


class _Watcher(TorchFunctionMode):
    """Gives each tensor the longest run of convolutions behind it. A branch is a sum's longer operand."""

    def __init__(self, backbone: nn.Module, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.paths = {module: path for path, module in backbone.named_modules()}
        self.running: list[Call] = []
        self.runs = WeakIdKeyDictionary()

    def enter(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.running.append(Call(self.paths[module], module, inputs[0] if inputs else None))
        self.anatomy.calls.append(self.running[-1])

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        call = self.running.pop()
        call.output = output
        if isinstance(module, nn.Conv2d):
            self.runs[output] = (*self.runs.get(output, ()), call.path)

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = [x for x in tensors_in([args, kwargs]) if x in self.runs]
        runs = sorted((self.runs[x] for x in operands), key=len)
        if (
            getattr(func, "__name__", "") in _SUMS
            and len(runs) == 2
            and operands[0].shape == operands[1].shape
        ):
            skip, branch = runs
            if len(branch) > len(skip) and (own := [path for path in branch if path not in skip]):
                self.anatomy.branches.setdefault(own[0], self.running[-1])
        for output in tensors_in(result) if runs else ():
            self.runs[output] = runs[-1]
        return result


def examine(backbone: nn.Module, channels: Sequence[int], size: Sequence[int]) -> Anatomy:
    """On one input of `size`, with the first number of `channels` that the backbone takes."""
    device, failures = next(backbone.parameters(), torch.empty(0)).device, []
    for count in channels:
        for channels_last in (True, False) if len(size) == 2 else (False,):
            layout = torch.channels_last if channels_last else torch.contiguous_format
            try:
                example = torch.zeros(1, count, *size, device=device).to(memory_format=layout)
                return _watch(backbone, example, Anatomy(channels_last))
            except Exception as error:
                failures.append(gist(error))
    keys = "data.image_size" if len(size) == 2 else "data.image_size and video.segments"
    shape = "×".join(map(str, [channels[0], *size]))
    raise InputError(
        f"model.name: the backbone fails on {shape} input ({failures[0]}).\nSet {keys} to what it takes."
    )


def _watch(backbone: nn.Module, example: Tensor, anatomy: Anatomy) -> Anatomy:
    watcher = _Watcher(backbone, anatomy)
    hooks = [module.register_forward_pre_hook(watcher.enter) for module in watcher.paths]
    hooks += [module.register_forward_hook(watcher.leave) for module in watcher.paths]
    try:
        with in_mode(backbone, False), torch.no_grad(), watcher:
            backbone(example)
    finally:
        for hook in hooks:
            hook.remove()
    return anatomy
