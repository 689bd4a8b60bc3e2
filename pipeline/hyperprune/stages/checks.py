"""Scoring a stage's networks, and making sure that those it hands on give finite outputs."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.engine.replicas import all_gather, scored_by_all
from hyperprune.engine.scores import measure, scored
from hyperprune.engine.validation import Validation
from hyperprune.errors import HyperpruneError
from hyperprune.models.model import Model
from hyperprune.objectives.training import sample_of
from hyperprune.protocols import Batch, Forward, Source
from hyperprune.stages.context import Context
from hyperprune.structure.calls import tensors_in
from hyperprune.structure.copying import duplicate, in_mode
from hyperprune.structure.recalibration import recalibrate

_CHECKED_BATCHES = 4  # of each split


def split_name(context: Context) -> str:
    return _validation(context).name


def _validation(context: Context) -> Validation:
    return Validation(context.inference_batch, sample_of(context.data.info.counts))


def assess(context: Context, model: Model, calibrated: bool = False) -> dict[str, float]:
    """Its scores on validation data, or without any on a sample of the training split. For all processes.

    If `calibrated`, a copy first takes its statistics from training data, each client's from its own.
    """
    clients, validation, parts = len(context.data.info.clients), _validation(context), []
    sources: Iterable[Source] = map(context.images.client, context.hosted) if clients else [context.data]
    model, objective = duplicate(model) if calibrated else model, context.objective()
    for source in sources:
        if calibrated:
            recalibrate(
                model, validation.calibration(source, context.seed), lambda batch: model(batch.inputs)
            )
        with in_mode(model, False):
            parts.append(measure(objective, model, validation.batches(source, context.seed, clients or 1)))
    return scored(objective, chain.from_iterable(all_gather(parts, context.replica)))


def scores_on(context: Context, model: Forward, batches: Iterable[Batch]) -> dict[str, float]:
    """Over the `batches` of all processes."""
    objective = context.objective()
    return scored_by_all(objective, measure(objective, model, batches), context.replica)


def require_finite(context: Context, model: Model, name: str = "the network") -> None:
    """On this process's data, without waiting for the others."""
    if problem := nonfinite(context, model, name):
        raise HyperpruneError(problem)


def nonfinite(context: Context, model: Model, name: str, client: int | None = None) -> str | None:
    """What is wrong and what to change, if a weight, a statistic or an output is not finite."""
    tensors: dict[str, Tensor] = dict(model.net.named_parameters())
    for path, module in model.net.named_modules():
        tensors |= dict(module.named_buffers(path)) if isinstance(module, _BatchNorm) else {}
    causes = [f"its {key} is" for key, tensor in tensors.items() if not tensor.isfinite().all()]
    if not causes and all(output.isfinite().all() for output in _outputs(context, model, client)):
        return None
    cause = causes[0] if causes else "its outputs on the data are"
    return f"{name} is unusable, as {cause} NaN or infinite, so no model was written.\n{_advice(context)}"


@torch.no_grad()
def _outputs(context: Context, model: Model, client: int | None) -> Iterator[Tensor]:
    def batches(split: str) -> Iterator[Batch]:
        if client is None:
            return context.batches(split)
        return context.images.client(client).batches(split, context.inference_batch)

    with in_mode(model, False):
        for split in ("train", "val"):
            for batch in islice(batches(split), _CHECKED_BATCHES):
                yield from tensors_in(model(batch.inputs))


def _advice(context: Context) -> str:
    stage, settings = context.job.stage, context.settings
    if settings.train and settings.train.epochs:
        section = "retrain" if stage == "retrain" else "pretrain"  # a search trains with pretrain's settings
        return f"Lower {section}.lr, or set {section}.clip."
    if stage == "export" and "model" in context.job.inputs:
        return "Keep more of the network with search.budgets, or lower pretrain.lr."
    return "Check model.weights, data.mean and data.std, and the code of the model in eval mode."
