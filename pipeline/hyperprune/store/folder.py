"""Model folders: `model.safetensors` under the network's own keys, and `model.json`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from hyperprune.config.paths import split_function
from hyperprune.errors import InputError, some
from hyperprune.files import read_json, replacing, write_json
from hyperprune.models.assembly import around
from hyperprune.models.classifier import Card, Classifier
from hyperprune.models.weights import read_weights
from hyperprune.models.zoo import Build, build_network, call_builder
from hyperprune.structure import Cut
from hyperprune.structure.copying import duplicate

FORMAT = 1
CARD, WEIGHTS, ONNX = "model.json", "model.safetensors", "model.onnx"


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    plain = {k: v.detach().cpu().clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(save(plain))


def save_card(card: Card, folder: Path) -> None:
    write_json(folder / CARD, asdict(card), FORMAT)


def save_model(model: Classifier, folder: Path) -> None:
    save_weights(model.net.state_dict(), folder / WEIGHTS)
    save_card(model.card, folder)


def save_bare(net: nn.Module, cut: Cut, folder: Path) -> None:
    """A folder for a network that need not be a classifier: its JSON holds only the cut."""
    save_weights(net.state_dict(), folder / WEIGHTS)
    write_json(folder / CARD, {"cuts": [cut.to_json()]}, FORMAT)


def _content(folder: Path) -> dict[str, Any]:
    content = read_json(folder / CARD, FORMAT) if (folder / CARD).is_file() else {}
    if not isinstance(content.get("cuts"), list):
        raise InputError(
            f"{folder}: is not a model folder, as it has no valid {CARD}. "
            "Use one that summary.json lists as `model`."
        )
    return content


def read_card(folder: Path) -> Card:
    content, names = _content(folder), [entry.name for entry in fields(Card)]
    if missing := [name for name in names if name not in content]:
        raise InputError(
            f"{folder / CARD}: lacks {', '.join(missing)}. "
            "A folder saved from hyperprune.prune is opened with hyperprune.apply(folder, model)."
        )
    return Card(**{name: content[name] for name in names})


def fresh_network(card: Card, build: Build | None = None) -> nn.Module:
    """The dense network of `card`, with new weights."""
    classes = len(card.classes)
    if build is not None:
        return around(lambda: call_builder(build, classes), classes, card.options)
    if split_function(card.name):
        raise InputError(
            f"This model is of your own class ({card.name}), and opening a folder never runs code that it "
            f"names. Use hyperprune.load(folder, build=function), or its {ONNX}."
        )
    return around(lambda: build_network(card.name, classes, card.options), classes, card.options)


def apply_cuts(net: nn.Module, cuts: list[dict[str, Any]]) -> nn.Module:
    for cut in cuts:
        Cut.from_json(cut).apply(net)
    return net


def restore_weights(net: nn.Module, path: Path) -> None:
    try:
        net.load_state_dict(read_weights(path))
    except RuntimeError as error:
        problems = some(line.strip()[:300] for line in str(error).splitlines()[1:])
        raise InputError(f"{path}: does not fit the model:\n{problems}\nBuild it as it was saved.") from None


def apply(folder: str | os.PathLike[str], model: nn.Module, weights: bool = True) -> nn.Module:
    """A copy of the dense `model`, cut as the folder's network is, and with its `weights` unless false."""
    net = apply_cuts(duplicate(model), _content(Path(folder))["cuts"])
    if weights:
        restore_weights(net, Path(folder, WEIGHTS))
    return net


def load_classifier(folder: Path, build: Build | None = None) -> Classifier:
    card = read_card(folder)
    with torch.random.fork_rng(devices=[]):
        net = apply_cuts(fresh_network(card, build), card.cuts)
    restore_weights(net, folder / WEIGHTS)
    return Classifier(net, card).eval()


def load(folder: str | os.PathLike[str], build: Build | None = None) -> nn.Module:
    """Open a model folder, in eval mode. The model takes float32 images in [0, 1] and returns logits.

    A model of your own class needs `build`, the function that `model.name` named. For a folder saved from
    `prune`, `build` is called without arguments, and the model takes what yours does.
    """
    if build is not None and "name" not in _content(Path(folder)):
        return apply(folder, build()).eval()
    return load_classifier(Path(folder), build)
