"""Optimisers and rate schedules for network weights."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from hyperprune.config.training import TrainConfig
from hyperprune.parts import Optimiser, Schedule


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


def for_weights(module: nn.Module, config: TrainConfig, steps: int) -> Optimiser:
    """The optimiser that a resolved `config` describes, for a run of `steps`."""
    assert config.lr is not None and config.batch_size is not None
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    core: torch.optim.Optimizer
    if config.optimizer == "sgd":
        nesterov = config.nesterov and config.momentum > 0
        core = torch.optim.SGD(groups, config.lr, config.momentum, nesterov=nesterov, foreach=True)
    else:
        core = torch.optim.AdamW(groups, config.lr, (config.momentum, 0.999), foreach=True)
    return Optimiser(core, schedule_for(config, steps), config.batch_size, config.accumulate, config.clip)


def moments_of(core: torch.optim.Optimizer) -> tuple[str, ...]:
    """The names of the state that `for_weights`' optimisers keep for each weight. All start at zero."""
    if isinstance(core, torch.optim.AdamW):
        return "exp_avg", "exp_avg_sq"
    return ("momentum_buffer",) if core.defaults["momentum"] else ()


def typical_size(module: nn.Module) -> float:
    """The median, over the kernels and matrices, of their root mean square, to two digits."""
    sizes = [float(p.detach().float().square().mean().sqrt()) for p in module.parameters() if p.ndim > 1]
    return float(f"{statistics.median(sizes or [0]):.2g}")
