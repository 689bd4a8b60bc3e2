"""`prepare`'s checks of a segmenter: what it returns, and that its head is fed and read as in training."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperprune.config.paths import split_function
from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.given.sample import Feeding, Sample, classes_setting
from hyperprune.models.model import Card, Model
from hyperprune.models.segmentation.logits import main_output
from hyperprune.objectives.segmentation import confusions
from hyperprune.structure.copying import duplicate

# A reading is better if it gains this many points of mIoU, and does better on this share of the pictures.
_GAIN, _MOST = 10, 0.75
_CHANCE = 1.25  # times the best constant answer's mIoU


def check_segmenter(model: Model) -> Card:
    card, net = model.card, duplicate(model.net).eval()
    place, images = f"model.name: {card.name}", model.normalise(model.example())
    with torch.no_grad():
        logits = net(images)
    if not torch.is_tensor(logits) or logits.ndim != 4:
        shape = list(logits.shape) if torch.is_tensor(logits) else type(logits).__name__
        raise InputError(
            f"{place} returns {shape} for 2 pictures, so it is no segmenter. Have it return logits of "
            "N×K×H×W, or set model.name=unet."
        )
    if list(logits.shape[:2]) != [2, len(card.classes)]:
        use = " Have the function use num_classes." if split_function(card.name) else ""
        raise InputError(
            f"{place} returns {logits.shape[1]} maps for {len(card.classes)} classes, not one for each.{use}"
        )
    if split_function(card.name):
        last = main_output(net.forward(images.clone().requires_grad_().clone())).grad_fn
        if last is not None and last.name().startswith(("Sigmoid", "Softmax")):
            raise InputError(
                f"{place} returns probabilities, and the loss needs logits. Remove its last sigmoid or "
                "softmax; its weights still fit."
            )
        with torch.no_grad():
            trained = getattr(net.train()(images), "shape", None)
        if trained != logits.shape:
            raise InputError(
                f"{place} returns {list(trained or ())} in training mode, and {list(logits.shape)} in eval "
                'mode. Have it return its main logits first, or under "out", in both.'
            )
    return card


class _Reading(NamedTuple):
    feeding: Feeding
    order: list[int]  # the class of each output
    counts: Tensor  # for each picture, its pixels by true class and output

    @property
    def miou(self) -> float:
        return float(self.scores(self.counts.sum(0)))

    def scores(self, counts: Tensor) -> Tensor:
        """The mIoU of each confusion matrix."""
        read = counts[..., torch.tensor(self.order).argsort()]
        present = read.sum(-1) > 0
        return 100 * _ious(read).diagonal(dim1=-2, dim2=-1).sum(-1) / present.sum(-1).clamp(min=1)

    def beats(self, other: "_Reading") -> bool:
        wins = (self.scores(self.counts) - other.scores(other.counts)).sign()
        return self.miou >= other.miou + _GAIN and bool((wins > 0).sum() >= _MOST * wins.count_nonzero())


def _ious(counts: Tensor) -> Tensor:
    """Of each true class with each output."""
    return counts / (counts.sum(-1, keepdim=True) + counts.sum(-2, keepdim=True) - counts).clamp(min=1)


def check_masks(
    sample: Sample, info: DataInfo, feedings: list[Feeding], place: str, unnamed: bool, doubted: bool
) -> str:
    """The first of `feedings` is the one taken. An `unnamed` head may have its outputs in another order."""
    from scipy.optimize import linear_sum_assignment

    same, readings = list(range(len(info.classes))), []
    for feeding in feedings:
        parts = zip(sample.outputs(feeding, 1), sample.labels.split(1), strict=True)
        counts = torch.cat([confusions(logits.nan_to_num(0, 0, 0), masks) for logits, masks in parts])
        readings.append(plain := _Reading(feeding, same, counts))
        # Outputs and classes that the sample says nothing of stay as they are.
        pairs = _ious(counts.sum(0)).T + 1e-6 * torch.eye(len(same))
        other = plain._replace(order=linear_sum_assignment(pairs, maximize=True)[1].tolist())
        readings += [other] * (unnamed and other.beats(plain))
    own, best, size = readings[0], max(readings, key=lambda each: each.miou), len(sample.labels)
    pixels = own.counts.sum((0, 2))
    chance = (
        _CHANCE * 100 * float(pixels.max() / pixels.sum().clamp(min=1) / pixels.count_nonzero().clamp(min=1))
    )
    if best.beats(own) and best.miou > chance:
        # The least change that does about as well.
        best = next(each for each in readings if each.beats(own) and not best.beats(each))
        fixes, other_head = {}, ""
        if best.feeding is not own.feeding:
            cause = f"another normalisation ({best.feeding.name}) than the one taken ({own.feeding.name})"
            fixes[cause] = best.feeding.settings()
        if best.order != same:
            fixes["the classes in another order"] = classes_setting([info.classes[k] for k in best.order])
            other_head = " (For a head of other classes altogether, set model.head=new.)"
        raise InputError(
            f"{place}: the weights expect {', and '.join(fixes)}. On {size} pictures their mIoU is "
            f"{best.miou:.1f} that way, and {own.miou:.1f} as things are.{other_head}\n"
            f"Set {' '.join(fixes.values())}"
        )
    if doubted and best.miou <= chance < 100:
        raise InputError(
            f"{place}: the weights' head does little better than a constant answer (mIoU {own.miou:.1f} on "
            f"{size} pictures).\nSet data.mean and data.std to what they were trained with, or model.classes "
            "to the head's classes in its order. If it is for other classes, set model.head=new."
        )
    return f" The weights have an mIoU of {own.miou:.1f} on {size} pictures."
