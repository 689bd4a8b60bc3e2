"""What users tell the tracer about layers of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hyperprune.errors import InputError


@dataclass(frozen=True)
class Rule:
    rewrite: Callable[[Any], None] | None
    channelwise: bool


RULES: dict[type[nn.Module], Rule] = {}


def register_rule(
    cls: type[nn.Module], rule: Callable[[Any], None] | None = None, *, channelwise: bool = False
) -> None:
    """Teach the tracer about `cls` and its subclasses.

    `rule(layer)` is called once the layer's tensors and children are cut, and sets the attributes that
    depend on them, to numbers or lists of numbers. It replaces the tracer's own guesses for that class.

    `channelwise` promises that channel c of the output (axis 1) depends only on channel c of the inputs,
    and on entry c of any parameter or buffer with an axis of that length. The tracer then stays outside.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise InputError(f"register_rule: {cls!r} is not a subclass of nn.Module. Pass the layer's class.")
    if not callable(rule) and not (rule is None and channelwise):
        raise InputError("register_rule: give a function that takes the cut layer, or channelwise=True.")
    RULES[cls] = Rule(rule, channelwise)


def rule_for(module: nn.Module) -> Rule | None:
    return next((RULES[cls] for cls in type(module).__mro__ if cls in RULES), None)
