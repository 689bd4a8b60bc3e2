"""Trying the user's parts on one batch, so that a fault in one is named before the first epoch."""

import io
import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.config.data import IGNORED
from hyperprune.config.paths import label_of
from hyperprune.config.search import ScoredConfig
from hyperprune.config.training import PretrainConfig, RetrainConfig
from hyperprune.data import DataInfo
from hyperprune.data.batchwise import KEY, OwnChange, changed, changes_for
from hyperprune.engine.optimisers import for_weights
from hyperprune.errors import InputError, gist
from hyperprune.objectives.user_loss import OwnLoss
from hyperprune.plan.parts import Part
from hyperprune.protocols import Batch, Objective
from hyperprune.search.own import own_scores, subject_of
from hyperprune.structure import ChannelSpace
from hyperprune.structure.calls import tensors_in
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
_DIFFERS = "so a run that is resumed will not repeat the bits of one that was never stopped"
_DRAWS = 8  # since an augmentation may act only now and then
_OUTWEIGHS = 10  # times the gradient of a labelled pixel


@dataclass
class Tryout:
    model: nn.Module  # whose `net` is pruned
    objective: Objective
    with_targets: Callable[[Batch], Batch]
    batch: Batch
    info: DataInfo
    augment: Sequence[str]
    space: Callable[[], ChannelSpace]

    def run(self, parts: Mapping[str, str]) -> None:
        """`parts` are by the keys of their settings."""
        trials = {"optimizer": self._optimiser, "loss": self._loss, "methods": self._method}
        for batch in self._augmented:
            self._learnable(batch)
        if self.augment:
            log.info(
                "Batches that train weights also get %s (%s).", ", ".join(map(label_of, self.augment)), KEY
            )
        for key, name in parts.items():
            if trial := trials.get(key.partition(".")[2].partition("[")[0]):
                trial(Part(key, name))

    @cached_property
    def _augmented(self) -> list[Batch]:
        changes = changes_for(self.augment, len(self.info.classes), task=self.info.task)
        for change in (each for each in changes if isinstance(each, OwnChange)):
            try_change(change, self.batch)
        return [changed(changes, deepcopy(self.batch), seed) for seed in range(2 * bool(changes))]

    def _learnable(self, batch: Batch) -> None:
        model = duplicate(self.model).eval()
        try:
            with torch.no_grad():
                self.objective.loss(model, batch)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{KEY}: the loss does not take the labels that it returns ({gist(error)}). "
                "Return labels like those that it gets, or for classes rows of probabilities."
            ) from None

    def _optimiser(self, part: Part) -> None:
        kind = RetrainConfig if part.key.startswith("retrain") else PretrainConfig
        model = duplicate(self.model).eval()
        self.objective.loss(model, self.batch)["loss"].backward()
        try_optimiser(model, kind(optimizer=part.name))

    def _loss(self, part: Part) -> None:
        own = OwnLoss(self.objective, part, self.with_targets)
        if self.info.has_unlabelled_pixels:
            _try_unlabelled(own, self.model, self.batch)
        _try_loss(own, self.model, self.batch)
        try:
            for batch in self._augmented:
                _try_loss(own, self.model, batch)
        except InputError as error:
            raise InputError(
                f"{error}\nThat is with {KEY}, whose mixing gives a row of floats as each example's target."
            ) from None
        if isinstance(part.instance, nn.Module) and any(p.requires_grad for p in part.instance.parameters()):
            log.warning("%s", part.says("has parameters of its own, and they are not trained"))

    def _method(self, part: Part) -> None:
        space, model = self.space(), duplicate(self.model, share_weights=True)
        model.net, batches = space.model, [self.batch] * ScoredConfig().score_batches
        own_scores(part, space, subject_of(model, self.objective, lambda: batches))


