"""What evaluate does for video: several views, each video's prediction, and ensembles."""

import csv
import io
import logging
from pathlib import Path
from typing import Any

from hyperprune.config.jobs import CONFUSION, FORMAT
from hyperprune.config.video import ViewsConfig
from hyperprune.data.video import VideoData
from hyperprune.files import inert, write_json, write_text
from hyperprune.latency.measure import timed_call
from hyperprune.models.classifier import Classifier
from hyperprune.stages.accuracy import accuracy, standing
from hyperprune.stages.context import Context
from hyperprune.stages.timing import Baseline
from hyperprune.structure import count_cost
from hyperprune.tasks.videos import Verdicts, combined, judge

log = logging.getLogger("hyperprune")


def _judge(context: Context, model: Classifier, split: str) -> Verdicts:
    """Validation keeps to the one view that chose the checkpoint."""
    data: Any = context.data
    assert isinstance(data, VideoData)
    views = ViewsConfig(**context.settings["views"]) if split == "test" else ViewsConfig()
    return judge(model, data, split, views, context.inference_batch)


def video_scores(context: Context, model: Classifier, split: str) -> dict[str, float]:
    return _recorded(context, split, _judge(context, model, split))


def _recorded(context: Context, split: str, verdicts: Verdicts) -> dict[str, float]:
    if split == "test" and context.leads:
        data: Any = context.data
        classes, sheet = data.info.classes, io.StringIO()
        lines = zip(
            data.names(split), verdicts.labels.tolist(), verdicts.scores.argmax(1).tolist(), strict=True
        )
        rows = (
            [inert(text) for text in (name, classes[label], classes[guess])] for name, label, guess in lines
        )
        csv.writer(sheet).writerows([("video", "label", "prediction"), *rows])
        write_text(context.output / "predictions.csv", sheet.getvalue())
        confusion = verdicts.confusion()
        cells = [f"{row} {column} {confusion[row, column]}" for row, column in confusion.nonzero().tolist()]
        write_json(context.output / CONFUSION, {"classes": classes, "cells": cells}, FORMAT)
    return verdicts.figures()


def ensemble_row(context: Context) -> dict[str, Any]:
    """Its costs are the sums of its members'."""
    settings = context.settings
    folders = [entry["folder"] for entry in context.plan.config["video"]["ensemble"]]
    models = [context.load(Path(folder)) for folder in folders]
    scores = {}
    for split in filter(context.data.info.counts.get, ("val", "test")):
        verdicts = [_judge(context, model, split) for model in models]
        weights = [entry["weight"] for entry in settings["ensemble"]]
        scores[split] = _recorded(context, split, combined(verdicts, weights, settings["softmax"]))
    if not context.leads:
        return {}
    row = {"member": None, **accuracy(scores), "model": None, **standing(scores, context.data.info.classes)}
    costs, baseline = [count_cost(model, model.example()) for model in models], Baseline(context)
    ms = sum(baseline.time([timed_call(model, model.example(), baseline.config) for model in models]))
    log.info("top-1 %.2f, %.3g ms", row["top1"], ms)
    row |= {"macs": sum(cost.macs for cost in costs), "params": sum(cost.params for cost in costs)}
    return row | baseline.figures(ms)
