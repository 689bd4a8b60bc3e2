"""Choosing among the levers: precision by its measured gain, and depth and resolution by trials."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch

from hyperprune.config.budget import Budget
from hyperprune.errors import Diverged, HyperpruneError, InputError
from hyperprune.runtimes.quantisation import Quantisation, Quantised
from hyperprune.search.repair import SURE, Ranking, counts_of
from hyperprune.search.targets import PLAIN, Costs, Form, described
from hyperprune.structure import ChannelSpace, Cut, Structure
from hyperprune.structure.calls import Call
from hyperprune.structure.resolution import resizing, smaller_sizes

log = logging.getLogger("hyperprune")
_WORTHWHILE = 1.1  # the speed-up below which INT8 is not worth its rounding
_DEEP = 0.3  # the share of the cost below which a search rather starts from a smaller size
_MARGIN = 1.01  # a search leaves room for the noise of the clock
_TRIAL_TRIES = 3
Trial = Callable[[Cut], float]  # how far from the dense network a cut one ends up


@dataclass(frozen=True)
class Levers:
    """What is allowed besides cutting the space."""

    sizes: Sequence[Form] = ()  # falling
    int8: Quantisation | None = None
    gain: float = math.inf  # the dense network's speed-up in INT8

    @classmethod
    def of(cls, space: ChannelSpace, example: Call, resolution: bool, int8: Quantised | None = None) -> Self:
        sizes = smaller_sizes(space.model, example) if resolution else []
        forms = [Form(size, resizing(space.model, example, size)) for size in sizes]
        return cls(forms, int8.how, int8.speedup) if int8 else cls(forms)

    def forms(self, costs: Costs) -> list[list[Form]]:
        """For each precision, the likelier first: the full size, then the smaller ones."""
        budget, sizes = costs.budget, [PLAIN, *self.sizes]
        elsewhere = budget.timed and costs.decided(lambda: not costs.measures(PLAIN))
        if budget.resource in ("params", "size") or elsewhere:  # a table has the times of one size
            sizes = sizes[:1]
        if self.int8 is None:
            return [sizes]
        how = replace(self.int8, packed=budget.resource == "size")
        integers, target, table = [replace(each, int8=how) for each in sizes], costs.target(), costs.table
        gain = self.gain
        if budget.timed and table and table.int8:
            gain = target.dense / costs.target(integers[0]).of(_whole(costs))
        needless = (budget.is_goal or budget.timed) and target.ceiling >= target.dense
        pays = not needless and (gain >= _WORTHWHILE or budget.resource == "size")
        return [integers, sizes] if pays else [sizes, integers]


def require_reachable(costs: Costs, levers: Levers, network: str) -> None:
    least, target = math.inf, costs.target()
    margin = _MARGIN if costs.budget.timed and target.ceiling < target.dense else 1
    for forms in levers.forms(costs):
        if (least := min(least, margin * costs.least(forms[-1]))) <= target.ceiling:
            return
    if not (costs.space.groups or levers.sizes or levers.int8):
        raise InputError(
            f"{costs.budget} is out of reach, as none of the levers that are allowed applies to {network}. "
            "Allow others, or exclude less."
        )
    network += " under fit_config" if costs.ties else ""
    costs.budget.require_reachable(least, target.dense, network)


def starting_point(costs: Costs, levers: Levers) -> tuple[list[Form], int]:
    """The forms to choose from, and the one whose target the method is to rank for."""
    options = levers.forms(costs)
    reaching = (forms for forms in options[:-1] if costs.least(forms[-1]) <= costs.target().ceiling)
    forms = next(reaching, options[-1])
    for index, form in enumerate(forms[:-1]):
        target = costs.target(form)
        floor = target.of(target.floor(costs.space.groups))
        if target.ceiling >= max(floor, _DEEP * target.of(_whole(costs))):
            return forms, index
    return forms, len(forms) - 1


class _Candidate(NamedTuple):
    ranking: Ranking
    form: Form
    structure: Structure


def choose_levers(
    costs: Costs, ranking: Ranking, forms: list[Form], start: int, trial: Trial | None
) -> tuple[Structure, Form]:
    """From `ranking` at `forms[start]`, go on to fewer blocks, then to other sizes, while the trials gain.

    Every candidate is cut to the budget first. Without a `trial`, the first that fits is taken.
    """
    space, ranking = costs.space, costs.ties.pooled(ranking) if costs.ties else ranking

    @cache
    def error(structure: Structure, form: Form) -> float:
        assert trial is not None
        try:
            found = trial(space.cut(structure).then(form.resize))
        except Diverged:  # the retraining itself may be given a lower rate
            found = math.inf
        log.debug("a trial of %s has an error of %.3g", described(space, structure, form), found)
        return math.inf if math.isnan(found) else found

    def climb(best: _Candidate | None, steps: Iterable[tuple[Ranking, Form]]) -> _Candidate | None:
        for each, form in steps if trial or not best else ():
            if (structure := costs.settle(each, form, tries=_TRIAL_TRIES)) is None:
                continue
            if best and (structure, form) == (best.structure, best.form):
                continue
            if best and not error(structure, form) < error(best.structure, best.form):
                break
            best = _Candidate(each, form, structure)
            if trial is None or structure == space.full():
                break
        return best

    first = forms[start]
    best = climb(None, [(each, first) for each in (ranking, *_shallower(costs, ranking, first))])
    ranking = best.ranking if best else ranking
    if not (best and best.structure == space.full()):
        best = climb(best, [(ranking, form) for form in forms[start + 1 :]])
    if best is None or best.form == first:
        best = climb(best, [(ranking, form) for form in forms[:start][::-1]])
    if best is None:
        raise not_reached(costs.budget)
    structure = costs.settle(best.ranking, best.form) or best.structure
    if best.form.int8 and costs.budget.timed:  # it may gain little on what is left of the network
        unrounded = replace(best.form, int8=None)
        if costs.fits(structure, unrounded):
            return structure, unrounded
        slight = costs.of(structure, unrounded) < _WORTHWHILE * costs.of(structure, best.form)
        if slight and (smaller := costs.settle(best.ranking, unrounded)):
            return smaller, unrounded
    return structure, best.form


def not_reached(budget: Budget) -> HyperpruneError:
    return HyperpruneError(
        f"{budget} was not reached by any network that was measured. Ask for less, or choose another model."
    )


def _shallower(costs: Costs, ranking: Ranking, form: Form) -> list[Ranking]:
    """Without the blocks that alone would meet the budget, and halfway there.

    A frozen network overstates what the loss of a block costs once it is retrained.
    """
    groups, target = costs.space.groups, costs.target(form)
    worst = sorted((i for i, g in enumerate(groups) if g.branch), key=lambda i: float(ranking.scores[i]))
    if len(worst) in (0, len(groups)):
        return []
    wanted, counts, most = ranking.wanted(groups), _whole(costs), 0
    while most < len(worst) and target.of(counts) > target.ceiling:
        counts[worst[most]], most = 0, most + 1
    least, rankings = sum(not wanted[i] for i in worst), []
    for number in sorted({n for n in ((least + most) // 2, most) if n > least}):
        scores = list(ranking.scores)
        for place, i in enumerate(worst):
            scores[i] = torch.tensor([place + (SURE if place >= number else -SURE)])
        rankings.append(replace(ranking, scores=scores))
    return rankings


def _whole(costs: Costs) -> list[int]:
    return counts_of(costs.space.groups, costs.space.full())
