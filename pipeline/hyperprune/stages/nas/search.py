"""Choose an operation for each edge."""

import logging
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperprune.config.budget import Budget, short
from hyperprune.config.spaces import Choice, Space
from hyperprune.config.training import TrainConfig
from hyperprune.engine.replicas import all_gather
from hyperprune.models.model import Card, Model
from hyperprune.models.supernets import in_space
from hyperprune.nas.costs import Costs
from hyperprune.nas.latency import Timer, network_of
from hyperprune.nas.limits import Limit
from hyperprune.nas.methods import METHODS, Found, Problem
from hyperprune.nas.ranking import rank_paths
from hyperprune.objectives.training import Train, epochs_of
from hyperprune.plan.settings import SearchNas
from hyperprune.protocols import Scores
from hyperprune.runtimes.table import TABLE
from hyperprune.stages.checks import assess
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import save_epoch
from hyperprune.stages.members import deliver
from hyperprune.stages.nas.scoring import supernet_of
from hyperprune.store.folder import read_card
from hyperprune.store.genotypes import save_found, save_history
from hyperprune.store.members import Member
from hyperprune.store.scores import save_scores
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
_TAUS = {
    "halves": "between two halves of the validation split",
    "cost": "with their cost",
    "trained": "with training them alone",
    "cost_trained": "between cost and training",
}


def search(context: Context, settings: SearchNas) -> None:
    card = in_space(read_card(context.prepared), space=settings.space)
    costs, budget = Costs(card, context.build), Budget.parse(settings.budget) if settings.budget else None
    timer = Timer(card, context.build, settings.latency) if settings.latency else None
    prices = costs.prices | ({"latency": timer.load(context.prepared / TABLE)} if timer else {})
    limit = Limit.of_budget(prices[budget.resource if budget else "macs"], budget, card.name)
    problem = Problem(limit, context.images, context.engine, partial(context.batches, "val"))
    if "model" in context.job.inputs:
        problem = replace(problem, supernet=supernet_of(context, model := context.model("model")))
        if settings.train:
            train = context.training(settings.train, model if context.weights_given else None)
            problem = replace(
                problem, train=train, keep=partial(_keep, context, settings, model, limit, costs)
            )
    found = METHODS[settings.method](problem, settings.config)
    ranking = _ranking(context, settings, problem, card, costs)
    choice, timed = _within(context, found, limit, budget, timer)
    if not context.leads:
        return

    space, cost = costs.space, costs.of(choice)
    context.record(cost)
    time = f", which take {timed['latency']:.3g} ms" if timed else ""
    log.info("chose %s MACs and %s parameters%s", short(cost["macs"]), short(cost["params"]), time)
    costliest = {resource: costs.extreme(resource, max) for resource in costs.prices}
    notes = {**cost, **timed, "budget": settings.budget, "space": card.name, "costliest": costliest}
    save_found(space.genotype(choice), context.output, notes)
    if found.logits is not None:
        save_scores(context.output, settings.method, _by_edge(space, found.logits), found.generator)
    if found.steps:
        key = context.objective().metric.key
        scored = [
            {"genotype": space.genotype(each), key: value} | {n: p.of(each) for n, p in prices.items()}
            for each, value in found.candidates
        ]
        history = {"candidates": scored, "ceiling": {"resource": limit.resource, "amount": limit.ceiling}}
        save_history(space, context.output, found.steps, found.weights, history | ranking)


def _by_edge(space: Space, logits: Tensor) -> dict[str, Tensor]:
    return {name: logits[i, [*space.offered(i)]] for i, name in enumerate(space.edges)}


def _keep(
    context: Context,
    settings: SearchNas,
    model: Model,
    limit: Limit,
    costs: Costs,
    epoch: int,
    logits: Tensor,
) -> None:
    """The supernet, with its scores and the network that they give. No clock has checked that one."""

    def write(within: Context) -> None:
        deliver(within, duplicate(model), [Member()], onnx=False)
        if within.leads:
            notes = {**costs.of(choice := limit.choose(logits)), "budget": settings.budget}
            save_found(costs.space.genotype(choice), within.output, notes)
            save_scores(within.output, settings.method, _by_edge(costs.space, logits), None)

    save_epoch(context, write, epoch)


def _within(
    context: Context, found: Found, limit: Limit, budget: Budget | None, timer: Timer | None
) -> tuple[Choice, dict[str, Any]]:
    """The first process's choice, since machines round and time differently. For latency, also its notes."""
    answer = None
    if context.leads and timer and budget:
        elsewhere = timer.config.table is not None
        choice, ms = limit.met(
            found.best, limit.of if elsewhere else cache(timer.measurer(budget, limit.price))
        )
        slowest = {"genotype": limit.space.genotype(limit.price.extreme(max)), "latency": limit.costliest}
        answer = choice, {"latency": ms, "slowest": slowest}
    elif context.leads:
        answer = found.best(limit), {}
    first = all_gather(answer, context.replica)[0]
    assert first is not None
    return first


def _ranking(
    context: Context, settings: SearchNas, problem: Problem, card: Card, costs: Costs
) -> dict[str, Any]:
    """For the history."""
    if not ((count := getattr(settings.config, "ranked_paths", 0)) and context.data.info.counts["val"]):
        return {}
    alone = partial(_alone, context, settings.alone, card) if settings.alone else None
    ranking = rank_paths(problem, count, alone)
    context.record({f"ranking/{name}_tau": tau for name, tau in ranking.taus.items()})
    told = ", ".join(f"{tau:.2f} {_TAUS[name]}" for name, tau in ranking.taus.items())
    told = f"has a Kendall's τ of {told}" if told else "is all ties"
    log.info("the supernet's ranking of %d paths %s", len(ranking.paths), told)
    paths = [{"genotype": costs.space.genotype(c), **own, **costs.of(c)} for c, own in ranking.paths.items()]
    return {"ranking": {"tau": ranking.taus, "paths": paths}}


def _alone(context: Context, train: TrainConfig, card: Card, choice: Choice, number: int) -> Scores:
    """Every path gets the same batches, from new weights."""
    examples, engine = context.data.info.counts["train"], context.engine
    torch.manual_seed(context.seed)
    model, config = network_of(card, choice, context.build), train.resolved(examples)
    steps, resume = epochs_of(config, examples), engine.resume and engine.resume / f"path{number}"
    task = Train(model.place(context.replica.device), context.objective(config), config, steps.total)
    replace(engine, resume=resume, record=lambda *_: None, note=lambda _: None).fit(task, context.data, steps)
    return assess(context, model)
