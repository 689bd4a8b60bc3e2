"""Building transformers models from a config's plain values, quietly and without the hub."""

import copy
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

Values = dict[str, Any]  # of a config, as `to_dict` gives them


def is_transformers(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def outermost(model: nn.Module) -> dict[str, Any]:
    """The transformers models that `model` is or holds, by path, but not those inside them."""
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        if is_transformers(module) and not any(not each or path.startswith(f"{each}.") for each in found):
            found[path] = module
    return found


@contextmanager
def apart() -> Iterator[None]:
    """Building draws random numbers and complains of odd values, and some configs would ask the hub."""
    from huggingface_hub import constants

    log = logging.getLogger("transformers")
    level, offline = log.level, constants.HF_HUB_OFFLINE
    log.setLevel(logging.CRITICAL)
    constants.HF_HUB_OFFLINE = True
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        log.setLevel(level)
        constants.HF_HUB_OFFLINE = offline


def config_from(kind: Any, values: Values, attention: str | None = None) -> Any:
    with apart():
        return kind(**copy.deepcopy(values), attn_implementation=attention)


def built(kind: Any, config: Any, device: str = "meta", absent: Iterable[str] = ()) -> Any:
    """A model whose weights are yet to be loaded. The modules at `absent` are left out."""
    from transformers.initialization import no_init_weights

    with apart(), no_init_weights(), torch.inference_mode(False), torch.device(device):
        model = kind(config)
    for path in absent:
        outer, _, name = path.rpartition(".")
        setattr(model.get_submodule(outer), name, None)
    return model


def absent_from(net: nn.Module, usual: nn.Module) -> list[str]:
    """What an argument of the class left out of `net`, such as a pooler."""
    own = dict(net.named_modules())
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in usual.named_modules()
        for name, _ in module.named_children()
        if path in own and getattr(own[path], name, module) is None
    ]


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(held.shape) for name, held in model.state_dict().items() if torch.is_tensor(held)}
