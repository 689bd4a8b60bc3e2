"""The task that trains any module on any objective, and its steps."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from torch import nn

from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import for_weights
from hyperprune.engine.scores import measure
from hyperprune.protocols import Batch, Forward, Metrics, Objective, Step, Task
from hyperprune.structure.recalibration import recalibrate

_SAMPLE = 1024
_LOGGED, _POINTS = 50, 20  # of curves within an epoch: the fewest steps to a point, and the most points


def sample_of(counts: dict[str, int]) -> int:
    """How many training examples show whether a network has collapsed, where there is no validation split."""
    return 0 if counts["val"] else min(counts["train"], _SAMPLE)


def epochs_of(config: TrainConfig, examples: int) -> StepRange:
    """The epochs of a resolved `config`, without validation."""
    assert config.batch_size is not None
    period = examples // config.batch_size
    usual = max(_LOGGED, period // _POINTS) if period >= 2 * _LOGGED else 0
    return StepRange(
        config.epochs * period,
        period,
        validate_every=config.validate_every,
        save_every=config.save_every,
        log_every=usual if config.log_every is None else config.log_every,
    )


def steps_of(config: TrainConfig, counts: dict[str, int], given: bool = False) -> StepRange:
    """The epochs of a resolved `config`, over splits of these sizes. `given` weights are trained already."""
    assert config.batch_size is not None
    return replace(
        epochs_of(config, counts["train"]),
        validate=max(2, min(config.batch_size // config.accumulate, 256)),
        keep_best=config.keep == "best" and counts["val"] > 0,
        guarded=True,
        given=given,
        sample=sample_of(counts),
    )


class Train(Task):
    def __init__(self, model: nn.Module, objective: Objective, config: TrainConfig, steps: int) -> None:
        self.module, self.objective, self.config, self.steps = model.train(), objective, config, steps
        self.optimisers = {"train": for_weights(model, config, steps)}

    def step(self, step: Step) -> None:
        step.update("train", self.loss)

    def loss(self, batch: Batch, stand_in: Forward | None = None) -> Metrics:
        return self.objective.loss(self.module if stand_in is None else stand_in, batch)

    def calibrate(self, batches: Iterable[Batch]) -> None:
        recalibrate(self.module, batches, partial(self.objective.statistics, self.module))

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        statistics = measure(self.objective, self.module.eval(), batches)
        self.module.train()
        return statistics
