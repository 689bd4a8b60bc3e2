"""Optimisers and rate schedules for network weights."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hyperprune.config.training import TrainConfig
from hyperprune.engine.own_optimiser import Kinds, Made, own_optimiser
from hyperprune.protocols import Optimiser, Schedule


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def drops(milestones: Sequence[float]) -> Schedule:
    return lambda progress: 0.1 ** sum(progress >= milestone for milestone in milestones)


def schedule_for(config: TrainConfig, steps: int) -> Schedule:
    """Linear warm-up from the first step's share of the rate, then a cosine or tenfold drops."""
    warm = min(1.0, (config.warmup_epochs or 0) / config.epochs)
    stepped, floor = drops(config.milestones), config.final_lr / (config.lr or 1)

    def factor(progress: float) -> float:
        if progress < warm:
            return min(1.0, (progress + 1 / steps) / warm)
        if config.schedule == "step":
            return stepped(progress)
        return floor + (1 - floor) * cosine((progress - warm) / (1 - warm))

    return factor


class Lars(torch.optim.Optimizer):
    """SGD in which each kernel or matrix moves in proportion to its norm: You, Gitman and Ginsburg, 2017."""

    TRUST = 0.001

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                move, state = weight.grad, self.state[weight]
                if weight.ndim > 1:
                    move = move.add(weight, alpha=group["weight_decay"])
                    size, length = weight.norm(), move.norm()
                    move *= torch.where((size > 0) & (length > 0), self.TRUST * size / length, 1)
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                weight.sub_(state["momentum_buffer"].mul_(group["momentum"]).add_(move), alpha=group["lr"])


def _sgd(groups: list[dict[str, Any]], lr: float, config: TrainConfig) -> torch.optim.Optimizer:
    nesterov = config.nesterov and config.momentum > 0
    return torch.optim.SGD(groups, lr, config.momentum, nesterov=nesterov, foreach=True)


_CORES: dict[str | None, Callable[[list[dict[str, Any]], float, TrainConfig], torch.optim.Optimizer]] = {
    "sgd": _sgd,
    "lars": lambda groups, lr, config: Lars(groups, lr, config.momentum),
    "adamw": lambda groups, lr, config: torch.optim.AdamW(groups, lr, (config.momentum, 0.999), foreach=True),
}


def _built_in(module: nn.Module, kinds: Kinds, config: TrainConfig) -> Made:
    assert config.lr is not None and config.weight_decay is not None
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": rate * config.lr, "weight_decay": decay * config.weight_decay}
        for (rate, decay), parameters in kinds.items()
        if parameters
    ]
    return Made(_CORES[config.optimizer](groups, config.lr, config), config.lr)


MAKERS = dict.fromkeys(_CORES, _built_in)  # any other name is that of the user's own


def for_weights(module: nn.Module, config: TrainConfig, steps: int) -> Optimiser:
    """The optimiser that a resolved `config` describes, for a run of `steps`."""
    assert config.batch_size is not None
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    # A video network gives each weight a factor on the rate and on the decay.
    own: Any = next((each for each in module.modules() if hasattr(each, "rate_factors")), None)
    factors = own.rate_factors() if own is not None else {}
    kinds: Kinds = {(1, 1): []}
    for parameter in trained:
        rate, decay = factors.get(parameter, (1, parameter.ndim > 1))
        decay = decay or (config.decay_biases and config.optimizer != "lars")
        kinds.setdefault((rate, decay), []).append(parameter)
    core, lr, stepping = MAKERS.get(config.optimizer, own_optimiser)(module, kinds, config)
    schedule, passes = schedule_for(replace(config, lr=lr), steps), config.accumulate
    return Optimiser(
        core, schedule, config.batch_size, passes, config.clip, config.section, config.ema, stepping
    )


def moments_of(core: torch.optim.Optimizer) -> tuple[str, ...]:
    """The names of the state that `for_weights`' optimisers keep for each weight. All start at zero."""
    if isinstance(core, torch.optim.AdamW):
        return "exp_avg", "exp_avg_sq"
    return ("momentum_buffer",) if core.defaults["momentum"] else ()


def typical_size(module: nn.Module, largest: int | None = None) -> float:
    """The median root mean square of the kernels and matrices, or of the `largest`, to two digits."""
    weights = sorted((p for p in module.parameters() if p.ndim > 1), key=torch.numel, reverse=True)[:largest]
    sizes = [float(p.detach().float().square().mean().sqrt()) for p in weights]
    return float(f"{statistics.median(sizes or [0]):.2g}")
