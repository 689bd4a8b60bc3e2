"""Score videos from several views, and write down each one's prediction."""

from pathlib import Path
from typing import Any

from hyperprune.config.video import ViewsConfig
from hyperprune.data.video import VideoData
from hyperprune.models.model import Card
from hyperprune.objectives.predictions import save_guesses
from hyperprune.objectives.videos import Verdicts, judge
from hyperprune.plan.settings import EvaluateVideo
from hyperprune.protocols import Forward
from hyperprune.stages.context import Context
from hyperprune.stages.evaluate import rows_of, save_rows
from hyperprune.store.cards import read_card


def evaluate(context: Context, settings: EvaluateVideo) -> None:
    card = read_card(context.input("model"))

    def scores(forward: Forward, split: str, folder: Path) -> dict[str, float]:
        if settings.views.full_resolution and split == "test":  # the ONNX file takes frames of one size only
            forward = context.model("model")
        return recorded(context, split, verdicts_of(context, settings.views, forward, card, split), folder)

    save_rows(context, rows_of(context, settings.latency, scores))


def verdicts_of(context: Context, views: ViewsConfig, model: Forward, card: Card, split: str) -> Verdicts:
    """Validation keeps to the one view that chose the checkpoint."""
    data: Any = context.data
    assert isinstance(data, VideoData)
    views = views if split == "test" else ViewsConfig()
    return judge(model, card.preprocess, data, split, views, context.inference_batch)


def recorded(context: Context, split: str, verdicts: Verdicts, folder: Path) -> dict[str, float]:
    if split == "test" and context.leads:
        data: Any = context.data
        labels, guesses = verdicts.labels.tolist(), verdicts.scores.argmax(1).tolist()
        pairs = list(zip(labels, guesses, strict=True))
        save_guesses(folder, ("video", "label"), data.names(split), pairs, data.info.classes)
    return verdicts.figures(context.objective())
