"""A stage's networks: the one or shared network, and the members that are cut from it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.config.budget import Budget
from hyperprune.config.federated import device_budgets, member_name
from hyperprune.data import DataInfo
from hyperprune.engine.replicas import all_gather
from hyperprune.errors import HyperpruneError
from hyperprune.models.model import Model
from hyperprune.plan.jobs import HUGGINGFACE
from hyperprune.plan.settings import Search
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.stages.checks import nonfinite
from hyperprune.stages.context import Context
from hyperprune.stages.timing import inputs_for
from hyperprune.store.folder import apply_cuts, save_model
from hyperprune.store.huggingface import save_transformers
from hyperprune.store.members import Member, save_members
from hyperprune.store.onnx_data import ONNX, write_onnx
from hyperprune.store.structures import Chosen
from hyperprune.structure import ChannelSpace
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate

log = logging.getLogger("hyperprune")
_LEAST_BATCHES = 8  # for one client's statistics


def budgets_in(settings: Search, info: DataInfo) -> tuple[Budget, list[Budget]]:
    """From a search's settings: the budget of the one or shared network, and that of each device."""
    names = [client.name for client in info.clients]
    devices = device_budgets(settings.budget, settings.exceptions, names)
    return Budget.parse(settings.shared_budget or settings.budget), devices


def whole_devices(context: Context) -> list[Member]:
    """The dense network, and in a federated run a copy for each client."""
    return [Member(), *(Member(member_name(i), i) for i in range(len(context.data.info.clients)))]


def cut_devices(
    context: Context, space: ChannelSpace, shared: Chosen, devices: Sequence[Chosen]
) -> list[Member]:
    """Without `devices`, each client gets the whole of the shared network."""
    outer = space.cut(shared.structure)
    members = [Member(None, None, shared.budget, space.widths(shared.structure))]
    for client in range(len(context.data.info.clients)):
        structure, budget, *_ = devices[client] if devices else shared
        cut = space.cut(structure).within(outer).to_json() if devices else None
        members.append(Member(member_name(client), client, budget, space.widths(structure), cut))
    return members


def deliver(
    context: Context,
    model: Model,
    members: list[Member],
    onnx: bool = True,
    ready: Mapping[str, Model] | None = None,
) -> None:
    """Write the model folders. A device's has statistics from its own data, and the shared one their mean.

    Members that are no devices come `ready`, by name. Fails unless every one gives finite outputs.
    """
    problems = []
    for member in members:
        if member.name is not None and member.client is not None and member.client in context.hosted:
            cuts = [member.cut] if member.cut else []
            net = apply_cuts(duplicate(model.net), cuts)
            own = Model(net, replace(model.card, cuts=[*model.card.cuts, *cuts]))
            _recalibrate(context, own, member.client)
            problems.append(nonfinite(context, own, f"the network of {member.name}", member.client))
            if not any(problems):
                save_folder(context, own, context.output / member.name, onnx)
    if context.data.info.clients and context.settings.recalibrate:
        _average_statistics(context, model)
    models = {"": model, **(ready or {})}
    problems += [nonfinite(context, each, f"the network {name}".strip()) for name, each in models.items()]
    if problem := next(filter(None, chain(*all_gather(problems, context.replica))), None):
        raise HyperpruneError(problem)
    if context.leads:
        for name, each in models.items():
            save_folder(context, each, context.output / name, onnx)
        if len(members) > 1:
            save_members(members, context.output)


def _recalibrate(context: Context, model: Model, client: int) -> None:
    if total := context.settings.recalibrate:
        clients = context.data.info.clients
        size = max(2, min(context.inference_batch, clients[client].counts["train"]))
        count = min(total, max(_LEAST_BATCHES, total // len(clients)))
        batches = islice(context.images.client(client).feed(size, context.seed), count)
        recalibrate(model, batches, lambda batch: model(batch.inputs))


def _average_statistics(context: Context, model: Model) -> None:
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    statistics: list[Tensor] = [
        b for norm in norms for b in (norm.running_mean, norm.running_var) if b is not None
    ]
    counters = [norm.num_batches_tracked for norm in norms if norm.num_batches_tracked is not None]
    sums, counts = [buffer * 0 for buffer in statistics], [counter.clone() for counter in counters]
    info = context.data.info
    for client in context.hosted:
        _recalibrate(context, model, client)
        for total, buffer in zip(sums, statistics, strict=True):
            total += buffer * (info.clients[client].counts["train"] / info.counts["train"])
    for total in sums if context.replica.count > 1 else ():
        dist.all_reduce(total)
    for buffer, value in zip([*statistics, *counters], [*sums, *counts], strict=True):
        buffer.copy_(value)


def save_folder(context: Context, model: Model, folder: Path, onnx: bool) -> None:
    """With `onnx`, also the files that open without this package."""
    save_model(model, folder)
    if not onnx:
        return
    if "hf" in model.card.options:
        save_transformers(model, folder / HUGGINGFACE)
    try:
        content = to_onnx(model, inputs_for(context, model))
    except HyperpruneError as error:  # no reason to lose the training
        log.warning("%s The folder has no %s; time it with latency.runtime=pytorch.", error, ONNX)
        return
    write_onnx(content, folder)
