"""An optimiser, loss, augmentation or search method of the user's own, to call and to find fault with."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

from hyperprune.config.paths import label_of
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.plan.usercode import blame, load_function

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Handed(str):
    """A callable that `prune` was handed, where a setting would have `FILE.py:function`."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        name = cls(f"{getattr(function, '__name__', type(function).__name__)}()")  # so it is no name of ours
        name.function = function
        return name


class Part:
    def __init__(self, key: str, name: str) -> None:
        """`key` is the setting that has the value `name`."""
        self._handed = name.function if isinstance(name, Handed) else None
        self.key = key if self._handed is None else key.rpartition(".")[2].replace("methods", "method")
        self.name, self.label = name, label_of(name)

    @cached_property
    def function(self) -> Callable[..., Any]:
        return load_function(self.key, self.name) if self._handed is None else self._handed

    @cached_property
    def instance(self) -> Callable[..., Any]:
        """The function, or what it makes if it is a class or takes no arguments."""
        if not isinstance(self.function, type) and parameters_of(self.function, variadic=True):
            return self.function
        with self.running():
            made = self.function()
        if not callable(made):
            raise self.fault(f"takes no arguments, and returns {kind_of(made)}. Give it its parameters.")
        return made

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._handed is None:
            with blame(self.key, self.name):
                yield
            return
        try:
            yield
        except HyperpruneError:
            raise
        except Exception as error:
            raise self.fault(f"fails ({gist(error)}).") from error

    def says(self, text: str) -> str:
        return f"{self.key}: {self.label} {text}"

    def fault(self, problem: str) -> InputError:
        return InputError(self.says(problem))


def parameters_of(function: Any, variadic: bool = False) -> list[inspect.Parameter]:
    """A module's are those of its `forward`. Compiled functions may not say, and then take any."""
    called = function if isinstance(function, type) else getattr(function, "forward", function)
    try:
        found = list(inspect.signature(called).parameters.values())
    except ValueError:
        found = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
    return [each for each in found if variadic or each.kind not in _VARIADIC]


def takes_any_keyword(function: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in parameters_of(function, variadic=True))


def kind_of(value: Any) -> str:
    """What a function returned, for a message."""
    shape = getattr(value, "shape", None)
    return "None" if value is None else f"a {type(value).__name__}" if shape is None else f"shape {[*shape]}"
