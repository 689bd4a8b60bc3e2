"""What a choice of operations costs, and bringing one under a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hyperprune.config.budget import Budget
from hyperprune.config.spaces import NONE, Choice, Space
from hyperprune.models.classifier import Card
from hyperprune.models.operations import Edge
from hyperprune.models.supernets import assemble, space_of

RESOURCES = ("macs", "params")


@torch.no_grad()
def _count(module: nn.Module, shape: Sequence[int]) -> np.ndarray:
    macs = []

    def count(layer: Any, inputs: Any, output: Tensor) -> None:
        macs.append(output[0].numel() * layer.weight[0].numel())

    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(count)
    module.eval()(torch.zeros(1, *shape))
    return np.array([sum(macs), sum(parameter.numel() for parameter in module.parameters())])


class Costs:
    """A constant, and a term for each edge and operation: exact, at the size of `card`."""

    def __init__(self, card: Card) -> None:
        self.space = space = space_of(card.name, card.options)
        self.table = np.zeros((len(space.edges), len(space.operations), len(RESOURCES)), np.int64)
        plain, seen = space.route(space.plainest()), []

        def edge(index: int, make: Callable[[str], nn.Module]) -> Edge:
            built = Edge(index, space.operations, plain, make)
            built.register_forward_pre_hook(lambda _, inputs: seen.append((index, make, inputs[0].shape[1:])))
            return built

        with torch.random.fork_rng(devices=[]):
            total = _count(assemble(card.name, len(card.classes), card.options, edge), card.input_shape)
            known: dict[str, np.ndarray] = {}  # many edges are alike
            for index, make, shape in seen:
                assert isinstance(make, partial)
                if (kind := repr((make.keywords, shape))) not in known:
                    known[kind] = np.array(
                        [(0, 0) if n == NONE else _count(make(n), shape) for n in space.operations]
                    )
                self.table[index] += known[kind]
        self.constant = total - self.table[range(len(plain)), plain].sum(0)

    def of(self, choice: Choice) -> dict[str, int]:
        route = self.space.route(choice)
        return dict(
            zip(
                RESOURCES, (self.constant + self.table[range(len(route)), route].sum(0)).tolist(), strict=True
            )
        )

    def extreme(self, resource: str, pick: Callable[..., Choice]) -> int:
        """The `min` or `max` over all valid choices. The terms add up, so single swaps lead there."""
        choice, before = self.space.plainest(), None
        while choice != before:
            others = [choice, *self.space.neighbours(choice)]
            before, choice = choice, pick(others, key=lambda other: self.of(other)[resource])
        return self.of(choice)[resource]

    def limit(self, budget: Budget | None, name: str) -> "Limit":
        """Raises InputError if the budget is out of reach."""
        resource = budget.resource if budget else RESOURCES[0]
        costliest = self.extreme(resource, max)
        if budget:
            budget.require_reachable(self.extreme(resource, min), costliest, f"{name} network", "costliest")
        return Limit(self, resource, budget.ceiling(costliest) if budget else costliest, costliest)


@dataclass(frozen=True)
class Limit:
    costs: Costs
    resource: str
    ceiling: float
    costliest: int

    @property
    def space(self) -> Space:
        return self.costs.space

    def of(self, choice: Choice) -> int:
        return self.costs.of(choice)[self.resource]

    def allows(self, choice: Choice) -> bool:
        return self.space.valid(choice) and self.of(choice) <= self.ceiling

    def relaxed(self, weights: Tensor) -> Tensor:
        """The cost under `weights` [edges, operations]: differentiable, and exact where they are one-hot."""
        column = RESOURCES.index(self.resource)
        table = torch.from_numpy(self.costs.table[..., column]).to(weights.device, torch.float64)
        return (weights * table).sum() + int(self.costs.constant[column])

    def choose(self, logits: Tensor) -> Choice:
        """Derive a choice, then repeat the swap that loses least log-probability for the cost it saves."""
        space, logs = self.space, logits.detach().double().log_softmax(1).cpu()
        table = logs.tolist()

        def likelihood(choice: Choice) -> float:
            return sum(table[edge][operation] for edge, operation in space.weighed(choice))

        choice = space.derive(logs.exp().tolist())
        if not space.valid(choice):
            choice = max(space.neighbours(choice), key=likelihood)
        while (cost := self.of(choice)) > self.ceiling:
            savings = {
                other: saved for other in space.neighbours(choice) if (saved := cost - self.of(other)) > 0
            }
            now = likelihood(choice)
            choice = min(savings, key=lambda other: (now - likelihood(other)) / savings[other])
        return choice
