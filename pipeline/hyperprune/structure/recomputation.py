"""Gradient checkpointing, which runs a block a second time during the backward pass.

By then the gates, swapped weights and hooks of the first run are gone, so the gradients would be those of
another network.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from hyperprune.errors import InputError
from hyperprune.structure.hooks import watching

_NOT_REENTRANT = "_checkpoint_without_reentrant_generator"  # later releases add a suffix


@contextmanager
def no_checkpointing() -> Iterator[None]:
    """`torch.utils.checkpoint` just calls its function. That costs memory, and changes no value."""

    def call(function: Callable[..., Any], _: bool, *args: Any) -> Any:
        return function(*args)

    def nothing_around(*_: Any, **__: Any) -> Iterator[None]:
        yield

    # Models hold the public function under names of their own, and it looks these up at each call.
    names = vars(checkpoint)
    plain: dict[str, Any] = {name: nothing_around for name in names if name.startswith(_NOT_REENTRANT)}
    plain["CheckpointFunction"] = SimpleNamespace(apply=call)
    before = {name: names[name] for name in plain}
    names.update(plain)
    try:
        yield
    finally:
        names.update(before)


@contextmanager
def differentiated(layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Refuse hand-written checkpointing around any of `layers`, where gradients are wanted."""
    with watching(layers if torch.is_grad_enabled() else {}, _refuse_inside_function, before=True):
        yield


def _refuse_inside_function(path: str, *_: Any) -> None:
    # The forward pass of an autograd Function turns off both kinds of gradient, and `no_grad` only one.
    if not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        raise InputError(
            f"{path} runs inside an autograd Function, so the search would get wrong gradients. Turn this "
            "gradient checkpointing off, use torch.utils.checkpoint for it, or choose the method `magnitude`."
        )
