"""The tasks that learn gates: on a frozen network, or while its weights are trained."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.accelerators import for_float64
from hyperprune.config.search import CotrainConfig, LearntConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import drops
from hyperprune.protocols import Batch, Metrics, Optimiser, Step, Task
from hyperprune.search.gates import (
    DEVICE_GENERATORS,
    GENERATORS,
    OPEN,
    THRESHOLD,
    harden,
    open_chance,
    resource_loss,
    soft_gates,
)
from hyperprune.search.preview import Preview
from hyperprune.search.repair import Ranking, Target
from hyperprune.structure import ChannelSpace
from hyperprune.structure.gating import Gated
from hyperprune.structure.recalibration import frozen

Loss = Callable[[Gated, Batch], Metrics]  # of the network under some gates, on a batch
_PACE = 400  # the steps that the generators' rates suit; a shorter search has more rate, and less momentum
_DUE = 0.1, 0.5  # shares of the steps between which the cost should fall to the budget
_OPENING, _SINKING = 0.2, 6.0  # for this share of the steps, the mean logit should fall at this pace
_LEAST, _MOST, _URGENCY = 0.1, 1e3, 24.0  # the range of the pressure, and the pace of its logarithm
_DRAWS = 256


class Gates(nn.Module):
    """The generator of the shared structure, and that of the devices if they have `targets`."""

    pressure: Tensor  # a factor on the shared resource loss
    taken: Tensor  # steps
    fewest: Tensor  # units, for each group
    shares: Tensor  # of the cost, for each unit

    def __init__(
        self,
        space: ChannelSpace,
        kind: str,
        config: LearntConfig,
        target: Target,
        targets: Sequence[Target] = (),
    ) -> None:
        super().__init__()
        self.space, self.config, self.target, self.targets = space, config, target, targets
        self.units = [group.units for group in space.groups]
        self._channels = sum(group.units for group in space.groups if not group.branch)  # they come first
        self.shared = GENERATORS[kind](self.units)
        self.devices = DEVICE_GENERATORS[kind](self.units, len(targets)) if targets else None
        self.register_buffer("pressure", torch.tensor(_LEAST))
        self.register_buffer("taken", torch.zeros(()))
        fewest = torch.tensor([float(not group.branch) for group in space.groups])
        self.register_buffer("fewest", fewest, persistent=False)
        self.register_buffer("shares", self._shares(), persistent=False)
        self.to(next(space.model.parameters()).device)

    @torch.enable_grad()
    def _shares(self) -> Tensor:
        gates = torch.ones(sum(self.units), requires_grad=True)
        (prices,) = torch.autograd.grad(self._cost(gates, self.target), gates, materialize_grads=True)
        return prices / prices.sum().clamp_min(1e-30)

    def optimiser(self, batch_size: int, drop_at: float) -> Optimiser:
        groups: list[dict[str, Any]] = [{"params": self.shared.parameters()}]
        if self.devices is not None:
            groups.append({"params": self.devices.parameters(), "steady": True})
        haste = 1 if self.config.lr else max(1, _PACE / self.config.steps)
        rate, betas = haste * (self.config.lr or self.shared.RATE), (0.9**haste, 0.999**haste)
        core = torch.optim.AdamW(groups, rate, betas, weight_decay=self.shared.DECAY, foreach=True)
        return Optimiser(core, drops([drop_at]), batch_size)

    def forward(self, clients: Sequence[int]) -> Tensor:
        """Logits: the shared ones, then a row for each of `clients` if devices have their own."""
        shared = self.shared()[None]
        return shared if self.devices is None else torch.cat([shared, self.devices(clients)])

    def soft(self, z: Tensor, noise: torch.Generator) -> Tensor:
        return soft_gates(z, self.config.temperature, noise)

    def priced(self, z: Tensor, noise: torch.Generator) -> Tensor:
        """Hard gates. A branch's is a mean of many, as the noise of one would drown the task's gradient."""
        channels, branches = z[: self._channels], z[self._channels :].expand(_DRAWS, -1)
        return torch.cat([harden(self.soft(channels, noise)), harden(self.soft(branches, noise)).mean(0)])

    @torch.no_grad()
    def press(self, z: Tensor) -> None:
        """Keep the price just high enough for the cost to fall in time, as in dual ascent.

        Under a price far above their worth, Adam would close all units at one pace, whatever the task says.
        """
        progress = self.taken.add_(1) / self.config.steps
        whole, cost = (self._cost(each, self.target) for each in (torch.ones_like(z), open_chance(z)))
        due = ((progress - _DUE[0]) / (_DUE[1] - _DUE[0])).clamp(0, 1)
        behind = (cost / whole).log() - due * (self.target.ceiling / whole).log()
        overshot = (self.target.ceiling / cost).log()
        rise = (10 * (torch.maximum(behind, overshot) - 0.02)).clamp(-0.5, 1)
        # The cost moves only once gates near their threshold, so at first the logits tell more.
        stalled = (z @ self.shares > OPEN - _SINKING * progress) & (overshot < -0.02) & (behind > -0.05)
        early = torch.where(stalled, 2, rise.clamp_min(0))
        rise = torch.where(progress < _OPENING, early, rise) * _URGENCY / self.config.steps
        self.pressure.mul_(rise.exp()).clamp_(_LEAST, _MOST)

    def _cost(self, gates: Tensor, target: Target) -> Tensor:
        counts = torch.stack([each.sum() for each in gates.split(self.units)])
        cost = target.price(for_float64(counts + (counts.clamp_min(self.fewest) - counts).detach()))
        return cost if cost.device == gates.device else cost.float().to(gates.device)

    def resource(self, hard: Tensor, target: Target, prefix: str = "") -> Metrics:
        cost = self._cost(hard, target)
        loss = resource_loss(cost, target.ceiling).float()
        return {f"{prefix}resource_loss": loss, f"{prefix}cost_ratio": cost / target.dense}

    def penalised(self, metrics: Metrics, resources: Metrics) -> Metrics:
        penalty = self.pressure * resources.get("resource_loss", 0) + resources.get("device_resource_loss", 0)
        total = metrics["loss"] + self.config.resource_weight * penalty
        weight = self.config.resource_weight * self.pressure
        return metrics | resources | {"loss": total, "task_loss": metrics["loss"], "resource_weight": weight}

    def ranked(self, z: Tensor) -> Ranking:
        return Ranking(list(z.split(self.units)), THRESHOLD)

    @torch.no_grad()
    def ranking(self) -> Ranking:
        shared, *devices = map(self.ranked, self(range(len(self.targets))))
        state = None if self.devices is None else self.devices.state_dict()
        devices = [replace(each, generator=state) for each in devices]
        return Ranking(shared.scores, THRESHOLD, devices, self.shared.state_dict())


class LearnGates(Task):
    """Trains the generators. The caller freezes the network."""

    def __init__(self, gates: Gates, loss: Loss, batch_size: int, drop_at: float) -> None:
        self.module = self.gates = gates
        self.loss = loss
        self.optimisers = {"search": gates.optimiser(batch_size, drop_at)}

    @property
    def network(self) -> nn.Module:
        return self.gates.space.model

    def after_sync(self, step: Step, repeat: int = 0) -> None:
        logits = self.gates(step.clients)
        z = logits.detach().requires_grad_()
        self.gates.press(z[0])
        step.input_gradient(
            "search", lambda batch: self._loss(batch, z, step, f"gates {step.index} {repeat}"), z
        )
        step.descend("search", logits, z)

    def _loss(self, batch: Batch, z: Tensor, step: Step, purpose: str) -> Metrics:
        gates, noise = self.gates, step.generator(purpose)
        with torch.autocast(noise.device.type, enabled=False):
            soft, hard = gates.soft(z[0], noise), gates.priced(z[0], noise)
            resources = gates.resource(hard, gates.target)
            if gates.devices is not None and step.client is not None:
                # A device has no say on closed channels, and its budget no pull on the shared ones.
                own = z[1 + step.clients.index(step.client)]
                soft = soft * torch.where(soft < 0.5, 1.0, gates.soft(own, noise))
                held = hard.detach() * harden(gates.soft(own, noise))
                resources |= gates.resource(held, gates.targets[step.client], "device_")
        return gates.penalised(self.loss(gates.space.gated(soft.split(gates.units)), batch), resources)


class Cotrain(Task):
    """Weight steps under hard gates, with blocks of generator steps between them.

    It is validated by a `preview` of the cut, if it has one.
    """

    def __init__(
        self,
        learning: LearnGates,
        weights: Optimiser,
        loss: Loss,
        config: CotrainConfig,
        step_range: StepRange,
        local_steps: int = 1,
        preview: Preview | None = None,
    ) -> None:
        self.learning, self.gates, self.loss, self.preview = learning, learning.gates, loss, preview
        if preview:
            self.objective = preview.cutting.objective
        self.module = nn.ModuleList([self.network.train(), self.gates])
        self.optimisers = {"train": weights, **learning.optimisers}
        length = step_range.total - step_range.first
        self.hold = step_range.period if config.alternate else 1  # weight steps under one draw
        even = max(1, length // config.steps // local_steps) * local_steps
        self.interval = self.hold if config.alternate else config.hyper_interval or even
        self.repeats = config.hyper_steps or math.ceil(config.steps / max(1, length // self.interval))
        self._logits: Tensor | None = None  # they stand still between two blocks

    @property
    def network(self) -> nn.Module:
        return self.gates.space.model

    def assess(self) -> dict[str, float] | None:
        return self.preview.scores(self.gates.ranking()) if self.preview else None

    def step(self, step: Step) -> None:
        network = self.gates.space.gated(self._draw(step))
        step.update("train", lambda batch: self.loss(network, batch))

    @torch.no_grad()
    def _draw(self, step: Step) -> list[Tensor]:
        """Hard gates with the best unit of each group of channels open."""
        gates, noise = self.gates, step.generator(f"draw {step.index // self.hold}")
        if self._logits is None:
            self._logits = gates(range(len(gates.targets)))
        soft = gates.soft(self._logits[0], noise)
        if gates.devices is not None and step.client is not None:
            soft = torch.minimum(soft, gates.soft(self._logits[1 + step.client], noise))
        pairs = zip(gates.space.groups, soft.split(gates.units), strict=True)
        return [((each >= 0.5) | ((each == each.max()) & (not g.branch))).float() for g, each in pairs]

    def after_sync(self, step: Step) -> None:
        if (step.index + 1) % self.interval == 0:
            self._logits = None
            step.share_statistics()
            with frozen(self.network, batch_statistics=False):
                for repeat in range(self.repeats):
                    self.learning.after_sync(step, repeat)
