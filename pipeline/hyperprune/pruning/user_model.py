"""A user's model and loss in the form that the recipe takes: a module of a batch's inputs, and objectives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from hyperprune.errors import InputError
from hyperprune.models.model import logits_of
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.user_loss import UserLoss, cross_entropy
from hyperprune.protocols import Batch, Objective
from hyperprune.structure.calls import Call
from hyperprune.structure.copying import in_mode
from hyperprune.structure.recalibration import frozen

UNLABELLED: Any = object()  # in place of the labels; a user's own loss may be given None


@dataclass(frozen=True)
class Losses:
    """The arguments `loss` and `batch_loss`, which decide how a batch is read."""

    loss: Callable[[Any, Any], Tensor] | None
    batch_loss: Callable[[nn.Module, Any], Tensor] | None

    def __post_init__(self) -> None:
        if self.loss is not None and self.batch_loss is not None:
            raise InputError("Give `loss` or `batch_loss`, not both.")
        for name, given in vars(self).items():
            if given is not None and (not callable(given) or isinstance(given, type)):
                kind = "a class" if callable(given) else type(given).__name__
                raise InputError(f"{name}: expected a function that returns the loss, not {kind}.")

    def read(self, model: nn.Module, batch: Any) -> Batch:
        """Its inputs are the model's arguments, or for `batch_loss` the whole batch."""
        if self.batch_loss is not None:
            return Batch.of(batch)
        items = list(batch) if isinstance(batch, tuple | list) and batch else [batch]
        *inputs, target = items if len(items) > 1 else [*items, UNLABELLED]
        call = Call.of(model, inputs[0] if len(inputs) == 1 else inputs)
        return Batch.of((call.args, call.kwargs), target)

    def objective(self, model: "UserModel", samples: Sequence[Batch]) -> Objective | None:
        """None for batches without labels."""
        if (batch_loss := self.batch_loss) is not None:
            return UserLoss("batch_loss", lambda model, batch: batch_loss(model.net, batch.inputs))
        if samples[0].labels is UNLABELLED:
            return None
        if self.loss is None and all(_is_classified(model, batch) for batch in samples):
            return Classification()
        loss = cross_entropy if self.loss is None else self.loss
        return UserLoss("loss", lambda forward, batch: loss(forward(batch.inputs), batch.labels))


def as_pair(batch: Batch, losses: Losses) -> Batch:
    """What an augmentation changes: the model's first argument, and the target."""
    first = None if losses.batch_loss else next(iter(batch.inputs[0]), None)
    if not (isinstance(first, Tensor) and first.is_floating_point()):
        raise InputError(
            "augment: needs batches of (inputs, ..., target) with float inputs. Augment others in the loader."
        )
    return Batch(first, None if batch.labels is UNLABELLED else batch.labels, batch.total)


@torch.no_grad()
def _is_classified(model: "UserModel", batch: Batch) -> bool:
    """Whether each example has one row of finite logits, and one of their classes for its label."""
    with in_mode(model, False):
        logits, labels = model(batch.inputs), batch.labels
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor) and labels.dtype == torch.long):
        return False
    fitting = logits.ndim == 2 and logits.shape[1] > 1 and labels.shape == logits.shape[:1] == (batch.size,)
    return fitting and bool(logits.isfinite().all() and 0 <= labels.min() <= labels.max() < logits.shape[1])


class UserModel(nn.Module):
    """Around `net`, a copy of the user's. It decides what each mode means for that."""

    def __init__(self, net: nn.Module, losses: Losses, by_batch: bool) -> None:
        """With `by_batch`, statistics over one batch can stand for those of the data."""
        super().__init__()
        self.net, self.by_batch = net, by_batch
        self.own_mode = losses.batch_loss is not None  # a model may compute its loss in one mode only
        self._trained: Sequence[str] = ["net"]  # the modules that learn
        self._logits = losses.loss is None
        self._modes = {path: module.training for path, module in net.named_modules()}
        self._fixed = {name for name, each in net.named_parameters() if not each.requires_grad}

    def forward(self, inputs: Any) -> Any:
        outputs = Call(*inputs).on(self.net)
        return logits_of(outputs) if self._logits else outputs

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.net.train(False)
        for path in self._trained if mode else ():
            self.get_submodule(path).train()
        if self.own_mode:
            self._restore_modes()
        for module in self.net.modules():
            if isinstance(module, _BatchNorm | _DropoutNd):
                module.training &= mode and (self.by_batch or isinstance(module, _DropoutNd))
        return self

    def _restore_modes(self) -> None:
        for path, module in self.net.named_modules():
            module.training = self._modes.get(path, module.training)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Without gradients. BatchNorm's running statistics stay as they are."""
        with in_mode(self, self.own_mode), frozen(self, self.by_batch, self.own_mode):
            yield

    def learning(self, parts: Sequence[str], alone: bool) -> Self:
        """Let the pruned `parts` learn, even one that the user froze as a whole. If `alone`, nothing else."""
        learnt = set() if alone else {each for each in self.parameters() if each.requires_grad}
        for path in parts:
            own = [each for each in self.get_submodule(path).parameters() if each.is_floating_point()]
            learnt.update([each for each in own if each.requires_grad] or own)
        for each in self.parameters():
            each.requires_grad_(each in learnt)
        self._trained = parts if alone else self._trained
        return self

    def as_given(self) -> nn.Module:
        """`net`, with the modes and the frozen weights that it came with."""
        self.net.train()  # layers that cache tensors for inference drop them
        self._restore_modes()
        for name, each in self.net.named_parameters():
            each.requires_grad_(name not in self._fixed)
        return self.net
