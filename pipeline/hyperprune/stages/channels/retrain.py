"""Retrain an exported network, or the dense one as a control."""

import logging

import torch
from torch import nn

from hyperprune.config.training import FEATURES, DistillConfig, RetrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.models.classifier import Classifier
from hyperprune.objectives.classification import Classify, steps_of
from hyperprune.objectives.devices import ClassifyParts
from hyperprune.objectives.feature_distillation import FeatureDistillation, feature_distillation_for
from hyperprune.objectives.regularised import Regularised
from hyperprune.objectives.teacher import Teacher
from hyperprune.plan.settings import Retrain
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.store.folder import apply_cuts
from hyperprune.store.members import Member, read_members
from hyperprune.structure import Cut

log = logging.getLogger("hyperprune")


def retrain(context: Context, settings: Retrain) -> None:
    model, config = start(context, settings)
    members = read_members(context.input("model"))
    if config.epochs:
        task, steps = training(context, settings, model, config)
        context.engine.fit(in_parts(task, members) if settings.devices else task, context.data, steps)
    deliver(context, model, members)


def start(context: Context, settings: Retrain) -> tuple[Classifier, RetrainConfig]:
    """The network to train, and the settings with their defaults worked out for it."""
    model = context.model("model")
    if settings.train.mode == "scratch":
        return _reinitialised(model, context), context.training(settings.train, None)
    return model, context.training(settings.train, model)


def training(
    context: Context, settings: Retrain, model: Classifier, config: RetrainConfig
) -> tuple[Classify, StepRange]:
    steps = steps_of(config, context.data.info.counts, given=config.mode != "scratch")
    torch.manual_seed(context.seed)  # for an auxiliary head
    teacher = _teacher(context, config.distill)
    hint = _hint(context, model, teacher[0], config, settings.inherited) if teacher else None
    return Regularised(model, config, steps.total, teacher, hint), steps


def in_parts(task: Classify, members: list[Member]) -> Classify:
    return ClassifyParts(task, [Cut.from_json(member.cut) for member in members if member.cut])


def _teacher(context: Context, config: DistillConfig) -> tuple[nn.Module, DistillConfig] | None:
    if config.alpha and config.teacher:
        path = context.file(config.teacher)
        build = context.build if config.features else None  # an ONNX file does not give its feature maps
        return Teacher(path, context.data.info.classes, context.replica.device, build), config
    return (context.model("dense"), config) if config.alpha and "dense" in context.job.inputs else None


def _hint(
    context: Context, model: Classifier, teacher: nn.Module, config: RetrainConfig, inherited: bool
) -> tuple[FeatureDistillation, float] | None:
    asked = config.distill.features
    inherited = config.mode == "finetune" and not config.distill.teacher and inherited
    weight = FEATURES * (inherited and context.pooled_images) if asked is None else asked
    network = teacher.model if isinstance(teacher, Teacher) else teacher
    hint = feature_distillation_for(model, network) if weight and isinstance(network, Classifier) else None
    if asked and hint is None:
        log.warning("retrain.distill.features is passed over: the teacher has no feature map like this one's")
    return None if hint is None else (hint, weight)


def _reinitialised(model: Classifier, context: Context) -> Classifier:
    """The architecture's own initialisation, cut, and scaled up for the inputs that each layer lost."""
    net = context.fresh_network(model.card)
    fan_in = {name: weight[0].numel() for name, weight in net.named_parameters() if weight.ndim > 1}
    for name, weight in apply_cuts(net, model.card.cuts).named_parameters():
        if name in fan_in and name.endswith("weight"):
            weight.data *= (fan_in[name] / weight[0].numel()) ** 0.5
    return Classifier(net, model.card).place(context.replica.device)