def _try_loss(own: OwnLoss, model: nn.Module, batch: Batch) -> None:
    model = duplicate(model).train()  # with its running statistics, a new network may overflow
    if not (loss := own.loss(model, batch)["loss"]).isfinite():
        raise own.part.fault("returns NaN or infinity. Look for a division by zero, or a logarithm of it.")
    if not loss.requires_grad:
        raise own.part.fault("has no gradient. Compute it from the outputs, without detach, item or argmax.")
    with own.part.running():
        loss.backward()
    # Without labels the outputs are the targets, where a distance may have no derivative.
    if batch.labels is not None and not _finite([each.grad for each in model.parameters()]):
        raise own.part.fault("has a gradient of NaN or infinity. Look for a root or a power of zero.")


def _try_unlabelled(own: OwnLoss, model: nn.Module, batch: Batch) -> None:
    """Stop if the loss fails on unlabelled pixels, or takes their mark for a number to predict."""
    masks = batch.labels.masked_fill(batch.labels == IGNORED, 0)
    _try_loss(own, model, batch._replace(labels=masks))
    masks[..., ::2] = IGNORED
    fix = (
        f"In masks, {IGNORED} marks unlabelled pixels, such as those that `crop` brings in from outside. "
        f"Leave them out, as ignore_index={IGNORED} does."
    )
    logits = duplicate(model).train()(batch.inputs).detach().requires_grad_()
    try:
        own.loss(lambda _: logits, batch._replace(labels=masks))["loss"].backward()
    except InputError as error:
        raise InputError(f"{error}\n{fix}") from None
    pull = torch.zeros_like(logits) if logits.grad is None else logits.grad.abs()
    if not pull[..., ::2].mean() <= _OUTWEIGHS * pull[..., 1::2].mean():
        raise own.part.fault(f"learns from the value {IGNORED} as if it were a label. {fix}")


def try_change(change: OwnChange, batch: Batch) -> None:
    results = [changed([change], deepcopy(batch), seed) for seed in (*range(_DRAWS), *range(_DRAWS))]
    if _finite(batch) and not _finite(results):
        raise change.part.fault("returns NaN or infinity. Return finite values.")
    change.check_layer(batch)
    if not _equal(results[:_DRAWS], results[_DRAWS:]):
        log.warning(
            "%s, %s. Draw from the global generator of torch, NumPy or Python.",
            *(change.part.says("has state or a generator of its own"), _DIFFERS),
        )


def try_optimiser(model: nn.Module, config: PretrainConfig | RetrainConfig) -> None:
    """Steps on `model`, which has gradients. The last is taken again from the saved state."""
    part, config = (
        Part(f"{config.section}.optimizer", config.optimizer or ""),
        replace(config, batch_size=2, epochs=1),
    )
    gradients = [None if each.grad is None else each.grad.nan_to_num(0, 0, 0) for each in model.parameters()]

    def step(module: nn.Module, optimiser: Any, index: int) -> None:
        for weight, gradient in zip(module.parameters(), gradients, strict=True):
            weight.grad = None if gradient is None else gradient * (index + 1)
        with optimiser.stepping((index,)):
            optimiser.core.step()
            optimiser.core.zero_grad()

    first, file = for_weights(model, config, 1), io.BytesIO()
    for index in range(2):
        step(model, first, index)
    if not _finite(list(model.parameters())):
        raise part.fault("makes the weights NaN or infinite in two steps. Check its update and its rate.")
    second = for_weights(twin := duplicate(model), config, 1)
    with part.running():
        torch.save(first.core.state_dict(), file)
        try:
            second.core.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        except pickle.UnpicklingError:
            raise part.fault(
                "has state that cannot be resumed. Keep only tensors, numbers and text in it."
            ) from None
    step(model, first, 2)
    step(twin, second, 2)
    if not _equal(list(model.parameters()), list(twin.parameters())):
        log.warning("%s, %s. Keep it in self.state.", part.says("has state outside its state_dict"), _DIFFERS)


def _finite(values: Any) -> bool:
    return all(each.isfinite().all() for each in tensors_in(values))


def _equal(ours: Any, theirs: Any) -> bool:
    pairs: list[tuple[Tensor, Tensor]] = list(zip(tensors_in(ours), tensors_in(theirs), strict=True))
    return all(torch.equal(*pair) for pair in pairs)
