"""Retrain an exported network, or the dense one as a control."""

import logging
from dataclasses import replace
from functools import reduce

import torch
from torch import nn

from hyperprune.config.training import DistillConfig, RetrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.models.model import Model
from hyperprune.objectives.feature_distillation import FindMaps, Maps, feature_maps
from hyperprune.objectives.teacher import Teacher
from hyperprune.objectives.training import steps_of
from hyperprune.plan.settings import Retrain
from hyperprune.protocols import Objective
from hyperprune.pruning.finetune import distilled, finetune
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import checkpointing
from hyperprune.stages.members import deliver
from hyperprune.store.folder import apply_cuts
from hyperprune.store.members import Member, read_members
from hyperprune.structure import Cut

log = logging.getLogger("hyperprune")


def retrain(context: Context, settings: Retrain) -> None:
    model, config = start(context, settings)
    members = read_members(context.input("model"))
    if config.epochs:
        objective, steps = training(context, settings, model, config)
        devices = cuts_of(members) if settings.devices else []
        engine = checkpointing(context, model, members)
        finetune(model, objective, context.data, engine, config, steps, devices)
    deliver(context, model, members)


def start(context: Context, settings: Retrain) -> tuple[Model, RetrainConfig]:
    """The network to train, and the settings with their defaults worked out for it."""
    model = context.model("model")
    if settings.train.mode == "scratch":
        return _reinitialised(model, context), context.training(settings.train, None)
    return model, context.training(settings.train, model)


def training(
    context: Context, settings: Retrain, model: Model, config: RetrainConfig
) -> tuple[Objective, StepRange]:
    steps = steps_of(config, context.data.info.counts, given=config.mode != "scratch")
    steps = replace(steps, fresh_cut=context.job.inputs["model"] != context.job.inputs.get("dense"))
    torch.manual_seed(context.seed)  # for an auxiliary head
    objective, asked = context.objective(config), config.distill.features
    if (teacher := _teacher(context, config.distill)) is None:
        return objective, steps
    inherited = config.mode == "finetune" and not config.distill.teacher and settings.inherited
    weight = context.task.features * (inherited and context.pooled) if asked is None else asked
    network = teacher.model if isinstance(teacher, Teacher) else teacher
    maps = maps_of(model, network, context.task.maps) if weight and isinstance(network, Model) else None
    if asked and maps is None:
        log.warning("retrain.distill.features is passed over: the teacher has no feature map like this one's")
    context.note({"resolved": {"distill": {"features": weight if maps else 0}}})
    return distilled(objective, teacher, config.distill, maps, weight, context.task.distance), steps


def cuts_of(members: list[Member]) -> list[Cut]:
    return [Cut.from_json(member.cut) for member in members if member.cut]


def maps_of(student: Model, teacher: Model, find: FindMaps = feature_maps) -> Maps | None:
    """None unless the cards show the student to be a cut of the teacher's architecture."""
    ours, theirs, shared = student.card, teacher.card, len(teacher.card.cuts)
    alike = (ours.name, ours.options, ours.input_shape) == (theirs.name, theirs.options, theirs.input_shape)
    if not alike or ours.cuts[:shared] != theirs.cuts:
        return None
    cut = reduce(Cut.then, map(Cut.from_json, ours.cuts[shared:]), Cut({}, {}))
    return find(student, teacher, cut.under("net"), lambda model: model(model.example()))


def _teacher(context: Context, config: DistillConfig) -> nn.Module | None:
    if config.alpha and config.teacher:
        device = context.replica.device  # an ONNX file gives no feature maps, and is quick only on the CPU
        build = context.build if config.features or device.type == "cuda" else None
        info = context.data.info
        return Teacher(context.file(config.teacher), info.classes, device, build, info.task)
    return context.model("dense") if config.alpha and "dense" in context.job.inputs else None


def _reinitialised(model: Model, context: Context) -> Model:
    """The architecture's own initialisation, cut, and scaled up for the inputs that each layer lost."""
    net = context.fresh_network(model.card)
    fan_in = {name: weight[0].numel() for name, weight in net.named_parameters() if weight.ndim > 1}
    for name, weight in apply_cuts(net, model.card.cuts).named_parameters():
        if name in fan_in and name.endswith("weight"):
            weight.data *= (fan_in[name] / weight[0].numel()) ** 0.5
    return Model(net, model.card).place(context.replica.device)
