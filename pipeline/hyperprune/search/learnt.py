"""The tasks that learn gates: on a frozen network, or while its weights are trained."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.config.search import CotrainConfig, LearntConfig
from hyperprune.engine.loop import Course
from hyperprune.engine.optimisers import drops
from hyperprune.parts import Batch, Metrics, Optimiser, Step
from hyperprune.search.gates import GENERATORS, THRESHOLD, harden, resource_loss, soft_gates
from hyperprune.search.repair import Ranking, Target
from hyperprune.structure import ChannelSpace
from hyperprune.tasks.statistics import frozen

Loss = Callable[[Callable[..., Any], Batch], Metrics]  # of a stand-in for the network, on a batch


class LearnGates:
    """Trains a generator of gates. The caller freezes the network."""

    def __init__(
        self,
        space: ChannelSpace,
        target: Target,
        loss: Loss,
        generator: str,
        config: LearntConfig,
        batch_size: int,
        drop_at: float,
    ) -> None:
        self.space, self.target, self.loss, self.config = space, target, loss, config
        self.units = [group.units for group in space.groups]
        kind = GENERATORS[generator]
        self.module: nn.Module = kind(self.units).to(next(space.model.parameters()).device)
        core = torch.optim.AdamW(
            self.module.parameters(), config.lr or kind.RATE, weight_decay=kind.DECAY, foreach=True
        )
        self.optimisers = {"search": Optimiser(core, drops([drop_at]), batch_size)}

    def step(self, step: Step, repeat: int = 0) -> None:
        step.update("search", lambda batch: self._loss(batch, step.generator(f"gates {step.index} {repeat}")))

    def _loss(self, batch: Batch, noise: torch.Generator) -> Metrics:
        with torch.autocast(noise.device.type, enabled=False):
            z = self.module()
            soft = soft_gates(z, self.config.temperature, noise)
            hard = harden(soft_gates(z, self.config.temperature, noise))
            counts = torch.stack([gates.sum() for gates in hard.split(self.units)])
            cost = self.target.price(counts + (counts.clamp_min(1) - counts).detach())
            resource = resource_loss(cost, self.target.ceiling).float()
        metrics = self.loss(self.space.gated(soft.split(self.units)), batch)
        return metrics | {
            "loss": metrics["loss"] + self.config.resource_weight * resource,
            "task_loss": metrics["loss"],
            "resource_loss": resource,
            "cost_ratio": cost / self.target.dense,
        }

    @torch.no_grad()
    def draw(self, noise: torch.Generator) -> list[Tensor]:
        """Hard gates with each group's best unit open."""
        soft = soft_gates(self.module(), self.config.temperature, noise).split(self.units)
        return [((gates >= 0.5) | (gates == gates.max())).float() for gates in soft]

    @torch.no_grad()
    def ranking(self) -> Ranking:
        return Ranking(list(self.module().split(self.units)), THRESHOLD)

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        raise TypeError("Gates are not validated: export measures the network that they lead to.")


class Cotrain:
    """Weight steps under hard gates, with blocks of generator steps between them."""

    def __init__(
        self, gates: LearnGates, weights: Optimiser, loss: Loss, config: CotrainConfig, course: Course
    ) -> None:
        self.gates, self.loss, self.net = gates, loss, gates.space.model.train()
        self.module: nn.Module = nn.ModuleList([self.net, gates.module])
        self.optimisers = {"train": weights, **gates.optimisers}
        length = course.total - course.first
        self.hold = course.period if config.alternate else 1  # weight steps under one draw
        self.interval = (
            self.hold if config.alternate else config.hyper_interval or max(1, length // config.steps)
        )
        self.repeats = config.hyper_steps or math.ceil(config.steps / max(1, length // self.interval))

    def step(self, step: Step) -> None:
        network = self.gates.space.gated(self.gates.draw(step.generator(f"draw {step.index // self.hold}")))
        step.update("train", lambda batch: self.loss(network, batch))
        if (step.index + 1) % self.interval == 0:
            with frozen(self.net, batch_statistics=False):
                for repeat in range(self.repeats):
                    self.gates.step(step, repeat)

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        return self.gates.validate(batches)
