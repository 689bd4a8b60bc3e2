"""Whether given weights may have been trained on the splits that we held out of the training data."""

import logging
from itertools import islice

from scipy.stats import fisher_exact

from hyperprune.objectives.accuracy import MEAN_CLASS
from hyperprune.protocols import Scores
from hyperprune.stages.checks import scores_on
from hyperprune.stages.context import Context
from hyperprune.stages.pretrain import starting_model

log = logging.getLogger("hyperprune")
_SAMPLE = 2000  # training examples
_SIGNIFICANCE = 0.05


def seen_splits(context: Context) -> list[str]:
    """None for weights that hardly know these classes, nor one on which they err more than in training."""
    info = context.data.info
    drawn = [split for split in info.drawn if info.counts[split]]
    model, weights = starting_model(context)
    if any(name not in weights for name, _ in model.net.named_parameters()):
        return []  # the head is new
    stride = max(1, info.counts["train"] // _SAMPLE)
    train = scores_on(context, model.eval(), islice(context.batches("train"), 0, None, stride))
    if MEAN_CLASS.value(train) < (MEAN_CLASS.guess(train) + 100) / 2:
        return []
    held_out = {split: scores_on(context, model, context.batches(split)) for split in drawn}
    seen = [split for split, scores in held_out.items() if not _clearly_worse(scores, train)]
    if "val" in seen:
        log.warning(
            "the given weights score %.2f on the validation split and %.2f on the training data that it was "
            "held out of, so they may have been trained on it",
            *(scores["top1"] for scores in (held_out["val"], train)),
        )
    return seen


def _clearly_worse(scores: Scores, than: Scores) -> bool:
    hits = [
        (round(each["top1"] * each["examples"] / 100), round(each["examples"])) for each in (scores, than)
    ]
    return fisher_exact([[right, total - right] for right, total in hits], "less").pvalue < _SIGNIFICANCE
