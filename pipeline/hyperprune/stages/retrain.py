"""Retrain an exported network, or the dense one as a control."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperprune.config.fields import restore
from hyperprune.config.search import METHODS, LearntConfig
from hyperprune.config.training import FEATURES, DistillConfig, RetrainConfig
from hyperprune.engine.keeping import Checkpoint, snapshot
from hyperprune.engine.loop import Course
from hyperprune.engine.replicas import everyone
from hyperprune.models.classifier import Classifier
from hyperprune.search.adaptive import SHARE, Adapt
from hyperprune.search.learnt import Gates
from hyperprune.search.targets import target_for
from hyperprune.stages.context import Context
from hyperprune.stages.members import budgets_in, cut_devices, deliver
from hyperprune.store.folder import apply_cuts, read_card, restore_weights
from hyperprune.store.members import Member, read_members
from hyperprune.store.structures import GENERATOR, Chosen, read_structures, save_structure
from hyperprune.store.teacher import Teacher
from hyperprune.structure import ChannelSpace, Cut, Structure, trace
from hyperprune.tasks.classify import Classify, course_of
from hyperprune.tasks.devices import ClassifyParts
from hyperprune.tasks.hints import Hint, hint_for
from hyperprune.tasks.regularised import Regularised

log = logging.getLogger("hyperprune")


def retrain(context: Context) -> None:
    if {"probe", "widths"} & context.settings.keys():
        from hyperprune.stages.widths import retrain_backbone

        retrain_backbone(context)
    else:
        _retrain_whole(context)


def _retrain_whole(context: Context) -> None:
    model, members = context.model("model"), read_members(context.input("model"))
    from_scratch = context.settings["train"].get("mode") == "scratch"
    config = context.training(RetrainConfig, None if from_scratch else model)
    if not config.epochs:
        deliver(context, model, members)
        return

    if from_scratch:
        model = _reinitialised(model, context)
    course = course_of(config, context.data.info.counts, given=not from_scratch)
    mode = context.settings.get("devices", "shared")
    if mode == "adaptive":
        inner = _space_of(model, context.settings["searched"])
        model = Classifier(inner.model, model.card).place(context.replica.device)
    torch.manual_seed(context.seed)  # for an auxiliary head
    teacher = _teacher(context, config.distill)
    hint = _hint(context, model, teacher[0], config) if teacher else None
    task: Classify = Regularised(model, config, course.total, teacher, hint)
    if mode == "adaptive":
        members = _retrain_adaptively(context, task, inner, course, members)
    else:
        context.engine.fit(task if mode == "shared" else _in_parts(task, members), context.data, course)

    deliver(context, model, members)


def _in_parts(task: Classify, members: list[Member]) -> Classify:
    return ClassifyParts(task, [Cut.from_json(member.cut) for member in members if member.cut])


def _retrain_adaptively(
    context: Context, task: Classify, inner: ChannelSpace, course: Course, members: list[Member]
) -> list[Member]:
    """Returns the adapted devices, or `members` if the given weights stay."""
    given = None
    if course.given:
        untouched = _in_parts(Classify(context.model("model"), task.config, course.total), members)
        given = Checkpoint(0, context.engine.assess(untouched, context.data, course), snapshot(task.module))
    course = replace(course, first=int(SHARE * course.total))
    space = _space_of(context.model("dense"), context.settings["searched"])
    shared, *searched = read_structures(context.input("search"))
    devices = _adapt(
        context, task, space, shared, inner, Course(course.total, course.period, stop=course.first)
    )
    adapted = cut_devices(context, space, shared, devices)
    improved = context.engine.fit(_in_parts(task, adapted), context.data, course, given) > 0
    if context.leads:
        save_structure(space, context.output, shared, devices if improved else searched)
    return adapted if improved else members


def _teacher(context: Context, config: DistillConfig) -> tuple[nn.Module, DistillConfig] | None:
    if config.alpha and config.teacher:  # the job knows it by its contents, and the config by its path
        path = Path(context.plan.config["retrain"]["distill"]["teacher"])
        build = context.build if config.features else None  # an ONNX file does not give its feature maps
        return Teacher(path, context.data.info.classes, context.replica.device, build), config
    return (context.model("dense"), config) if config.alpha and "dense" in context.job.inputs else None


def _hint(
    context: Context, model: Classifier, teacher: nn.Module, config: RetrainConfig
) -> tuple[Hint, float] | None:
    asked, inputs = config.distill.features, context.job.inputs
    # Only weights that come from the teacher's have its channels. Co-trained ones do not.
    origin = context.plan.jobs[inputs["model"]].inputs.get("model", inputs["model"])
    inherited = config.mode == "finetune" and not config.distill.teacher and origin == inputs.get("dense")
    weight = FEATURES * (inherited and context.pooled_images) if asked is None else asked
    network = teacher.model if isinstance(teacher, Teacher) else teacher
    hint = hint_for(model, network) if weight and isinstance(network, Classifier) else None
    if asked and hint is None:
        log.warning("retrain.distill.features is passed over: the teacher has no feature map like this one's")
    return None if hint is None else (hint, weight)


def _space_of(model: Classifier, searched: dict[str, Any]) -> ChannelSpace:
    return trace(model.net, model.normalise(model.example()), searched["exclude"])


def _adapt(
    context: Context,
    weights: Classify,
    space: ChannelSpace,
    shared: Chosen,
    inner: ChannelSpace,
    course: Course,
) -> list[Chosen]:
    """Train weights and the devices' gates together, then fix the devices' structures."""
    searched, name = context.settings["searched"], read_card(context.input("dense")).name
    config = restore(METHODS[searched["method"]], searched["search"])
    assert isinstance(config, LearntConfig)
    budgets = budgets_in(searched, context.data.info)[1]
    targets = [target_for(space, budget, name, config.align) for budget in budgets]
    gates = Gates(space, getattr(config, "generator", searched["method"]), config, targets[0], targets)
    task = Adapt(weights, gates, shared.structure, inner)
    restore_weights(task.generator, context.input("search") / GENERATOR)
    context.engine.phase("adaptive").fit(task, context.data, course)

    # Machines may round differently, so the first process decides.
    kept = everyone([structure.to_json() for structure in task.structures()], context.replica)[0]
    return [
        Chosen(Structure.from_json(each), str(budget)) for each, budget in zip(kept, budgets, strict=True)
    ]


def _reinitialised(model: Classifier, context: Context) -> Classifier:
    """The architecture's own initialisation, cut, and scaled up for the inputs that each layer lost."""
    net = context.fresh_network(model.card)
    fan_in = {name: weight[0].numel() for name, weight in net.named_parameters() if weight.ndim > 1}
    for name, weight in apply_cuts(net, model.card.cuts).named_parameters():
        if name in fan_in and name.endswith("weight"):
            weight.data *= (fan_in[name] / weight[0].numel()) ** 0.5
    return Classifier(net, model.card).place(context.replica.device)
