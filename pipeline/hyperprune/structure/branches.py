"""Finding residual branches: work that starts from a tensor, and leads only to an addition to that tensor."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from torch import nn

from hyperprune.structure.edits import joined
from hyperprune.structure.graph import CallKey, Node, Scope, Value
from hyperprune.structure.macs import products
from hyperprune.structure.removal import How, Removal
from hyperprune.structure.wiring import RESHAPES, Wiring, is_idle

Way = tuple[Removal, ...]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Unremovable(NamedTuple):
    """A residual branch that always stays."""

    name: str
    reason: str


class Addition(NamedTuple):
    wiring: Wiring
    node: Node
    side: int  # the operand that the branch gives

    @property
    def entry(self) -> Value:
        return self.node.inputs[1 - self.side]


@dataclass(eq=False)
class Branch:
    """One that shares all its weights with others, as in a block that is called twice, goes with them."""

    additions: list[Addition] = field(default_factory=list)  # in all passes
    nodes: set[Node] = field(default_factory=set)
    name: str = ""
    tensors: set[str] = field(default_factory=set)  # parameters and buffers that go with it
    ways: list[Way] = field(default_factory=list)  # to remove it, best first

    @property
    def sides(self) -> dict[CallKey, int]:
        return {each.node.call: each.side for each in self.additions if each.node.call}

    def holds(self, other: "Branch") -> bool:
        return other.nodes < self.nodes


class Block(NamedTuple):
    """A module that only passes its input on, once these branches are gone."""

    branches: frozenset[Branch]
    way: Way
    kind: str


class Finder:
    """Its `branches` and `blocks` have yet to pass their trials."""

    def __init__(self, model: nn.Module, wirings: Sequence[Wiring], excluded: Collection[str]) -> None:
        self.wirings, self.excluded = wirings, excluded
        self.modules = dict(model.named_modules())
        self.parameters = {name for name, _ in model.named_parameters()}
        self.aliases: dict[str, list[str]] = {}  # all names of each module and tensor, by the first
        self.tensors: dict[str, set[str]] = defaultdict(set)  # in each module, at any depth
        self._name_all(model)
        self.uses: dict[str, set[Node]] = defaultdict(set)
        self.calls: dict[str, list[tuple[Wiring, Scope]]] = defaultdict(list)
        self.work: dict[str, set[Node]] = defaultdict(set)  # done by each module, at any depth
        for wiring in wirings:
            for node in wiring.needed:
                for name in _tensors_of([node]):
                    self.uses[name].add(node)
            for scope in wiring.graph.scopes:
                self.calls[scope.path].append((wiring, scope))
                self.work[scope.path].update(wiring.graph.nodes[scope.span])
                for path in _outwards(scope.path):
                    self.work[path].update(scope.nodes)
        self.needed = set().union(*(wiring.needed for wiring in wirings))

        self.branches: list[Branch] = []
        self.unremovable: list[Unremovable] = []
        for branch, problem in self._candidates():
            self._plan(branch)
            if problem := problem or self._obstacle(branch):
                self.unremovable.append(Unremovable(branch.name, problem))
            else:
                self.branches.append(branch)
        self.blocks = list(self._blocks())

    def _name_all(self, model: nn.Module) -> None:
        names: dict[int, list[str]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            names.setdefault(id(module), []).append(path)
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    names.setdefault(id(tensor), []).append(joined(path, key))
                    for outer in _outwards(path):
                        self.tensors[outer].add(names[id(tensor)][0])
        self.aliases = {found[0]: found for found in names.values()}

    def _candidates(self) -> Iterator[tuple[Branch, str | None]]:
        found: dict[frozenset[str], Branch] = {}
        problems: dict[Branch, str] = {}
        for wiring in self.wirings:
            for addition in _additions(wiring):
                nodes = _leading_only_to(addition)
                made = {value for node in nodes for value in node.outputs}
                taken = {addition.node.inputs[addition.side], *(x for node in nodes for x in node.inputs)}
                leaks = any(wiring.descends(value, addition.entry) for value in taken - made)
                nodes |= _between(addition) if leaks else set()
                if any(map(products, nodes)):
                    branch = found.setdefault(frozenset(_tensors_of(nodes) & self.parameters), Branch())
                    branch.additions.append(addition)
                    branch.nodes |= nodes
                    if leaks:
                        problems[branch] = "other code uses its values too"
        return ((branch, problems.get(branch)) for weights, branch in found.items() if weights)

    def _plan(self, branch: Branch) -> None:
        """What goes with the branch, and its name."""
        own = {name for name in _tensors_of(branch.nodes) if self.uses[name] <= branch.nodes}
        made = {value for node in branch.nodes for value in node.outputs}
        near = {node.scope.path for node in branch.nodes} | {name.rpartition(".")[0] for name in own}
        near |= {
            scope.path
            for wiring in {each.wiring for each in branch.additions}
            for scope in wiring.graph.scopes
            if scope.outputs and scope.outputs[0] in made
        }
        layers: list[str] = []
        for path in sorted({outer for each in near for outer in _outwards(each)} & self.modules.keys()):
            if not set(_outwards(path)) & set(layers) and self._serves_only(path, branch, own, made):
                layers.append(path)
        inside = {name for path in layers for name in self.tensors[path]}
        bare = [name for name in sorted(own) if not self._all_under(name, layers)]
        branch.tensors = own | {name for name in inside if self._all_under(name, layers)}

        branch.nodes.update(*(self.work[path] for path in layers))
        for wiring in {each.wiring for each in branch.additions}:  # what is computed from it and thrown away
            for node in wiring.graph.nodes:
                if node not in wiring.needed and not made.isdisjoint(node.inputs):
                    branch.nodes.add(node)
                    made.update(node.outputs)
        hows: list[How] = ["rectified", "absent"] if all(map(_rectified, branch.additions)) else ["absent"]
        branch.ways = [self._removals([*layers, *bare], how) for how in hows]

        wiring = branch.additions[0].wiring
        heavy = (node for node in wiring.graph.nodes if node in branch.nodes and products(node))
        path = next(heavy).scope.path
        branch.name = next((outer for outer in _outwards(path) if outer in layers), path or "forward")

    def _serves_only(self, path: str, branch: Branch, own: set[str], made: set[Value]) -> bool:
        module, calls = self.modules[path], self.calls[path]
        return (
            not isinstance(module, (nn.Identity, *_CONTAINERS))
            and bool(calls or not self.work[path])
            and all(node in branch.nodes or node not in self.needed for node in self.work[path])
            and all(name in own or not self.uses[name] for name in self.tensors[path] & self.parameters)
            and all(
                not made.isdisjoint(scope.outputs)
                and all(x in made or not wiring.users[x] for x in scope.outputs)
                for wiring, scope in calls
            )
        )

    def _all_under(self, name: str, paths: Collection[str]) -> bool:
        """Whether the tensor has no name outside these modules."""
        places = {alias for path in paths for alias in self.aliases[path]}
        return all(not places.isdisjoint(_outwards(alias)) for alias in self.aliases[name])

    def _removals(self, paths: Iterable[str], how: How) -> Way:
        return tuple(Removal(alias, how) for path in paths for alias in self.aliases.get(path, [path]))

    def _obstacle(self, branch: Branch) -> str | None:
        users = {node.scope.path for node in branch.nodes} | {x.rpartition(".")[0] for x in branch.tensors}
        if any(path in self.excluded for path in users | {each.path for each in branch.ways[0]}):
            return "excluded"
        if (_tensors_of(filter(products, branch.nodes)) & self.parameters) - branch.tensors:
            return "layers outside it share its weights"
        sides = branch.sides
        for wiring in self.wirings:  # a gate finds its addition by counting calls, whatever the mode
            own = {(each.node.call, each.side) for each in branch.additions if each.wiring is wiring}
            if own != {(key, side) for key, side in sides.items() if key in wiring.graph.calls}:
                return "its addition differs between training and evaluation, or is not a plain call"
        for other in self.branches:
            if not (other.nodes.isdisjoint(branch.nodes) or other.holds(branch) or branch.holds(other)):
                return f"it overlaps {other.name}"
        return None

    def _blocks(self) -> Iterator[Block]:
        ends = {each.node: (branch, each.entry) for branch in self.branches for each in branch.additions}
        for path in dict.fromkeys(outer for node in ends for outer in _outwards(node.scope.path)):
            module, calls = self.modules.get(path), self.calls[path]
            if module is None or module._forward_hooks or module._forward_pre_hooks or not calls:
                continue
            trunks = [_trunk(wiring, scope, ends) for wiring, scope in calls]
            nodes = {node for trunk in trunks for node in trunk}
            branches = frozenset(ends[node][0] for node in nodes if node in ends)
            nodes.update(*(branch.nodes for branch in branches))
            gone = set().union(*(branch.tensors for branch in branches))
            if (
                all(trunks)
                and branches
                and not (len(branches) > 1 and isinstance(module, nn.Sequential))  # its blocks go one by one
                and all(
                    node in nodes or not (node in self.needed or products(node)) for node in self.work[path]
                )
                and self.tensors[path] & self.parameters == gone & self.parameters
                and all(self._all_under(name, [path]) for name in gone & self.parameters)
                and not any(joined(path, inner) in self.excluded for inner, _ in module.named_modules())
            ):
                yield Block(branches, self._removals([path], "identity"), calls[0][1].kind)


def _outwards(path: str) -> Iterator[str]:
    """The path, and those of the modules around it but for the model's own."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def _tensors_of(nodes: Iterable[Node]) -> set[str]:
    return {value.name for node in nodes for value in node.inputs if value.name}


