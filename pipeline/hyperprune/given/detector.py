"""`prepare`'s check of what a detector returns."""

import torch

from hyperprune.errors import InputError
from hyperprune.models.detection.raw import Raw
from hyperprune.models.model import Card, Model
from hyperprune.objectives.coco import pycocotools


def check_detector(model: Model) -> Card:
    pycocotools()
    with torch.no_grad():
        if not isinstance(model(model.example()), Raw):
            raise InputError(f"model.name: {model.card.name} is no detector. Set model.name=fcos.")
    return model.card
