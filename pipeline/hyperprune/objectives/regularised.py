"""Training with DARTS's aids: an auxiliary head, drop-path and cutout.

Cutout: DeVries and Taylor, 2017. Drop-path: Larsson, Maire and Shakhnarovich, ICLR 2017.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.config.training import RetrainConfig
from hyperprune.models.model import Model
from hyperprune.models.operations import DropPath, conv_norm
from hyperprune.models.supernets import Searchable
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.training import Train
from hyperprune.objectives.user_loss import with_own_loss
from hyperprune.protocols import Batch, Forward, Metrics, Objective, Step
from hyperprune.structure.copying import in_mode


def cutout(images: Tensor, share: float, fill: Tensor) -> Tensor:
    """Fill a square with `share` of each side, centred on a random pixel and clipped at the border."""
    inside = []
    for size in images.shape[2:]:
        side = round(share * size)
        start = torch.randint(size, (len(images), 1), device=images.device) - side // 2
        pixels = torch.arange(size, device=images.device)
        inside.append((pixels >= start) & (pixels < start + side))
    square = inside[0][:, None, :, None] & inside[1][:, None, None, :]
    return images + square * (fill - images)


def auxiliary_head(features: torch.Size, classes: int) -> nn.Module:
    pool = nn.AvgPool2d(5, 3) if features[2:] == (8, 8) else nn.AdaptiveAvgPool2d(2)
    layers = [nn.ReLU(), pool, *conv_norm(features[1], 128, 1), nn.ReLU()]
    layers += [nn.Conv2d(128, 768, 2, bias=False), nn.BatchNorm2d(768), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(768, classes))


@contextmanager
def _tapping(model: Model) -> Iterator[list[Tensor]]:
    """Collects the features that the auxiliary head reads."""
    net, outputs = model.net, list[Tensor]()
    assert isinstance(net, Searchable)
    with net.layers[net.tap].register_forward_hook(lambda _, __, output: outputs.append(output)):
        yield outputs


class _WithHead(nn.Module):
    """The head is trained and resumed with the model, and left behind when that is saved."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        with torch.no_grad(), in_mode(model, False), _tapping(model) as features:
            model(model.example())
        self.head = auxiliary_head(features[0].shape, len(model.card.classes)).to(features[0].device)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)


class Regularised(Train):
    """Cutout and the auxiliary head need a `Model`."""

    def __init__(self, model: Any, objective: Objective, config: RetrainConfig, steps: int) -> None:
        super().__init__(_WithHead(model) if config.auxiliary else model, objective, config, steps)
        self.aids = config
        self._paths = [module for module in model.modules() if isinstance(module, DropPath)]
        if config.auxiliary:
            self._of_head = with_own_loss(Classification(config.label_smoothing), config, lambda batch: batch)
        if config.cutout:
            grey = model.card.input_shape[0] == 1
            self._fill = model.mean.mean() if grey else model.mean  # zero, once it is normalised

    def step(self, step: Step) -> None:
        for path in self._paths:
            path.rate = self.aids.drop_path * step.progress
        super().step(step)

    def loss(self, batch: Batch, stand_in: Forward | None = None) -> Metrics:
        if self.aids.cutout:
            batch = batch._replace(inputs=cutout(batch.inputs, self.aids.cutout, self._fill))
        if not isinstance(self.module, _WithHead):
            return super().loss(batch, stand_in)
        with _tapping(self.module.model) as features:
            metrics = super().loss(batch, stand_in)
        extra = self._of_head.loss(self.module.head, batch._replace(inputs=features[0]))["loss"]
        return metrics | {"loss": metrics["loss"] + self.aids.auxiliary * extra, "auxiliary_loss": extra}
