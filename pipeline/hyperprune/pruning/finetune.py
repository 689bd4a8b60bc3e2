"""The recipe's last step: retrain the cut network, as a rule under its dense teacher."""

from collections.abc import Sequence

from torch import nn

from hyperprune.config.training import DistillConfig, RetrainConfig
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.objectives.devices import TrainParts
from hyperprune.objectives.distillation import Distance, Distillation, distillation
from hyperprune.objectives.feature_distillation import FeatureDistillation, Maps
from hyperprune.objectives.regularised import Regularised
from hyperprune.protocols import Objective, Source
from hyperprune.structure import Cut


def distilled(
    objective: Objective,
    teacher: nn.Module,
    config: DistillConfig,
    maps: Maps | None,
    weight: float,
    distance: Distance = distillation,
) -> Objective:
    """The objective, with the teacher's outputs and, at this `weight`, its feature maps."""
    taught = Distillation(objective, teacher, config.temperature, config.alpha, 1 - config.alpha, distance)
    return FeatureDistillation(taught, maps, weight) if maps else taught


def finetune(
    model: nn.Module,
    objective: Objective,
    data: Source,
    engine: Engine,
    config: RetrainConfig,
    steps: StepRange,
    devices: Sequence[Cut] = (),
) -> None:
    """Train `model` in place, by a resolved `config`. `steps` say which weights it ends with.

    With `devices`, each client trains only its own cut of `model.net`.
    """
    task = Regularised(model, objective, config, steps.total)
    engine.fit(TrainParts(task, devices) if devices else task, data, steps)
