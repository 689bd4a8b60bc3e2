"""Seeing what passes through a network's layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from hyperprune.structure.calls import Call

# The key of a forward hook that only puts a model's outputs into the form that a task takes. Torch numbers
# its own hooks from 0, and edits theirs down from -1.
READOUT = -1000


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


@contextmanager
def calls_to(model: nn.Module, paths: Iterable[str]) -> Iterator[dict[str, list[Call]]]:
    """Collects copies of the arguments with which each of these modules is called."""
    calls: dict[str, list[Call]] = {}

    def note(path: str, call: Call) -> AbstractContextManager[None]:
        calls.setdefault(path, []).append(Call.of(model.get_submodule(path), call).copy())
        return nullcontext()

    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(around_calls(model.get_submodule(path), partial(note, path)))
        yield calls


@contextmanager
def around_calls(module: nn.Module, context: Callable[[Call], AbstractContextManager[Any]]) -> Iterator[None]:
    """Each call of `module`, with its hooks, or of its bare `forward`, runs within `context`.

    A context that yields a list finds the outputs in it.
    """
    running = False

    def within(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal running
        if running:
            return function(*args, **kwargs)
        running = True
        try:
            with context(Call(args, kwargs)) as told:
                outputs = function(*args, **kwargs)
                if isinstance(told, list):
                    told.append(outputs)
                return outputs
        finally:
            running = False

    held, names = vars(module), ("_call_impl", "forward")
    own = {name: held[name] for name in names if name in held}
    for name in names:
        held[name] = update_wrapper(partial(within, getattr(module, name)), getattr(module, name))
    try:
        yield
    finally:
        for name in names:
            del held[name]
        held.update(own)
