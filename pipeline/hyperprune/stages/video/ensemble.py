"""Score the mean of several video models."""

import logging

from hyperprune.objectives.videos import combined
from hyperprune.plan.settings import Ensemble
from hyperprune.runtimes.measure import timed_call
from hyperprune.stages.accuracy import accuracy, standing, told
from hyperprune.stages.context import Context
from hyperprune.stages.evaluate import save_rows
from hyperprune.stages.timing import Baseline
from hyperprune.stages.video.evaluate import recorded, verdicts_of
from hyperprune.structure import count_cost

log = logging.getLogger("hyperprune")


def ensemble(context: Context, settings: Ensemble) -> None:
    """Its costs are the sums of its members'."""
    models = [context.load(context.file(each)) for each in settings.models]
    scores = {}
    for split in filter(context.data.info.counts.get, ("val", "test")):
        verdicts = [verdicts_of(context, settings.views, model, model.card, split) for model in models]
        joint = combined(verdicts, settings.weights, settings.softmax)
        scores[split] = recorded(context, split, joint, context.output)
    if not context.leads:
        return
    metric = context.objective().metric
    row = {"member": None, **accuracy(metric, scores, scores), "model": None}
    row |= {"precision": "fp32", "size_bytes": None, "onnx": None}
    row |= standing(metric, scores, context.data.info.classes)
    costs, baseline = (
        [count_cost(model, model.example()) for model in models],
        Baseline(context, settings.latency),
    )
    ms = sum(baseline.time([timed_call(model, model.example(), baseline.config) for model in models]))
    log.info("%s, %.3g ms", told(metric, scores), ms)
    row |= {"macs": sum(cost.macs for cost in costs), "params": sum(cost.params for cost in costs)}
    save_rows(context, [row | baseline.figures(ms)])
