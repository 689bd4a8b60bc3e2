"""Train the dense network, from the given weights if there are any."""

import logging
from dataclasses import replace

from hyperprune.models.rates import favour_new
from hyperprune.objectives.training import Train, steps_of
from hyperprune.plan.settings import Pretrain
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver, whole_devices
from hyperprune.stages.pretrain import fit, is_headless, is_trained, starting_model, warn_if_random

log = logging.getLogger("hyperprune")


def pretrain(context: Context, settings: Pretrain) -> None:
    model, weights = starting_model(context)
    if settings.if_new and is_trained(context, model, weights):
        log.info("the model is trained for these labels, so it stays as it is; model.finetune=true trains it")
        settings = replace(settings, train=replace(settings.train, epochs=0))
        context.note({"resolved": {"epochs": 0}})
    config = context.training(settings.train, model if context.weights_given else None)
    if config.epochs:
        steps = steps_of(config, context.data.info.counts, given=is_trained(context, model, weights))
        favour_new(model, weights, context.task.new_rate(model, settings.train))
        task = Train(model, context.objective(config), config, steps.total)
        fit(context, settings, task, context.data, steps, model)
    elif is_headless(context, settings, model, weights):
        from hyperprune.stages.slimmable.probe import solve_head

        log.info("the weights have no head for these classes, so it is solved in closed form")
        solve_head(context, model.eval())
    else:
        warn_if_random(context)
    deliver(context, model, whole_devices(context))
