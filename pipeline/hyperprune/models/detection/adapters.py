"""Making one of torchvision's detectors return its raw outputs. It keeps its class and its keys.

Its own transform is passed by, since a `Model` normalises, and the pictures have their size already.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError
from hyperprune.models.detection.fcos import Fcos
from hyperprune.models.detection.kinds import ONE_STAGE, Kind
from hyperprune.models.detection.own import own_detector
from hyperprune.models.detection.raw import Raw
from hyperprune.models.detection.two_stage import TWO_STAGE

KINDS: dict[str, Kind] = ONE_STAGE | TWO_STAGE  # by the name of torchvision's class
_PRIOR = 0.01  # a new head's probability of each class, where it has no background
_REPLACED = "forward", "compute_loss", "postprocess_detections"


def kind_of(net: nn.Module) -> Kind | None:
    """None if it is none of torchvision's detectors, or has code of its own in place of theirs."""
    for base in type(net).__mro__:
        if base.__module__.startswith("torchvision.") and base.__name__ in KINDS:
            same = all(getattr(type(net), name, None) is getattr(base, name, None) for name in _REPLACED)
            return KINDS[base.__name__] if same else None
    return None


def raw_detector(net: nn.Module, classes: int, options: Mapping[str, Any]) -> nn.Module:
    """`net`, changed to have just these classes, whatever it was built for."""
    if (kind := kind_of(net)) is None:
        return net if isinstance(net, Fcos) else own_detector(net, options)
    if kind.equip:
        kind.equip(net)
    if options.get("new_head") or classes != head_classes(net, kind):
        _new_head(net, kind, classes)
    vars(net).update(forward=partial(_forward, kind, net), answers_in_input_pixels=True)
    return net


def _forward(kind: Kind, net: nn.Module, images: Any, targets: Any = None) -> Raw:
    if targets is not None or not isinstance(images, Tensor):
        raise InputError(
            f"This {type(net).__name__} takes one batch of normalised pictures, and returns raw outputs. "
            "For boxes, or to train it, use hyperprune.load(folder, build=function)."
        )
    return kind.forward(net, images)


def class_layers(net: nn.Module, kind: Kind) -> dict[str, tuple[int, int]]:
    try:
        layers = kind.class_layers(net)
        for path in layers:
            net.get_parameter(f"{path}.weight")
    except (AttributeError, IndexError):
        raise InputError(
            f"model.name: this {type(net).__name__} has another head than torchvision's, so its classes "
            "cannot be found. Keep torchvision's last layers, under their names."
        ) from None
    return layers


def head_classes(net: nn.Module, kind: Kind, weights: Mapping[str, Tensor] | None = None) -> int:
    """Of the head among `weights`, under any prefix, or else of the network's own; without a background."""
    path, (anchors, values) = next(iter(class_layers(net, kind).items()))
    key = f"{path}.weight"
    given = (weight for name, weight in (weights or {}).items() if name.endswith(key))
    return len(next(given, net.get_parameter(key))) // (anchors * values) - kind.background


def head_keys(net: nn.Module, kind: Kind) -> dict[str, tuple[int, int]]:
    layers = class_layers(net, kind).items()
    return {
        key: layout
        for path, layout in layers
        for key in net.get_submodule(path).state_dict(prefix=f"{path}.")
    }


def with_classes(
    net: nn.Module, kind: Kind, weights: Mapping[str, Tensor], rows: Sequence[int]
) -> dict[str, Tensor]:
    """`weights`, whose head has only these of its classes, in this order."""
    columns, chosen = [0] * kind.background + [row + kind.background for row in rows], dict(weights)
    for key, (anchors, values) in head_keys(net, kind).items():
        if key in chosen:
            chosen[key] = chosen[key].unflatten(0, (anchors, -1, values))[:, columns].flatten(0, 2)
    return chosen


def _new_head(net: nn.Module, kind: Kind, classes: int) -> None:
    outputs = classes + kind.background
    for path, (anchors, values) in class_layers(net, kind).items():
        layer: Any = net.get_submodule(path)
        rows, bias = anchors * outputs * values, 0.0 if kind.background else math.log(_PRIOR / (1 - _PRIOR))
        layer.weight = nn.Parameter(layer.weight.new_empty(rows, *layer.weight.shape[1:]).normal_(std=0.01))
        if layer.bias is not None:
            layer.bias = nn.Parameter(torch.full_like(layer.weight.flatten(1)[:, 0], bias))
        setattr(layer, "out_channels" if isinstance(layer, nn.Conv2d) else "out_features", rows)
        while path := path.rpartition(".")[0]:
            held = vars(net.get_submodule(path))
            held.update({name: outputs for name in ("num_classes", "num_columns") if name in held})
