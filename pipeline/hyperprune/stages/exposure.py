"""Whether given weights may have been trained on the validation or the test split."""

import logging

from hyperprune.stages.checks import scores_on
from hyperprune.stages.context import Context
from hyperprune.stages.pretrain import starting_model

log = logging.getLogger("hyperprune")
_SAMPLE = 2000  # training examples
_TO_CLEAR, _TO_SUSPECT = 0.05, 0.01  # levels of significance


def seen_splits(context: Context) -> list[str]:
    """Those on which the weights do no worse than in training, unless they hardly know this data.

    A split that we held out is suspect as it is; the data's own validation split, if it beats the test split.
    """
    info, metric = context.data.info, context.objective().metric
    held_out = [split for split in ("val", "test") if info.counts[split]]
    if not (info.labelled and info.counts["train"] and (info.drawn or len(held_out) == 2)):
        return []
    model, weights = starting_model(context)
    if any(name not in weights for name, _ in model.net.named_parameters()):
        return []  # the head is new
    stride = max(1, info.counts["train"] // _SAMPLE)
    train = scores_on(context, model.eval(), context.data.spaced("train", context.inference_batch, stride))
    if not metric.has_learnt(train):
        return []
    scores = {split: scores_on(context, model, context.batches(split)) for split in held_out}
    flatters = len(scores) == 2 and metric.significantly_worse(scores["test"], scores["val"], _TO_SUSPECT)
    suspects = [split for split in held_out if split in info.drawn or (split == "val" and flatters)]
    seen = [split for split in suspects if not metric.significantly_worse(scores[split], train, _TO_CLEAR)]
    if "val" in seen:
        log.warning(
            "the given weights have %s on the validation split and %s on the training data%s, "
            "so they may have been trained on it",
            *map(metric.described, (scores["val"], train)),
            f", but {metric.described(scores['test'])} on the test split" if flatters else "",
        )
    return seen
