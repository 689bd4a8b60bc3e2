"""How a network is fed by default, which differs for pictures and for arrays as they are."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from hyperprune.config.data import DataConfig
from hyperprune.data import DataInfo
from hyperprune.errors import InputError, gist
from hyperprune.models.model import Model, logits_of
from hyperprune.models.zoo import IMAGENET
from hyperprune.structure.calls import tensors_in
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
Normalisation = tuple[str, list[float], list[float]]  # its name, the mean and the deviation
_BYTE = [1 / 255]
_MEASURED = "the training split's"
_NEAR, _LISTED = 10, 32  # times the unit scale; channels
_TRIED = 5  # examples; with as many as it has channels, a convolution would take a batch for one example


def failure_on(build: Callable[[], nn.Module], shape: tuple[int, ...], logits: bool) -> str | None:
    """Why the network does not take examples of this shape, if it does not."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        net = duplicate(build()).eval()
        try:
            outputs = net(torch.rand(_TRIED, *shape))
            shapes = [list(x.shape) for x in tensors_in(logits_of(outputs) if logits else outputs)]
        except Exception as error:
            return gist(error)
    fits = not logits or all(len(each) <= 2 and each[:1] == [_TRIED] for each in shapes)
    return None if fits else f"it returns shape {shapes[0]} for {_TRIED} examples"


def input_channels(info: DataInfo) -> list[int]:
    """To try in turn. Grey images are repeated for a network that needs colour."""
    if info.as_is:
        return [len(info.mean)]
    return [1, 3] if info.shape[0] == 1 else [info.shape[0]]


def unset_normalisation(info: DataInfo, data: DataConfig, own_network: bool) -> Normalisation:
    """For where neither the settings nor the weights give one."""
    if info.as_is:
        return "none, so the model gets the arrays' own values", [0.0], [1.0]
    data.check_picture_scale()
    # No score would show that the user's own network is misfed, so it gets what the file's callers give.
    return (
        ("plain [0, 1]", [0.0], [1.0]) if info.imitates and own_network else (_MEASURED, info.mean, info.std)
    )


def suit_training(model: Model, folder: Path, trained: bool) -> None:
    """Note in the prepared `folder` what training needs, if the first layers get values far from 0 ± 1."""
    info, card = DataInfo.load(folder), model.card
    layers = [each for each in model.net.modules() if next(each.parameters(False), None) is not None]
    if not info.as_is or any("Norm" in type(each).__name__ for each in layers[:2]):
        return
    centres, spreads = np.subtract(info.mean, card.mean) / card.std, np.divide(info.std, card.std)
    if np.abs(centres).max() <= _NEAR and _NEAR**-2 <= spreads.max() <= _NEAR:
        return
    replace(info, defaults={"optimizer": "adamw"}).save(folder)  # SGD's first steps would kill every unit
    if not trained:
        pooled = [np.mean(info.mean)], [np.sqrt(np.mean(np.square(info.std)) + np.var(info.mean))]
        own = (info.mean, info.std) if len(info.mean) <= _LISTED else pooled
        log.warning(
            "the values are far from 0 ± 1, and no norm layer follows the model's first, so it trains with "
            "AdamW by default. It may learn faster with data.mean=[%s] data.std=[%s], which the shipped file "
            "then applies itself.",
            *(",".join(f"{x:.6g}" for x in values) for values in own),
        )


def usual_normalisations(info: DataInfo) -> list[Normalisation]:
    """Those with which given weights may have been trained."""
    if info.as_is:
        return [(_MEASURED, info.mean, info.std)]
    usual = [
        ("plain [0, 1]", [0.0], [1.0]),
        ("[-1, 1]", [0.5], [0.5]),
        ("ImageNet's", *IMAGENET),
        (_MEASURED, info.mean, info.std),
        ("plain 0 to 255", [0.0], _BYTE),
        ("0 to 255 less ImageNet's mean", IMAGENET[0], _BYTE),
    ]
    grey = [("ImageNet's for grey", [0.449], [0.226]), ("MNIST's", [0.1307], [0.3081])]
    return usual + grey * (info.shape[-3] == 1)


def is_colour(info: DataInfo) -> bool:
    return not info.as_is and info.shape[-3] == 3


def require_pictures(info: DataInfo, keys: list[str]) -> None:
    """`keys` are settings in use that need them."""
    for key in keys if info.as_is else ():
        raise InputError(
            f"{key}: is for pictures, and these arrays reach the model as they are. Remove it"
            f"{', or set data.arrays=pictures' * (len(info.shape) in (2, 3))}."
        )
