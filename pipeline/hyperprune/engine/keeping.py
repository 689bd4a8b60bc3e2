"""Which of a run's checkpoints is handed on."""

import logging
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor, nn

from hyperprune.engine.scores import (
    Scores,
    clearly_worse,
    collapsed,
    described,
    merit,
)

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


def is_worse(trained: Scores, given: Scores, strictly: bool) -> bool:
    """Unless `strictly`, a loss that the few examples could explain does not count."""
    if strictly:
        return merit(trained) < merit(given)
    return clearly_worse(trained, given) or collapsed(trained, given)


class Keeper:
    """Keeps the best checkpoint, or the last unless that has collapsed or is worse than the `given` one."""

    def __init__(self, keep_best: bool, given: Checkpoint | None) -> None:
        self.keep_best, self.given = keep_best, given
        self.best: Checkpoint | None = None  # of the trained ones

    def offer(self, step: int, scores: Scores, module: nn.Module) -> None:
        """A tie goes to the one that is trained longer."""
        if self.best is None or merit(scores) >= merit(self.best.scores):
            self.best = Checkpoint(step, scores, snapshot(module))

    def choose(self, last: Checkpoint, split: str, advice: str) -> Checkpoint:
        """Tells the user where training did not work. `split` names what the scores are of."""
        best, given = self.best or last, self.given
        kept = best if self.keep_best or collapsed(last.scores, best.scores) else last
        if given and is_worse(kept.scores, given.scores, self.keep_best):
            kept = given if merit(best.scores) < merit(given.scores) else best
        if given and kept is given:
            log.warning(
                "training never improved on the network that it was given, so that one is kept: "
                "on %s, it has %s, and the best epoch had %s. %s",
                *(split, described(given.scores), described(best.scores), advice),
            )
        elif self.keep_best:
            log.info("keeping step %d, with %s on %s", kept.step, described(kept.scores), split)
        elif kept is not last:
            log.warning(
                "training ended badly, with %s on %s, so step %d is kept, which has %s. %s",
                *(described(last.scores), split, kept.step, described(kept.scores), advice),
            )
        return kept
