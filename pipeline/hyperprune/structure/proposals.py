"""Modules that choose what the rest of a network looks at, as a two-stage detector's region proposals do.

Such a module says `proposes = True`. It has no weights, and gives outputs of fixed shapes whatever the data,
so the tracer need not look inside. Two networks can be compared row by row only on the same proposals.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from hyperprune.structure.hooks import watching


def proposes(module: nn.Module) -> bool:
    return getattr(module, "proposes", False) is True


@contextmanager
def same_proposals(leader: nn.Module, follower: nn.Module) -> Iterator[None]:
    """Meanwhile `follower` proposes what `leader` last did. That has to run first, on the same batch."""
    made: dict[str, Any] = {}
    modules = {path: module for path, module in leader.named_modules() if proposes(module)}
    with watching(modules, lambda path, _, __, output: made.update({path: output})), ExitStack() as hooks:
        for path in modules:
            replay = partial(lambda path, *_: made[path], path)
            hooks.enter_context(follower.get_submodule(path).register_forward_hook(replay))
        yield
