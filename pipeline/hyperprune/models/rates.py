"""Letting a network's new layers learn faster than those that were given trained."""

from collections.abc import Collection
from functools import partial

from torch import nn

from hyperprune.models.model import Model


def favour_new(model: Model, given: Collection[str], factor: float) -> None:
    """Optimisers that are made for `model` multiply the rate of all but the `given` keys by `factor`."""
    if given and factor != 1:
        vars(model)["rate_factors"] = partial(_factors, model.net, set(given), factor)


def _factors(net: nn.Module, given: set[str], factor: float) -> dict[nn.Parameter, tuple[float, bool]]:
    return {p: (factor, p.ndim > 1) for key, p in net.named_parameters() if key not in given}
