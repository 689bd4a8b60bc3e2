"""The methods that search for operations, by name. Each ends with a choice that its budget allows."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperprune.config.nas import GivenConfig, MethodConfig, OneShotConfig
from hyperprune.config.search import DartsConfig, GatesConfig
from hyperprune.config.spaces import Choice
from hyperprune.config.training import TrainConfig
from hyperprune.data import Data
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.nas.learnt import Darts, GenerateOperations, LearnOperations
from hyperprune.nas.limits import Limit
from hyperprune.nas.samplers import SAMPLERS, Sampler
from hyperprune.nas.supernet import Remembering, Supernet
from hyperprune.objectives.training import steps_of
from hyperprune.protocols import Batch, Step, Task
from hyperprune.search.methods import gate_batch
from hyperprune.structure.recalibration import frozen

log = logging.getLogger("hyperprune")
_RECENT, _REPAIRED_DRAWS = 20, 20


@dataclass(frozen=True)
class Problem:
    limit: Limit
    data: Data
    engine: Engine
    validation: Callable[[], Iterable[Batch]]  # this process's part
    supernet: Supernet | None = None
    train: TrainConfig | None = None  # resolved; for a method that trains the weights
    keep: Callable[[int, Tensor], None] = lambda *_: None  # given an epoch of that, and its logits


@dataclass(frozen=True)
class Found:
    best: Callable[[Limit], Choice]  # within the problem's limit, or a lower one
    steps: list[int] = field(default_factory=list)
    weights: list[Any] = field(default_factory=list)  # at each of `steps`: edges × operations
    candidates: list[tuple[Choice, float]] = field(default_factory=list)
    logits: Tensor | None = None  # edges × operations, where they are learnt
    generator: dict[str, Tensor] | None = None


def propose(sampler: Sampler, limit: Limit) -> Choice | None:
    """A new choice within the budget. Under one so tight that no draw fits, draws are repaired."""
    scored = {choice for choice, _ in sampler.records}
    if found := sampler.propose(lambda choice: choice not in scored and limit.allows(choice)):
        return found
    noise = sampler.random.gumbel(size=(_REPAIRED_DRAWS, *limit.price.table.shape))
    return next(
        (choice for each in noise if (choice := limit.choose(torch.from_numpy(each))) not in scored), None
    )


def given(problem: Problem, config: GivenConfig) -> Found:
    return Found(lambda limit: limit.space.parse(config.genotype))


def random(problem: Problem, config: MethodConfig) -> Found:
    """One draw within the budget, unscored: the baseline that a search has to beat."""

    def drawn(limit: Limit) -> Choice:
        choice = propose(Sampler(limit.space.slots, problem.engine.seed), limit)
        assert choice is not None
        return choice

    return Found(drawn)


class _Query(Task):
    """Each step scores one candidate. The sampler is told its merit."""

    def __init__(self, problem: Problem, sampler: Sampler) -> None:
        assert problem.supernet is not None
        self.problem, self.sampler, self.supernet = problem, sampler, problem.supernet
        self.objective = problem.supernet.objective
        self.module = self.memory = Remembering(sampler)
        self.optimisers = {}

    def step(self, step: Step) -> None:
        # A step that found nothing has used up random numbers, and a resumed search must not try again.
        if step.index > len(self.sampler.records):
            return
        if choice := propose(self.sampler, self.problem.limit):
            scores = step.scores(self.supernet.score(choice, self.problem.validation()))
            self.sampler.record(choice, self.objective.metric.merit(scores))
            self.memory.values[choice] = scores[self.objective.metric.key]

    def best(self) -> Choice:
        return max(self.sampler.records, key=lambda record: record[1])[0]

    def figures(self) -> dict[str, float]:
        best = self.best()
        return {
            f"search/best_{self.objective.metric.key}": self.memory.values[best],
            "search/skips": self.problem.limit.space.skips(best),
        }


def oneshot(problem: Problem, config: OneShotConfig) -> Found:
    space = problem.limit.space
    sampler = SAMPLERS[config.sampler](space.slots, problem.engine.seed)
    step_range = StepRange(config.queries, period=max(1, config.queries // 20))
    problem.engine.fit(task := _Query(problem, sampler), problem.data, step_range)
    records = list(task.memory.values.items())
    if len(records) < config.queries:
        log.info("only %d networks within the budget were found, and all are scored", len(records))
    used = np.eye(len(space.operations))[[space.route(choice) for choice, _ in records]]
    steps = sorted({*range(step_range.period, len(records), step_range.period), len(records)})
    shares = [used[max(0, step - _RECENT) : step].mean(0).tolist() for step in steps]

    def best(limit: Limit) -> Choice:
        ranked = [choice for choice, _ in sorted(sampler.records, key=lambda record: -record[1])]
        repaired = torch.from_numpy(np.eye(len(space.operations))[list(space.route(ranked[0]))])
        return next(filter(limit.allows, ranked), None) or limit.choose(repaired)

    return Found(best, steps, shares, records)


def _finish(task: LearnOperations, problem: Problem) -> Found:
    logits = task.logits().detach()
    share = problem.limit.of(task.derived()) / problem.limit.ceiling
    problem.engine.record({"cost_before_repair": share}, 0)
    log.debug("before repair, the network costs %.1f%% of its budget", 100 * share)
    generator = task.generator.state_dict() if isinstance(task, GenerateOperations) else None
    return Found(
        lambda limit: limit.choose(logits), task.steps, task.history.weights.tolist(), [], logits, generator
    )


def darts_steps(train: TrainConfig, data: Data) -> StepRange:
    """An epoch is a pass over one half."""
    assert train.batch_size is not None
    counts = data.info.counts
    return steps_of(train, counts | {"train": max(train.batch_size, counts["train"] // 2)})


def darts(problem: Problem, config: DartsConfig) -> Found:
    assert problem.supernet is not None and problem.train is not None
    step_range = darts_steps(problem.train, problem.data)
    step_range = replace(step_range, first=(config.start_epoch or 0) * step_range.period)
    torch.manual_seed(problem.engine.seed)
    task = Darts(problem.supernet, problem.limit, problem.train, config, step_range)
    engine = replace(problem.engine, checkpoint=lambda epoch: problem.keep(epoch, task.logits().detach()))
    if (kept := engine.fit(task, problem.data.halves(), step_range)) < step_range.total:
        log.info("keeping epoch %d of %d", kept // step_range.period, problem.train.epochs)
    return _finish(task, problem)


def generated(kind: str, problem: Problem, config: GatesConfig) -> Found:
    assert problem.supernet is not None
    step_range = StepRange(config.steps, period=max(1, config.steps // 20))
    config = replace(config, batch_size=gate_batch(config, problem.data.info.counts["train"], problem.engine))
    torch.manual_seed(problem.engine.seed)
    task = GenerateOperations(problem.supernet, problem.limit, kind, config, step_range)
    with frozen(problem.supernet.net, batch_statistics=True):
        problem.engine.fit(task, problem.data, step_range)
    return _finish(task, problem)


METHODS: dict[str, Callable[[Problem, Any], Found]] = {
    "darts": darts,
    "oneshot": oneshot,
    "hypernet": partial(generated, "hypernet"),
    "logits": partial(generated, "logits"),
    "random": random,
    "given": given,
}
