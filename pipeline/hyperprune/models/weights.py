"""Reading checkpoints as people save them, without running code, and matching them to a network."""

import logging
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from hyperprune.errors import InputError, gist, some
from hyperprune.models.checkpoints import Backbone, Weights, backbone_of, bare, unwrapped

__all__ = ["Weights", "match_weights", "read_weights"]

log = logging.getLogger("hyperprune")
_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module", "weights")


class _Inert:
    """Stands in for whatever else a checkpoint pickled: arguments, NumPy scalars, a whole model."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(path: Path) -> Weights:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        content = load_file(path) if is_safetensors else _unpickle(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be read ({gist(error)}). Copy or download it again.") from None
    while isinstance(content, Mapping) and (inner := _container(content)) is not None:
        content = inner
    weights = {k: v for k, v in content.items() if torch.is_tensor(v)} if isinstance(content, Mapping) else {}
    if not weights:
        raise InputError(
            f"{path}: holds no state dict; a whole pickled model cannot be read safely. "
            "Save it with torch.save(model.state_dict(), FILE)."
        )
    return weights


def _container(content: Mapping[str, Any]) -> Mapping[str, Any] | None:
    return next((content[key] for key in _CONTAINERS if isinstance(content.get(key), Mapping)), None)


def _unpickle(path: Path) -> Any:
    try:
        foreign = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        )
        stand_ins: list[Any] = [(type("Inert", (_Inert,), {}), name) for name in foreign]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path}: is damaged, or is not a checkpoint that can be read without running code "
            f"({type(error).__name__}). Give a safetensors file, or torch.save(model.state_dict(), FILE)."
        ) from None


def match_weights(weights: Weights, net: nn.Module, wider: Callable[[], nn.Module], source: str) -> Weights:
    """`weights` under the keys of `net`, less a head of another size. Any other mismatch is an error.

    The head is whatever has another shape in `wider()`, the same network with one more class. It may be
    absent as a whole, as it is from a contrastive checkpoint, of which only the backbone is taken.
    """
    own = net.state_dict()
    backbone = backbone_of(weights, net)
    if backbone:
        found, unknown = backbone.weights, backbone.unknown
    else:
        wanted = {bare(key) for key in own}
        given = unwrapped(weights, wanted)
        found = {key: given[bare(key)] for key in own if bare(key) in given}
        unknown = [key for key in given if key not in wanted]
    misfits = [key for key, tensor in found.items() if tensor.shape != own[key].shape]
    tied = {own[key].data_ptr() for key in found}
    missing = [key for key in own if key not in found and own[key].data_ptr() not in tied and _needed(key)]
    grown = wider().state_dict() if misfits or missing else {}
    replaced = [key for key in misfits if _differs_only_in_classes(found[key], own[key], grown[key])]
    head = [key for key in own if key in grown and grown[key].shape != own[key].shape]
    absent = head if backbone or found.keys().isdisjoint(head) else []
    problems = [
        *(
            f"{k}: {list(found[k].shape)} given, {list(own[k].shape)} needed"
            for k in misfits
            if k not in replaced
        ),
        *(f"{key}: missing" for key in missing if key not in absent),
        *(f"{key}: not in the model" for key in unknown),
        *(f"{key}: holds NaN" for key, tensor in found.items() if tensor.isnan().any()),
        *(_narrow_problems(backbone) if backbone else ()),
    ]
    fix = "Set model.name to the architecture that these weights were saved from."
    if not found:
        raise InputError(
            f"model.weights: {source} does not fit the model: it matches no backbone key. It holds\n"
            f"{some(map(str, weights), 5)}\nand the model needs\n{some(own, 5)}\n{fix}"
        )
    if problems:
        raise InputError(f"model.weights: {source} does not fit the model:\n{some(problems, 20)}\n{fix}")
    if backbone and backbone.dropped:
        parts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in backbone.dropped))
        log.info("only the checkpoint's backbone is used; the rest of these is dropped: %s", parts)
    if replaced:
        names = ", ".join(replaced)
        log.warning("the weights' head has another size, so it is replaced by a new one: %s", names)
    elif absent:
        log.info("the weights give no head, so it is new: %s", ", ".join(absent))
    return {key: tensor for key, tensor in found.items() if key not in replaced and key not in absent}


def _needed(key: str) -> bool:
    return not key.endswith("num_batches_tracked")


def _narrow_problems(backbone: Backbone) -> list[str]:
    """Every narrow width needs all the tensors of each norm layer that any of them has."""
    layers = {key.rpartition(".")[0] for norms in backbone.narrow.values() for key in norms}
    keys = [key for key in backbone.weights if key.rpartition(".")[0] in layers and _needed(key)]
    return [
        f"{key} at width {width:g}: {'holds NaN' if key in norms else 'missing'}"
        for width, norms in backbone.narrow.items()
        for key in keys
        if key not in norms or norms[key].isnan().any()
    ]


def _differs_only_in_classes(given: Tensor, own: Tensor, grown: Tensor) -> bool:
    sizes = zip(given.shape, own.shape, grown.shape, strict=False)
    return given.ndim == own.ndim and all(a == b or b != c for a, b, c in sizes)
