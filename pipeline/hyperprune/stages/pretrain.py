"""Train the dense network or a supernet, from the given weights if there are any."""

import logging
from dataclasses import replace
from pathlib import Path

from hyperprune.config.jobs import PREPARE
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import Course
from hyperprune.models.classifier import Classifier, load_state
from hyperprune.models.heads import new_layers
from hyperprune.models.supernets import in_space
from hyperprune.models.weights import Weights
from hyperprune.models.widths import lacks_head
from hyperprune.parts import Source, Task
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver, whole_devices
from hyperprune.store.folder import WEIGHTS, apply_cuts, read_card
from hyperprune.store.tensors import stored_weights
from hyperprune.tasks.classify import Classify, course_of

log = logging.getLogger("hyperprune")


def starting_model(context: Context) -> tuple[Classifier, Weights]:
    """The network as it was given, and those of its weights that are not new."""
    card = read_card(Path(PREPARE))
    if supernet := context.settings.get("supernet"):
        card = in_space(card, **supernet)
    weights = stored_weights(file) if (file := Path(PREPARE, WEIGHTS)).exists() else {}
    model = Classifier(apply_cuts(context.fresh_network(card, but=weights), card.cuts), card)
    load_state(model.net, weights, strict=False)  # prepare matched them
    return model.place(context.replica.device), weights


def pretrain(context: Context) -> None:
    (model, weights), supernet = starting_model(context), context.settings.get("supernet")
    as_given = context.weights_given and not (context.settings["train"]["epochs"] or supernet)
    headless = as_given and not context.data.info.clients and lacks_head(model, weights)
    whole = context.weights_given and not new_layers(model, weights)  # a new head is nothing to fall back on
    if "slimmable" in context.settings:
        from hyperprune.stages.backbones import pretrain_backbone

        pretrain_backbone(context, model, headless, whole)
        return

    config = context.training(TrainConfig, model if context.weights_given else None)
    if config.epochs:
        task, data, course = _training(context, model, whole, config)
        if (stop := context.settings["stop_epoch"]) is not None:
            course = replace(course, stop=stop * course.period)
        context.engine.fit(task, data, course)
    elif headless:
        from hyperprune.stages.probe import solve_head

        log.info("the weights have no head for these classes, so it is solved in closed form")
        solve_head(context, model.eval())
    elif not context.weights_given:
        log.warning(
            "pretrain.epochs is 0 and there are no model.weights, so the network stays as it is built"
        )

    deliver(context, model, whole_devices(context), onnx=not supernet)


def _training(
    context: Context, model: Classifier, whole: bool, config: TrainConfig
) -> tuple[Task, Source, Course]:
    if "supernet" in context.settings:
        from hyperprune.stages.operations import supernet_training

        return supernet_training(context, model, config)
    course = course_of(config, context.data.info.counts, given=whole)
    return Classify(model, config, course.total), context.data, course
