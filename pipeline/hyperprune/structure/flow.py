"""The state of following channel ids through a model's graphs. The rules in `ops` fill it in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from hyperprune.structure.copying import named_tensors
from hyperprune.structure.graph import CallKey, Graph, Node, Value
from hyperprune.structure.statistics import GATED_FUNCTIONS, Reduction
from hyperprune.structure.ties import Ids, Ties

T = TypeVar("T")
Axes = list[Ids | None]
TensorAxis = tuple[str, int]  # of a parameter or buffer

# Layers whose attributes the rules in `ops` know by name.
STANDARD = (
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.Linear,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.PReLU,
    nn.Embedding,
    nn.RNNBase,
    nn.MultiheadAttention,
)


@dataclass(frozen=True)
class Pin:
    """Channels that failed a trial cut: an axis of a tensor, some operations before the one that failed."""

    place: str
    back: int
    op: str  # of the operation `back` steps earlier, among whose outputs and inputs the tensor is
    tensor: int
    axis: int
    problem: str
    pairs: bool = False  # they fail only when one is left, so it is enough to remove them in twos


@dataclass(frozen=True)
class Reading:
    """How to read what the graph leaves open. Trial cuts correct it."""

    choices: Mapping[str, int] = field(default_factory=dict)  # the option taken, where not the first
    # Places whose width the code takes from the module's input (0), or from that of the n-th layer back.
    bound: Mapping[str, int] = field(default_factory=dict)
    compared: frozenset[str] = frozenset()  # places whose inputs the code requires to be of one shape
    pins: tuple[Pin, ...] = ()


class Flow(Ties):
    def __init__(self, model: nn.Module, graphs: Sequence[Graph], reading: Reading) -> None:
        super().__init__()
        self.graphs, self.reading = graphs, reading
        self.modules = dict(model.named_modules())
        self.tensors = {name: [self.fresh(n) for n in t.shape] for name, t in named_tensors(model).items()}
        self._by_identity = {id(tensor): self.tensors[name] for name, tensor in named_tensors(model).items()}
        self.used = {value for graph in graphs for node in graph.nodes for value in node.inputs}
        self.used.update(value for graph in graphs for value in graph.outputs)
        self.axes: dict[Value, Axes] = {}
        self.origins: dict[Value, str] = {}  # rearranged weights, and the parameters they come from
        self.producers: list[tuple[str, Ids]] = []  # the layers that make channels, in network order
        self.rows: set[TensorAxis] = set()  # weight axes that make or filter channels
        self.columns: set[TensorAxis] = set()  # weight axes that read them, and so take the gates
        self.reductions: dict[CallKey, list[tuple[Reduction, Ids]]] = {}  # calls that take the gates
        self.counts: dict[Node, dict[str, Ids]] = {}  # arguments that must equal the number kept of some ids
        self.attributes: dict[tuple[str, str], Axes] = {}  # module attributes that do, entry by entry
        self.offers: dict[str, dict[str, int]] = {}  # for each kind of scope, its choices and their sizes
        self.guessed: dict[
            int, str
        ] = {}  # axes that a reshape was guessed to shrink: id() of each, and where
        self.regrets: set[str] = set()  # such guesses that led to an axis that cannot shrink
        self.blanks: dict[int, Ids | None] = {}  # axes along which all entries are alike, by id()
        self.grouped: dict[
            Node, Ids
        ] = {}  # norms and convolutions that can lose whole groups, or some of each
        self.whole_groups: set[Node] = set()  # convolutions that lose whole groups
        self.paired: list[Ids] = []  # to be removed in twos

    def __getitem__(self, value: Value) -> Axes:
        if value.name is not None:
            return list(self.tensors[value.name])
        return list(self.axes.get(value) or [None] * value.ndim)

    def __setitem__(self, value: Value, axes: Axes) -> None:
        self.axes[value] = axes

    def held(self, module: nn.Module, name: str) -> Axes:
        """The axes of one of a module's tensors, whatever other names it has. Empty if there is none."""
        return self._by_identity.get(id(getattr(module, name, None)), [])

    def blank(self, length: int) -> Ids | None:
        """A new axis whose entries are all alike, so that any may go."""
        ids = self.fresh(length)
        self.blanks[id(ids)] = ids
        return ids

    def regret(self, ids: Ids | None) -> None:
        """This axis can never shrink. If a reshape was guessed to shrink it, guess again."""
        if id(ids) in self.guessed:
            self.regrets.add(self.guessed[id(ids)])

    def choose(self, kind: str, key: str, options: Sequence[T]) -> T:
        """One of `options`, likeliest first. All repeats of a block choose alike."""
        offers = self.offers.setdefault(kind, {})
        offers[key] = max(offers.get(key, 0), len(options))
        return options[min(self.reading.choices.get(key, 0), len(options) - 1)]

    def loses_whole_groups(self, node: Node, ids: Ids | None, usually: bool) -> bool:
        """Whether a layer in groups loses some of them, and not the same positions from each."""
        if ids is not None:
            self.grouped[node] = ids
        return self.choose(node.scope.kind, node.place, [usually, not usually])

    def without(self, value: Value, dims: Iterable[int], reason: str) -> Axes:
        """Pin some axes of `value`, and return its axes with those fixed."""
        axes = self[value]
        for dim in dims if axes else ():
            self.pin(axes[dim], reason)
            axes[dim] = None
        return axes

    def pin_all(self, values: Iterable[Value], reason: str) -> None:
        for value in values:
            self.without(value, range(value.ndim), reason)

    def meet(self, node: Node, *axes: Ids | None) -> Ids | None:
        return self.join(list(axes), f"{node.title} pairs them with a fixed size")

    def broadcast(self, node: Node, operands: Sequence[tuple[Axes, Sequence[int]]], ndim: int) -> Axes:
        """Tie the operands (axes and shape of each), aligned at their last axes."""
        return [
            self.meet(node, *(axes[dim] for axes, shape in operands if len(shape) >= -dim and shape[dim] > 1))
            for dim in range(-ndim, 0)
        ]

    def origin(self, value: Value | None) -> str | None:
        return None if value is None else value.name or self.origins.get(value)

    def weight_axis(self, weight: Value, dim: int) -> TensorAxis | None:
        """The parameter axis that `dim` of `weight` is, if `weight` merely rearranges a parameter."""
        name, ids = self.origin(weight), self[weight][dim]
        if name is not None and ids is not None:
            for axis, own in enumerate(self.tensors[name]):
                if own is not None and own[0] <= ids[0] <= own[-1]:
                    return name, axis
        return None

    def owner(self, node: Node, weight: Value | None) -> str:
        """The layer that `node` belongs to. Code may use a layer's weight without calling the layer."""
        name = self.origin(weight)
        return node.scope.path if name is None else name.rpartition(".")[0]

    def produce(self, node: Node, weight: Value, dim: int, ids: Ids | None) -> None:
        if ids is not None:
            self.producers.append((self.owner(node, weight) or self.origin(weight) or node.op, ids))
        if axis := self.weight_axis(weight, dim):
            self.rows.add(axis)

    def consume(self, node: Node, x: Value, x_dim: int, weight: Value, weight_dim: int) -> None:
        """`node` sums the products of two tied axes, so one of them has to take the gates."""
        if self[x][x_dim] is None or self[weight][weight_dim] is None:
            return
        if axis := self.weight_axis(weight, weight_dim) or self.weight_axis(x, x_dim):
            self.columns.add(axis)
        else:
            self.reduce(node, x, [x_dim])

    def reduce(self, node: Node, x: Value, dims: Iterable[int], correction: float = 0) -> Axes:
        """`node` combines the entries of `x` along `dims`. Gate that call, or else pin the channels."""
        dims = sorted({dim % x.ndim - x.ndim for dim in dims}) if x.ndim else []
        reason = f"{node.title} mixes channels"
        if self.used.isdisjoint(node.outputs):  # as with the averaged weights that attention also returns
            return self[x]
        cuttable = [(dim, ids) for dim in dims if (ids := self[x][dim]) is not None]
        if not cuttable or node.call is None or node.call[1] not in GATED_FUNCTIONS or x is not node.first:
            return self.without(x, dims, reason)
        axis, ids = max(cuttable, key=lambda pair: len(pair[1]))
        self.reductions.setdefault(node.call, []).append((Reduction(axis, tuple(dims), correction), ids))
        return self.without(x, [dim for dim in dims if dim != axis], reason)

    def describe(self, path: str, **attributes: Axes) -> None:
        """Say what the attributes of a standard layer count."""
        module = self.modules[path]
        for name, axes in attributes.items() if isinstance(module, STANDARD) else ():
            held = getattr(module, name, None)
            sizes = list(held) if isinstance(held, list | tuple) else [held]
            if len(sizes) == len(axes) and all(
                a is None or len(a) == n for a, n in zip(axes, sizes, strict=True)
            ):
                earlier = self.attributes.get((path, name), axes)
                reason = f"{path} also runs on a fixed size"
                self.attributes[path, name] = [
                    self.join([*pair], reason) for pair in zip(earlier, axes, strict=True)
                ]
