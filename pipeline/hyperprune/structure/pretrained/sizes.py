"""What each number of a config sets, found by building the model with that number changed.

A number either counts the entries of a list of layers, or is a factor of some lengths. Most lengths are
products of such numbers, as heads times head size is, so their logarithms are linear in the numbers'.
"""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from hyperprune.structure.attributes import NEVER
from hyperprune.structure.pretrained.building import Values, built, config_from, shapes_of

Place = tuple[str | int, ...]  # of a value in a config: keys, then perhaps a list's index
Size = tuple[str, int | str]  # a tensor and an axis, or a module and an attribute
HEAD_SIZE = "head_dim"  # many models read it if it is there, though their configs do not list it


@dataclass(frozen=True)
class Survey:
    values: Values  # with the head size, where the model reads one
    model: nn.Module  # what they build, on the meta device
    sizes: dict[Size, float]  # of that model
    factors: list[Place]
    powers: dict[Size, NDArray[np.float64]]  # of each factor, for the sizes that are their products
    counts: dict[Place, str]  # the path of the list of layers whose entries each counts
    derived: list[Place]  # other values that the config works out again, if they are left out


def survey(net: Any) -> Survey:
    return _survey(net.__class__, net.config.__class__, json.dumps(net.config.to_dict(), default=str))


@lru_cache(4)
def _survey(kind: Any, config_kind: Any, text: str) -> Survey:
    def build(values: Values) -> nn.Module:
        return built(kind, config_from(config_kind, values))

    values = json.loads(text)
    model = build(values)
    sizes, lists = sizes_of(model), _lists(model)
    for place, size in head_sizes(model.config).items():
        if at(values, place[:-1]).get(HEAD_SIZE) is None:
            with suppress(Exception):
                if shapes_of(build(changed(values, {place: 2 * size}))) != shapes_of(model):
                    values = changed(values, {place: size})

    columns: dict[Place, dict[Size, float]] = {}
    counts: dict[Place, str] = {}
    for place, number in _numbers(values):
        for other in (2 * number, *(number // n for n in (2, 3, 5) if number % n == 0)):
            try:
                layers = per_layer(values, place, [i % int(number) for i in range(int(other))])
                probe = build(changed(values, {place: other, **layers}))
            except Exception:  # the model's own checks, of any kind
                continue
            grown = [path for path, n in _lists(probe).items() if n - lists.get(path, n) == other - number]
            found = sizes_of(probe)
            if grown:
                counts[place] = grown[0]
            elif moved := [size for size in sizes if found.get(size, sizes[size]) != sizes[size]]:
                columns[place] = {size: math.log(found[size] / sizes[size], other / number) for size in moved}
            break

    rows = {size: np.array([each.get(size, 0.0) for each in columns.values()]) for size in sizes}
    powers = {
        size: np.round(2 * row) / 2  # a scale is a square root
        for size, row in rows.items()
        if row.any() and np.abs(2 * row - np.round(2 * row)).max() < 1e-9
    }
    derived = _derived(config_kind, values, [*columns, *counts])
    return Survey(values, model, sizes, list(columns), powers, counts, derived)


def sizes_of(model: nn.Module) -> dict[Size, float]:
    """The lengths of its tensors, and the numbers that its own modules hold."""
    sizes: dict[Size, float] = {
        (name, axis): n for name, shape in shapes_of(model).items() for axis, n in enumerate(shape) if n
    }
    for path, module in model.named_modules():
        for name, held in () if type(module).__module__.startswith("torch.nn") else vars(module).items():
            if type(held) in (int, float) and 0 < held < math.inf:
                sizes[path, name] = held
    return sizes


def is_constant(size: Size, value: float) -> bool:
    """Whether it is a scale or a head's size. Other attributes may be widths that no code reads any more."""
    return isinstance(size[1], str) and (isinstance(value, float) or bool(NEVER.search(size[1])))


def takes_fractions(known: Survey, place: Place) -> bool:
    with suppress(Exception):
        values = changed(known.values, {place: at(known.values, place) + 0.25})
        config = config_from(type(known.model.config), values)
        return shapes_of(built(type(known.model), config)) != shapes_of(known.model)
    return False


def head_sizes(config: Any, outer: Place = ()) -> dict[Place, int]:
    """What the config and those inside it imply, if they name no head size."""
    width, heads = (getattr(config, name, None) for name in ("hidden_size", "num_attention_heads"))
    found = {(*outer, HEAD_SIZE): width // heads} if type(width) is type(heads) is int and heads else {}
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            found |= head_sizes(inner, (*outer, name))
    return found


def at(values: Values, place: Place) -> Any:
    return reduce(getitem, place, values)  # type: ignore[arg-type]


def changed(values: Values, new: Mapping[Place, Any], without: Sequence[Place] = ()) -> Values:
    values = copy.deepcopy(values)
    for place in without:
        at(values, place[:-1]).pop(place[-1], None)
    for place, value in new.items():
        at(values, place[:-1])[place[-1]] = value
    return values


def per_layer(values: Values, count: Place, kept: Sequence[int]) -> dict[Place, list[Any]]:
    """The lists beside `count` that have an entry for each layer, with the entries of those `kept`."""
    if "layer" not in str(count[-1]):
        return {}
    return {
        (*count[:-1], name): [held[i] for i in kept]
        for name, held in at(values, count[:-1]).items()
        if "layer" in name and isinstance(held, list) and len(held) == at(values, count)
    }


def _entries(values: Values, outer: Place = ()) -> Iterator[tuple[Place, Any]]:
    for name, held in values.items():
        if isinstance(held, dict) and "model_type" in held:
            yield from _entries(held, (*outer, name))
        else:
            yield (*outer, name), held


def _numbers(values: Values) -> Iterator[tuple[Place, float]]:
    for place, held in _entries(values):
        items = [((*place, i), x) for i, x in enumerate(held)] if isinstance(held, list) else [(place, held)]
        if not str(place[-1]).endswith(("_id", "_ids", "_tokens", "_indices")):
            yield from ((own, x) for own, x in items if type(x) in (int, float) and 0.25 <= x < 2**20)


def _lists(model: nn.Module) -> dict[str, int]:
    modules = model.named_modules()
    return {path: len(each) for path, each in modules if isinstance(each, nn.ModuleList | nn.Sequential)}


def _derived(config_kind: Any, values: Values, needed: list[Place]) -> list[Place]:
    whole, found = config_from(config_kind, values).to_dict(), list[Place]()
    for place, held in _entries(values):
        if type(held) in (int, list) and not any(each[: len(place)] == place for each in needed):
            with suppress(Exception):
                if config_from(config_kind, changed(values, {}, [*found, place])).to_dict() == whole:
                    found.append(place)
    return found
