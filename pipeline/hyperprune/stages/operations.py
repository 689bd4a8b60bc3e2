"""What pretrain, search and export do where the structure is a choice of operations."""

import logging
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch

from hyperprune.config.budget import Budget, short
from hyperprune.config.fields import restore
from hyperprune.config.jobs import PREPARE
from hyperprune.config.operations import PathsConfig
from hyperprune.config.search import OPERATION_METHODS
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import Course
from hyperprune.errors import HyperpruneError
from hyperprune.models.classifier import Classifier
from hyperprune.models.supernets import in_space
from hyperprune.parts import Batch, Source, Task
from hyperprune.search.operations.costs import RESOURCES, Costs
from hyperprune.search.operations.learnt import WarmUp
from hyperprune.search.operations.methods import METHODS, Problem, darts_course
from hyperprune.search.operations.supernet import Supernet, TrainPaths
from hyperprune.stages.checks import require_finite
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.store.folder import read_card
from hyperprune.store.genotypes import read_found, save_found, save_history
from hyperprune.store.members import Member
from hyperprune.structure.space import TOLERANCE
from hyperprune.tasks.classify import course_of

log = logging.getLogger("hyperprune")


def _supernet(context: Context, model: Classifier) -> Supernet:
    @cache
    def calibration() -> list[Batch]:
        """The same whole batches in every process and stage, so export has the scored statistics."""
        data = context.alone
        feed = data.feed(
            min(context.inference_batch // 2, data.info.counts["train"]), context.settings["seed"]
        )
        return list(islice(feed, context.settings["recalibrate"]))

    return Supernet(model, calibration)


def supernet_training(
    context: Context, model: Classifier, config: TrainConfig
) -> tuple[Task, Source, Course]:
    supernet, data = _supernet(context, model), context.images
    if model.card.options.get("mixed"):
        course = darts_course(config, data)
        return WarmUp(supernet, config, course.total), data.halves(), course
    course = course_of(config, data.info.counts, context.weights_given)
    paths = restore(PathsConfig, context.settings["paths"])
    return (
        TrainPaths(supernet, config, paths, course, context.seed, partial(context.batches, "val")),
        data,
        course,
    )


def search_operations(context: Context) -> None:
    settings, card = context.settings, read_card(Path(PREPARE))
    costs = Costs(in_space(card, space=settings["space"]))
    limit = costs.limit(Budget.parse(settings["budget"]) if settings["budget"] else None, card.name)
    problem = Problem(limit, context.images, context.engine, partial(context.batches, "val"))
    if "model" in context.job.inputs:
        problem = replace(problem, supernet=_supernet(context, model := context.model("model")))
        if "train" in settings:
            problem = replace(
                problem, train=context.training(TrainConfig, model if context.weights_given else None)
            )
    method = settings["method"]
    found = METHODS[method](problem, restore(OPERATION_METHODS[method], settings["search"]))
    if not context.leads:
        return

    space, cost = costs.space, costs.of(found.choice)
    context.record(dict(cost))
    log.info("chose %s MACs and %s parameters", short(cost["macs"]), short(cost["params"]))
    costliest = {resource: costs.extreme(resource, max) for resource in RESOURCES}
    notes = {**cost, "budget": settings["budget"], "space": card.name, "costliest": costliest}
    save_found(space.genotype(found.choice), context.output, notes)
    if found.steps:
        scored = [
            {"genotype": space.genotype(c), "top1": top1, **costs.of(c)} for c, top1 in found.candidates
        ]
        save_history(space, context.output, found.steps, found.weights, scored, limit.resource, limit.ceiling)


def export_operations(context: Context) -> None:
    """The stand-alone network, with the supernet's weights if the job is given one."""
    card, genotype = read_card(Path(PREPARE)), read_found(context.input("search"))
    card = in_space(card, space=context.settings["space"], genotype=genotype)
    model = Classifier(context.fresh_network(card), card).place(context.replica.device).eval()
    if "model" in context.job.inputs:
        supernet, images = _supernet(context, context.model("model")), next(context.batches("train")).inputs
        with supernet.calibrated(supernet.space.parse(genotype)) as path, torch.no_grad():
            weights = supernet.net.state_dict()
            model.net.load_state_dict({name: weights[name] for name in model.net.state_dict()})
            expected = path(images)
            gap = float((model(images) - expected).abs().max() / expected.abs().max().clamp_min(1))
        require_finite(context, model)
        if not gap <= TOLERANCE:
            raise HyperpruneError(
                f"the network's logits differ from its path's by {gap:.2g}. Check the supernet."
            )
        context.record({"masked_gap": gap})
        log.info("the supernet's and the network's logits differ by at most %.1e", gap)
    deliver(context, model, [Member()], onnx=False)
