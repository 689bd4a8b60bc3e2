"""Searching where groups cannot be cut one by one, as when one value of a config sets the width of many.

Groups then keep the same share of their units, and each still keeps its own best.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, chain
from operator import le

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hyperprune.search.repair import FILL, SURE, Ranking, Target, widths_for
from hyperprune.structure import Group, Structure

_WASTEFUL = 0.9  # of the budget
Shares = tuple[float, ...]  # one for each tie
_Worth = Callable[[Shares, Shares], float]  # the mean score of the units that only the second keeps


@dataclass(frozen=True)
class Tie:
    """A share that several groups keep. One that is under several ties keeps the product of their shares."""

    powers: NDArray[np.float64]  # of the share, for each group
    shares: Sequence[float]  # that it may have, rising to 1


class Ties:
    """Groups under no tie stay whole. `accepts` has the last word on the counts that the ties allow."""

    def __init__(
        self, groups: Sequence[Group], ties: Sequence[Tie], accepts: Callable[[tuple[int, ...]], bool]
    ) -> None:
        self.groups, self.ties, self._accepts = groups, ties, accepts
        self._units = np.array([group.units for group in groups], float)
        self._powers = np.array([tie.powers for tie in ties]).reshape(len(ties), len(groups))
        self._tied = self._powers.any(0)
        alike = (self._powers[:, :, None] == self._powers[:, None, :]).all(0) & self._tied
        self._mean = torch.from_numpy(alike / np.maximum(alike.sum(0), 1))  # over the groups of equal ties
        self._ladders = cache(self._aligned)

    def counts(self, shares: Shares) -> tuple[int, ...] | None:
        """The units that each group keeps, unless some would keep a fraction, or more than it has."""
        exact = self._units * (np.array(shares)[:, None] ** self._powers).prod(0)
        whole = exact.round()
        return (
            tuple(map(int, whole))
            if np.allclose(exact, whole, 0, 1e-6) and all(whole <= self._units)
            else None
        )

    def allows(self, shares: Shares) -> bool:
        return (counts := self.counts(shares)) is not None and self._accepts(counts)

    def evened(self, target: Target) -> Target:
        """For gates, which know no ties: each group is priced at the mean share of those tied to it."""
        units, free = torch.from_numpy(self._units), torch.from_numpy(~self._tied)

        def price(counts: Tensor) -> Tensor:
            shares = (counts / units.to(counts)) @ self._mean.to(counts) + free.to(counts)
            return target.price(shares * units.to(counts))

        return replace(target, price=price)

    def pooled(self, ranking: Ranking) -> Ranking:
        """The branches of a block get one score, and those that must stay the highest."""
        best = torch.tensor([float(scores.max()) for scores in ranking.scores], dtype=torch.float64)
        means = torch.where(torch.from_numpy(self._tied), best @ self._mean, 2 * SURE)
        triples = zip(self.groups, ranking.scores, means, strict=True)
        return replace(ranking, scores=[mean[None] if g.branch else scores for g, scores, mean in triples])

    def floor(self, align: int | None) -> list[int]:
        return list(self.counts(self._lowest(align)) or ())

    def choose(self, ranking: Ranking, target: Target) -> Structure:
        """Lower the tie with the worst units while over budget, then raise those with the best that fit."""
        ranked = [each.detach().cpu().double().sort(descending=True, stable=True) for each in ranking.scores]
        worth = self._worth([[0, *accumulate(each.values.tolist())] for each in ranked])

        def cost(shares: Shares) -> float:
            return target.of(self.counts(shares) or ())

        stages = [(target.align, target.ceiling)] + [(1, FILL * target.ceiling)] * (target.align is None)

        def fitting(align: int | None, least: Shares) -> list[Shares]:
            path = self._falling(align, worth, least)
            return path[bisect_left(path, True, key=lambda shares: cost(shares) <= target.ceiling) :]

        def filled(shares: Shares) -> Shares:
            path = [shares]
            for align, enough in stages:
                while cost(path[-1]) < enough:
                    steps = sorted(self._steps(path[-1], align, up=True), key=partial(worth, path[-1]))
                    if not (step := next((x for x in steps[::-1] if cost(x) <= target.ceiling), None)):
                        break
                    path.append(step)
            return next(filter(self.allows, reversed(path)), shares)

        def best(least: Shares) -> Shares | None:
            options = chain.from_iterable(fitting(align, least) for align, _ in stages)
            return next(map(filled, filter(self.allows, options)), None)

        found = best((0.0,) * len(self.ties)) or filled(self._lowest(target.align))
        if cost(found) < _WASTEFUL * target.ceiling:  # a long step overshot, so try without each tie's last
            ups = self._steps(found, target.align, up=True)
            others = (best(tuple(b * (b > a) for a, b in zip(found, up, strict=True))) for up in ups)
            found = max([found, *filter(None, others)], key=cost)
        counts = self.counts(found) or ()
        kept = zip(self.groups, ranked, counts, strict=True)
        return Structure({group.name: each.indices[:count].tolist() for group, each, count in kept})

    def _aligned(self, align: int | None) -> list[list[float]]:
        """For each tie, the shares under which its groups have widths that `align` allows."""
        widths = [set(widths_for(group, align)) for group in self.groups]
        return [
            [
                share
                for share in tie.shares
                if all(
                    round(self._units[i] * share ** tie.powers[i]) in widths[i]
                    for i in tie.powers.nonzero()[0]
                )
            ]
            for tie in self.ties
        ]

    def _steps(self, shares: Shares, align: int | None, up: bool) -> Iterator[Shares]:
        """For each tie, the nearest move of it alone."""
        for i, ladder in enumerate(self._ladders(align)):
            place = bisect_left(ladder, shares[i])
            further = [x for x in ladder[place:] if x > shares[i]] if up else ladder[:place][::-1]
            moved = ((*shares[:i], share, *shares[i + 1 :]) for share in further)
            if step := next(filter(self.counts, moved), None):
                yield step

    def _falling(self, align: int | None, worth: _Worth, least: Shares) -> list[Shares]:
        path = [(1.0,) * len(self.ties)]
        while steps := [x for x in self._steps(path[-1], align, up=False) if all(map(le, least, x))]:
            path.append(min(steps, key=lambda step: worth(step, path[-1])))
        return path

    def _lowest(self, align: int | None) -> Shares:
        """Widths that happen to be equal can change what a model builds, so the very lowest may not do."""
        ladders = self._ladders(align or 1)
        for level in range(max(map(len, ladders), default=0)):
            shares = tuple(ladder[min(level, len(ladder) - 1)] for ladder in ladders)
            if found := next(filter(self.allows, (shares, *self._steps(shares, align or 1, up=True))), None):
                return found
        return (1.0,) * len(self.ties)

    def _worth(self, sums: list[list[float]]) -> _Worth:
        """From the running sums of each group's falling scores."""
        place = {group.name: i for i, group in enumerate(self.groups)}

        def worth(fewer: Shares, more: Shares) -> float:
            total, units, low, high = 0.0, 0, self.counts(fewer) or (), self.counts(more) or ()
            for group, own, a, b in zip(self.groups, sums, low, high, strict=True):
                if a < b and all(high[place[name]] for name in group.inside):
                    total, units = total + own[b] - own[a], units + b - a
            return total / units if units else -math.inf

        return worth
