"""Bringing a choice of operations under a budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hyperprune.config.budget import Budget
from hyperprune.config.spaces import Choice, Space
from hyperprune.errors import HyperpruneError
from hyperprune.nas.costs import Price

ROOM = 0.97  # of a latency budget, as the next reading of the clock may differ
_STEP = 0.99  # a ceiling that is lowered falls at least this far


def masked(space: Space, logits: Tensor) -> Tensor:
    """No softmax of these [edges, operations] gives weight to an operation that its edge lacks."""
    if min(map(len, offered := list(map(space.offered, range(len(logits)))))) == len(space.operations):
        return logits
    lacking = [[i not in own for i in range(len(space.operations))] for own in offered]
    return logits.masked_fill(torch.tensor(lacking, device=logits.device), -math.inf)


@dataclass(frozen=True)
class Limit:
    price: Price
    resource: str
    ceiling: float
    costliest: float

    @classmethod
    def of_budget(cls, price: Price, budget: Budget | None, name: str) -> Self:
        """Raises InputError if the budget is out of reach."""
        cheapest, costliest = (price.of(price.extreme(pick)) for pick in (min, max))
        if budget is None:
            return cls(price, "macs", costliest, costliest)
        room = ROOM if budget.timed and budget.ceiling(costliest) < costliest else 1
        budget.require_reachable(cheapest / room, costliest, f"{name} network", "costliest")
        return cls(price, budget.resource, room * budget.ceiling(costliest), costliest)

    @property
    def space(self) -> Space:
        return self.price.space

    def of(self, choice: Choice) -> float:
        return self.price.of(choice)

    def allows(self, choice: Choice) -> bool:
        return self.space.valid(choice) and self.of(choice) <= self.ceiling

    def relaxed(self, weights: Tensor) -> Tensor:
        """The cost under `weights` [edges, operations]: differentiable, and exact where they are one-hot."""
        table = torch.from_numpy(self.price.table).to(weights.device, torch.float64)
        return (weights * table).sum() + self.price.constant

    def choose(self, logits: Tensor) -> Choice:
        """Derive a choice, then repeat the swap that loses least log-probability for the cost it saves."""
        space = self.space
        logs = masked(space, logits.detach().double()).log_softmax(1).cpu()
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

    def met(self, best: Callable[[Self], Choice], measure: Callable[[Choice], float]) -> tuple[Choice, float]:
        """The `best` choice whose measured cost fits too, and that cost. Each miss lowers the ceiling."""
        limit, least = self, self.of(self.price.extreme(min))
        while (cost := measure(choice := best(limit))) > self.ceiling:
            if self.of(choice) <= least:
                raise HyperpruneError(
                    f"search.budgets: even the fastest network takes {cost:.3g} ms, and the most is "
                    f"{self.ceiling:.3g} ms. Raise the budget, or run the same command on a quieter machine."
                )
            limit = replace(limit, ceiling=max(least, self.of(choice) * min(_STEP, self.ceiling / cost)))
        return choice, cost
