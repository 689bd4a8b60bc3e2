"""What each family's `pretrain` shares: the network as it was given."""

import logging
from dataclasses import replace
from typing import Any

from hyperprune.engine.loop import StepRange
from hyperprune.models.heads import new_layers
from hyperprune.models.model import Model, load_state
from hyperprune.models.supernets import in_space
from hyperprune.models.weights import Weights
from hyperprune.models.widths import lacks_head
from hyperprune.plan.settings import Pretrain
from hyperprune.protocols import Source, Task
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import checkpointing
from hyperprune.stages.members import whole_devices
from hyperprune.store.folder import WEIGHTS, apply_cuts, read_card
from hyperprune.store.tensors import stored_weights

log = logging.getLogger("hyperprune")


def starting_model(context: Context, supernet: dict[str, Any] | None = None) -> tuple[Model, Weights]:
    """The network as it was given, and those of its weights that are not new."""
    card = read_card(context.prepared)
    if supernet:
        card = in_space(card, **supernet)
    weights = stored_weights(file) if (file := context.prepared / WEIGHTS).exists() else {}
    model = Model(apply_cuts(context.fresh_network(card, but=weights), card.cuts), card)
    load_state(model.net, weights, strict=False)  # prepare matched them
    return model.place(context.replica.device), weights


def is_trained(context: Context, model: Model, weights: Weights) -> bool:
    """Whether training has the given network to fall back on. One with a new head only guesses."""
    return context.weights_given and not new_layers(model, weights)


def is_headless(context: Context, settings: Pretrain, model: Model, weights: Weights) -> bool:
    """Whether the given weights are taken as they are, but for a head that has to be solved for."""
    as_given = context.weights_given and not settings.train.epochs
    return as_given and not context.data.info.clients and lacks_head(model, weights)


def fit(
    context: Context, settings: Pretrain, task: Task, data: Source, steps: StepRange, model: Model
) -> None:
    """`model` is what `task` trains, of which epochs are kept."""
    engine = checkpointing(context, model, whole_devices(context))
    stop = None if settings.stop_epoch is None else settings.stop_epoch * steps.period
    engine.fit(task, data, replace(steps, stop=stop))


def warn_if_random(context: Context) -> None:
    if not context.weights_given:
        log.warning(
            "pretrain.epochs is 0 and there are no model.weights, so the network stays as it is built"
        )
