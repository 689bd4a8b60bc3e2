"""A user's own loss as an objective, and failures of their code that say whose they are."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.accelerators import double, seeded
from hyperprune.config.training import TrainConfig
from hyperprune.engine.scores import means
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.columns import ByColumn
from hyperprune.objectives.distillation import Wrapped
from hyperprune.plan.parts import Part, kind_of
from hyperprune.protocols import Batch, Forward, Metric, Metrics, Objective
from hyperprune.structure.calls import map_tensors, tensors_in
from hyperprune.structure.recording import fixed_randomness

log = logging.getLogger("hyperprune")
_LOSS = Metric("loss", "loss", higher_is_better=False)


@dataclass(frozen=True)
class UserLoss:
    name: str  # of the argument that gave it
    function: Callable[[Any, Batch], Any]  # of the forward pass and a batch
    metric: Metric = _LOSS

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        value = self.function(forward, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"{self.name}: returns {found}. Return a tensor of one number, the batch's mean."
            )
        return {"loss": value.reshape(())}

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        with fixed_randomness(list(tensors_in(batch))):  # a loss may draw noise, and all must get the same
            return {"loss": double(self.loss(forward, batch)["loss"]) * batch.size}

    def scores(self, statistics: Metrics) -> dict[str, float]:
        return means(statistics)


@dataclass(frozen=True)
class OwnLoss(Wrapped):
    """The user's `(outputs, targets)` is descended in place of the objective's loss, in float32."""

    part: Part
    with_targets: Callable[[Batch], Batch]

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        batch, function = self.with_targets(batch), self.part.instance
        outputs = forward(batch.inputs)
        with torch.no_grad():
            metrics = self.objective.loss(lambda _: outputs, batch)
        pair = self.objective.pair if isinstance(self.objective, ByColumn) else _in_float32
        given = pair(outputs, batch.labels)
        device = metrics["loss"].device
        # The engine has seeded torch for this step, and NumPy and Python follow that.
        with (
            self.part.running(),
            seeded(torch.initial_seed() // 2, device),
            torch.autocast(device.type, enabled=False),
        ):
            value = (function.to(device) if isinstance(function, nn.Module) else function)(*given)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise self.part.fault(
                f"returns {kind_of(value)}. Return a tensor of one number, the batch's mean."
            )
        return metrics | {"loss": value.reshape(())}


def _in_float32(outputs: Any, targets: Any) -> tuple[Any, Any]:
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, (outputs, targets))


def with_own_loss(
    objective: Objective, config: TrainConfig, with_targets: Callable[[Batch], Batch]
) -> Objective:
    if not config.loss:
        return objective
    part = Part(f"{config.section}.loss", config.loss)
    if config.label_smoothing:
        log.warning("%s", part.says(f"replaces the loss that {config.section}.label_smoothing would smooth"))
    if isinstance(objective, Classification) and objective.offsets:
        lost = "replaces the loss that balances the classes. Unless it weighs them, rare ones will be missed"
        log.warning("%s", part.says(lost))
    return OwnLoss(objective, part, with_targets)


def cross_entropy(logits: Any, target: Any) -> Tensor:
    try:
        loss = F.cross_entropy(logits, target)
        if logits.ndim < 2 or logits.shape[1] < 2:
            raise ValueError("it needs a logit for each of two classes or more")
        if target.is_floating_point() and (target.sum(1) - 1).abs().max() > 0.01:
            raise ValueError("targets that are not classes must add up to 1")
        return loss
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"Cross-entropy does not fit these outputs and targets ({error}). Give `loss`."
        ) from None


@contextmanager
def blamed(failure: str) -> Iterator[None]:
    try:
        yield
    except HyperpruneError:
        raise
    except Exception as error:
        raise InputError(f"{failure} ({gist(error)}).") from error


@dataclass(frozen=True)
class Checked(Wrapped):
    """Descends `descended`, which must be finite, and is scored as `objective` is."""

    descended: Objective
    failure: str
    advice: str = "Check the model's outputs for overflow, and the loss for a division by zero."

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        with blamed(self.failure):
            metrics = self.descended.loss(forward, batch)
        if metrics["loss"].isfinite():
            return metrics
        require_finite(batch)
        raise InputError(f"{self.failure}: it is not finite, though the batch is. {self.advice}")

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        with blamed(self.failure):
            return super().statistics(forward, batch)


def require_finite(batch: Batch) -> None:
    if not all(x.isfinite().all() for x in tensors_in(batch)):
        raise InputError("loader: a batch holds NaN or infinity, so its loss is not finite. Clean the data.")
