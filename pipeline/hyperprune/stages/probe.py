"""Linear heads on frozen backbones."""

import logging
from dataclasses import replace
from itertools import islice

import torch

from hyperprune.config.fields import restore
from hyperprune.config.slimmable import ProbeConfig
from hyperprune.config.training import RetrainConfig
from hyperprune.engine.replicas import everyone
from hyperprune.models.classifier import Classifier
from hyperprune.models.widths import Widths
from hyperprune.parts import Source
from hyperprune.stages.context import Context
from hyperprune.tasks.classify import course_of
from hyperprune.tasks.features import Backbones, Cached, Encoded, solve_heads
from hyperprune.tasks.probe import Probe

log = logging.getLogger("hyperprune")
_SAMPLED_BATCHES = 20  # for the features' mean and deviation
_PROBE_RATES = {"sgd": 0.1, "lars": 5.0, "adamw": 0.01}  # for a batch of 256


def solve_head(context: Context, model: Classifier) -> None:
    data = context.data
    solve_heads(Backbones([model]), data, len(data.info.classes), context.replica, context.inference_batch)


def probe(context: Context, backbones: Backbones, widths: Widths) -> None:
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
        data: Source = Encoded(context.data if config.augment else context.images.unaugmented(), backbones)
        fits = (
            4 * sum(backbones.sizes) * (info.counts["train"] + info.counts["val"]) <= config.cache_mb * 2**20
        )
        if fits and not config.augment:
            data = Cached(data, context.replica, size)
        elif not config.augment:
            log.warning("the features are larger than probe.cache_mb, so every epoch computes them again")
        feed = data.feed(min(size, info.counts["train"]), context.seed, "scale")
        own = torch.cat([batch.inputs for batch in islice(feed, _SAMPLED_BATCHES)])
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
