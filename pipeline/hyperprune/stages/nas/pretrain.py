"""Train a supernet: its mixed operations for DARTS, or one path at a time."""

from functools import partial

from hyperprune.nas.learnt import WarmUp
from hyperprune.nas.methods import darts_steps
from hyperprune.nas.supernet import TrainPaths
from hyperprune.objectives.training import steps_of
from hyperprune.plan.settings import PretrainSupernet
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.stages.nas.scoring import supernet_of
from hyperprune.stages.pretrain import fit, starting_model, warn_if_random
from hyperprune.store.members import Member


def pretrain(context: Context, settings: PretrainSupernet) -> None:
    model, _ = starting_model(context, settings.supernet)
    config = context.training(settings.train, model if context.weights_given else None)
    data = context.images
    if not config.epochs:
        warn_if_random(context)
    elif settings.paths is None:
        steps = darts_steps(config, data)
        warm_up = WarmUp(supernet_of(context, model), config, steps.total)
        fit(context, settings, warm_up, data.halves(), steps, model)
    else:
        steps, validation = (
            steps_of(config, data.info.counts, context.weights_given),
            partial(context.batches, "val"),
        )
        task = TrainPaths(
            supernet_of(context, model), config, settings.paths, steps, context.seed, validation
        )
        fit(context, settings, task, data, steps, model)
    deliver(context, model, [Member()], onnx=False)
