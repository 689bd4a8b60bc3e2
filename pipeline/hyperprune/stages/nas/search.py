"""Choose an operation for each edge."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from hyperprune.config.budget import Budget, short
from hyperprune.models.supernets import in_space
from hyperprune.nas.costs import RESOURCES, Costs
from hyperprune.nas.methods import METHODS, Problem
from hyperprune.plan.jobs import PREPARE
from hyperprune.plan.settings import SearchNas
from hyperprune.stages.context import Context
from hyperprune.stages.nas.scoring import supernet_of
from hyperprune.store.folder import read_card
from hyperprune.store.genotypes import save_found, save_history

log = logging.getLogger("hyperprune")


def search(context: Context, settings: SearchNas) -> None:
    card = read_card(Path(PREPARE))
    costs = Costs(in_space(card, space=settings.space))
    limit = costs.limit(Budget.parse(settings.budget) if settings.budget else None, card.name)
    problem = Problem(limit, context.images, context.engine, partial(context.batches, "val"))
    if "model" in context.job.inputs:
        problem = replace(problem, supernet=supernet_of(context, model := context.model("model")))
        if settings.train:
            problem = replace(
                problem, train=context.training(settings.train, model if context.weights_given else None)
            )
    found = METHODS[settings.method](problem, settings.config)
    if not context.leads:
        return

    space, cost = costs.space, costs.of(found.choice)
    context.record(dict(cost))
    log.info("chose %s MACs and %s parameters", short(cost["macs"]), short(cost["params"]))
    costliest = {resource: costs.extreme(resource, max) for resource in RESOURCES}
    notes = {**cost, "budget": settings.budget, "space": card.name, "costliest": costliest}
    save_found(space.genotype(found.choice), context.output, notes)
    if found.steps:
        key = context.objective().metric.key
        scored = [{"genotype": space.genotype(c), key: value, **costs.of(c)} for c, value in found.candidates]
        save_history(space, context.output, found.steps, found.weights, scored, limit.resource, limit.ceiling)
