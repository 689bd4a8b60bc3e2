"""The tensors that have an entry for each class, and giving them other classes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError
from hyperprune.models.checkpoints import Weights
from hyperprune.models.fitting import Fitter
from hyperprune.models.model import Model
from hyperprune.structure.copying import in_mode
from hyperprune.structure.hooks import watching

Axes = Mapping[str, list[int]]


def class_axes(build: Callable[[int], nn.Module], classes: int) -> Axes:
    """By key, the axes that grow with the classes. Where `build` fixes their number, the last layer's."""
    own = _tensors(net := build(classes))
    with suppress(InputError):  # as when it loads a head of its own
        grown = _tensors(build(classes + 1))
        sizes = {key: zip(x.shape, grown.get(key, x).shape, strict=False) for key, x in own.items()}
        axes = {key: [i for i, two in enumerate(sizes[key]) if two == (classes, classes + 1)] for key in own}
        if any(axes.values()):
            return {key: each for key, each in axes.items() if each}
    layers = {
        key: net.get_submodule(key.rpartition(".")[0]) for key, x in own.items() if x.shape[:1] == (classes,)
    }
    last = [layer for key, layer in layers.items() if own[key].ndim > 1][-1:]
    return {key: [0] for key, layer in layers.items() if layer in last}


def head_size(weights: Weights, build: Callable[[int], nn.Module], source: str, key: str | None) -> int:
    """The classes of the head among a checkpoint's `weights`. 0 if there is none, or if `build` fixes it."""
    with suppress(InputError):  # loading the weights says what is wrong
        net, wider = build(2), build(3)
        given, grown = Fitter(net, lambda: wider).choose(weights, source, key).source.weights, _tensors(wider)
        for name, tensor in _tensors(net).items():
            if name in given and (tensor.shape[:1], grown.get(name, tensor).shape[:1]) == ((2,), (3,)):
                return len(given[name])
    return 0


def _tensors(net: nn.Module) -> dict[str, Tensor]:
    """A shared one under each of its names."""
    return {key: value for key, value in net.state_dict().items() if torch.is_tensor(value)}


def with_rows(weights: Mapping[str, Any], axes: Axes, rows: Sequence[int]) -> dict[str, Any]:
    """`weights` with only these classes, in this order."""
    chosen = dict(weights)
    for key in axes.keys() & chosen.keys():
        for axis in axes[key]:
            chosen[key] = chosen[key].index_select(axis, torch.tensor(rows))
    return chosen


def resized(cuts: list[dict[str, Any]], axes: Axes, classes: int) -> list[dict[str, Any]]:
    """The same cuts, of the network for this many classes."""
    cuts = deepcopy(cuts)
    for cut in cuts:
        for key in axes.keys() & cut.get("tensors", ()):
            for axis in axes[key]:
                cut["tensors"][key]["dense"][axis] = cut["tensors"][key]["shape"][axis] = classes
    return cuts


def rows_for(known: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """Where each of `classes` is among the `known` ones. None unless each is there once."""
    if list(known) == list(classes):
        return list(range(len(known)))
    counts = Counter(known)
    places = {name: place for place, name in enumerate(known) if counts[name] == 1}
    return [places[name] for name in classes] if places.keys() >= set(classes) else None


def answering(model: Model, classes: list[str]) -> Model:
    """`model`, changed to give the logits of `classes`, which it must know. It is not to be saved."""
    if model.card.classes != classes:
        rows = rows_for(model.card.classes, classes)
        assert rows is not None
        model.register_forward_hook(lambda _, __, logits: logits[:, rows])
        model.card = replace(model.card, classes=classes)
    return model


def new_layers(model: Model, weights: Mapping[str, Any]) -> list[str]:
    """The layers on the way to the logits whose kernel or matrix `weights` do not give."""
    layers = {
        key.rpartition(".")[0]: model.net.get_submodule(key.rpartition(".")[0])
        for key, parameter in model.net.named_parameters()
        if key not in weights and parameter.ndim > 1 and parameter.requires_grad
    }
    if "video" in model.card.options:  # laterals and input filters are made to start as they should
        return [path for path in layers if path == "head"]
    ran: list[str] = []
    with torch.no_grad(), in_mode(model, False), watching(layers, lambda path, *_: ran.append(path)):
        model(model.example())
    return list(dict.fromkeys(ran))
