"""Two things that a model must be before its graph means anything: finite, and all within its copy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hyperprune.errors import InputError, some
from hyperprune.structure.calls import tensors_in
from hyperprune.structure.copying import named_tensors


def unsound_weights(model: nn.Module) -> list[str]:
    """What is wrong with each weight or running statistic. Other buffers may be masks, with infinities."""
    faults = []
    for name, tensor in named_tensors(model).items():
        if isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var")):
            mask = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if tensor.is_floating_point() and not (tensor < torch.inf if mask else tensor.isfinite()).all():
                faults.append(f"{name} holds NaN or infinity")
            elif name.endswith("running_var") and (tensor < 0).any():
                faults.append(f"{name} holds a negative variance")
    return faults


def require_sound_weights(model: nn.Module) -> None:
    if faults := unsound_weights(model):
        raise InputError(
            f"The model's weights are not finite, or not valid:\n{some(faults, 5)}\n"
            "Load weights from before its training diverged."
        )


class Entangled(InputError):
    """A copy reached into its original, by a way that copying cannot turn round."""


@contextmanager
def untouched(original: nn.Module) -> Iterator[None]:
    """For running a copy. Using a tensor of `original` is refused. So is storing on it, which is undone."""
    held = [
        (f"{path}.{name}".strip("."), each, each.copy())
        for path, module in original.named_modules()
        for name, each in (("", vars(module)), *vars(module).items())
        if isinstance(each, dict | list)
    ]
    changed = []
    try:
        with _Watch(original):
            yield
    finally:
        for name, now, before in held:
            if len(now) != len(before) or not all(map(is_, _items(now), _items(before))):
                changed.append(name or "itself")
                now.clear()
                (now.update if isinstance(now, dict) else now.extend)(before)
        if changed:
            raise _entangled(original, f"stores values on the original ({changed[0]})")


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


class _Watch(TorchFunctionMode):
    def __init__(self, original: nn.Module) -> None:
        self.original = original
        self.names = {id(tensor): name for name, tensor in named_tensors(original).items()}

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = args[0] if func is torch.Tensor.__deepcopy__ else [args, kwargs]  # its memo is large
        for tensor in tensors_in(operands):
            if id(tensor) in self.names:
                raise _entangled(self.original, f"uses the original's {self.names[id(tensor)]}")
        return func(*args, **(kwargs or {}))


def _entangled(model: nn.Module, deed: str) -> Entangled:
    suspects = [
        f"{what} of {path or 'the model'}"
        for path, module in model.named_modules()
        for what in (
            *(["a hook"] if module._forward_hooks or module._forward_pre_hooks else []),
            *(f"`{name}`" for name, held in vars(module).items() if isinstance(held, FunctionType)),
        )
    ]
    return Entangled(
        f"The model cannot be copied: its copy still {deed}. A hook, closure or method reaches it through "
        f"a global or an outside object{'; look at ' + ', '.join(suspects[:3]) if suspects else ''}. "
        "Let that code use `self`, or the module that a hook is given."
    )
