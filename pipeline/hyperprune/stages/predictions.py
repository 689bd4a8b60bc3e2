"""Scoring the test split, and keeping each example's prediction."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.data.info import NAMES
from hyperprune.data.loading import turns
from hyperprune.engine.replicas import merged
from hyperprune.files import read_json
from hyperprune.plan.jobs import FORMAT
from hyperprune.protocols import Batch, Forward
from hyperprune.stages.checks import scores_on
from hyperprune.stages.context import Context


def predict_pictures(context: Context, model: Forward, folder: Path) -> dict[str, float]:
    """The scores on the test split. The predictions of that same pass go into `folder`."""
    task, own = context.task, list[Any]()

    def answered() -> Iterator[Batch]:
        """With the outputs in place of the inputs."""
        for batch in map(task.with_targets, context.batches("test")):
            outputs = model(batch.inputs)
            own.extend(task.predictions(outputs, batch.labels))
            yield batch._replace(inputs=outputs)

    scores = scores_on(context, lambda outputs: outputs, answered())
    predictions = merged(dict(zip(_own_rows(context), own, strict=True)), context.replica)
    if context.leads:
        listed = context.data.folder / NAMES
        names = read_json(listed, FORMAT)["names"] if listed.exists() else map("test[{}]".format, predictions)
        task.save(folder, list(names), list(predictions.values()))
    return scores


def _own_rows(context: Context) -> list[int]:
    """Those of the test split that `context.batches` gives this process, in its order."""
    info = context.data.info
    if not info.clients:
        batches = turns(info.counts["test"], context.inference_batch, context.replica)
        return [row for batch in batches for row in batch.tolist()]
    edges = np.cumsum([0, *(client.counts["test"] for client in info.clients)])
    return [row for client in context.hosted for row in range(edges[client], edges[client + 1])]
