"""What the stages do with a backbone: contrastive or slimmable pretraining, its widths, and the probe."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import torch

from hyperprune.config.fields import restore
from hyperprune.config.jobs import PREPARE
from hyperprune.config.slimmable import ContrastiveConfig, ProbeConfig, SlimmableConfig, member_name
from hyperprune.config.training import RetrainConfig, TrainConfig
from hyperprune.data.views import Views
from hyperprune.engine.replicas import everyone
from hyperprune.errors import HyperpruneError
from hyperprune.models.classifier import Classifier
from hyperprune.models.widths import Widths
from hyperprune.parts import Source
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.store.members import Member
from hyperprune.store.norms import read_norms, save_norms
from hyperprune.store.structures import Chosen, save_structure
from hyperprune.structure import trace
from hyperprune.structure.slimming import leading
from hyperprune.structure.space import TOLERANCE
from hyperprune.tasks.classify import course_of
from hyperprune.tasks.contrast import Contrast
from hyperprune.tasks.features import Backbones, Cached, Encoded, solve_heads
from hyperprune.tasks.objectives import OBJECTIVES
from hyperprune.tasks.probe import Probe
from hyperprune.tasks.statistics import recalibrate
from hyperprune.tasks.widths import ClassifyWidths

log = logging.getLogger("hyperprune")
_CALIBRATION_BATCHES, _CONTRASTIVE_BATCH = 20, 256
_PROBE_RATES = {"sgd": 0.1, "lars": 5.0, "adamw": 0.01}  # for a batch of 256


def pretrain_backbone(context: Context, model: Classifier, headless: bool) -> None:
    settings, info = context.settings, context.data.info
    slimmable = restore(SlimmableConfig, settings["slimmable"] or {"widths": [1]})
    widths, given = Widths(model, slimmable.narrow()), read_norms(Path(PREPARE))
    trains, contrasts = settings["train"]["epochs"] > 0, "contrastive" in settings
    if context.weights_given and (not trains or given.keys() >= set(widths.widths[1:])):
        widths.load_norms(given)
    if contrasts:
        _contrast(context, widths, slimmable)
    elif trains:
        config = context.training(TrainConfig, model if context.weights_given else None)
        course = course_of(config, info.counts)
        context.engine.fit(ClassifyWidths(widths, config, slimmable, course), context.data, course)
    if not trains and not context.weights_given:
        log.warning("pretrain.epochs is 0 and there are no model.weights, so the backbone is random")
    if contrasts or not (trains or context.weights_given):  # it has seen only distorted views, or nothing
        for number in range(len(widths)):
            _recalibrate(context, widths, number)
    if info.labelled and (headless if settings["solve_head"] is None else settings["solve_head"]):
        solve_head(context, widths.model)
    deliver(context, widths.model, [Member()])
    if context.leads:
        save_norms(widths.norms(), context.output)


def solve_head(context: Context, model: Classifier) -> None:
    data = context.data
    solve_heads(Backbones([model]), data, len(data.info.classes), context.replica, context.inference_batch)


def _recalibrate(context: Context, widths: Widths, number: int) -> None:
    size = min(context.inference_batch, context.data.info.counts["train"])
    batches = islice(context.alone.unaugmented().feed(size, context.seed), _CALIBRATION_BATCHES)
    recalibrate(widths, batches, lambda batch: widths.logits(number, batch.inputs))


def _contrast(context: Context, widths: Widths, measures: SlimmableConfig) -> None:
    settings, data, info = context.settings, context.data, context.data.info
    method, examples = settings["train"]["task"], info.counts["train"] + info.unlabelled
    trained = widths.model if context.weights_given else None
    train = context.training(TrainConfig, trained, examples, batch_size=_CONTRASTIVE_BATCH, optimizer="sgd")
    config = restore(ContrastiveConfig, settings["contrastive"])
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
    course = course_of(train, {"train": examples, "val": info.counts["val"] if voters else 0})
    course = replace(course, keep_best=False)
    torch.manual_seed(context.seed)
    task = Contrast(
        *(widths, OBJECTIVES[method](config), train, measures, course),
        bank=lambda: islice(context.alone.unaugmented().feed(size, context.seed), voters // size),
    )
    context.engine.fit(task, data.views(views), course)


def widths_of(context: Context) -> Widths:
    widths = Widths(context.model("model"), context.settings["widths"])
    widths.load_norms(read_norms(context.input("model")))
    return widths.eval()


def search_widths(context: Context) -> None:
    """The structures were fixed before pretraining. This writes them down."""
    model = context.model("model")
    space = trace(model.net, model.normalise(model.example()))
    if context.leads:
        members = [Chosen(leading(space, width), None) for width in (1, *context.settings["widths"])]
        save_structure(space, context.output, members[0], members)


@torch.no_grad()
def export_widths(context: Context) -> None:
    widths, images = widths_of(context), next(context.batches("train")).inputs
    models, gap = [widths.extract(number) for number in range(len(widths))], 0.0
    for number, model in enumerate(models):
        for run, own in ((widths.logits, model), (widths.features, Backbones([model]))):
            expected = run(number, images)
            gap = max(float((own(images) - expected).abs().max() / expected.abs().max().clamp_min(1)), gap)
    if not gap <= TOLERANCE:
        raise HyperpruneError(
            f"a width's outputs differ from the slimmable network's by {gap:.2g}. Check the model."
        )
    context.record({"masked_gap": gap})
    log.info("the slimmable and the cut networks differ by at most %.1e", gap)
    _deliver_widths(context, widths, models, onnx=False)


def retrain_backbone(context: Context) -> None:
    """A probe, or more supervised training of all widths."""
    settings = context.settings
    widths = widths_of(context) if "widths" in settings else Widths(context.model("model"))
    if "probe" not in settings and settings["train"]["epochs"] and context.data.info.labelled:
        config = context.training(RetrainConfig, widths.model)
        course, slimmable = (
            course_of(config, context.data.info.counts),
            restore(SlimmableConfig, settings["inplace"]),
        )
        context.engine.fit(ClassifyWidths(widths, config, slimmable, course), context.data, course)
    models = [widths.extract(number) for number in range(len(widths))]
    if "probe" in settings and context.data.info.labelled:
        _probe(context, Backbones(models), widths)
    if "widths" in settings:
        _deliver_widths(context, widths, models)
    else:
        deliver(context, models[0], [Member()])


def _probe(context: Context, backbones: Backbones, widths: Widths) -> None:
    config, info, size = (
        restore(ProbeConfig, context.settings["probe"]),
        context.data.info,
        context.inference_batch,
    )
    if config.solver == "closed_form":
        solve_heads(backbones, context.data, len(info.classes), context.replica, size)
    else:
        usual = restore(RetrainConfig, context.settings["train"]).resolved(info.counts["train"])
        assert usual.batch_size and usual.optimizer
        rate = (config.base_lr or _PROBE_RATES[usual.optimizer]) * usual.batch_size / 256
        train = context.training(RetrainConfig, None, weight_decay=0.0, lr=rate)
        data: Source = Encoded(context.data if config.augment else context.data.unaugmented(), backbones)
        fits = (
            4 * sum(backbones.sizes) * (info.counts["train"] + info.counts["val"]) <= config.cache_mb * 2**20
        )
        if fits and not config.augment:
            data = Cached(data, context.replica, size)
        elif not config.augment:
            log.warning("the features are larger than probe.cache_mb, so every epoch computes them again")
        feed = data.feed(min(size, info.counts["train"]), context.seed, "scale")
        own = torch.cat([batch.inputs for batch in islice(feed, _CALIBRATION_BATCHES)])
        sample = torch.cat(everyone(own.cpu(), context.replica)).to(own.device)
        course = replace(course_of(train, info.counts), keep_best=False)
        torch.manual_seed(context.seed)
        task = Probe(
            backbones,
            widths.widths,
            [*map(widths.columns, range(len(widths)))],
            sample,
            train,
            config,
            course,
        )
        context.engine.fit(task, data, course)
        context.record(task.install(), course.total)
    backbones.require_unchanged()


def _deliver_widths(
    context: Context, widths: Widths, models: Sequence[Classifier], onnx: bool = True
) -> None:
    cuts, channels = [None, *(cut.to_json() for cut in widths.cuts)], widths.channels or [{}]
    members = [
        Member(member_name(w), widths=own, cut=cut)
        for w, own, cut in zip(widths.widths, channels, cuts, strict=True)
    ]
    deliver(
        context,
        models[0],
        [Member(), *members],
        onnx,
        dict(zip(map(member_name, widths.widths), models, strict=True)),
    )
    if context.leads:
        save_norms(widths.norms(), context.output)
