"""Telling trained weights from drawn ones, also where a model function loads them itself."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_PATTERN = 15  # a constant, an identity or a hand-made filter has at most this many different values


class _OtherDraws(TorchDispatchMode):
    """Every random tensor comes out differently, whatever seed or generator the code sets for itself."""

    def __init__(self) -> None:
        super().__init__()
        self.seed = 2**40

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.seed += 1
            (kwargs.get("generator") or torch.default_generator).manual_seed(self.seed)
        return func(*args, **kwargs)


def _learnable(net: nn.Module) -> dict[str, Tensor]:
    """Parameters and norm layers' buffers. Other buffers are part of the architecture."""
    state = {key: value for key, value in net.state_dict().items() if torch.is_tensor(value)}
    parameters = dict(net.named_parameters(remove_duplicate=False))
    norms = {_layer(key) for key in state if key.endswith("running_var")}
    return {key: value for key, value in state.items() if key in parameters or _layer(key) in norms}


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


def _varied(tensor: Tensor) -> bool:
    values = tensor.flatten()[:: tensor.numel() // 4096 | 1].unique()
    return len(values) > (_PATTERN if tensor.squeeze().ndim > 1 else 1)


def loaded_by(build: Callable[[], nn.Module], but: str | tuple[str, ...] = ()) -> dict[str, Tensor]:
    """The trained weights that `build` gives its network: those that do not change with the random draws.

    Keys that start with `but` are left out.
    """
    with torch.random.fork_rng(devices=[]):
        first = _learnable(build())
        with _OtherDraws():
            second = build()
    other = _learnable(second)
    first = {key: value for key, value in first.items() if not key.startswith(but)}
    fixed = {key: value for key, value in first.items() if key in other and value.equal(other[key])}
    varied = [key for key, value in fixed.items() if _varied(value)]
    matrices = [key for key, value in first.items() if value.ndim > 1]
    found = [key for key in matrices if key in varied]
    # A bank of filters or a table of positions is the same each time too, but is small and has no bias.
    enough = any(fixed[key].ndim == 1 for key in varied) or 2 * len(found) > len(matrices)
    if not (found and enough):
        return {}
    keys = list(first)
    reached = keys[: keys.index(found[-1])]
    if looks_untrained({key: value for key, value in fixed.items() if key in reached or key in varied}):
        return {}
    layers = set(map(_layer, varied))
    return {key: value for key, value in fixed.items() if _layer(key) in layers}


def looks_untrained(weights: Mapping[str, Any]) -> bool:
    """Whether no step can have changed these: they are as layers are made, or no norm layer has seen data."""
    tensors = {k: v for k, v in weights.items() if torch.is_tensor(v) and v.is_floating_point() and v.numel()}
    vectors = {key: value for key, value in tensors.items() if value.ndim == 1}
    variances = [value for key, value in vectors.items() if key.endswith("running_var")]
    if variances and all(value.eq(1).all() for value in variances):
        return True
    norms = {_layer(key) for key in vectors if key.endswith((".weight", ".running_var"))}
    telling = [value for key, value in vectors.items() if _layer(key) in norms or not norms]
    if telling and not any(map(_varied, telling)):
        return True
    matrices = [value.float() for value in tensors.values() if value.ndim > 1]
    return not norms and all(m.abs().max() <= 1.005 * m[0].numel() ** -0.5 for m in matrices)


@torch.no_grad()
def redraw(net: nn.Module, keys: Collection[str]) -> nn.Module:
    """Initialise these tensors as their layers do when they are made, and let them train."""
    before = {key: value.clone() for key, value in _learnable(net).items() if key in keys}
    for path in dict.fromkeys(map(_layer, before)):
        layer = net.get_submodule(path)
        if path and hasattr(layer, "reset_parameters") and not any(layer.children()):
            layer.reset_parameters()  # type: ignore[operator]
            layer.requires_grad_(True)
    constants = {p for p in net.parameters() if not p.requires_grad and p.ndim > 1}  # such as positions
    kept = {key for key, p in net.named_parameters(remove_duplicate=False) if p in constants}
    for key, tensor in _learnable(net).items():
        if key in before and key not in kept and _varied(tensor) and tensor.equal(before[key]):
            if tensor.squeeze().ndim > 1 or key.endswith(("token", "embed", "embedding")):
                tensor.normal_(0, float(tensor.float().square().mean().sqrt()))
            elif key.endswith(("bias", "running_mean")):
                tensor.zero_()
            else:
                tensor.fill_(1 if key.endswith(("weight", "running_var")) else float(tensor.abs().mean()))
    return net
