"""Training a supernet one path at a time, and scoring a path with its weights.

After Guo et al., Single Path One-Shot NAS, ECCV 2020, and Chu et al., FairNAS, ICCV 2021.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from torch import Tensor, nn

from hyperprune.config.nas import PathsConfig
from hyperprune.config.spaces import Choice, Route, Space
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.scores import added, measure
from hyperprune.models.choice import Mix, choices_in, common_parameters, mixing
from hyperprune.models.model import Model
from hyperprune.models.supernets import space_of
from hyperprune.nas.samplers import SAMPLERS, Sampler
from hyperprune.objectives.together import measure_together
from hyperprune.objectives.training import Train
from hyperprune.protocols import Batch, Metrics, Objective, Step
from hyperprune.structure.recalibration import frozen, recalibrate, untracked

_MONITORED, _MONITOR_BATCHES = 2, 4
_GUIDING_BATCHES = 32  # of the validation split, which reward the paths of single steps in turn


class Supernet:
    """`calibration` is the training batches from which every path gets its statistics."""

    def __init__(
        self, model: Model, objective: Objective, calibration: Callable[[], Sequence[Batch]]
    ) -> None:
        self.model, self.net, self.objective, self.calibration = model, model.net, objective, calibration
        self.space = space_of(model.card.name, model.card.options)

    def under(self, mix: Mix) -> Callable[[Tensor], Tensor]:
        return mixing(mix)(self.model.__call__)

    @cached_property
    def _owned(self) -> tuple[list[nn.Parameter], dict[tuple[int, int], list[nn.Parameter]]]:
        owned: dict[tuple[int, int], list[nn.Parameter]] = {}
        for choice in choices_in(self.net).values():
            for place, parameters in choice.parameters_by_operation():
                owned.setdefault(place, []).extend(parameters)
        return common_parameters(self.net), owned

    def parameters_on(self, *routes: Route) -> list[nn.Parameter]:
        """Those that train, each once."""
        common, owned = self._owned
        used = sorted({pair for route in routes for pair in enumerate(route)})
        every = dict.fromkeys([*common, *(parameter for pair in used for parameter in owned.get(pair, ()))])
        return [parameter for parameter in every if parameter.requires_grad]

    @contextmanager
    def calibrated(self, choice: Choice, batches: int | None = None) -> Iterator[Callable[[Tensor], Tensor]]:
        """The path in eval mode, with statistics of its own. The supernet gets its own back afterwards."""
        path = self.under(self.space.route(choice))
        with self._keeping_buffers():
            recalibrate(self.net, self.calibration()[:batches], lambda batch: path(batch.inputs))
            with frozen(self.net, batch_statistics=False):
                yield path

    @contextmanager
    def _keeping_buffers(self) -> Iterator[None]:
        buffers = list(self.net.buffers())
        saved = [buffer.clone() for buffer in buffers]
        yield
        _copy(buffers, saved)

    def score(self, choice: Choice, batches: Iterable[Batch], calibration: int | None = None) -> Metrics:
        with self.calibrated(choice, calibration) as path:
            return measure(self.objective, path, batches)

    def score_together(
        self, choices: Iterable[Choice], batches: Iterable[Batch], calibration: int | None = None
    ) -> list[Metrics]:
        """Each one's `score`, from one pass over the `batches`."""
        buffers, paths = list(self.net.buffers()), []
        for choice in choices:
            with self.calibrated(choice, calibration) as path:
                paths.append((path, [buffer.clone() for buffer in buffers]))

        def outputs(inputs: Tensor) -> Iterator[Tensor]:
            for path, statistics in paths:
                _copy(buffers, statistics)
                yield path(inputs)

        with self._keeping_buffers(), frozen(self.net, batch_statistics=False):
            return measure_together(self.objective, outputs, len(paths), batches)


