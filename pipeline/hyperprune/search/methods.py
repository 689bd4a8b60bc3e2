"""The search methods, by name. Each ranks the units; `repair.choose` then makes the structure."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hyperprune.accelerators import seed_generators, seeded
from hyperprune.config.search import (
    BaselineConfig,
    CotrainConfig,
    FrozenConfig,
    GeneratorConfig,
    LearntConfig,
    ScoredConfig,
)
from hyperprune.config.training import USUAL_BATCHES, BatchSizes, TrainConfig
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.engine.optimisers import for_weights
from hyperprune.engine.replicas import add_up, all_gather, summed
from hyperprune.engine.validation import Validation
from hyperprune.errors import InputError
from hyperprune.objectives.training import epochs_of, steps_of
from hyperprune.plan.parts import Part
from hyperprune.protocols import Batch, Source
from hyperprune.search.learnt import Cotrain, Gates, LearnGates, Loss
from hyperprune.search.own import Subject, own_scores
from hyperprune.search.preview import Cutting, Preview
from hyperprune.search.repair import SURE, Ranking, Target
from hyperprune.structure import ChannelSpace
from hyperprune.structure.calls import map_tensors
from hyperprune.structure.recalibration import frozen

log = logging.getLogger("hyperprune")
_MISSED = 1.1  # of the budget


@dataclass(frozen=True)
class Problem:
    space: ChannelSpace
    target: Target
    data: Source
    examples: int  # in the training split
    loss: Loss
    engine: Engine
    train: TrainConfig | None = None  # resolved; for a method that trains the weights
    devices: Sequence[Target] = ()  # for each client, where each gets a structure inside `target`'s
    train_loss: Loss | None = None  # what the weights descend, if not `loss`
    cutting: Cutting | None = None  # with it, a method that trains the weights validates and keeps epochs
    subject: Callable[[Callable[[], list[Batch]]], Subject] | None = None  # for the user's own method
    batches: BatchSizes = USUAL_BATCHES

    @property
    def probed(self) -> int:
        """The examples on which each branch is left out, and in each batch that units are scored on."""
        return min(self.examples, max(self.batches.small, 2 * self.engine.replica.count))


def magnitude(problem: Problem, config: BaselineConfig) -> Ranking:
    """The norm of a unit's weights, over its group's mean."""
    return Ranking([norms / norms.mean().clamp_min(1e-30) for norms in problem.space.magnitudes()])


def uniform(problem: Problem, config: BaselineConfig) -> Ranking:
    """The same share of every group, and within it the largest norms."""
    ranks = [norms.argsort(descending=True, stable=True).argsort() for norms in problem.space.magnitudes()]
    return Ranking([-(rank + 0.5) / len(rank) for rank in ranks])


def nested(problem: Problem, config: BaselineConfig) -> Ranking:
    """The same share of every group, and within it the first units."""
    return Ranking([-(torch.arange(group.units) + 0.5) / group.units for group in problem.space.groups])


def random(problem: Problem, config: BaselineConfig) -> Ranking:
    generator = torch.Generator().manual_seed(problem.engine.seed)
    return Ranking([torch.rand(group.units, generator=generator) for group in problem.space.groups])


def taylor(problem: Problem, config: ScoredConfig) -> Ranking:
    """The root mean square, over batches, of the loss's derivative by each unit's open gate.

    Molchanov et al., Importance Estimation for Neural Network Pruning, CVPR 2019.
    Clients score their own batches.
    """
    space, (_, processes, device), federation = (
        problem.space,
        problem.engine.replica,
        problem.engine.federation,
    )
    units, shares = [group.units for group in space.groups], [(problem.data, 1.0)]
    if federation:
        clients = federation.clients
        weights, hosted = federation.weights([*range(len(clients.sizes))]), problem.engine.replica.hosted
        shares = [(clients.source(client), weights[client]) for client in hosted(len(weights))]
    gates, squares = (
        torch.ones(sum(units), device=device, requires_grad=True),
        torch.zeros(sum(units), device=device),
    )
    with frozen(space.model, batch_statistics=False):
        for source, weight in shares:
            for batch in _scored_batches(problem, config, source):
                loss = problem.loss(space.gated(gates.split(units)), batch)["loss"] * batch.size / batch.total
                (gradient,) = torch.autograd.grad(loss, gates)
                whole = summed([gradient], 1)[0] if processes > 1 and not federation else gradient
                squares += weight * whole.square() / config.score_batches
    scores = (summed([squares], 1)[0] if processes > 1 and federation else squares).sqrt()
    if not scores.isfinite().all():
        raise InputError(
            "taylor: the loss has a gradient of NaN or infinity. Check the weights and the data."
        )
    return Ranking(list(scores.split(units)))


def own(name: str, problem: Problem, config: ScoredConfig) -> Ranking:
    """The first process calls the user's function, on whole batches."""
    engine, replica = problem.engine, problem.engine.replica
    assert problem.subject is not None

    def whole(batch: Batch) -> Batch:
        shares = all_gather(map_tensors(Tensor.cpu, batch[:2]), replica)
        inputs, labels = (None if each[0] is None else torch.cat(each) for each in zip(*shares, strict=True))
        return map_tensors(lambda x: x.to(replica.device), Batch(inputs, labels, batch.total))

    batches: Iterable[Batch] = _scored_batches(problem, config, problem.data)
    if replica.count > 1:
        batches = list(map(whole, batches))
    with seeded(engine.seed % 2**63, replica.device):
        subject, part = problem.subject(lambda: list(batches)), Part("search.methods", name)
        scores = own_scores(part, problem.space, subject) if replica.rank == 0 else []
    return Ranking(all_gather(scores, replica)[0])


