"""Contrastive and slimmable pretraining."""

import logging
from dataclasses import asdict, replace
from itertools import chain, islice

import torch

from hyperprune.config.slimmable import ContrastiveConfig, SlimmableConfig, member_name
from hyperprune.config.training import PretrainConfig
from hyperprune.data.views import Views
from hyperprune.engine.loop import Engine
from hyperprune.engine.replicas import all_gather
from hyperprune.errors import HyperpruneError
from hyperprune.models.widths import Widths
from hyperprune.objectives.contrastive import Contrast
from hyperprune.objectives.similarities import OBJECTIVES
from hyperprune.objectives.training import epochs_of, steps_of
from hyperprune.objectives.widths import ClassifyWidths
from hyperprune.plan.settings import PretrainBackbone
from hyperprune.stages.checks import nonfinite
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import writing
from hyperprune.stages.members import deliver
from hyperprune.stages.pretrain import is_headless, is_trained, starting_model
from hyperprune.stages.slimmable.probe import solve_head
from hyperprune.store.members import Member
from hyperprune.store.norms import read_norms, save_norms
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate

log = logging.getLogger("hyperprune")
_CALIBRATION_BATCHES, _CONTRASTIVE_BATCH = 20, 256


def pretrain(context: Context, settings: PretrainBackbone) -> None:
    (model, weights), info = starting_model(context), context.data.info
    headless, whole = is_headless(context, settings, model, weights), is_trained(context, model, weights)
    slimmable = settings.slimmable or SlimmableConfig(widths=[1])
    widths, given = Widths(model, slimmable.narrow()), read_norms(context.prepared)
    trains, contrasts = settings.train.epochs > 0, settings.contrastive
    if context.weights_given and (not trains or given.keys() >= set(widths.widths[1:])):
        widths.load_norms(given)
    elif context.weights_given:  # so that the narrow widths are usable even if training fails them
        for number in range(1, len(widths)):
            _recalibrate(context, widths, number)
    # It has seen only distorted views, or nothing.
    calibrates = bool(contrasts) or not (trains or context.weights_given)
    solves = info.labelled and (headless if settings.solve_head is None else settings.solve_head)
    engine = writing(
        context, lambda within: _deliver(within, duplicate(widths), calibrates, solves, onnx=False)
    )
    if contrasts:
        _contrast(context, engine, settings.train, contrasts, widths, slimmable)
    elif trains:
        config = context.training(settings.train, model if context.weights_given else None)
        step_range = steps_of(config, info.counts, whole)
        task = ClassifyWidths(widths, config, slimmable, step_range, context.objective(config))
        engine.fit(task, context.images, step_range)
    if not trains and not context.weights_given:
        log.warning("pretrain.epochs is 0 and there are no model.weights, so the backbone is random")
    _deliver(context, widths, calibrates, solves)


def _deliver(context: Context, widths: Widths, calibrates: bool, solves: bool, onnx: bool = True) -> None:
    for number in range(len(widths)) if calibrates else ():
        _recalibrate(context, widths, number)
    models = widths.extract_all()
    if solves:
        solve_head(context, *models)
        widths.take_heads(models)
    named = zip(map(member_name, widths.widths[1:]), models[1:], strict=True)
    problems = [nonfinite(context, model, f"the network {name}") for name, model in named]
    if problem := next(filter(None, chain(*all_gather(problems, context.replica))), None):
        raise HyperpruneError(problem)
    deliver(context, widths.model.eval(), [Member()], onnx)
    if context.leads:
        save_norms(widths.norms(), context.output)


def _recalibrate(context: Context, widths: Widths, number: int) -> None:
    size = min(context.inference_batch, context.data.info.counts["train"])
    batches = islice(context.alone.unaugmented().feed(size, context.seed), _CALIBRATION_BATCHES)
    recalibrate(widths, batches, lambda batch: widths.logits(number, batch.inputs))


def _contrast(
    context: Context,
    engine: Engine,
    given: PretrainConfig,
    config: ContrastiveConfig,
    widths: Widths,
    measures: SlimmableConfig,
) -> None:
    data, info = context.images, context.data.info
    method, examples = given.task, info.counts["train"] + info.unlabelled
    trained = widths.model if context.weights_given else None
    train = context.training(given, trained, examples, batch_size=_CONTRASTIVE_BATCH, optimizer="sgd")
    config = config.resolved(method, len(widths.columns(0)), max(info.shape[1:]), examples)
    context.note({"resolved": asdict(config)})
    assert config.min_area and config.jitter
    never = (0.0, 0.0)
    blur, solarise = ((1.0, 0.1), (0.0, 0.2)) if method == "mocov3" else ((0.5, 0.5), never)
    brightness, contrast, saturation, hue = config.jitter
    jitter = (brightness, contrast, saturation, hue)
    views = Views(
        config.min_area,
        jitter,
        *((blur, solarise) if config.blur else (never, never)),
        info.augmentation.flip,
    )

    voters = min(config.knn_examples, info.counts["train"])
    size = min(context.inference_batch, voters)
    step_range = epochs_of(train, examples)
    if voters and info.counts["val"]:  # labels choose no epoch here, and only tell whether it went wrong
        counts = {"train": examples, "val": info.counts["val"]}
        step_range = replace(steps_of(train, counts, context.weights_given), keep_best=False)
    torch.manual_seed(context.seed)
    task = Contrast(
        *(widths, OBJECTIVES[method](config), train, measures, step_range),
        bank=lambda: islice(context.alone.unaugmented().feed(size, context.seed), voters // size),
    )
    engine.fit(task, data.views(views), step_range)
