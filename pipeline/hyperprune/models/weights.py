"""Reading checkpoints as people save them, without running code, and matching them to a network."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from hyperprune.errors import InputError, gist, some
from hyperprune.models.checkpoints import Weights
from hyperprune.models.fitting import Fitter
from hyperprune.models.unpickling import EXTRA_STATE, tensors_in

__all__ = ["Weights", "check_values", "match_weights", "read_weights", "take_weights"]

log = logging.getLogger("hyperprune")


def read_weights(path: Path) -> Weights:
    """Every tensor in the file. Those in nested containers have their whole path as their key."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
            file.seek(0)
            weights = load_file(path) if is_safetensors else tensors_in(file)
    except (FileNotFoundError, PermissionError, IsADirectoryError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be read ({gist(error)}). Copy or download it again.") from None
    except Exception as error:
        raise InputError(
            f"{path}: is damaged, or is not a checkpoint that can be read without running code "
            f"({type(error).__name__}). Give a safetensors file, or torch.save(model.state_dict(), FILE)."
        ) from None
    if not weights:
        raise InputError(
            f"{path}: holds no state dict; a whole pickled model cannot be read safely. "
            "Save it with torch.save(model.state_dict(), FILE)."
        )
    return weights


def match_weights(
    weights: Weights, net: nn.Module, wider: Callable[[], nn.Module], source: str, key: str | None = None
) -> Weights:
    """The set among `weights` that fits `net`, under its keys. `key` names one of several.

    The head is whatever has another shape in `wider()`, the same network with one more class. It is left out
    if it has another size, and may be absent as a whole. Any other mismatch is an error.
    """
    return take_weights(weights, Fitter(net, wider), source, key)[0]


def take_weights(
    weights: Weights, fitter: Fitter, source: str, key: str | None = None
) -> tuple[Weights, dict[float, Weights]]:
    """As `match_weights`, with what a slimmable network's narrower widths have of their own."""
    fit, own = fitter.choose(weights, source, key), fitter.net.state_dict()
    found = OrderedDict(
        (name, fit.weights[name] if name.endswith(EXTRA_STATE) else fit.weights[name].to(own[name].dtype))
        for name in own
        if name in fit.weights
    )
    found._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]  # its layers' versions
    unused = fit.source.heads - found.keys()
    narrow = {w: {k: t for k, t in each.items() if k not in unused} for w, each in fit.source.narrow.items()}
    check_values(found, fitter.net, f"model.weights: {source}")
    for width, norms in narrow.items():
        check_values(norms, fitter.net, f"model.weights: {source}, at width {width:g},")
    if (
        dropped := len(weights)
        - len(fit.weights)
        - len(fit.replaced)
        - sum(map(len, fit.source.narrow.values()))
    ):
        place = f"under {fit.source.name}" if fit.source.prefix else "at the top"
        log.info("the weights %s of the checkpoint are used; %d other tensors are dropped", place, dropped)
    if fit.replaced:
        names = ", ".join(fit.replaced)
        log.warning("the weights' head has another size, so it is replaced by a new one: %s", names)
    elif fit.absent:
        log.info("the weights give no head, so it is new: %s", ", ".join(fit.absent))
    return found, narrow


def check_values(weights: Weights, net: nn.Module, place: str) -> None:
    """Refuse `weights`, which have the keys of `net`, if training cannot have left them sound."""
    buffers = dict(net.named_buffers(remove_duplicate=False))
    tensors = {key: t for key, t in weights.items() if torch.is_tensor(t) and t.is_floating_point()}
    if flaws := [f"{k}: {flaw}" for k, t in tensors.items() if (flaw := _flaw(k, t, buffers.get(k)))]:
        raise InputError(
            f"{place} holds values that no network can work with:\n{some(flaws)}\n"
            "The training that saved them diverged, or they overflowed. Give an earlier checkpoint."
        )


def _flaw(key: str, tensor: Tensor, buffer: Tensor | None) -> str | None:
    """`buffer` is the network's own, which may be a mask or a running minimum."""
    if "running_" in key:
        buffer = None
    if tensor.isnan().any() and (buffer is None or not buffer.isnan().any()):
        return "holds NaN"
    if tensor.isinf().any() and (buffer is None or (tensor.isposinf().any() and buffer.isfinite().all())):
        return "holds inf"
    return "holds a negative variance" if key.endswith("running_var") and (tensor < 0).any() else None