def _additions(wiring: Wiring) -> Iterator[Addition]:
    for node in wiring.graph.nodes:
        if node.op == "add" and node in wiring.needed and len(node.inputs) == 2:
            for side in (1, 0) if node.args["alpha"] == 1 else (1,):
                end, entry = node.inputs[side], node.inputs[1 - side]
                if entry.shape == node.output.shape and wiring.descends(end, entry):
                    yield Addition(wiring, node, side)


def _leading_only_to(addition: Addition) -> set[Node]:
    """From the addition backwards, so that all users of an operation are judged before it."""
    wiring, last, side = addition
    end, nodes = last.inputs[side], set[Node]()
    waiting = [-wiring.order[wiring.maker[end]]]
    while waiting:
        node = wiring.graph.nodes[-heappop(waiting)]
        if node not in nodes and all(
            user in nodes or (user is last and value is end)
            for value in node.outputs
            for user in wiring.users[value]
        ):
            nodes.add(node)
            for value in wiring.reads[node]:
                if value in wiring.maker:
                    heappush(waiting, -wiring.order[wiring.maker[value]])
    return nodes


def _between(addition: Addition) -> set[Node]:
    wiring, last, side = addition
    end = last.inputs[side]
    return {
        node
        for node in wiring.graph.nodes[: wiring.order[last]]
        if any(
            wiring.descends(x, addition.entry) and (x is end or wiring.descends(end, x)) for x in node.outputs
        )
    }


def _rectified(addition: Addition) -> bool:
    """Whether the sum goes only to a ReLU, which would change nothing without the branch."""
    users = addition.wiring.users[addition.node.output]
    return addition.entry in addition.wiring.non_negative and all(x and x.op == "relu" for x in users)


def _trunk(wiring: Wiring, scope: Scope, ends: dict[Node, tuple[Branch, Value]]) -> list[Node]:
    """The operations from a module's output back to its input, if without branches they change nothing."""
    if not (scope.inputs and scope.returns_tensor and scope.outputs):
        return []
    start, value, nodes = scope.inputs[0], scope.outputs[0], list[Node]()
    if value.shape != start.shape or value in wiring.overwritten:  # that would then change the input too
        return []
    while value is not start:
        node = wiring.maker.get(value)
        if node is None or wiring.order[node] < scope.span.start:
            return []
        if node in ends:
            value = ends[node][1]
        elif node.op in RESHAPES or is_idle(node) or (node.op == "relu" and start in wiring.non_negative):
            value = node.first
        else:
            return []
        nodes.append(node)
    return nodes
