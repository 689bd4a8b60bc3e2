"""The residual branches that can be removed, proved by trial runs without them.

A trial passes if the outputs are the same expressions as in the dense graph with those additions bypassed,
and no product is left over. No values are compared, so branches that start at zero prove nothing by chance.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.utils._pytree import tree_leaves

from hyperprune.errors import gist
from hyperprune.structure.branches import Block, Branch, Finder, Unremovable, Way
from hyperprune.structure.copying import duplicate
from hyperprune.structure.macs import dense_macs
from hyperprune.structure.recording import record
from hyperprune.structure.stand_ins import Absent
from hyperprune.structure.trial import Pass
from hyperprune.structure.wiring import Wiring

T = TypeVar("T", Branch, Block)


@dataclass
class Depth:
    branches: list[Branch] = field(default_factory=list)  # the first way of each is proved
    blocks: list[Block] = field(default_factory=list)  # of several branches
    unremovable: list[Unremovable] = field(default_factory=list)

    def removals(self, gone: Collection[Branch]) -> Way:
        ways = [branch.ways[0] for branch in gone if not any(other.holds(branch) for other in gone)]
        ways += [block.way for block in self.blocks if block.branches <= set(gone)]
        found = {each.path: each for way in ways for each in way}
        return tuple(
            each
            for path, each in found.items()
            if not any(path[:i] in found for i, letter in enumerate(path) if letter == ".")
        )


def prove_depth(model: nn.Module, passes: Sequence[Pass], excluded: Collection[str]) -> Depth:
    wirings = [Wiring(each.graph) for each in passes]
    finder = Finder(model, wirings, excluded)
    depth = Depth(finder.branches, [], finder.unremovable)
    for block in sorted(finder.blocks, key=lambda block: len(block.way[0].path)):  # the innermost ends first
        if len(block.branches) == 1:
            (branch,) = block.branches
            branch.ways.insert(0, block.way)
            branch.name = block.way[0].path
    trial = partial(_trial, model, dict(zip(wirings, passes, strict=True)))

    def settle(branches: list[Branch], retry: bool) -> None:
        while failed := _failing(branches, lambda some: trial(depth, some), _kind):
            for branch, problem in failed.items():
                del branch.ways[: 1 if retry else None]
                if not branch.ways:
                    depth.branches.remove(branch)
                    depth.unremovable.append(Unremovable(branch.name, f"a trial without it fails: {problem}"))
            branches = [branch for branch in failed if branch.ways]

    levels = defaultdict(list)
    for branch in depth.branches:
        levels[sum(other.holds(branch) for other in depth.branches)].append(branch)
    for level in levels.values():  # each beside neighbours that stay, and then all together
        settle(level[::2], retry=True)
        settle(level[1::2], retry=True)
        if len(level) > 1:
            settle([branch for branch in level if branch.ways], retry=False)

    def without(blocks: list[Block]) -> str | None:
        return trial(Depth(depth.branches, blocks), {branch for block in blocks for branch in block.branches})

    blocks = [b for b in finder.blocks if len(b.branches) > 1 and b.branches <= set(depth.branches)]
    blocks = [b for b in blocks if not any(other.branches < b.branches for other in blocks)]
    failed = _failing(blocks, without, lambda block: block.kind)
    depth.blocks = [block for block in blocks if block not in failed]

    taken = Counter[str]()
    for branch in depth.branches:  # a channel group may be named after the same layer
        taken[branch.name] += 1
        branch.name += ":branch" + (f"#{taken[branch.name]}" if taken[branch.name] > 1 else "")
    return depth


def _kind(branch: Branch) -> str:
    return branch.additions[0].node.place


def _failing(
    items: list[T], trial: Callable[[list[T]], str | None], kind: Callable[[T], str]
) -> dict[T, str]:
    """Those that cannot go with the others, by halving. When two of a kind fail and none passes, all do."""
    passed: list[T] = []
    failed: dict[T, str] = {}

    def admit(some: list[T]) -> None:
        problems = defaultdict(list)
        for item, problem in failed.items():
            problems[kind(item)].append(problem)
        hopeless = {key for key, found in problems.items() if len(found) > 1} - set(map(kind, passed))
        failed.update({item: problems[kind(item)][0] for item in some if kind(item) in hopeless})
        some = [item for item in some if item not in failed]
        if not some or not (found := trial(passed + some)):
            passed.extend(some)
        elif len(some) == 1:
            failed[some[0]] = found
        else:
            admit(some[: len(some) // 2])
            admit(some[len(some) // 2 :])

    admit(items)
    return failed


def _refuse_stand_ins(_: nn.Module, __: Any, outputs: Any) -> None:
    if any(isinstance(leaf, Absent) for leaf in tree_leaves(outputs)):
        raise ValueError("the model returns one of its values")


def _trial(
    model: nn.Module, passes: dict[Wiring, Pass], depth: Depth, branches: Iterable[Branch]
) -> str | None:
    """What goes wrong without `branches`."""
    gone = list(branches)
    nodes = set().union(*(branch.nodes for branch in gone))
    bypassed = {each.node: each.entry for branch in gone for each in branch.additions}
    for dense, given in passes.items():
        smaller = duplicate(model, share_weights=True)
        for removal in depth.removals(gone):
            removal.apply(smaller)
        smaller.register_forward_hook(_refuse_stand_ins)
        graph = record(smaller.train(given.training), given.inputs, given.answers)
        if graph.error is not None:
            return gist(graph.error)
        graph.stored = graph.stored if dense.graph.stored else []
        names: dict[Hashable, int] = {}
        expected, found = dense.expressions(names, bypassed), Wiring(graph).expressions(names, {})
        outputs = len(dense.graph.outputs)
        if (expected[:outputs], set(expected)) != (found[: len(graph.outputs)], set(found)):
            return "the code takes another course"
        if sum(map(dense_macs, graph.nodes)) != sum(
            dense_macs(x) for x in dense.graph.nodes if x not in nodes
        ):
            return "some of its work is still done"
    return None
