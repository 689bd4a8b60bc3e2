"""Linear heads on frozen backbones."""

import logging
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean

import torch

from hyperprune.config.slimmable import member_name
from hyperprune.engine.keeping import snapshot
from hyperprune.engine.replicas import all_gather
from hyperprune.models.model import Model
from hyperprune.models.widths import Widths
from hyperprune.objectives.features import Backbones, Cached, Encoded, solve_heads
from hyperprune.objectives.probe import Probe
from hyperprune.objectives.training import steps_of
from hyperprune.plan.settings import ProbeWidths
from hyperprune.protocols import Source
from hyperprune.stages.checks import assess, split_name
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import writing
from hyperprune.stages.members import deliver
from hyperprune.stages.slimmable.widths import deliver_widths, widths_of
from hyperprune.store.members import Member
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
_SAMPLED_BATCHES = 20  # for the features' mean and deviation
_PROBE_RATES = {"sgd": 0.1, "lars": 5.0, "adamw": 0.01}  # for a batch of 256


def solve_head(context: Context, *models: Model) -> None:
    info, size = context.data.info, context.inference_batch
    solve_heads(
        Backbones(models), context.data, len(info.classes), context.replica, size, info.balance.weights()
    )


def probe(context: Context, settings: ProbeWidths) -> None:
    if settings.widths is None:
        widths = Widths(context.model("model"))
    else:
        widths = widths_of(context, settings.widths, one_head=settings.probe.head == "slimmable")
    models = widths.extract_all()
    if context.data.info.labelled:
        _fit_heads(context, settings, Backbones(models), widths)
    _deliver(context, settings, widths, models)


def _deliver(
    context: Context, settings: ProbeWidths, widths: Widths, models: list[Model], onnx: bool = True
) -> None:
    if settings.widths is None:
        deliver(context, models[0], [Member()], onnx)
    else:
        widths.take_heads(models)
        deliver_widths(context, widths, models, onnx)


def _write_epoch(settings: ProbeWidths, widths: Widths, task: Probe, context: Context) -> None:
    task.copy_to(Backbones(models := widths.extract_all()))
    _deliver(context, settings, duplicate(widths), models, onnx=False)


def _fit_heads(context: Context, settings: ProbeWidths, backbones: Backbones, widths: Widths) -> None:
    config, info, size = settings.probe, context.data.info, context.inference_batch
    if config.solver == "closed_form":
        solve_head(context, *backbones.models)
    else:
        usual = settings.train.resolved(info.counts["train"])
        assert usual.batch_size and usual.optimizer
        rate = (config.base_lr or _PROBE_RATES[usual.optimizer]) * usual.batch_size / 256
        train = context.training(settings.train, None, weight_decay=0.0, lr=rate)
        encoded = Encoded(context.data if config.augment else context.images.unaugmented(), backbones)
        data: Source = encoded
        fits = 4 * encoded.size * (info.counts["train"] + info.counts["val"]) <= config.cache_mb * 2**20
        if fits and not config.augment:
            data = Cached(encoded, info.counts, context.replica, size)
        elif not config.augment:
            log.warning("the features are larger than probe.cache_mb, so every epoch computes them again")
        feed = data.feed(min(size, info.counts["train"]), context.seed, "scale")
        own = torch.cat([batch.inputs for batch in islice(feed, _SAMPLED_BATCHES)])
        sample = torch.cat(all_gather(own.cpu(), context.replica)).to(own.device)
        step_range = steps_of(train, info.counts)
        strictly = step_range.keep_best  # each head then keeps its own best epoch
        step_range = replace(step_range, keep_best=False, guarded=not strictly)
        torch.manual_seed(context.seed)
        task = Probe(
            backbones,
            widths.widths,
            [*map(widths.columns, range(len(widths)))],
            sample,
            train,
            config,
            step_range,
            context.objective(train),
        )
        writing(context, partial(_write_epoch, settings, widths, task)).fit(task, data, step_range)
        _install(context, task, strictly)
    backbones.require_unchanged()


def _install(context: Context, task: Probe, strictly: bool) -> None:
    """Put the trained heads into the backbones, except where the head that is there is the better."""
    models, heads = task.backbones.models, task.backbones.heads
    weights, given = list(map(snapshot, heads)), [assess(context, model) for model in models]
    epochs = task.install()
    trained = [assess(context, model) for model in models]
    numbers, metric = range(len(models)), task.objective.metric
    for group in [numbers] if task.config.head == "slimmable" else [[number] for number in numbers]:
        before, after = (_mean([scores[n] for n in group]) for scores in (given, trained))
        if metric.is_worse(after, before, strictly):
            names = [member_name(task.widths[number]) for number in group]
            for number, name in zip(group, names, strict=True):
                heads[number].load_state_dict(weights[number])
                epochs[f"best_epoch/{name}"] = 0
            log.warning(
                "the probe never improved on the head that it was given%s, so that one is kept: "
                "on %s, it has %s, and the probe's %s. Change retrain.lr, or raise retrain.epochs.",
                f" for {', '.join(names)}" if len(models) > 1 else "",
                *(split_name(context), metric.described(before), metric.described(after)),
            )
    context.record(epochs, task.step_range.total)


def _mean(each: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(scores[name] for scores in each) for name in each[0]}
