"""What a choice of operations costs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from hyperprune.config.spaces import Choice, Space
from hyperprune.models.choice import common_parameters
from hyperprune.models.model import Card
from hyperprune.models.supernets import space_of
from hyperprune.models.zoo import Build
from hyperprune.nas.places import Place, places_of
from hyperprune.structure.calls import Call
from hyperprune.structure.macs import dense_macs
from hyperprune.structure.trial import run


@dataclass(frozen=True)
class Price:
    """One resource: a constant, and a term for each edge and operation."""

    space: Space
    constant: float
    table: np.ndarray

    def of(self, choice: Choice) -> float:
        route = self.space.route(choice)
        return self.constant + self.table[range(len(route)), route].sum().item()

    def extreme(self, pick: Callable[..., Choice]) -> Choice:
        """The `min` or `max` of all valid choices. The terms add up, so single swaps lead there."""
        choice, before = self.space.plainest(), None
        while choice != before:
            before, choice = choice, pick([choice, *self.space.neighbours(choice)], key=self.of)
        return choice


def tabled(space: Space, places: list[Place], cost: Callable[[nn.Module, Call], float]) -> np.ndarray:
    """[edges, operations]: the `cost` of each operation, over all the places of its edge."""
    table, known = np.zeros((len(space.edges), len(space.operations))), dict[Hashable, dict[int, float]]()
    for place in places:
        if place.kind not in known:
            known[place.kind] = {i: cost(module, place.call) for i, module in place.operations(space)}
        table[place.edge, list(known[place.kind])] += list(known[place.kind].values())
    return table


class Costs:
    """MACs and parameters, at the size of `card`. Weights that several edges share count for each."""

    def __init__(self, card: Card, build: Build | None = None) -> None:
        self.space = space = space_of(card.name, card.options)
        with torch.random.fork_rng(devices=[]):
            model, places = places_of(card, build)
            macs = tabled(space, places, _macs).astype(np.int64)
            if own := "choices" in card.options:  # an edge may run several times, on the same weights
                places = list({place.edge: place for place in places}.values())
            common = set(common_parameters(model.net)) if own else set()
            params = tabled(space, places, lambda module, _: _size(set(module.parameters()) - common))
        params, plain = params.astype(np.int64), space.plainest()
        held = _size(common) if own else _size(set(model.parameters())) - Price(space, 0, params).of(plain)
        rest = _macs(model, Call([model.example(1)])) - Price(space, 0, macs).of(plain)
        self.prices = {"macs": Price(space, rest, macs), "params": Price(space, held, params)}

    def of(self, choice: Choice) -> dict[str, float]:
        return {resource: price.of(choice) for resource, price in self.prices.items()}

    def extreme(self, resource: str, pick: Callable[..., Choice]) -> float:
        price = self.prices[resource]
        return price.of(price.extreme(pick))


def _macs(module: nn.Module, call: Call) -> int:
    graph = run(module, call.copy(), False, strict=False)
    if graph.error is not None:
        raise graph.error
    return sum(map(dense_macs, graph.nodes))


def _size(parameters: set[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
