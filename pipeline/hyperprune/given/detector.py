"""`prepare`'s checks of a detector: what it returns, and whether its given head is read as it was trained."""

import math
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from hyperprune.data import Data, DataInfo
from hyperprune.errors import InputError, gist
from hyperprune.given.sample import SURE, classes_setting
from hyperprune.models.detection.losses import iou, objects_in
from hyperprune.models.detection.own import CONTRACT, ScoredBoxes
from hyperprune.models.detection.raw import LIMIT, Raw
from hyperprune.models.model import Card, Model
from hyperprune.objectives.coco import pycocotools
from hyperprune.protocols import Replica
from hyperprune.structure.copying import duplicate

_PICTURES, _PIXELS = 128, 2**24  # of a sample, at most
_ENOUGH, _LEAST_SHARE = 30, 0.1  # objects, and the share of them that a trained detector finds


def box_limit(info: DataInfo) -> dict[str, int]:
    """The option for the most boxes that are reported. A crowded picture needs room for some wrong ones."""
    return {"limit": max(LIMIT, math.ceil(1.5 * info.most_objects))}


def check_detector(model: Model) -> Card:
    pycocotools()
    if fault := _fault(model):
        raise InputError(
            f"model.name: {model.card.name} {fault}.\n{CONTRACT}\nOr have the function return one of "
            "torchvision's detectors itself, with its own forward, or set model.name=fcos."
        )
    return model.card


@torch.no_grad()
def _fault(model: Model) -> str | None:
    if not isinstance(raw := model(model.example()), Raw):
        return "gives no detector"
    if not isinstance(raw, ScoredBoxes):
        return None
    if fault := raw.fault(2, len(model.card.classes)):
        return fault
    try:
        raw = duplicate(model, share_weights=True).train()(model.example())
    except Exception as error:
        return f"fails in training mode ({gist(error)})"
    return None if isinstance(raw, ScoredBoxes) else "returns something else in training mode"


def check_classes(model: Model, rows: list[int], folder: Path, place: str, trains: bool) -> str:
    """`rows` are the labels of `model` that are taken to be the data's classes. Returns the evidence."""
    from scipy.optimize import linear_sum_assignment

    info = DataInfo.load(folder)
    votes, objects = _votes(model, folder, info)
    taken, likeliest = votes[range(len(rows)), rows], linear_sum_assignment(votes, maximize=True)[1]
    best = votes[range(len(rows)), likeliest]
    clear = (best - taken).sum() > SURE * math.sqrt((best + taken)[likeliest != rows].sum())
    # An untrained head, too, hits some objects, and may call them all the same.
    if clear and best.sum() > min(objects / 2, 1.5 * votes.sum(1).max()):
        names = dict(zip(likeliest.tolist(), info.classes, strict=True))
        order = [names.get(row, f"unused{row}") for row in range(len(model.card.classes))]
        raise InputError(
            f"{place}: the weights expect the classes in another order. Of {objects} objects they find and "
            f"name {best.sum()} that way, and {taken.sum()} as things are.\nSet {classes_setting(order)}"
        )
    if not trains and objects >= _ENOUGH and taken.sum() < _LEAST_SHARE * objects:
        raise InputError(
            f"{place}: the weights find only {taken.sum()} of {objects} objects in the training pictures.\n"
            "Set data.image_size, data.mean and data.std to what they were trained with, or set "
            "pretrain.epochs to train them on this data."
        )
    return f" The weights find and name {taken.sum()} of {objects} objects."


@torch.no_grad()
def _votes(model: Model, folder: Path, info: DataInfo) -> tuple[np.ndarray, int]:
    """For each true class and label, the objects whose best box has that label; and all the objects."""
    count = max(4, min(_PICTURES, _PIXELS // math.prod(info.shape)))
    spread = Data(folder, Replica(0, max(1, info.counts["train"] // count)))
    votes, objects = np.zeros((len(info.classes), len(model.card.classes)), int), 0
    for batch in islice(spread.batches("train", 1), count):
        true, found = batch.labels[objects_in(batch.labels)], model.eval()(batch.inputs).found(0)
        objects += len(true)
        for row, overlaps in zip(true, iou(true[:, None, :4], found.boxes), strict=True):
            for label in found.labels[overlaps >= 0.5][:1]:
                votes[int(row[4]), int(label)] += 1
    return votes, objects
