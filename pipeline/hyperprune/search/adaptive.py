"""Adaptive retraining: the shared network's weights and the devices' gates learn from one backward pass."""

from functools import partial

import torch
from torch import Tensor, nn

from hyperprune.errors import HyperpruneError
from hyperprune.models.model import Model
from hyperprune.objectives.training import Train
from hyperprune.protocols import Batch, Metrics, Step, Task
from hyperprune.search.gates import harden
from hyperprune.search.learnt import Gates
from hyperprune.search.repair import choose
from hyperprune.structure import ChannelSpace, Structure

SHARE = 0.8  # of the steps; then the devices' structures are fixed


class Adapt(Task):
    """`gates` are the search's, on the dense space. `inner` is the space of what `shared` left of that."""

    def __init__(self, weights: Train, gates: Gates, shared: Structure, inner: ChannelSpace) -> None:
        assert gates.devices is not None and isinstance(weights.module, Model)
        self.weights, self.model, self.gates, self.shared, self.inner = (
            weights,
            weights.module,
            gates,
            shared,
            inner,
        )
        self.generator: nn.Module = gates.devices
        self.module = nn.ModuleList([self.model, self.generator])
        self.optimisers = {**weights.optimisers, "search": gates.optimiser(0, drop_at=1)}
        masks = gates.space.gates(shared)
        self._mask = torch.cat(masks)
        self._kept = {g.name: (i, masks[i].nonzero()[:, 0]) for i, g in enumerate(gates.space.groups)}
        for group in inner.groups:
            if len(shared.kept.get(group.name, ())) != group.units:
                raise HyperpruneError(
                    f"the channels of {group.name} are grouped differently once the network is cut, so their "
                    "gates cannot go on learning. Set federated.retrain=device."
                )
        self._round: tuple[Tensor, Tensor] | None = None

    @property
    def network(self) -> nn.Module:
        return self.model

    def _logits(self, step: Step) -> tuple[Tensor, Tensor]:
        """This round's logits, and the leaf that stands in for them."""
        if self._round is None:
            logits = self.generator(step.clients)
            self._round = logits, logits.detach().requires_grad_()
        return self._round

    def step(self, step: Step) -> None:
        _, z = self._logits(step)
        step.update("train", partial(self._loss, step, z), also=z)

    def _loss(self, step: Step, z: Tensor, batch: Batch) -> Metrics:
        assert step.client is not None
        gates, noise = self.gates, step.generator(f"gates {step.index}")
        with torch.autocast(noise.device.type, enabled=False):
            own = z[step.clients.index(step.client)]
            soft = gates.soft(own, noise).split(gates.units)
            held = self._mask * harden(gates.soft(own, noise))
            resources = gates.resource(held, gates.targets[step.client], "device_")
        places = (self._kept[group.name] for group in self.inner.groups)
        network = self.inner.gated([soft[group][units] for group, units in places])
        return gates.penalised(self.weights.loss(batch, partial(self.model.through, network)), resources)

    def after_sync(self, step: Step) -> None:
        step.descend("search", *self._logits(step))
        self._round = None

    @torch.no_grad()
    def structures(self) -> list[Structure]:
        """Each device's structure, repaired to its budget."""
        gates = self.gates
        rankings = map(gates.ranked, self.generator(range(len(gates.targets))))
        pairs = zip(rankings, gates.targets, strict=True)
        return [choose(gates.space.groups, ranking, target, self.shared) for ranking, target in pairs]
