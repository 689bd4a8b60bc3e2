"""The model and input that `inspect` and `profile` name on the command line."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from hyperprune.config.hf import check_folder
from hyperprune.config.model import BACKBONE, ON_BACKBONE, SMALL_IMAGE_MODELS, short_name
from hyperprune.config.paths import HF, MODEL_FILES, anchored_hf, split_function
from hyperprune.errors import InputError, gist
from hyperprune.given.detector import check_detector
from hyperprune.given.segmenter import check_segmenter
from hyperprune.models.assembly import adapted
from hyperprune.models.backbones import backbone_options
from hyperprune.models.detection.published import is_detector
from hyperprune.models.hf.pretrained import Pretrained
from hyperprune.models.model import Card, Model
from hyperprune.models.segmentation.torchvision import is_segmenter
from hyperprune.models.zoo import build_network, pretrained_config
from hyperprune.store.folder import load_model

_MOST_VALUES = 10**8
_CHECKS = {"segmentation": check_segmenter, "detection": check_detector}


@dataclass(frozen=True)
class Subject:
    name: str
    net: nn.Module
    inputs: tuple[Tensor, ...]
    card: Card | None = None  # of a segmenter or a detector, whose file holds more than the network


def subject(
    model: str,
    shapes: list[str] | None,
    classes: int | None,
    task: str | None = None,
    backbone: str | None = None,
) -> Subject:
    torch.manual_seed(0)
    inputs = tuple(torch.rand(2, *_shape(text)) for text in shapes or ())
    if backbone and model not in ON_BACKBONE:
        raise InputError(f"--backbone: is only for {' and '.join(ON_BACKBONE)}. Remove it.")
    if model.startswith(HF):
        return _from_transformers(anchored_hf(model, Path.cwd()), inputs, classes, task)
    if Path(model, "config.json").is_file() and not Path(model, MODEL_FILES[0]).exists():
        raise InputError(f"{model}: is not a model folder of hyperprune's. Did you mean {HF}{model}?")
    if Path(model).is_dir():
        loaded = load_model(Path(model))
        inputs, card = inputs or (loaded.normalise(loaded.example()),), loaded.card
        _require_task(model, card.task, task)
        own = replace(card, input_shape=[*inputs[0].shape[1:]]) if card.task in _CHECKS else None
        return Subject(card.name, loaded.net, inputs, own)
    if parts := split_function(model):
        model = f"{Path(parts[0]).absolute()}:{parts[1]}"
    usual = pretrained_config(model).size
    inputs = inputs or (torch.rand(2, 3, *usual),)
    if not parts:
        task = _require_task(model, _task_of(model), task)
    classes = classes or (10 if parts or task in _CHECKS or model in SMALL_IMAGE_MODELS else 1000)
    channels, *size = inputs[0].shape[1:]
    options = {"channels": channels, "norm": "batch", "task": task}
    if model in ON_BACKBONE:
        options |= backbone_options(backbone or BACKBONE, channels, size) | {"side": max(size, default=0)}
    return _for_task(short_name(model), build_network(model, classes, options), inputs, classes, task)


def _task_of(model: str) -> str:
    usual = "segmentation" if is_segmenter(model) else "detection" if is_detector(model) else "classification"
    return ON_BACKBONE.get(model, usual)


def _require_task(model: str, own: str, task: str | None) -> str:
    if task not in (None, own):
        raise InputError(f"--task: {model} is for {own}. Remove the option.")
    return own


def _for_task(
    name: str, net: nn.Module, inputs: tuple[Tensor, ...], classes: int, task: str | None
) -> Subject:
    if task not in _CHECKS:
        return Subject(name, net.eval(), inputs)
    if len(inputs) > 1 or len(shape := [*inputs[0].shape[1:]]) != 3:
        raise InputError(f"--input: {task} takes one picture. Give one shape, like 3x240x320.")
    card = Card(name, {"task": task}, [*map(str, range(classes))], shape, [0.0], [1.0], {}, task=task)
    model = Model(adapted(net, classes, card.options), card).eval()
    try:
        return Subject(name, model.net, inputs, _CHECKS[task](model))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"--input: {name} fails on this shape ({gist(error)}). Give another.") from None


def _from_transformers(
    name: str, inputs: tuple[Tensor, ...], classes: int | None, task: str | None
) -> Subject:
    """With the head that it has, unless `classes` asks for a classifier, or with a `task` for a segmenter."""
    check_folder(name)
    if task == "detection":
        raise InputError("--task: no hf: model can be pruned as a detector. Remove the option.")
    classes = classes or (10 if task else 0)
    saved = Pretrained(name, classifies=bool(classes), task=task)
    inputs = inputs or (torch.rand(2, saved.channels, *saved.size),)
    return _for_task(short_name(name), saved.network(classes), inputs, classes, task)


def _shape(text: str) -> torch.Size:
    sizes = re.split("[x×,]", text.lower())
    if not all(size.isdecimal() and 0 < int(size) <= _MOST_VALUES for size in sizes):
        raise InputError(f"--input: {text!r} is not a shape. Write it without the batch, like 3x224x224.")
    if (shape := torch.Size(map(int, sizes))).numel() > _MOST_VALUES:
        raise InputError(f"--input: {text} has over {_MOST_VALUES:,} values, which is the limit. Use less.")
    return shape
