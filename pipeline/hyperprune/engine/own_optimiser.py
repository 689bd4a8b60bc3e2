"""An optimiser that the user's function or class makes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperprune.accelerators import seeded
from hyperprune.config.training import TrainConfig
from hyperprune.files import seed_of
from hyperprune.plan.parts import Part, kind_of, parameters_of, takes_any_keyword

log = logging.getLogger("hyperprune")
_USUAL = {"lr": 1e-3, "weight_decay": 5e-4, "momentum": TrainConfig().momentum}
_ALIASES = {"learning_rate": "lr", "wd": "weight_decay"}
_MODULE = ("model", "module", "net", "network")
_SIGNATURE = "Its first parameter gets the weights, and it may name lr, weight_decay and momentum."
Kinds = dict[tuple[float, float], list[nn.Parameter]]  # by their factors on the rate and on the decay


class Made(NamedTuple):
    core: torch.optim.Optimizer
    lr: float  # its peak rate
    stepping: Callable[[object], AbstractContextManager[Any]] = nullcontext


def own_optimiser(module: nn.Module, kinds: Kinds, config: TrainConfig) -> Made:
    """It is given the settings that it names. One that the config leaves open keeps its own default."""
    part = Part(f"{config.section}.optimizer", config.optimizer or "")
    chosen = {
        name: value for name in _USUAL if (value := getattr(config, name)) != getattr(TrainConfig(), name)
    }
    parameters = parameters_of(part.function)
    named = {_ALIASES.get(each.name, each.name): each for each in parameters[1:]}
    for name, each in named.items():
        if name not in _USUAL and each.default is each.empty:
            raise part.fault(f"needs {name!r}, which it cannot be given. {_SIGNATURE}")
    if not parameters_of(part.function, variadic=True):
        raise part.fault(f"takes no arguments. {_SIGNATURE}")
    values = {
        name: chosen.get(name, usual)
        for name, usual in _USUAL.items()
        if name in named and (name in chosen or named[name].default in (named[name].empty, None))
    }
    if takes_any_keyword(part.function):
        offered = {"lr": _USUAL["lr"], "weight_decay": _USUAL["weight_decay"]} | chosen
        values |= {name: value for name, value in offered.items() if name not in named}
    for name in sorted(chosen.keys() - values.keys()):
        log.warning("%s", part.says(f"has no parameter {name}, so {config.section}.{name} is not used"))

    weights = [each for each in module.parameters() if each.requires_grad]
    first = module if parameters and parameters[0].name in _MODULE else list(weights)
    with part.running():
        core = part.function(first, **{named[k].name if k in named else k: v for k, v in values.items()})
    if not isinstance(core, torch.optim.Optimizer):
        raise part.fault(f"returns {kind_of(core)}. Return a torch.optim.Optimizer alone.")
    if not all(isinstance(group.get("lr"), int | float) for group in core.param_groups):
        raise part.fault(
            'has no number "lr" in its param_groups, so the schedule cannot set it. Give it one.'
        )
    if {each for group in core.param_groups for each in group["params"]} - set(module.parameters()):
        raise part.fault("optimises other tensors than the weights that it was given. Pass those on.")
    core.defaults.setdefault("lr", core.param_groups[0]["lr"])
    _regroup(core, kinds, spares="weight_decay" in values and len(core.param_groups) == 1)
    return Made(core, core.param_groups[0]["lr"], partial(_stepping, part, weights[0].device))


def _regroup(core: torch.optim.Optimizer, kinds: Kinds, spares: bool) -> None:
    """Apply the factors on the rate and, where the decay is the config's, those on that."""
    factors = {each: kind for kind, parameters in kinds.items() for each in parameters}
    groups: list[dict[str, Any]] = []
    for group in core.param_groups:
        decays, own = spares and group.get("weight_decay"), Kinds()
        for each in group["params"]:
            rate, decay = factors.get(each, (1, 1))
            own.setdefault((rate, decay if decays else 1), []).append(each)
        for (rate, decay), parameters in own.items():
            changed = {"params": parameters, "lr": rate * group["lr"]}
            groups.append(group | changed | ({"weight_decay": decay * decays} if decays else {}))
    if len(groups) > len(core.param_groups):
        core.param_groups[:] = groups


@contextmanager
def _stepping(part: Part, device: torch.device, keys: Any) -> Iterator[None]:
    """Any noise that it draws is the same on all processes, and after a resume."""
    with part.running(), seeded(seed_of(*keys), device):
        yield
