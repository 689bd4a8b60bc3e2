"""`Choice`: a place where a supernet chooses an operation, and how a search tells it which to run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from hyperprune.config.spaces import NONE, OwnSpace
from hyperprune.errors import InputError, gist
from hyperprune.structure.calls import Call

Mix = Sequence[int] | Tensor  # a route, or weights [edges, operations]
_MIX = ContextVar[Mix | None]("mix", default=None)


@contextmanager
def mixing(mix: Mix) -> Iterator[None]:
    token = _MIX.set(mix)
    try:
        yield
    finally:
        _MIX.reset(token)


class Choice(nn.ModuleDict):
    """Options by name, of which an architecture search keeps one. Until then, it runs the first.

    All take the same arguments, and return the same shapes. `nn.Identity()` is the option to skip.
    """

    _edge: int  # its row in a mix
    _operations: Sequence[str]  # the names of a mix's columns

    def __init__(self, options: Mapping[str, nn.Module]) -> None:
        usage = 'Write it like Choice({"conv": nn.Conv2d(8, 8, 1), "skip": nn.Identity()}).'
        if not isinstance(options, Mapping | nn.ModuleDict) or not options:
            raise InputError(f"hyperprune.Choice: needs a dict of one option or more. {usage}")
        if empty := [name for name, option in options.items() if option is None]:
            raise InputError(f"hyperprune.Choice: the option {empty[0]!r} is None. {usage}")
        if taken := [name for name in options if isinstance(name, str) and hasattr(Choice, name)]:
            raise InputError(
                f"hyperprune.Choice: every module has a method {taken[0]!r}. Rename that option."
            )
        try:
            super().__init__(options)
        except (KeyError, TypeError) as error:
            raise InputError(f"hyperprune.Choice: cannot hold an option ({gist(error)}). {usage}") from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        mix = _MIX.get() if len(self) > 1 else None
        if not isinstance(mix, Tensor):
            name = next(iter(self), NONE) if mix is None else self._operations[mix[self._edge]]
            return self[name](*args, **kwargs) if name in self else None  # as for a cell's `none`
        weights, call = dict(zip(self._operations, mix[self._edge], strict=True)), Call(args, kwargs)

        def weighted(*outputs: Tensor) -> Tensor:
            first, *others = (weights[name] * output for name, output in zip(self, outputs, strict=True))
            return sum(others, first)

        outputs = [call.map(self._handed).on(option) for option in self.values()]
        return tree_map(lambda *each: weighted(*each) if isinstance(each[0], Tensor) else each[0], *outputs)

    def _handed(self, x: Tensor) -> Tensor:
        """What one of several options gets of an input, which it may write to."""
        return x.clone()

    def parameters_by_operation(self) -> Iterator[tuple[tuple[int, int], list[nn.Parameter]]]:
        """With each one's row and column in a mix."""
        for name, option in self.items():
            yield (self._edge, self._operations.index(name)), list(option.parameters())


def choices_in(net: nn.Module) -> dict[str, Choice]:
    """Those with something to choose, by path."""
    return {path: each for path, each in net.named_modules() if isinstance(each, Choice) and len(each) > 1}


def names_in(net: nn.Module) -> dict[str, list[str]]:
    return {path: list(choice) for path, choice in choices_in(net).items()}


def common_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Those that are used whatever is chosen."""
    if isinstance(module, Choice) and len(module) > 1:
        return []
    inner = (parameter for child in module.children() for parameter in common_parameters(child))
    return list(dict.fromkeys([*module.parameters(recurse=False), *inner]))


def arranged(net: nn.Module, options: Mapping[str, Any]) -> nn.Module:
    """The user's supernet, ready for a mix, or with only the options of `options["genotype"]` left in it."""
    if "choices" not in options:
        return net
    space = OwnSpace(options["choices"])
    found = {path: each for path, each in net.named_modules() if isinstance(each, Choice)}
    chosen = space.names(space.parse(options["genotype"])) if "genotype" in options else {}
    for edge, (path, names) in enumerate(options["choices"].items()):
        needed = [chosen[path]] if chosen else names
        if path not in found or any(name not in found[path] for name in needed):
            raise InputError(
                f"The model has no Choice at {path!r} with {', '.join(needed)}. "
                "Build the supernet that was searched."
            )
        if not chosen and (added := [name for name in found[path] if name not in names]):
            raise InputError(
                f"The Choice at {path!r} has the option {added[0]!r}, which the trained supernet lacks. "
                "Remove the option, or train the supernet anew without model.weights."
            )
        found[path]._edge, found[path]._operations = edge, space.operations
        for name in [name for name in found[path] if name not in needed]:
            del found[path][name]
    return net
