"""Contrastive pretraining at several widths, with SlimCLR's three measures.

After Zhao, Wang, Zhu and Yang, Slimmable Networks for Contrastive Self-supervised Learning, arXiv:2209.15525.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.config.slimmable import MeasuresConfig
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import for_weights
from hyperprune.models.widths import Widths
from hyperprune.objectives.classification import hits
from hyperprune.objectives.distillation import distillation
from hyperprune.objectives.similarities import Heads, SimClr
from hyperprune.objectives.together import measure_together
from hyperprune.objectives.widths import SlimmableTask, by_width
from hyperprune.protocols import Batch, Metrics, Step
from hyperprune.structure import trace
from hyperprune.structure.copying import duplicate, in_mode
from hyperprune.structure.cut import TensorCut
from hyperprune.structure.slimming import Slimmable, leading

_NEIGHBOURS, _VOTE_TEMPERATURE = 200, 0.1
_FIRST = "projector.0.weight"


def vote(features: Tensor, bank: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each class's score from the nearest of `bank`, weighted by their cosine."""
    cosines, nearest = (F.normalize(features) @ F.normalize(bank).T).topk(min(_NEIGHBOURS, len(bank)))
    return features.new_zeros(len(features), classes).scatter_add_(
        1, labels[nearest], (cosines / _VOTE_TEMPERATURE).exp()
    )


def _slim(heads: Heads, widths: Widths) -> Slimmable:
    """Hidden layers shrink with the width, and the first reads that width's features."""
    shape, cuts = heads.get_parameter(_FIRST).shape, []
    space = trace(heads, torch.randn(4, shape[1])) if len(widths) > 1 else None
    for number, width in enumerate(widths.widths[1:], 1):
        assert space is not None
        cut = space.cut(leading(space, width))
        first = TensorCut(shape, {**cut.tensors[_FIRST].kept, 1: tuple(widths.columns(number))})
        cuts.append(replace(cut, tensors={**cut.tensors, _FIRST: first}))
    return Slimmable(heads, cuts)


class Contrast(SlimmableTask):
    """`bank` gives the labelled, unaugmented images that the k-NN monitor votes among."""

    def __init__(
        self,
        widths: Widths,
        method: SimClr,
        train: TrainConfig,
        measures: MeasuresConfig,
        step_range: StepRange,
        bank: Callable[[], Iterable[Batch]],
    ) -> None:
        self.method, self.measures, self.bank = method, measures, bank
        heads = method.heads(len(widths.columns(0)))
        self.heads = _slim(heads, widths)
        self.module = nn.ModuleList([widths, self.heads, method])
        if method.keyed:  # all widths share the keys of the full one
            self.key_backbone, self.key_projector = (
                Widths(duplicate(widths.model)),
                duplicate(heads.projector),
            )
            self.module.append(nn.ModuleList([self.key_backbone, self.key_projector]).requires_grad_(False))
        self.module.to(widths.model.mean.device).train()
        self.optimisers = {"train": (own := for_weights(self.module, train, step_range.total))}
        self.joined = round(measures.slow_start * step_range.total)  # the first step of the narrow widths
        if measures.joined_lr and train.lr:
            schedule, factor, start = (
                own.schedule,
                measures.joined_lr / train.lr,
                self.joined / step_range.total,
            )
            own.schedule = lambda progress: schedule(progress) * (factor if progress >= start else 1)
        self.watch(widths, step_range)

    def _query(self, number: int, images: Tensor) -> Tensor:
        with self.heads.at(number) as heads:
            return F.normalize(heads(self.widths.features(number, images))[1].float())

    def _key(self, images: Tensor) -> Tensor:
        return F.normalize(self.key_projector(self.key_backbone.features(0, images)).float())

    def step(self, step: Step) -> None:
        self.index, keys = step.index, []
        if self.method.keyed:
            self._follow(self.method.momentum(step.progress))

        def loss(batch: Batch) -> Metrics:
            with torch.no_grad():
                keys.append(self.method.keys(self._key, batch, step))
            return self.loss(batch, keys[0], step)

        step.update("train", loss)
        self.method.after(keys[0], step)

    @torch.no_grad()
    def _follow(self, momentum: float) -> None:
        own: list[Tensor] = [*self.key_backbone.model.parameters(), *self.key_projector.parameters()]
        followed: list[Tensor] = [
            *self.widths.model.parameters(),
            *self.heads.sizes[0].get_submodule("projector").parameters(),
        ]
        torch._foreach_lerp_(own, followed, 1 - momentum)

    def loss(self, batch: Batch, keys: Tensor | None, step: Step) -> Metrics:
        method, alpha = self.method, self.measures.distill
        active: Sequence[float] = self.widths.widths if step.index >= self.joined else [1.0]
        rows = [method.rows(partial(self._query, n), keys, batch, step) for n in range(len(active))]
        each = [hits(own.similarities, own.targets) | {"loss": method.loss(own)} for own in rows]
        total = each[0]["loss"] * (sum(active) if self.measures.reweight else 1)
        for metrics, own in zip(each[1:], rows[1:], strict=True):
            soft = distillation(own.similarities, rows[0].similarities.detach(), method.soft_temperature)
            metrics["kl"] = method.soft_scale * soft
            total = total + (1 - alpha) * metrics["loss"] + alpha * metrics["kl"]
        return each[0] | by_width(self.widths.widths, each) | {"loss": total}

    def figures(self) -> dict[str, float]:
        momentum = self.method.momentum(self.index / self.step_range.total)
        return super().figures() | ({"key_momentum": momentum} if self.method.keyed else {})

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """The k-NN monitor, for the widths that are being trained. Of the voters, only features are kept."""
        widths, classes = self.widths, len(self.widths.model.card.classes)
        count = len(widths) if self.index >= self.joined else 1

        def features(images: Tensor) -> list[Tensor]:
            return [widths.features(number, images) for number in range(count)]

        def votes(images: Tensor) -> list[Tensor]:
            return [
                vote(own, bank, labels, classes) for own, bank in zip(features(images), known, strict=True)
            ]

        with in_mode(widths, False):
            rows = ([batch.labels, *features(batch.inputs)] for batch in self.bank())
            labels, *known = map(torch.cat, zip(*rows, strict=True))
            each = measure_together(self.objective, votes, count, batches)
        each = [{k: v for k, v in sums.items() if k not in ("loss", "top5")} for sums in each]
        return each[0] | by_width(widths.widths, each)
