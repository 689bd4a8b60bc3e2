"""The objective of each task."""

from collections.abc import Callable

from hyperprune.config.training import TrainConfig
from hyperprune.objectives.classification import Classification
from hyperprune.protocols import Objective

TASKS: dict[str, Callable[[TrainConfig], Objective]] = {
    "classification": lambda train: Classification(train.label_smoothing),
}
