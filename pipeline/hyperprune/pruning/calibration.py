"""How a user's batches reach a network that is being recovered."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.accelerators import double
from hyperprune.objectives.feature_distillation import Run
from hyperprune.objectives.user_loss import blamed, require_finite
from hyperprune.protocols import Batch, Objective
from hyperprune.pruning.loader import Endless
from hyperprune.structure.calls import Call
from hyperprune.structure.copying import in_mode
from hyperprune.structure.hooks import calls_to, watching
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.reconstruction import examples_for


@dataclass(frozen=True)
class FromLoader:
    """A `Calibration` of a `UserModel`. Without an `objective`, that takes a batch's inputs as they are."""

    data: Endless
    objective: Objective | None
    paths: Sequence[str]  # of the pruned parts
    recalibration: int = 0  # batches

    def batches(self, count: int) -> Iterable[Batch]:
        return islice(self.data.epoch(), count)

    def run(self, model: nn.Module, batch: Batch) -> None:
        with in_mode(model, False):
            self._feed(model, batch)

    def _feed(self, model: nn.Module, batch: Batch) -> None:
        with blamed("The loss fails during recovery"):
            loss = self.objective.loss(model, batch)["loss"] if self.objective else model(batch.inputs)
        if not (self.objective and loss.isfinite()):
            require_finite(batch)

    @torch.no_grad()
    def calls(self, dense: nn.Module, batch: Batch) -> dict[str, Call]:
        """What each part is given. The loss may draw noise, so it is these that two networks can share."""
        with calls_to(dense, self.paths) as calls:
            self.run(dense, batch)
        return {path: each[0] for path, each in calls.items()}

    @torch.no_grad()
    def together(self, dense: nn.Module, few: bool = False) -> Run:
        batches = self.data.epoch()
        first = self.calls(dense, next(batches))
        size = min((call.batch for call in first.values()), default=1)
        count = math.ceil(examples_for(dense, partial(replay, first, dense), size, few) / size)
        more = [self.calls(dense, batch) for batch in islice(batches, count - 1 if first else 0)]

        def joined(others: list[dict[str, Call]]) -> dict[str, Call]:
            return {
                path: first[path].extended(each[path] for each in others if path in each) for path in first
            }

        try:
            replay(joined(more[:1]), dense)
        except Exception:  # its examples are not along the first axis
            more = []
        return partial(replay, joined(more))

    def recalibrate(self, model: Any, most: int = sys.maxsize) -> None:
        feed, count = partial(self._feed, model), min(self.recalibration, most)
        if self.data.representative:
            with in_mode(model, model.own_mode):
                recalibrate(model, islice(self.data.feed(1, 0), count), feed, keep_mode=True)
        elif norms_of(model):
            with in_mode(model, False):  # each batch tells less, so more are taken
                _recalibrate_in_turn(model, partial(self.batches, 3 * count), feed)


def replay(calls: Mapping[str, Call], model: Any) -> None:
    with in_mode(model.net, False):
        for path, call in calls.items():
            call.copy().on(model.get_submodule(path))


class _Reached(BaseException):
    """Ends a pass early. It is no `Exception`, so that it gets past the model's own handlers."""


def norms_of(model: nn.Module) -> dict[str, Any]:
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, _BatchNorm) and module.running_mean is not None
    }


@torch.no_grad()
def _recalibrate_in_turn(
    model: nn.Module, batches: Callable[[], Iterable[Batch]], run: Callable[[Batch], Any]
) -> None:
    """For batches that are each unlike the whole: of one class, or of one example.

    Each norm gets the moments of all its inputs, once those before it are set. They run in eval mode.
    """
    norms, order = norms_of(model), list[str]()
    with watching(norms, lambda path, *_: order.append(path), before=True):
        for batch in batches():
            run(batch)
    for path in dict.fromkeys(order):
        if (sums := _sums(norms[path], batches(), run)) is not None:
            count, first, second = sums
            norms[path].running_mean.copy_(first / count)
            norms[path].running_var.copy_((second - first**2 / count).clamp_min(0) / (count - 1).clamp_min(1))


def _sums(norm: nn.Module, batches: Iterable[Batch], run: Callable[[Batch], Any]) -> Tensor | None:
    """For each channel that reaches `norm`, the sums of its values to the powers 0, 1 and 2."""
    parts = []

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = double(inputs[0].transpose(0, 1).flatten(1))
        parts.append(torch.stack([x.pow(power).sum(1) for power in range(3)]))
        raise _Reached

    with norm.register_forward_pre_hook(note):
        for batch in batches:
            with suppress(_Reached):
                run(batch)
    return torch.stack(parts).sum(0) if parts else None
