"""Regression in any units: the network answers in standard deviations, and its card turns them back."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.models.checkpoints import Weights
from hyperprune.models.heads import Axes, rows_for
from hyperprune.models.model import Card, Model, load_state
from hyperprune.structure.calls import map_tensors
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
Units = dict[str, list[float]]  # each output's "mean" and "std"
_SIZES, _DEVIATIONS = 10, 5  # a ratio of sizes, and a distance of means, beyond which units are others


def rescaled(weights: Mapping[str, Any], axes: Axes, factor: Tensor, shift: Tensor) -> dict[str, Any]:
    """`weights` with a linear head whose outputs are multiplied by `factor`, and then moved by `shift`."""
    result = dict(weights)
    for key in axes.keys() & result.keys():
        old = result[key]
        rows = old.cpu().double().movedim(axes[key][0], -1) * factor + (shift if old.ndim == 1 else 0)
        result[key] = rows.movedim(-1, axes[key][0]).to(old).contiguous()
    return result


@torch.no_grad()
def _follows(model: Model, axes: Axes, shifted: bool) -> bool:
    """Whether a trial shows that `rescaled` does to this network's outputs what it says.

    One that ends in a ReLU, or has no bias, does so unless it is `shifted`.
    """
    trial = Model(duplicate(model.net), model.card).eval()
    images, ones = trial.example(4), torch.ones(len(model.card.classes), dtype=torch.float64)
    before = trial(images).double()
    size = 4 * (float(before.abs().max()) or 1)
    near = partial(torch.allclose, rtol=0, atol=1e-4 * size)

    def moved(shift: float) -> Tensor:
        load_state(trial.net, rescaled(model.net.state_dict(), axes, 2 * ones, shift * ones))
        return trial(images).double() - 2 * before

    if shifted:
        return all(near(moved(shift), shift * ones) for shift in (-size, size))
    step = moved(101 * size) - moved(100 * size)  # a factor of the network's own would show in it
    return near(moved(0), 0 * ones) and any(near(step / 100, each / 100 * ones) for each in (0, size))


def with_units(
    model: Model, weights: Weights, axes: Callable[[], Axes], wanted: Units | None, earlier: Card | None
) -> tuple[Card, Weights]:
    """Its card, and its given `weights` to go with that. The head of an `earlier` folder keeps its units."""
    card = model.card
    if earlier and earlier.units and axes().keys() <= weights.keys():
        rows = rows_for(earlier.classes, card.classes) or range(len(card.classes))
        return replace(
            card, units={k: [own[row] for row in rows] for k, own in earlier.units.items()}
        ), weights
    if wanted:
        wanted, weights = _standardised(model, weights, axes(), wanted)
    return replace(card, units=wanted), weights


def in_other_units(
    earlier: Card | None, named: list[str] | None, targets: list[str], wanted: Units | None
) -> list[str]:
    """The `targets` that lie too far from an `earlier` folder's for its head to be trained to them."""
    if not (earlier and earlier.units and wanted and (rows := rows_for(named or [], targets))):
        return []

    def far(row: int, column: int, old: Units = earlier.units) -> bool:
        means, deviations = ((old[k][row], wanted[k][column]) for k in ("mean", "std"))
        small, large = sorted(map(math.hypot, means, deviations))
        return large > _SIZES * small or abs(means[0] - means[1]) > _DEVIATIONS * max(deviations)

    return [targets[column] for column, row in enumerate(rows) if far(row, column)]


def _standardised(model: Model, weights: Weights, axes: Axes, units: Units) -> tuple[Units | None, Weights]:
    """A given head answers in the labels' own units. It is rescaled, here and in the network, so that it
    still does, and trains at the usual rates. A network that ends in a function of its own is left as it is.
    """
    given = bool(weights) and axes.keys() <= weights.keys()
    if not axes:  # as with a head for each target
        return None if given else units, weights
    if not _follows(model, axes, shifted=True):
        if not _follows(model, axes, shifted=False):
            log.info("the network does not end in a linear layer, so it must itself reach the targets' range")
            return None, weights
        sizes = torch.tensor(units["mean"]).hypot(torch.tensor(units["std"]))
        units = {"mean": [0.0] * len(sizes), "std": sizes.tolist()}
    if given:
        mean, std = (torch.tensor(units[name], dtype=torch.float64) for name in ("mean", "std"))
        weights = rescaled(weights, axes, 1 / std, -mean / std)
        load_state(model.net, weights, strict=False)
    return units, weights


def folded(model: Model) -> nn.Module | None:
    """Its network, with any units taken into the last linear layers. None if that cannot be done."""
    if not (units := model.card.units):
        return model.net
    bare = Model(duplicate(model.net).cpu(), replace(model.card, units=None))
    count = len(units["mean"])
    axes = {
        f"{path}.{name}": [0]
        for path, layer in bare.net.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == count
        for name, _ in layer.named_parameters()
    }
    mean, std = (torch.tensor(units[name], dtype=torch.float64) for name in ("mean", "std"))
    for head in (dict(list(axes.items())[-2:]), axes):
        if _follows(bare, head, shifted=bool(mean.any())):
            load_state(bare.net, rescaled(bare.net.state_dict(), head, std, mean))
            return bare.net
    return None


@dataclass(frozen=True)
class InUnits:
    """A forward hook that does for a bare network what its card would."""

    mean: list[float]
    std: list[float]

    def __call__(self, _: nn.Module, __: Any, outputs: Any) -> Any:
        def turned(x: Tensor) -> Tensor:
            if not x.is_floating_point() or x.shape[1:].numel() != len(self.mean) or x.ndim > 2:
                return x
            mean, std = torch.tensor([self.mean, self.std], device=x.device)
            return (x * std + mean).reshape(x.shape)

        return map_tensors(turned, outputs)
