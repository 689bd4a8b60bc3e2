"""Choose which channels stay."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hyperprune.config.budget import Budget, short
from hyperprune.config.fields import restore
from hyperprune.config.jobs import PREPARE
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.search import METHODS
from hyperprune.config.training import TrainConfig
from hyperprune.latency.measure import bench_for
from hyperprune.latency.table import TABLE, Table
from hyperprune.parts import Batch, Metrics
from hyperprune.search.methods import Problem, rank
from hyperprune.search.targets import settle, target_for
from hyperprune.stages.context import Context
from hyperprune.store.folder import WEIGHTS, save_weights
from hyperprune.store.structures import save_structure
from hyperprune.structure import trace
from hyperprune.tasks.classify import supervised

log = logging.getLogger("hyperprune")


def search(context: Context) -> None:
    settings = context.settings
    model = context.model("model")
    space = trace(model.net, model.normalise(model.example()), settings["exclude"])
    config = restore(METHODS[settings["method"]], settings["search"])
    budget = Budget.parse(settings["budget"])
    table = Table.load(Path(PREPARE, TABLE)) if "latency" in settings else None
    target = target_for(space, budget, model.card.name, config.align, table)
    trained = model if context.weights_given else None
    train = context.training(TrainConfig, trained) if "train" in settings else None

    def loss(net: Callable[..., Any], batch: Batch, smoothing: float = 0.0) -> Metrics:
        return supervised(model.through(net, batch.inputs), batch.labels, smoothing)

    problem = Problem(
        space, target, context.data, context.data.info.counts["train"], loss, context.engine, train
    )
    ranking = rank(settings["method"], problem, config)

    if context.leads:
        bench = bench_for(model, LatencyConfig(**settings["latency"])) if table else None
        structure = settle(space, ranking, target, budget, bench)
        cost = space.cost(structure)
        context.record({"macs": cost.macs, "params": cost.params})
        log.info("chose %s MACs and %s parameters", short(cost.macs), short(cost.params))
        save_structure(space, structure, context.output, budget=str(budget))
        if train is not None:
            save_weights(space.model.state_dict(), context.output / WEIGHTS)