def _copy(buffers: list[Tensor], values: list[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)


class Remembering(nn.Module):
    """Puts a sampler into a task's state."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler = sampler
        self.pending: Choice | None = None  # suggested, and not yet scored
        self.values: dict[Choice, float] = {}  # of the metric, for a search's candidates

    def get_extra_state(self) -> Any:
        return self.sampler.state_dict(), self.pending, self.values

    def set_extra_state(self, state: Any) -> None:
        self.sampler.load_state_dict(state[0])
        self.pending, self.values = state[1], dict(state[2] if state[2:] else state[0]["records"])


def fair_choices(space: Space, random: np.random.Generator) -> list[Choice]:
    """Valid choices that use each option of the largest slots once. Smaller slots start over."""
    count = max(space.slots)
    while True:
        columns = [
            np.concatenate([random.permutation(n) for _ in range(-(-count // n))])[:count]
            for n in space.slots
        ]
        choices = [tuple(row) for row in np.stack(columns, 1).tolist()]
        if all(map(space.valid, choices)):
            return choices


class TrainPaths(Train):
    """`validation` is this process's part of that split; only guided training reads it."""

    def __init__(
        self,
        supernet: Supernet,
        train: TrainConfig,
        config: PathsConfig,
        step_range: StepRange,
        seed: int,
        validation: Callable[[], Iterable[Batch]],
    ) -> None:
        super().__init__(supernet.model, supernet.objective, train, step_range.total)
        self.supernet, self.space, self.paths, self.seed = supernet, supernet.space, config.paths, seed
        self.validation, self.hold = validation, step_range.period if config.guide_every == "epoch" else 1
        self.guide = Remembering(SAMPLERS[config.sampler](self.space.slots, seed))
        self.module = nn.ModuleList([supernet.model, self.guide])
        self._guiding: tuple[int, Iterator[Batch]] | None = None  # a step, and the batches from its own on

    def _uniform(self, key: int) -> Choice:
        sampler = Sampler(self.space.slots, self.seed + key)
        return sampler.propose(self.space.valid) or self.space.plainest()

    def _choices(self, index: int) -> list[Choice]:
        if self.paths == "fair":
            return fair_choices(self.space, np.random.default_rng(self.seed + index))
        if self.paths == "uniform":
            return [self._uniform(_MONITORED + index)]
        self.guide.pending = self.guide.pending or self.guide.sampler.propose(self.space.valid)
        return [self.guide.pending or self.space.plainest()]

    def step(self, step: Step) -> None:
        choices = self._choices(step.index)
        routes = [self.space.route(choice) for choice in choices]
        losses = [partial(self.loss, stand_in=self.supernet.under(route)) for route in routes]
        step.update("train", *losses, only=self.supernet.parameters_on(*routes))
        if self.paths == "guided" and (step.index + 1) % self.hold == 0:
            sums = (
                self._quickly(choices[0], step.index)
                if self.hold == 1
                else self.supernet.score(choices[0], self.validation())
            )
            scores, metric = step.scores(sums), self.objective.metric
            # One batch is too little to say whether a path beats guessing.
            reward = metric.lead(metric.value(scores), 0) if self.hold == 1 else metric.merit(scores)
            self.guide.sampler.record(choices[0], reward)
            self.guide.pending = None

    def _quickly(self, choice: Choice, index: int) -> Metrics:
        """On one validation batch, normalised by itself."""
        batches = self._guiding[1] if self._guiding and self._guiding[0] == index else self._in_turn(index)
        self._guiding, path = (index + 1, batches), self.supernet.under(self.space.route(choice))
        with untracked(self.supernet.net):
            return measure(self.objective, path, islice(batches, 1))

    def _in_turn(self, start: int) -> Iterator[Batch]:
        """The first validation batches, over and over. They are read anew, so as not to be held."""

        def once() -> Iterator[Batch]:
            return (batch for batch in islice(self.validation(), _GUIDING_BATCHES) if batch.size > 1)

        if not (count := sum(1 for _ in once())):
            return iter(())
        return islice(chain.from_iterable(once() for _ in repeat(None)), start % count, None)

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """The same few paths every time, so that the curve shows the weights' progress."""
        choices = map(self._uniform, range(_MONITORED))
        return added(self.supernet.score_together(choices, batches, _MONITOR_BATCHES))
