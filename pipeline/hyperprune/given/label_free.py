"""`prepare`'s check of a network that has only itself to learn from."""

import logging
from dataclasses import replace
from pathlib import Path

from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.models.heads import new_layers
from hyperprune.models.model import Model
from hyperprune.models.weights import Weights

log = logging.getLogger("hyperprune")


def as_teacher(model: Model, weights: Weights, place: str, data: Path) -> Weights:
    """All of its tensors, so that every job opens the same network. The prepared `data` gets its classes."""
    if not weights:
        raise InputError(
            f"{place}: loads no trained weights, and without labels there is nothing else to learn from. "
            "Set model.weights, or give data.source a folder for each class."
        )
    if new := new_layers(model, weights):
        raise InputError(
            f"{place}: gives no weights for {', '.join(new[:3])}, and without labels they cannot be learnt. "
            "Give all the weights, or with task=imitation a model that ends where they do."
        )
    if outputs := model.card.outputs:
        shapes = (f"{name} ({'×'.join(map(str, ['N', *shape]))})" for name, shape in outputs.items())
        log.info("Outputs to imitate: %s.", ", ".join(shapes))
    else:
        log.info("The score is agreement with the dense network, on its %d classes.", len(model.card.classes))
    replace(DataInfo.load(data), classes=model.card.classes).save(data)
    return model.net.state_dict()
