"""Contrastive methods: each turns two views into rows of similarities, and says which column is right.

SimCLR: Chen, Kornblith, Norouzi and Hinton, ICML 2020. MoCo v2: Chen, Fan, Girshick and He, 2020.
MoCo v3: Chen, Xie and He, ICCV 2021.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.config.slimmable import ContrastiveConfig
from hyperprune.protocols import Batch, Step

Encode = Callable[[Tensor], Tensor]  # images → unit vectors, in float32
_SUB_BATCHES, _LEAST_SUB_BATCH = 8, 16
_NEVER = -1e4  # a similarity that no softmax gives any weight, and that keeps its logarithm finite


class Rows(NamedTuple):
    similarities: Tensor  # cosines
    targets: Tensor


def _hidden(inputs: int, hidden: int, bias: bool) -> list[nn.Module]:
    return [nn.Linear(inputs, hidden, bias), nn.BatchNorm1d(hidden), nn.ReLU()]


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a @ b.T


def _views(batch: Batch) -> Tensor:
    """All first views, then all second ones."""
    return torch.cat(batch.inputs.unbind(1)).contiguous(memory_format=torch.channels_last)


class Heads(nn.Module):
    """Gives the projection, and the query that a predictor makes of it."""

    def __init__(self, projector: nn.Module, predictor: nn.Module | None = None) -> None:
        super().__init__()
        self.projector, self.predictor = projector, predictor or nn.Identity()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        projection = self.projector(features)
        return projection, self.predictor(projection)


class SimClr(nn.Module):
    """The base of the others, too."""

    keyed = False  # whether it has a key encoder
    scale = 1.0  # of the cross-entropy over all rows
    soft_scale = 1.0  # and of their distillation

    def __init__(self, config: ContrastiveConfig) -> None:
        super().__init__()
        assert config.hidden and config.output and config.temperature and config.distill_temperature
        self.config, self.hidden, self.output = config, config.hidden, config.output
        self.temperature, self.soft_temperature = config.temperature, config.distill_temperature

    def heads(self, features: int) -> Heads:
        last = [nn.Linear(self.hidden, self.output, bias=False), nn.BatchNorm1d(self.output)]
        return Heads(nn.Sequential(*_hidden(features, self.hidden, bias=True), *last))

    def momentum(self, progress: float) -> float:
        return self.config.momentum or 0.0

    def keys(self, encode: Encode, batch: Batch, step: Step) -> Tensor | None:
        """What all widths are compared with."""
        return None

    def rows(self, encode: Encode, keys: Tensor | None, batch: Batch, step: Step) -> Rows:
        z = encode(_views(batch))
        others, own = _gathered(z, batch, step)
        similarities = _cosines(z, others).scatter(1, own[:, None], _NEVER)
        return Rows(similarities, own.roll(len(batch.labels)))

    def after(self, keys: Tensor | None, step: Step) -> None:
        """Once the step's update is made."""

    def loss(self, rows: Rows) -> Tensor:
        return self.scale * F.cross_entropy(rows.similarities / self.temperature, rows.targets)


def _gathered(both: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
    """From this process's two views: those of the whole batch in the same layout, and where its own lie."""
    whole, own = step.gather(torch.stack(both.chunk(2), 1), batch)
    return torch.cat(whole.unbind(1)), torch.cat([own, own + batch.total])


class MocoV3(SimClr):
    keyed = True

    def __init__(self, config: ContrastiveConfig) -> None:
        super().__init__(config)
        # Both directions are rows of one matrix, whose mean is half of their sum.
        self.scale = 2 * 2 * self.temperature
        self.soft_scale = 2 / self.temperature**2
        self.soft_temperature *= self.temperature

    def heads(self, features: int) -> Heads:
        def mlp(inputs: int) -> list[nn.Module]:
            return [
                *_hidden(inputs, self.hidden, bias=False),
                nn.Linear(self.hidden, self.output, bias=False),
            ]

        projector = nn.Sequential(*mlp(features), nn.BatchNorm1d(self.output, affine=False))
        return Heads(projector, nn.Sequential(*mlp(self.output)))

    def momentum(self, progress: float) -> float:
        return 1 - (1 - super().momentum(progress)) * (1 + math.cos(math.pi * progress)) / 2

    def keys(self, encode: Encode, batch: Batch, step: Step) -> Tensor:
        return encode(_views(batch))

    def rows(self, encode: Encode, keys: Tensor | None, batch: Batch, step: Step) -> Rows:
        assert keys is not None
        whole, own = step.gather(torch.stack(keys.chunk(2), 1), batch)
        first, second = encode(_views(batch)).chunk(2)
        return Rows(torch.cat([_cosines(first, whole[:, 1]), _cosines(second, whole[:, 0])]), own.repeat(2))


class MocoV2(SimClr):
    """A query and its key are normalised in different batches, or the statistics would betray the pair."""

    keyed = True
    queue: Tensor

    def __init__(self, config: ContrastiveConfig) -> None:
        super().__init__(config)
        self.register_buffer("queue", F.normalize(torch.randn(config.queue or 1, self.output)))

    def heads(self, features: int) -> Heads:
        return Heads(
            nn.Sequential(nn.Linear(features, self.hidden), nn.ReLU(), nn.Linear(self.hidden, self.output))
        )

    @staticmethod
    def _in_parts(encode: Encode, images: Tensor, total: int) -> Tensor:
        parts = max(1, min(round(_SUB_BATCHES * len(images) / total), len(images) // _LEAST_SUB_BATCH))
        images = images.contiguous(memory_format=torch.channels_last)
        return torch.cat([encode(part) for part in images.tensor_split(parts)])

    def keys(self, encode: Encode, batch: Batch, step: Step) -> Tensor:
        """Of the whole batch."""
        images, own = step.gather(batch.inputs[:, 1], batch)
        order = torch.randperm(
            batch.total, generator=step.generator(f"shuffle {step.index}"), device=own.device
        )
        shuffled, _ = step.gather(self._in_parts(encode, images[order[own]], batch.total), batch)
        return shuffled[order.argsort()]

    def rows(self, encode: Encode, keys: Tensor | None, batch: Batch, step: Step) -> Rows:
        assert keys is not None
        queries = self._in_parts(encode, batch.inputs[:, 0], batch.total)
        positives = (queries * keys[step.places(batch)]).sum(1, keepdim=True)
        return Rows(torch.cat([positives, _cosines(queries, self.queue)], 1), torch.zeros_like(batch.labels))

    def after(self, keys: Tensor | None, step: Step) -> None:
        """The oldest are replaced. The step's number says where they are."""
        assert keys is not None
        places = (step.index * len(keys) + torch.arange(len(keys), device=keys.device)) % len(self.queue)
        self.queue[places[-len(self.queue) :]] = keys[-len(self.queue) :]


OBJECTIVES: dict[str, type[SimClr]] = {"simclr": SimClr, "mocov2": MocoV2, "mocov3": MocoV3}
