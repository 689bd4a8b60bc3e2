"""Which of a run's checkpoints is handed on."""

import logging
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor, nn

from hyperprune.protocols import Metric, Scores

log = logging.getLogger("hyperprune")


class Checkpoint(NamedTuple):
    step: int  # 0 for the network that training was given
    scores: Scores
    weights: dict[str, Any]


def snapshot(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()  # changed in place, as it carries the layers' versions
    for name, value in state.items():
        state[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else deepcopy(value)
    return state


class Keeper:
    """Keeps the best checkpoint, or the last unless that has collapsed or is worse than the `given` one."""

    def __init__(self, metric: Metric, keep_best: bool, given: Checkpoint | None, fresh_cut: bool) -> None:
        """A `fresh_cut` is expected to gain by training, so a lead of a few examples does not keep it."""
        self.metric, self.keep_best, self.given, self.fresh_cut = metric, keep_best, given, fresh_cut
        self.best: Checkpoint | None = None  # of the trained ones

    def offer(self, step: int, scores: Scores, module: nn.Module) -> None:
        """A tie goes to the one that is trained longer."""
        if self.best is None or self.metric.merit(scores) >= self.metric.merit(self.best.scores):
            self.best = Checkpoint(step, scores, snapshot(module))

    def choose(self, last: Checkpoint, split: str, advice: str) -> Checkpoint:
        """Tells the user where training did not work. `split` names what the scores are of."""
        best, given, metric, described = self.best or last, self.given, self.metric, self.metric.described
        kept = best if self.keep_best or metric.collapsed(last.scores, best.scores) else last
        by_chance = given and self.fresh_cut and metric.nearly_tied(kept.scores, given.scores)
        if given and metric.is_worse(kept.scores, given.scores, self.keep_best and not by_chance):
            kept = given if metric.merit(best.scores) < metric.merit(given.scores) else best
        if given and kept is given:
            log.warning(
                "training never improved on the network that it was given, so that one is kept: "
                "on %s, it has %s, and the best epoch had %s. %s",
                *(split, described(given.scores), described(best.scores), advice),
            )
        elif self.keep_best:
            log.debug("keeping step %d, with %s on %s", kept.step, described(kept.scores), split)
        elif kept is not last:
            log.warning(
                "training ended badly, with %s on %s, so step %d is kept, which has %s. %s",
                *(described(last.scores), split, kept.step, described(kept.scores), advice),
            )
        return kept
