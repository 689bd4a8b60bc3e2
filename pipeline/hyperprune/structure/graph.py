"""What one forward pass did: its ATen operations, their tensors' shapes, and the modules that ran them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

# A call of a torch function: the module that made it, the function, and how many such calls came before.
CallKey = tuple[str, str, int]
Site = Hashable  # where the code reads a tensor's values; the same in every repeat of its block
Answer = bool | int | float


@dataclass(eq=False)
class Value:
    """A tensor of the forward pass, without its data."""

    number: int
    shape: tuple[int, ...]
    live: bool = False  # computed from the model's inputs
    learnt: bool = False  # computed from its weights, so that a cut changes it
    name: str | None = None  # of a parameter or buffer
    content: Any = None  # of a small constant, which may have been computed from a width

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Scope:
    """One call of a module."""

    path: str
    kind: str  # shared by the repeats of a block: the class, and the path without its numbers
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    nodes: list["Node"] = field(default_factory=list)  # its own, not its children's
    span: slice = field(default_factory=lambda: slice(0))  # of the graph's nodes, its children's too
    returns_tensor: bool = False  # and not a container

    @property
    def title(self) -> str:
        return self.path or "the model's forward"


@dataclass(eq=False)
class Node:
    """One operation. In-place forms carry the name of the plain one."""

    op: str
    args: dict[str, Any]  # by their names in the ATen schema, with a Value for each tensor
    outputs: list[Value]
    scope: Scope
    place: str  # the same for this operation in every repeat of its block
    call: CallKey | None = None  # the torch function around it, if that had the same first argument
    views: bool = False  # its outputs share the memory of its first argument
    writes: bool = False  # to its first argument

    @property
    def inputs(self) -> list[Value]:
        return list(values_in(list(self.args.values())))

    @property
    def first(self) -> Value:
        return next(values_in(list(self.args.values())))

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def title(self) -> str:
        return f"{self.op} in {self.scope.title}"


@dataclass(frozen=True)
class Check:
    """The code takes values out of a tensor that was computed from the inputs, as in `if mask.all()`."""

    title: str
    answer: Answer | None  # None for many values at once
    learnt: bool
    of_finiteness: bool

    @property
    def yes_or_no(self) -> bool:
        return isinstance(self.answer, bool)


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    stored: list[Value] = field(default_factory=list)  # activations that outlive the pass, as hooks keep them
    calls: set[CallKey] = field(default_factory=set)
    checks: dict[Site, Check] = field(default_factory=dict)  # the first at each site, in order
    dependence: str | None = None  # why no recording can stand for the pass on other data
    error: Exception | None = None  # what ended the pass early
    operation_failed: bool = False  # and it was not the model's own code that raised the error


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from values_in(item)
