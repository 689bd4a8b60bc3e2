"""Copies of a model, and folding parametrisations such as weight norm into plain weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from hyperprune.structure.closures import deep_copy

M = TypeVar("M", bound=nn.Module)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. One that is shared appears once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch the model's mode, and afterwards give every module its own back."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class _Detaching(TorchFunctionMode):
    """deepcopy refuses a computed tensor, such as a feature that a hook has kept."""

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def duplicate(model: M, share_weights: bool = False) -> M:
    """A deep copy. With `share_weights` it is quick, and fit only to be looked at and thrown away."""
    shared = model.parameters() if share_weights else ()
    given = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in shared}
    with _Detaching():
        twin = deep_copy(model, given)
    with in_mode(twin, True):  # layers that cache tensors for inference drop them on train()
        return twin


def fold(module: nn.Module) -> bool:
    """Replace the module's own computed weights by their present values. Says whether it had any."""
    folded = parametrize.is_parametrized(module)
    if folded:
        _fold_parametrizations(module)
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(module, hook._tensor_name)
        else:
            continue
        folded = True
    return folded


def _fold_parametrizations(module: nn.Module) -> None:
    # torch's remove_parametrizations edits a class that deep copies share, and so breaks the original.
    with torch.no_grad(), in_mode(module, False):
        chains = dict(module.get_submodule("parametrizations").named_children())
        values = {name: getattr(module, name).clone() for name in chains}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, chain in chains.items():
        if originals := list(chain.parameters(recurse=False)):
            trained = any(original.requires_grad for original in originals)
            module.register_parameter(name, nn.Parameter(values[name], trained))
        else:
            module.register_buffer(name, values[name])
    for key, hook in list(module._load_state_dict_pre_hooks.items()):
        if "weight_norm" in getattr(getattr(hook, "hook", hook), "__name__", ""):
            del module._load_state_dict_pre_hooks[key]
