"""`prepare`'s check of what a segmenter returns."""

import torch

from hyperprune.config.paths import split_function
from hyperprune.errors import InputError
from hyperprune.models.model import Card, Model


def check_segmenter(model: Model) -> Card:
    card, place = model.card, f"model.name: {model.card.name}"
    with torch.no_grad():
        logits = model.net(model.normalise(model.example()))
    shape = list(logits.shape) if torch.is_tensor(logits) else type(logits).__name__
    if not torch.is_tensor(logits) or logits.ndim != 4:
        raise InputError(
            f"{place} returns {shape} for 2 pictures, so it is no segmenter. Have it return logits of "
            "N×K×H×W, or set model.name=unet."
        )
    if list(logits.shape[:2]) != [2, len(card.classes)]:
        use = " Have the function use num_classes." if split_function(card.name) else ""
        raise InputError(
            f"{place} returns {logits.shape[1]} maps for {len(card.classes)} classes, not one for each.{use}"
        )
    return card
