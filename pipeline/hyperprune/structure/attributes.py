"""Guessing which attributes of a hand-written layer are widths, such as `num_heads` or `split_sizes`.

An attribute is taken to count an axis of the same length. The trial cut rejects a wrong guess.
"""

import inspect
import re
from collections.abc import Iterable
from types import CodeType
from typing import Any

from torch import nn

from hyperprune.structure.flow import STANDARD, Flow
from hyperprune.structure.graph import Scope
from hyperprune.structure.grouping import Grouping
from hyperprune.structure.ops.reshaping import HEAD_COUNT
from hyperprune.structure.rules import rule_for
from hyperprune.structure.ties import Ids

WIDTH = re.compile(r"dim|chan|chs|feat|width|planes|hidden|embed|d_model|filters")
GROUPS = re.compile(r"(n_?|num_|conv_)?groups?|g")
NEVER = re.compile(
    r"head_?(dim|size|ch|width)|(dim|d|size|ch)_?(per_)?head|per_head|kernel|stride|window|patch"
)
SIZE_ARGUMENTS = {"size", "shape", "sizes", "split_size", "split_sizes", "normalized_shape", "repeats"}
SIZE_ARGUMENTS |= {"end", "length"}

Slots = list[Ids | None]  # for each entry of an attribute, the slots that it counts


def width_attributes(flow: Flow, grouping: Grouping) -> dict[tuple[str, str], Slots]:
    """Every attribute that a cut may change, by module path and name."""
    found = {key: [grouping.cuttable(ids) for ids in axes] for key, axes in flow.attributes.items()}
    scopes: dict[str, list[Scope]] = {}
    for graph in flow.graphs:
        for scope in graph.scopes:
            scopes.setdefault(scope.path, []).append(scope)
    for path, module in flow.modules.items():
        caller = path  # a module that is never called has its methods run by one around it
        while caller and caller not in scopes:
            caller = caller.rpartition(".")[0]
        rule = rule_for(module)
        if not isinstance(module, STANDARD) and not (rule and rule.rewrite):
            guesses = _guess(flow, grouping, path, scopes.get(caller, []))
            found |= {(path, name): slots for name, slots in guesses.items()}
    return {key: entries for key, entries in found.items() if any(slots is not None for slots in entries)}


def _guess(flow: Flow, grouping: Grouping, path: str, calls: list[Scope]) -> dict[str, Slots]:
    module = flow.modules[path]
    numbers = {name: sizes for name, held in vars(module).items() if (sizes := _sizes(held))}
    if not numbers or not calls:
        return {}
    nodes = [node for scope in calls for node in scope.nodes]
    sized = [node for node in nodes if SIZE_ARGUMENTS & node.args.keys() or "groups" in node.args]
    splits = [
        [flow[output][node.args["dim"]] for output in node.outputs]
        for node in nodes
        if "split_sizes" in node.args
    ]
    asked = [ids for node in sized for output in node.outputs for ids in flow[output]]
    asked += [ids for node in nodes for ids in flow.counts.get(node, {}).values()]
    lengths_asked = {length for node in sized for output in node.outputs for length in output.shape}
    values = [value for scope in calls for value in scope.inputs + scope.outputs]
    values += [value for node in nodes for value in node.inputs + node.outputs]
    seen = [ids for value in values for ids in flow[value]]

    guesses: dict[str, Slots] = {}
    names_read = _names_read(module, _names_read(flow.modules[calls[0].path], {"forward"}))
    prefix = f"{calls[0].kind}.{type(module).__name__}"
    for name, sizes in numbers.items():
        read = name in names_read
        width_like = bool(WIDTH.search(name) or HEAD_COUNT.search(name)) and not NEVER.search(name)
        if not read and GROUPS.fullmatch(name):  # kept for merging its branches later, so it follows theirs
            found = _of_length(grouping, _group_counts(flow, path), sizes[0])
            if len(found) == len(sizes) == 1:
                guesses[name] = [found[0]]
        if not read and not width_like:
            continue
        likely = [_of_length(grouping, asked, size) for size in sizes]
        possible = [_of_length(grouping, seen[:: -1 if "out" in name else 1], size) for size in sizes]
        if not read:  # no trial can check it, so it changes only when there is one thing it can mean
            if side := re.match(r"(in|out)(put)?_", name):
                ends = [x for scope in calls for x in (scope.inputs if side[1] == "in" else scope.outputs)]
                own = [_of_length(grouping, [ids for x in ends for ids in flow[x]], size) for size in sizes]
                possible = [
                    near if len(found) > 1 else found for near, found in zip(own, possible, strict=True)
                ]
            guesses[name] = [found[0] if len(found) == 1 else None for found in possible]
            continue
        lists: list[Slots] = [
            [grouping.cuttable(ids) for ids in pieces]
            for pieces in splits
            if len(pieces) == len(sizes)
            and all(p is None or len(p) == n for p, n in zip(pieces, sizes, strict=True))
        ]
        unchanged: list[Slots] = [[None] * len(sizes)]
        if NEVER.search(name):
            options = unchanged + _options(likely)
        elif width_like and not lengths_asked.issuperset(sizes):
            options = lists + _options(likely) + _options(possible) + unchanged
        else:
            options = lists + _options(likely) + unchanged + _options(possible)
        distinct = {
            tuple(None if s is None else _kind(grouping, s) for s in option): option for option in options
        }
        guesses[name] = flow.choose(calls[0].kind, f"{prefix}.{name}", list(distinct.values()))
    return guesses


def _group_counts(flow: Flow, path: str) -> list[Ids | None]:
    """What counts the groups of the convolutions in a module. A norm alone merges into a depthwise one."""
    inside = dict(flow.modules[path].named_modules(prefix=path))
    name = (
        "groups"
        if any(isinstance(each, nn.modules.conv._ConvNd) for each in inside.values())
        else "num_features"
    )
    return [flow.attributes.get((inner, name), [None])[0] for inner in inside]


def _sizes(held: Any) -> list[int]:
    sizes = list(held) if isinstance(held, list | tuple) else [held]
    return sizes if sizes and all(type(size) is int for size in sizes) and max(sizes) > 1 else []


def _kind(grouping: Grouping, slots: Ids) -> bytes:
    """Equal for axes whose lengths always agree."""
    groups = grouping.group_of_slot[slots]
    groups.sort()
    return groups.tobytes()


def _of_length(grouping: Grouping, axes: Iterable[Ids | None], length: int) -> list[Ids]:
    found = [grouping.cuttable(ids) for ids in axes if ids is not None and len(ids) == length]
    return list({_kind(grouping, slots): slots for slots in found if slots is not None}.values())


def _options(candidates: list[list[Ids]]) -> list[Slots]:
    """Every entry's first candidate, then every entry's second, and so on."""
    ranks = range(max(map(len, candidates)))
    return [[found[min(rank, len(found) - 1)] if found else None for found in candidates] for rank in ranks]


def _names_read(module: nn.Module, methods: set[str]) -> set[str]:
    """The names that the module's `methods` mention, themselves or through its other methods."""
    namespaces = [vars(module), *map(vars, type(module).__mro__[:-2])]  # all but nn.Module and object
    names, waiting = set(), set(methods)
    while waiting:
        name = waiting.pop()
        names.add(name)
        for function in [namespace[name] for namespace in namespaces if name in namespace]:
            function = function.fget if isinstance(function, property) else function
            if inspect.isroutine(function) and (code := getattr(inspect.unwrap(function), "__code__", None)):
                waiting |= _names_in(code) - names
    return names


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )
