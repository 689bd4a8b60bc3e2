"""Which operations of a graph feed which, and what its outputs are as expressions."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from hyperprune.structure.graph import Graph, Node, Value

RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "view_as", "reshape_as"}
_DROPOUTS = {"dropout", "feature_dropout"}
_SIGN_KEEPING = (
    RESHAPES | _DROPOUTS | {"add", "cat", "mean", "permute", "transpose", "slice", "chunk", "split"}
)
_SIGN_KEEPING |= {
    f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)
}
_SIGN_KEEPING |= {f"upsample_{kind}" for kind in ("nearest1d", "nearest2d", "nearest3d", "bilinear2d")}


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.maker = {value: node for node in graph.nodes for value in node.outputs}
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.reads: dict[Node, list[Value]] = {}  # its inputs, and what was written to them through views
        self.overwritten: set[Value] = set()  # by a later operation in place
        self.non_negative: set[Value] = set()  # whatever the weights, and whichever branches are removed
        self._sources: dict[Value, int] = {}  # a bit for each activation that it is computed from
        self._writes: dict[Value, list[Value]] = defaultdict(list)  # through views, by the memory's owner
        for node in graph.nodes:
            self._follow(node)

        self.results = self._with_writes(graph.outputs + graph.stored)
        self.users: dict[Value, list[Node | None]] = defaultdict(list)  # None is the code outside
        self.needed: set[Node] = set()  # for the results
        for value in self.results:
            self.users[value].append(None)
        for node in reversed(graph.nodes):
            if any(self.users[value] for value in node.outputs):
                self.needed.add(node)
                for value in self.reads[node]:
                    self.users[value].append(node)

    def _follow(self, node: Node) -> None:
        self.reads[node] = reads = self._with_writes(node.inputs)
        sources = 0
        for value in reads:
            sources |= self._sources.get(value, 0) | value.live << value.number
        self._sources.update(dict.fromkeys(node.outputs, sources))
        if node.writes and node.outputs:
            *views, owner = self._memory(node.first)
            self.overwritten.update([*views, owner])
            if not all(self.maker[view].writes for view in views):
                self._writes[owner].append(node.output)
        keeps_sign = node.op in _SIGN_KEEPING and (node.op != "add" or _is_plain_sum(node))
        untouched = len(reads) == len(node.inputs)
        if node.op in ("relu", "relu6") or (keeps_sign and untouched and self.non_negative.issuperset(reads)):
            self.non_negative.update(node.outputs)

    def _memory(self, value: Value) -> list[Value]:
        """`value`, and those whose memory it shares, back to the one that owns it."""
        chain = [value]
        while (node := self.maker.get(chain[-1])) and (node.views or node.writes):
            chain.append(node.first)
        return chain

    def _with_writes(self, values: list[Value]) -> list[Value]:
        owners = [self._memory(value)[-1] for value in values] if self._writes else []
        return values + [write for owner in owners for write in self._writes.get(owner, ())]

    def descends(self, value: Value, source: Value) -> bool:
        return bool(self._sources.get(value, 0) >> source.number & 1)

    def expressions(self, names: dict[Hashable, int], bypassed: Mapping[Node, Value]) -> list[int]:
        """A number for each result, the same in any graph that computes it alike and shares `names`.

        Each `bypassed` node gives the value that it maps to. Operations that change nothing do not count.
        """
        inputs = self.graph.scopes[0].inputs
        found: dict[Value, int] = {}
        same: dict[Value, Value] = {}
        flat: dict[Value, Value] = {}  # what a reshaped value was before

        def name(thing: Any) -> Hashable:
            if isinstance(thing, list | tuple):
                return tuple(map(name, thing))
            if not isinstance(thing, Value):
                return repr(thing)
            thing = same.get(thing, thing)
            leaf = thing.name, thing.shape, thing.content, thing in inputs and inputs.index(thing) + 1
            return found[thing] if thing in found else names.setdefault(leaf, len(names))

        for node in filter(self.needed.__contains__, self.graph.nodes):
            writes = self.reads[node][len(node.inputs) :]
            first = same.get(node.first, node.first) if node.inputs else None
            what: Any = node.op, name(list(node.args.values())), name(writes)
            if node in bypassed:
                same[node.output] = same.get(bypassed[node], bypassed[node])
            elif first and not writes:
                if is_idle(node) or (node.op == "relu" and first in self.non_negative):
                    same[node.output] = first
                elif node.op in RESHAPES:
                    flat[node.output] = before = flat.get(first, first)
                    what = "reshape", name(before)
                    if before.shape == node.output.shape:
                        same[node.output] = before
            for index, value in enumerate(node.outputs):
                found[value] = names.setdefault((what, index, value.shape), len(names))
        return [names.setdefault(name([value]), len(names)) for value in self.results]


def is_idle(node: Node) -> bool:
    """Dropout that is off."""
    return node.op in _DROPOUTS and not (node.args["train"] and node.args["p"])


def _is_plain_sum(node: Node) -> bool:
    return len(node.inputs) == 2 and node.args["alpha"] == 1
