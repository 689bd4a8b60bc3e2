"""Scoring the test split, and keeping each example's prediction."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.data.loading import turns
from hyperprune.engine.replicas import all_gather, merged, scored_by_all
from hyperprune.engine.scores import measure
from hyperprune.objectives.gallery import Gallery
from hyperprune.objectives.predictions import Listed
from hyperprune.protocols import RANKS, Batch, Forward
from hyperprune.stages.context import Context


def predict_pictures(context: Context, model: Forward, folder: Path) -> dict[str, float]:
    """The scores on the test split. The predictions of that same pass go into `folder`."""
    task, own = context.task, list[Any]()
    rows, gallery = _own_rows(context), Gallery(context.data.info)
    listed, objective = Listed.of(context.data.folder, context.data.info), context.objective()

    def answered() -> Iterator[Batch]:
        """With the outputs in place of the inputs."""
        for batch in map(task.with_targets, context.batches("test")):
            outputs = model(batch.inputs)
            places = rows[len(own) : len(own) + batch.size]
            gallery.offer(places, batch.inputs, task.scenes(outputs, batch.labels))
            own.extend(task.predictions(outputs, batch.labels))
            yield batch._replace(inputs=outputs)

    statistics = measure(objective, lambda outputs: outputs, answered())
    scores = scored_by_all(objective, statistics | {RANKS: listed.ranks(rows)}, context.replica)
    predictions = merged(dict(zip(rows, own, strict=True)), context.replica)
    gallery.join(all_gather(gallery.picks, context.replica))
    if context.leads:
        task.save(folder, listed, list(predictions.values()))
        gallery.save(folder, listed)
    return scores


def _own_rows(context: Context) -> list[int]:
    """Those of the test split that `context.batches` gives this process, in its order."""
    info = context.data.info
    if not info.clients:
        batches = turns(info.counts["test"], context.inference_batch, context.replica)
        return [row for batch in batches for row in batch.tolist()]
    edges = np.cumsum([0, *(client.counts["test"] for client in info.clients)])
    return [row for client in context.hosted for row in range(edges[client], edges[client + 1])]
