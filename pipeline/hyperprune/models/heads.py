"""The tensors that have an entry for each class, and giving them other classes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hyperprune.errors import InputError
from hyperprune.models.classifier import Classifier
from hyperprune.structure.copying import in_mode, named_tensors
from hyperprune.structure.hooks import watching


def class_axes(build: Callable[[int], nn.Module], classes: int) -> dict[str, int]:
    """By key, the axis that grows with the classes. Where `build` fixes their number, the last layer's."""
    net = build(classes)
    with suppress(InputError):  # as when it loads a head of its own
        grown = named_tensors(build(classes + 1))
        if axes := {
            key: axis
            for key, tensor in named_tensors(net).items()
            for axis, sizes in enumerate(zip(tensor.shape, grown.get(key, tensor).shape, strict=False))
            if sizes == (classes, classes + 1)
        }:
            return axes
    sized = [key for key, tensor in named_tensors(net).items() if tensor.shape[:1] == (classes,)]
    last = [key.rpartition(".")[0] for key, p in net.named_parameters() if key in sized and p.ndim > 1][-1:]
    return {key: 0 for key in sized if key.rpartition(".")[0] in last}


def with_rows(weights: Mapping[str, Any], axes: Mapping[str, int], rows: Sequence[int]) -> dict[str, Any]:
    """`weights` with only these classes, in this order."""
    index = torch.tensor(rows)
    return {key: x.index_select(axes[key], index) if key in axes else x for key, x in weights.items()}


def resized(cuts: list[dict[str, Any]], axes: Mapping[str, int], classes: int) -> list[dict[str, Any]]:
    """The same cuts, of the network for this many classes."""
    cuts = deepcopy(cuts)
    for cut in cuts:
        for key in axes.keys() & cut.get("tensors", ()):
            cut["tensors"][key]["dense"][axes[key]] = cut["tensors"][key]["shape"][axes[key]] = classes
    return cuts


def rows_for(known: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """Where each of `classes` is among the `known` ones. None unless each is there once."""
    if list(known) == list(classes):
        return list(range(len(known)))
    counts = Counter(known)
    places = {name: place for place, name in enumerate(known) if counts[name] == 1}
    return [places[name] for name in classes] if places.keys() >= set(classes) else None


def answering(model: Classifier, classes: list[str]) -> Classifier:
    """`model`, changed to give the logits of `classes`, which it must know. It is not to be saved."""
    if model.card.classes != classes:
        rows = rows_for(model.card.classes, classes)
        assert rows is not None
        model.register_forward_hook(lambda _, __, logits: logits[:, rows])
        model.card = replace(model.card, classes=classes)
    return model


def new_layers(model: Classifier, weights: Mapping[str, Any]) -> list[str]:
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
