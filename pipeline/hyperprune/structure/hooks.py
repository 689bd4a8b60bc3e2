"""Seeing what passes through a network's layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def watching(
    layers: Mapping[str, nn.Module], hook: Callable[..., None], before: bool = False
) -> Iterator[None]:
    """`hook` gets each call's path, layer and inputs, and unless it runs `before` the layer, the output."""
    with ExitStack() as hooks:
        for path, layer in layers.items():
            register: Any = layer.register_forward_pre_hook if before else layer.register_forward_hook
            hooks.enter_context(register(partial(hook, path)))
        yield
