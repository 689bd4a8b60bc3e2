"""Choose which channels and blocks stay, the resolution and the precision."""

import gc
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from hyperprune.config.paths import label_of
from hyperprune.config.search import BaselineConfig, FrozenConfig
from hyperprune.config.training import RetrainConfig, batch_sizes
from hyperprune.engine.hardware import release_memory
from hyperprune.engine.loop import StepRange
from hyperprune.engine.validation import Validation
from hyperprune.models.model import Model
from hyperprune.objectives.feature_distillation import FeatureDistillation, feature_maps
from hyperprune.objectives.training import sample_of
from hyperprune.plan.settings import Search
from hyperprune.protocols import Objective
from hyperprune.pruning import search as recipe
from hyperprune.pruning.finetune import distilled, finetune
from hyperprune.pruning.recover import FromSource, sketch
from hyperprune.pruning.trials import (
    BATCH,
    RECOVERY_BATCHES,
    Divergence,
    trial_engine,
    trial_examples,
)
from hyperprune.runtimes.measure import bench_for
from hyperprune.runtimes.quantisation import QUANTISATION, Quantised
from hyperprune.runtimes.table import TABLE, Table
from hyperprune.search.describable import ties_for
from hyperprune.search.levers import Levers, Trial
from hyperprune.stages.channels.retrain import maps_of
from hyperprune.stages.channels.spaces import example_of, space_of
from hyperprune.stages.checks import require_finite
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import save_epoch
from hyperprune.stages.members import budgets_in, cut_devices, deliver
from hyperprune.stages.tables import device_tables
from hyperprune.stages.timing import inputs_for
from hyperprune.store.folder import WEIGHTS, save_weights
from hyperprune.store.members import Member
from hyperprune.store.scores import save_scores
from hyperprune.store.structures import GENERATOR, Chosen, save_structure
from hyperprune.structure import ChannelSpace, Cut
from hyperprune.structure.copying import duplicate
from hyperprune.structure.parts import Parts
from hyperprune.structure.recalibration import recalibrate

log = logging.getLogger("hyperprune")


def search(context: Context, settings: Search) -> None:
    dense, info = context.model("model"), context.data.info
    space, example = space_of(dense, settings.exclude, settings.levers), example_of(dense)
    model = Model(space.model, dense.card)
    budget, devices = budgets_in(settings, info)
    latency = settings.latency
    outer = None if devices and not settings.shared_budget else budget
    tables = device_tables(context.job, settings.tables, info)
    usual = [outer, *(each for each, table in zip(devices, tables, strict=True) if table is None)]
    limits = recipe.Limits(
        outer,
        devices,
        Table.load(context.prepared / TABLE) if any(each and each.timed for each in usual) else None,
        bench_for(dense, latency, inputs_for(context, dense)) if latency and context.leads else None,
        Levers.of(space, example, "resolution" in settings.levers, _quantised(context)),
        example,
        tables,
        ties_for(space) if settings.fit_config else None,
    )
    train = settings.train and context.training(settings.train, dense if context.weights_given else None)

    objective = _objective(context, model, dense, settings.config)
    follows = "features" if isinstance(objective, FeatureDistillation) else "labels"
    context.note({"resolved": {"search": {"objective": follows}}})

    save = partial(_save_epoch, context, settings.method, space, model)
    found = recipe.search(
        model,
        Parts("net"),
        space,
        objective,
        context.data,
        context.engine,
        limits,
        settings.method,
        settings.config,
        info.counts["train"],
        recipe.Training(context.objective(train), train, info.counts, save) if train else None,
        _trial(context, dense, settings.retrained),
        batches=batch_sizes(info.task),
    )

    if context.leads:
        _save_found(context.output, settings.method, space, found)
        if train is not None:
            cut = Model(space.extract(found.structure), dense.card)
            require_finite(context, cut.place(context.replica.device))
            save_weights(space.model.state_dict(), context.output / WEIGHTS)


