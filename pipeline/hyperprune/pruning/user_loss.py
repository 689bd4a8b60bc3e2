"""The loss that a user gives to `prune`, with failures that say whose they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.models.classifier import logits_of
from hyperprune.protocols import Batch
from hyperprune.pruning.calibration import norms_of
from hyperprune.structure.calls import Call, tensors_in
from hyperprune.structure.recalibration import frozen


@dataclass(frozen=True)
class UserLoss:
    loss: Callable[[Any, Any], Tensor] | None
    batch_loss: Callable[[nn.Module, Any], Tensor] | None

    def __post_init__(self) -> None:
        if self.loss is not None and self.batch_loss is not None:
            raise InputError("Give `loss` or `batch_loss`, not both.")
        for name, given in vars(self).items():
            if given is not None and (not callable(given) or isinstance(given, type)):
                kind = "a class" if callable(given) else type(given).__name__
                raise InputError(f"{name}: expected a function that returns the loss, not {kind}.")

    @property
    def own_mode(self) -> bool:
        """A model may compute its own loss only in the mode that it was given in."""
        return self.batch_loss is not None

    @contextmanager
    def frozen(self, model: nn.Module, by_batch: bool) -> Iterator[None]:
        """BatchNorm normalises `by_batch`, or else by its running statistics. Neither changes those."""
        with frozen(model, by_batch, self.own_mode):
            for norm in () if by_batch else norms_of(model).values():
                norm.training = False
            yield

    def of(self, model: nn.Module, batch: Batch, failure: str) -> Tensor:
        try:
            if self.batch_loss is not None:
                value = self.batch_loss(model, batch.inputs)
            else:
                call, target = _parts(model, batch.inputs)
                value = (self.loss or _cross_entropy)(call.on(model), target)
        except HyperpruneError:
            raise
        except Exception as error:
            raise InputError(f"{failure} ({gist(error)}).") from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            name = "batch_loss" if self.own_mode else "loss"
            raise InputError(f"{name}: returns {found}. Return a tensor of one number, the batch's mean.")
        return value.reshape(())

    def checked(self, model: nn.Module, batch: Batch, failure: str) -> Tensor:
        """The loss, which must be finite."""
        if (value := self.of(model, batch, failure)).isfinite():
            return value
        if not all(x.isfinite().all() for x in tensors_in(batch.inputs)):
            raise InputError(
                "loader: a batch holds NaN or infinity, so its loss is not finite. Clean the data."
            )
        raise InputError(
            f"{failure}: it is not finite, though the batch and the weights are. "
            "Check the model's outputs for overflow, and the loss for a division by zero."
        )


def _parts(model: nn.Module, batch: Any) -> tuple[Call, Any]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError(f"loader: yields {type(batch).__name__}, not (input, target). Give `batch_loss`.")
    *inputs, target = batch
    return Call.of(model, inputs[0] if len(inputs) == 1 else inputs), target


def _cross_entropy(outputs: Any, target: Any) -> Tensor:
    try:
        return F.cross_entropy(logits_of(outputs), target)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"Cross-entropy does not fit these outputs and targets ({error}). Give `loss`."
        ) from None
