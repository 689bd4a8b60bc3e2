"""The arguments of one forward pass."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

Example = Tensor | Sequence[Any] | Mapping[str, Any]


def tensors_in(thing: Any) -> Iterator[Tensor]:
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, Mapping):
        yield from tensors_in(list(thing.values()))
    elif isinstance(thing, list | tuple):
        for item in thing:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(thing):
        yield from tensors_in([getattr(thing, field.name) for field in dataclasses.fields(thing)])


def map_tensors(change: Callable[[Tensor], Tensor], thing: Any) -> Any:
    """A copy of the containers in `thing`, with each tensor changed."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if isinstance(leaf, MutableMapping):  # of a class of its own, as tokenisers give
            entries, leaf = map_tensors(change, dict(leaf)), copy.copy(leaf)
            leaf.update(entries)
        elif isinstance(leaf, Mapping) and list(tensors_in(leaf)):
            return _like(leaf, map_tensors(change, dict(leaf)))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type) and list(tensors_in(leaf)):
            leaf = copy.copy(leaf)
            for each in dataclasses.fields(leaf):  # it may be frozen
                object.__setattr__(leaf, each.name, map_tensors(change, getattr(leaf, each.name)))
        return leaf

    return tree_map(changed, thing)


def _like(mapping: Any, entries: dict[Any, Any]) -> Mapping[Any, Any]:
    """A read-only mapping's class with other entries, if it can be made from a dict."""
    try:
        return type(mapping)(entries)
    except TypeError:
        return entries


def parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Those of its `forward`."""
    return _signature(model).parameters


def _signature(model: nn.Module) -> inspect.Signature:
    if isinstance(model, nn.DataParallel):
        return _signature(model.module)
    try:
        return inspect.signature(model.forward)
    except ValueError:  # built in, or scripted
        return inspect.signature(lambda *args, **kwargs: None)


@dataclass(frozen=True)
class Call:
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, example: "Example | Call") -> "Call":
        """A dict holds keywords, unless `forward` cannot take them all, and takes it as one argument."""
        if isinstance(example, Mapping):
            names = parameters_of(model)
            needed = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in names.values())
            takes_all = names.keys() >= example.keys() or any(p.kind is p.VAR_KEYWORD for p in names.values())
            whole = needed and (names.keys().isdisjoint(example) or (needed == 1 and not takes_all))
            example = cls((example,)) if whole else cls((), example)
        elif not isinstance(example, Call):
            example = cls(tuple(example) if isinstance(example, list | tuple) else (example,))
        # In the order of `forward`, since the first tensor tells the size of the batch.
        keys = [name for name in parameters_of(model) if name in example.kwargs] + list(example.kwargs)
        return cls(example.args, {key: example.kwargs[key] for key in keys})

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in([self.args, self.kwargs]))

    @property
    def batch(self) -> int:
        return next((len(tensor) for tensor in self.tensors if tensor.ndim), 1)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(*map_tensors(change, (tuple(self.args), dict(self.kwargs))))

    def copy(self) -> "Call":
        """With plain tensors of its own, which a model may write to."""
        return self.map(lambda tensor: tensor.detach().as_subclass(Tensor).clone())

    def resized(self, size: int) -> "Call":
        """With `size` examples. A tensor counts as batched if it is as long as the first."""
        batch = self.batch
        rows = [i % batch for i in range(size)]
        return self.map(lambda tensor: tensor.detach()[rows] if tensor.shape[:1] == (batch,) else tensor)

    def extended(self, others: Iterable["Call"]) -> "Call":
        """With the examples of those `others` that differ from it in nothing else."""

        def rows(call: Call) -> tuple[list[Tensor], str]:
            found: list[Tensor] = []

            def blank(x: Tensor) -> Any:
                found.extend([x] * (batched := x.shape[:1] == (call.batch,)))
                return (x.shape[1:], x.dtype) if batched else x

            return found, repr(call.map(blank))

        own, form = rows(self)
        columns = zip(own, *(found for found, other in map(rows, others) if other == form), strict=True)
        return self.map(lambda x: torch.cat(next(columns)) if x.shape[:1] == (self.batch,) else x)

    def on(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)