def _chosen(found: recipe.Found) -> tuple[Chosen, list[Chosen]]:
    shared = Chosen(found.structure, str(found.budget), found.form.size, found.form.int8 is not None)
    return shared, [Chosen(structure, str(each)) for structure, each in found.devices]


def _save_found(folder: Path, method: str, space: ChannelSpace, found: recipe.Found) -> None:
    save_structure(space, folder, *_chosen(found), found.cost)
    if (ranking := found.ranking) is None or not space.groups:
        return
    names = [group.name for group in space.groups]
    shared, *own = (dict(zip(names, each.scores, strict=True)) for each in (ranking, *ranking.devices))
    save_scores(folder, label_of(method), shared, ranking.generator, ranking.threshold, own)
    if ranking.devices and (generator := ranking.devices[0].generator):
        save_weights(generator, folder / GENERATOR)


def _save_epoch(
    context: Context, method: str, space: ChannelSpace, model: Model, epoch: int, found: recipe.Found
) -> None:
    """The network that would be cut now, with new statistics."""

    def write(within: Context) -> None:
        cut = space.cut(found.structure).then(found.form.resize)
        card = replace(model.card, cuts=[*model.card.cuts, cut.to_json()])
        small = Model(cut.apply(duplicate(space.model)), card).place(context.replica.device)
        members = [Member()]
        if context.data.info.clients:
            members = cut_devices(context, space, *_chosen(found))
        else:
            batches = Validation(context.inference_batch).calibration(
                context.data, context.seed, context.replica.count
            )
            recalibrate(small, batches, lambda batch: small(batch.inputs))
        deliver(within, small, members, onnx=False)
        if context.leads:
            _save_found(within.output, method, space, found)

    save_epoch(context, write, epoch)


def _quantised(context: Context) -> Quantised | None:
    """The dense network's, if INT8 is allowed and the quantiser can take it."""
    file = context.input("quantised") / QUANTISATION if "quantised" in context.job.inputs else None
    return Quantised.load(file) if file and file.exists() else None


def _trial(context: Context, dense: Model, retrained: bool) -> Trial:
    data, counts, engine = context.data, context.data.info.counts, trial_engine(context.engine)
    held_out = partial(Validation(context.inference_batch, sample_of(counts)).batches, data, context.seed)
    task = context.task
    divergence = Divergence(dense, held_out, context.replica, task.distance)
    batch = min(BATCH, context.inference_batch // 2)  # the search holds several networks already
    calibration = FromSource(data, counts["train"], dense.example(1), batch, context.seed, RECOVERY_BATCHES)

    def error(cut: Cut) -> float:
        gc.collect()  # the copies that were exported and timed are held by cycles
        card = replace(dense.card, cuts=[*dense.card.cuts, cut.to_json()])
        model = Model(cut.apply(duplicate(dense.net)), card).place(context.replica.device)
        model = sketch(dense, model, cut.under("net"), calibration)
        release_memory()
        if retrained:
            config = RetrainConfig(
                epochs=1, batch_size=max(batch, 2 * context.replica.count), **context.defaults
            )
            config = config.resolved(counts["train"], task.size_of(model))
            maps = maps_of(model, dense, task.maps) if context.pooled else None
            objective = distilled(
                context.objective(), dense, config.distill, maps, task.features, task.distance
            )
            steps = max(1, trial_examples(counts["train"]) // (config.batch_size or 1))
            finetune(model, objective, data, engine, config, StepRange(steps, steps))
        return divergence(model)

    return error


def _objective(context: Context, model: Model, dense: Model, config: BaselineConfig) -> Objective:
    labels = context.objective()
    if not isinstance(config, FrozenConfig) or config.objective == "labels" or not context.task.one_head:
        return labels
    if not (config.objective or context.pooled):
        return labels
    maps = feature_maps(model, dense, Cut({}, {}), lambda each: each(dense.example()))
    # Hidden layers behind the map would have too little to hold their gates open.
    if maps is None or not (maps.final or config.objective):
        log.info("the head of %s reads no feature map, so the search follows the labels", model.card.name)
        return labels
    return recipe.imitating(labels, dense, maps, context.task.distance)
