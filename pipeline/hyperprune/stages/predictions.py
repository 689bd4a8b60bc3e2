"""Each test example's prediction, and the confusion matrix."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from hyperprune.data.info import NAMES, labels_path
from hyperprune.data.loading import turns
from hyperprune.engine.replicas import merged
from hyperprune.files import inert, read_json, write_json, write_text
from hyperprune.plan.jobs import CONFUSION, FORMAT
from hyperprune.protocols import Forward
from hyperprune.stages.checks import scores_on
from hyperprune.stages.context import Context


def predict_pictures(context: Context, model: Forward, folder: Path) -> dict[str, float]:
    """The scores on the test split. The predictions of that same pass go into `folder`."""
    own: list[int] = []

    def forward(inputs: Tensor) -> Tensor:
        logits = model(inputs)
        own.extend(logits.argmax(1).tolist())
        return logits

    scores = scores_on(context, forward, context.batches("test"))
    guesses = merged(dict(zip(_own_rows(context), own, strict=True)), context.replica)
    if context.leads:
        data = context.images
        labels = np.load(labels_path(data.folder, "test")).tolist()
        listed = data.folder / NAMES
        names = (
            read_json(listed, FORMAT)["names"]
            if listed.exists()
            else [f"test[{row}]" for row in range(len(labels))]
        )
        save_predictions(folder, "picture", names, labels, list(guesses.values()), data.info.classes)
    return scores


def _own_rows(context: Context) -> list[int]:
    """Those of the test split that `context.batches` gives this process, in its order."""
    info = context.data.info
    if not info.clients:
        batches = turns(info.counts["test"], context.inference_batch, context.replica)
        return [row for batch in batches for row in batch.tolist()]
    edges = np.cumsum([0, *(client.counts["test"] for client in info.clients)])
    return [row for client in context.hosted for row in range(edges[client], edges[client + 1])]


def save_predictions(
    folder: Path,
    kind: str,
    names: Sequence[str],
    labels: Sequence[int],
    guesses: Sequence[int],
    classes: Sequence[str],
) -> None:
    """`kind` heads the column of the `names`."""
    sheet, lines = io.StringIO(), zip(names, labels, guesses, strict=True)
    rows = ([inert(text) for text in (name, classes[label], classes[guess])] for name, label, guess in lines)
    csv.writer(sheet).writerows([(kind, "label", "prediction"), *rows])
    # A file's name need not be valid text.
    write_text(folder / "predictions.csv", sheet.getvalue().encode(errors="backslashreplace").decode())
    counts = sorted(Counter(zip(labels, guesses, strict=True)).items())
    cells = [f"{label} {guess} {count}" for (label, guess), count in counts]
    write_json(folder / CONFUSION, {"classes": classes, "cells": cells}, FORMAT)
