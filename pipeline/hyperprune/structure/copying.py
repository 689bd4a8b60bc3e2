"""Copies of a model, and folding parametrisations such as weight norm into plain weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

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


def duplicate(model: M, share_weights: bool = False) -> M:
    """A deep copy. With `share_weights` it is quick, and fit only to be looked at and thrown away."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for held in vars(module).values():
            items = list(held.values()) if isinstance(held, dict) else held
            for item in items if isinstance(items, list | tuple) else [items]:
                if isinstance(item, Tensor) and not item.is_leaf:  # deepcopy refuses these
                    memo[id(item)] = item.detach().clone()
    if share_weights:
        memo.update({id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()})
    twin = copy.deepcopy(model, memo)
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
