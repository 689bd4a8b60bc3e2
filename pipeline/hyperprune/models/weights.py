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

log = logging.getLogger("hyperprune")
Weights = dict[str, Tensor]
_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module", "weights")
_WRAPPERS = ("module", "_orig_mod")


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


def _bare(key: str) -> str:
    return ".".join(part for part in str(key).split(".") if part not in _WRAPPERS)


def match_weights(weights: Weights, net: nn.Module, wider: Callable[[], nn.Module], source: str) -> Weights:
    """`weights` under the keys of `net`, less a head of another size. Any other mismatch is an error.

    The head is whatever has another shape in `wider()`, the same network with one more class.
    """
    own = net.state_dict()
    given = {_bare(key): tensor for key, tensor in weights.items()}
    wanted = {_bare(key) for key in own}
    for prefix in ("model.", "net."):  # a training wrapper's attribute, as in Lightning
        if not wanted & given.keys():
            given = {key.removeprefix(prefix): tensor for key, tensor in given.items()}
    found = {key: given[_bare(key)] for key in own if _bare(key) in given}
    misfits = [key for key, tensor in found.items() if tensor.shape != own[key].shape]
    grown = wider().state_dict() if misfits else {}
    head = [key for key in misfits if _differs_only_in_classes(found[key], own[key], grown[key])]
    tied = {own[key].data_ptr() for key in found}
    missing = [key for key in own if key not in found and own[key].data_ptr() not in tied]
    problems = [
        *(
            f"{k}: {list(found[k].shape)} given, {list(own[k].shape)} needed"
            for k in misfits
            if k not in head
        ),
        *(f"{key}: missing" for key in missing if not key.endswith("num_batches_tracked")),
        *(f"{key}: not in the model" for key in given if key not in wanted),
        *(f"{key}: holds NaN" for key, tensor in found.items() if tensor.isnan().any()),
    ]
    if problems:
        raise InputError(
            f"model.weights: {source} does not fit the model:\n{some(problems, 20)}\n"
            "Set model.name to the architecture that these weights were saved from."
        )
    if head:
        log.warning("the weights' head has another size, so it is replaced by a new one: %s", ", ".join(head))
    return {key: tensor for key, tensor in found.items() if key not in head}


def _differs_only_in_classes(given: Tensor, own: Tensor, grown: Tensor) -> bool:
    sizes = zip(given.shape, own.shape, grown.shape, strict=False)
    return given.ndim == own.ndim and all(a == b or b != c for a, b, c in sizes)
