"""The model and input that `inspect` and `profile` name on the command line."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from hyperprune.config.hf import check_folder
from hyperprune.config.model import SMALL_IMAGE_MODELS, short_name
from hyperprune.config.paths import HF, MODEL_FILES, anchored_hf, split_function
from hyperprune.errors import InputError
from hyperprune.models.hf.pretrained import Pretrained
from hyperprune.models.zoo import build_network, pretrained_config
from hyperprune.store.folder import load_model

_MOST_VALUES = 10**8


@dataclass(frozen=True)
class Subject:
    name: str
    net: nn.Module
    inputs: tuple[Tensor, ...]


def subject(model: str, shapes: list[str] | None, classes: int | None) -> Subject:
    torch.manual_seed(0)
    inputs = tuple(torch.rand(2, *_shape(text)) for text in shapes or ())
    if model.startswith(HF):
        return _from_transformers(anchored_hf(model, Path.cwd()), inputs, classes)
    if Path(model, "config.json").is_file() and not Path(model, MODEL_FILES[0]).exists():
        raise InputError(f"{model}: is not a model folder of hyperprune's. Did you mean {HF}{model}?")
    if Path(model).is_dir():
        loaded = load_model(Path(model))
        return Subject(loaded.card.name, loaded.net, inputs or (loaded.normalise(loaded.example()),))
    if parts := split_function(model):
        model = f"{Path(parts[0]).absolute()}:{parts[1]}"
    size = pretrained_config(model).size
    inputs = inputs or (torch.rand(2, 3, *size),)
    classes = classes or (10 if parts or model in SMALL_IMAGE_MODELS else 1000)
    net = build_network(model, classes, {"channels": inputs[0].shape[1], "norm": "batch"})
    return Subject(short_name(model), net.eval(), inputs)


def _from_transformers(name: str, inputs: tuple[Tensor, ...], classes: int | None) -> Subject:
    """With the head that it has, unless `classes` asks for a classifier."""
    check_folder(name)
    saved = Pretrained(name, classifies=bool(classes))
    inputs = inputs or (torch.rand(2, saved.channels, *saved.size),)
    return Subject(short_name(name), saved.network(classes or 0).eval(), inputs)


def _shape(text: str) -> torch.Size:
    sizes = re.split("[x×,]", text.lower())
    if not all(size.isdecimal() and 0 < int(size) <= _MOST_VALUES for size in sizes):
        raise InputError(f"--input: {text!r} is not a shape. Write it without the batch, like 3x224x224.")
    if (shape := torch.Size(map(int, sizes))).numel() > _MOST_VALUES:
        raise InputError(f"--input: {text} has over {_MOST_VALUES:,} values, which is the limit. Use less.")
    return shape
