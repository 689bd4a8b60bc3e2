"""`prepare`'s check, by the task's own metric, that a given head is fed and read as it was in training."""

import torch
from torch import Tensor

from hyperprune.config.training import TrainConfig
from hyperprune.data import DataInfo
from hyperprune.engine.scores import measure, scored
from hyperprune.errors import InputError
from hyperprune.given.sample import FEW, Feeding, Sample, classes_setting
from hyperprune.objectives.tasks import TASKS
from hyperprune.protocols import Batch

_LEVEL = 0.001  # of significance


def check_answers(
    sample: Sample, info: DataInfo, feedings: list[Feeding], place: str, unnamed: bool, doubted: bool
) -> str:
    """The first of `feedings` is the one taken. An `unnamed` head may have its outputs in another order."""
    objective, size = TASKS[info.task](info, sample.model).objective(TrainConfig()), len(sample.labels)
    metric, same, trials = objective.metric, list(range(len(info.classes))), []
    for feeding in feedings:
        outputs = sample.logits(feeding).nan_to_num(0, 0, 0)
        for order in [same, *[_order(outputs, sample.labels)] * unnamed]:
            batch = Batch.of(outputs[:, torch.tensor(order).argsort()], sample.labels)
            trials.append((feeding, order, scored(objective, [measure(objective, lambda x: x, [batch])])))
    own = trials[0][2]
    feeding, order, best = min(trials, key=lambda trial: trial[2]["loss"])
    learnt = metric.value(best) > (metric.guess(best) or 0) + metric.noise(best, best)
    if learnt and metric.significantly_worse(own, best, _LEVEL):
        fixes = {}
        if feeding is not feedings[0]:
            fixes[f"another normalisation ({feeding.name}) than the one taken"] = feeding.settings()
        if order != same:
            fixes["the labels in another order"] = classes_setting([info.classes[k] for k in order])
        raise InputError(
            f"{place}: the weights expect {', and '.join(fixes)}. On {size} examples they have "
            f"{metric.described(best)} that way, and {metric.described(own)} as things are.\n"
            f"Set {' '.join(fixes.values())}"
        )
    if doubted and size >= FEW and not any(metric.beats_guessing(scores) for *_, scores in trials):
        raise InputError(
            f"{place}: the weights' head does no better than a constant answer ({metric.described(own)} on "
            f"{size} examples).\nSet data.mean and data.std to what they were trained with, or "
            "model.classes to the head's labels in its order. If it is for other labels, or answers in other "
            "units, set model.head=new."
        )
    return f" The weights have {metric.described(own)} on {size} examples."


def _order(outputs: Tensor, labels: Tensor) -> list[int]:
    """For each output, the column of the labels that it follows most closely."""
    from scipy.optimize import linear_sum_assignment

    ours, true = ((x - x.mean(0)) / x.std(0) for x in (outputs.double(), labels.double()))
    return linear_sum_assignment(ours.nan_to_num(0, 0, 0).T @ true.nan_to_num(0, 0, 0), True)[1].tolist()