def _scored_batches(problem: Problem, config: ScoredConfig, source: Source) -> Iterator[Batch]:
    return islice(source.feed(problem.probed, problem.engine.seed, "scores"), config.score_batches)


def on_frozen(generator: str, problem: Problem, config: FrozenConfig) -> Ranking:
    learning = _learning(problem, generator, config, drop_at=0.8)
    with frozen(problem.space.model, config.batch_statistics):
        problem.engine.fit(learning, problem.data, StepRange(config.steps, period=max(1, config.steps // 20)))
    return _learnt(problem, learning.gates)


def cotrain(problem: Problem, config: CotrainConfig) -> Ranking:
    """Also trains `problem.space.model`, from `start_epoch` to the end of the pretraining schedule."""
    assert problem.train is not None and config.start_epoch is not None
    step_range, engine, preview = epochs_of(problem.train, problem.examples), problem.engine, None
    if cutting := problem.cutting:
        step_range = steps_of(problem.train, cutting.counts)
        validation, targets = Validation(step_range.validate, step_range.sample), problem.devices
        preview = Preview(cutting, problem.space, problem.target, targets, problem.data, engine, validation)
    step_range = replace(step_range, first=config.start_epoch * step_range.period)
    learning = _learning(
        problem, config.generator, config, drop_at=(1 + step_range.first / step_range.total) / 2
    )
    weights = for_weights(problem.space.model, problem.train, step_range.total)
    local_steps = engine.federation.config.local_steps if engine.federation else 1
    loss, gates = problem.train_loss or problem.loss, learning.gates
    task = Cotrain(learning, weights, loss, config, step_range, local_steps, preview)
    engine.note({"search": {"hyper_interval": task.interval, "hyper_steps": task.repeats}})
    if preview:
        engine = replace(engine, checkpoint=lambda epoch: preview.save(epoch, gates.ranking()))
    if (kept := engine.fit(task, problem.data, step_range)) < step_range.total:
        log.info("keeping epoch %d of %d", kept // step_range.period, problem.train.epochs)
    return _learnt(problem, gates, finished=kept == step_range.total)


METHODS: dict[str, Callable[[Problem, Any], Ranking]] = {
    "hypernet": partial(on_frozen, "hypernet"),
    "logits": partial(on_frozen, "logits"),
    "cotrain": cotrain,
    "magnitude": magnitude,
    "uniform": uniform,
    "nested": nested,
    "taylor": taylor,
    "random": random,
}


def rank(method: str, problem: Problem, config: BaselineConfig) -> Ranking:
    if not problem.space.groups:
        return Ranking([])
    ranking = METHODS.get(method, partial(own, method))(problem, config)
    return ranking if isinstance(config, LearntConfig) else _with_branches(problem, ranking)


def _learnt(problem: Problem, gates: Gates, finished: bool = True) -> Ranking:
    """Gates from before the search `finished` say nothing of its length."""
    ranking = gates.ranking()
    share = problem.target.of(ranking.wanted(problem.space.groups)) / problem.target.ceiling
    problem.engine.record({"cost_before_repair": share}, 0)
    log.debug("before repair, the structure costs %.1f%% of its budget", 100 * share)
    if finished and share > _MISSED:
        log.warning(
            "the search was too short for so deep a cut. Give it %d `steps`.",
            max(4 * gates.config.steps, LearntConfig().steps),
        )
    return ranking


@torch.no_grad()
def _with_branches(problem: Problem, ranking: Ranking) -> Ranking:
    """A baseline wants every branch, and most those whose loss hurts most for what it saves."""
    space, engine = problem.space, problem.engine
    if not (branches := [i for i, group in enumerate(space.groups) if group.branch]):
        return ranking
    batch, whole = next(problem.data.feed(problem.probed, engine.seed, "branches")), space.gates(space.full())

    def without(branch: int | None) -> tuple[float, float]:
        gates = [each * (i != branch) for i, each in enumerate(whole)]
        loss = add_up({"loss": problem.loss(space.gated(gates), batch)["loss"]}, engine.replica)["loss"]
        return loss, problem.target.of([int(each.sum()) for each in gates])

    with frozen(space.model, batch_statistics=batch.size > 1):
        (loss, cost), *others = map(without, [None, *branches])
    worth = {i: (a - loss) / max(cost - b, 1e-12) for i, (a, b) in zip(branches, others, strict=True)}
    places = {i: torch.tensor([SURE + place]) for place, i in enumerate(sorted(worth, key=worth.__getitem__))}
    return replace(ranking, scores=[places.get(i, scores) for i, scores in enumerate(ranking.scores)])


def gate_batch(
    config: GeneratorConfig, examples: int, engine: Engine, usual: BatchSizes = USUAL_BATCHES
) -> int:
    federation = engine.federation
    least = usual.client * len(federation.clients.sizes) if federation else 2 * engine.replica.count
    return config.batch_for(examples, least, usual)


def _learning(problem: Problem, generator: str, config: LearntConfig, drop_at: float) -> LearnGates:
    seed_generators(problem.engine.seed, problem.engine.replica.device)
    gates = Gates(problem.space, generator, config, problem.target, problem.devices)
    batch = gate_batch(config, problem.examples, problem.engine, problem.batches)
    return LearnGates(gates, problem.loss, batch, drop_at)
