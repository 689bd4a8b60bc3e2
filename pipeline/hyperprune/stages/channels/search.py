"""Choose which channels stay."""

import logging
from pathlib import Path

from hyperprune.config.search import BaselineConfig, FrozenConfig
from hyperprune.models.classifier import Classifier
from hyperprune.objectives.feature_distillation import feature_maps
from hyperprune.plan.jobs import PREPARE
from hyperprune.plan.settings import Search
from hyperprune.protocols import Objective
from hyperprune.pruning import search as recipe
from hyperprune.runtimes.measure import bench_for
from hyperprune.runtimes.table import TABLE, Table
from hyperprune.stages.checks import require_finite
from hyperprune.stages.context import Context
from hyperprune.stages.members import budgets_in
from hyperprune.store.folder import WEIGHTS, save_weights
from hyperprune.store.structures import GENERATOR, Chosen, save_structure
from hyperprune.structure import Cut, trace
from hyperprune.structure.parts import Parts

log = logging.getLogger("hyperprune")


def search(context: Context, settings: Search) -> None:
    dense, info = context.model("model"), context.data.info
    space = trace(dense.net, dense.normalise(dense.example()), settings.exclude)
    model = Classifier(space.model, dense.card)
    budget, devices = budgets_in(settings, info)
    limits = recipe.Limits(
        None if devices and not settings.shared_budget else budget,
        dense.card.name,
        devices,
        Table.load(Path(PREPARE, TABLE)) if settings.latency else None,
        bench_for(dense, settings.latency) if settings.latency and context.leads else None,
    )
    train = settings.train and context.training(settings.train, dense if context.weights_given else None)

    found = recipe.search(
        model,
        Parts("net"),
        space,
        _objective(context, model, dense, settings.config),
        context.data,
        context.engine,
        limits,
        settings.method,
        settings.config,
        info.counts["train"],
        (context.objective(train), train) if train else None,
    )

    if context.leads:
        chosen = [Chosen(structure, str(each)) for structure, each in found.devices]
        save_structure(space, context.output, Chosen(found.structure, str(found.budget)), chosen)
        if found.generator is not None:
            save_weights(found.generator, context.output / GENERATOR)
        if train is not None:
            cut = Classifier(space.extract(found.structure), dense.card)
            require_finite(context, cut.place(context.replica.device))
            save_weights(space.model.state_dict(), context.output / WEIGHTS)


def _objective(context: Context, model: Classifier, dense: Classifier, config: BaselineConfig) -> Objective:
    labels = context.objective()
    if not isinstance(config, FrozenConfig) or config.objective == "labels":
        return labels
    if not (config.objective or context.pooled_images):
        return labels
    maps = feature_maps(model, dense, Cut({}, {}), lambda each: each(dense.example()))
    # Hidden layers behind the map would have too little to hold their gates open.
    if maps is None or not (maps.final or config.objective):
        log.info("the head of %s reads no feature map, so the search follows the labels", model.card.name)
        return labels
    return recipe.imitating(labels, dense, maps)
