"""Choose which channels stay."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from hyperprune.config.budget import Budget, short
from hyperprune.config.search import BaselineConfig, FrozenConfig
from hyperprune.models.classifier import Classifier
from hyperprune.objectives.classification import supervised
from hyperprune.objectives.feature_distillation import feature_distillation_for, imitation
from hyperprune.plan.jobs import PREPARE
from hyperprune.plan.settings import Search
from hyperprune.protocols import Batch, Metrics
from hyperprune.runtimes.measure import bench_for
from hyperprune.runtimes.table import TABLE, Table
from hyperprune.search.methods import Problem, rank
from hyperprune.search.targets import settle, target_for
from hyperprune.stages.checks import require_finite
from hyperprune.stages.context import Context
from hyperprune.stages.members import budgets_in
from hyperprune.store.folder import WEIGHTS, save_weights
from hyperprune.store.structures import GENERATOR, Chosen, save_structure
from hyperprune.structure import ChannelSpace, trace
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")


def search(context: Context, settings: Search) -> None:
    model = context.model("model")
    space = trace(model.net, model.normalise(model.example()), settings.exclude)
    config = settings.config
    budget, devices = budgets_in(settings, context.data.info)
    table = Table.load(Path(PREPARE, TABLE)) if settings.latency else None
    targets = {
        each: target_for(space, each, model.card.name, config.align, table) for each in {budget, *devices}
    }
    if devices and not settings.shared_budget:  # one structure has to suit them all
        budget, devices = min(devices, key=lambda each: targets[each].ceiling), []
    trained = model if context.weights_given else None
    train = settings.train and context.training(settings.train, trained)

    loss = _objective(context, model, space, config)
    examples, wanted = context.data.info.counts["train"], [targets[each] for each in devices]
    problem = Problem(
        space, targets[budget], context.data, examples, loss, context.engine, train, devices=wanted
    )
    ranking = rank(settings.method, problem, config)

    if context.leads:
        bench = bench_for(model, settings.latency) if settings.latency else None
        shared = settle(space, ranking, targets[budget], budget, bench)

        @cache
        def for_device(view: int | None, each: Budget) -> Chosen:
            own = ranking if view is None else ranking.devices[view]
            return Chosen(settle(space, own, targets[each], each, bench, within=shared), str(each))

        chosen = [
            for_device(client if ranking.devices else None, each) for client, each in enumerate(devices)
        ]
        cost = space.cost(shared)
        context.record({"macs": cost.macs, "params": cost.params})
        log.info("chose %s MACs and %s parameters", short(cost.macs), short(cost.params))
        if macs := [space.cost(each.structure).macs for each in chosen]:
            log.info("inside it, the devices get %s to %s MACs", short(min(macs)), short(max(macs)))
        save_structure(space, context.output, Chosen(shared, str(budget)), chosen)
        if ranking.generator is not None:
            save_weights(ranking.generator, context.output / GENERATOR)
        if train is not None:
            require_finite(
                context, Classifier(space.extract(shared), model.card).place(context.replica.device)
            )
            save_weights(space.model.state_dict(), context.output / WEIGHTS)


def _objective(
    context: Context, model: Classifier, space: ChannelSpace, config: BaselineConfig
) -> Callable[..., Metrics]:
    def on_labels(net: Callable[..., Any], batch: Batch, smoothing: float = 0.0) -> Metrics:
        return supervised(model.through(net, batch.inputs), batch.labels, smoothing)

    if not isinstance(config, FrozenConfig) or config.objective == "labels":
        return on_labels
    if not (config.objective or context.pooled_images):
        return on_labels
    dense = duplicate(model).eval()
    hint = feature_distillation_for(Classifier(space.model, model.card), dense)
    # Hidden layers behind the map would have too little to hold their gates open.
    if hint is None or not (hint.final or config.objective):
        log.info("the head of %s reads no feature map, so the search follows the labels", model.card.name)
        return on_labels
    return partial(imitation, dense, hint)
