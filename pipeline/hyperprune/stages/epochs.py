"""The epochs that `save_every` keeps: model folders in the `checkpoints/` of a job's result."""

import logging
import shutil
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

from hyperprune.engine.loop import Engine
from hyperprune.engine.replicas import all_gather
from hyperprune.errors import HyperpruneError
from hyperprune.files import sync, sync_all
from hyperprune.models.model import Model
from hyperprune.stages.context import Context
from hyperprune.stages.job import CHECKPOINTS
from hyperprune.stages.members import deliver
from hyperprune.store.members import Member
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
# Writes into the `output` of the context that it is given, on all processes, and changes nothing that trains.
Write = Callable[[Context], None]


def checkpointing(context: Context, model: Model, members: list[Member] | None = None) -> Engine:
    """The job's engine, which keeps epochs of `model` as `deliver` would write it."""
    return writing(
        context, lambda within: deliver(within, duplicate(model), members or [Member()], onnx=False)
    )


def writing(context: Context, write: Write) -> Engine:
    """The job's engine, which keeps epochs by `write`."""
    return replace(context.engine, checkpoint=partial(save_epoch, context, write))


def save_epoch(context: Context, write: Write, epoch: int) -> None:
    """The folder appears whole. One that an earlier attempt wrote stays, as its curves do."""
    within, target = copy(context), context.output / CHECKPOINTS / f"epoch{epoch}"
    within.output = context.job.work / "epoch"
    if context.leads:
        shutil.rmtree(within.output, ignore_errors=True)
    if all_gather(target.exists(), context.replica)[0]:
        return
    try:
        write(within)
    except HyperpruneError as error:  # all processes raise it, and another epoch may yet be sound
        log.warning("epoch %d is not kept: %s", epoch, str(error).splitlines()[0])
        return
    all_gather(None, context.replica)
    if context.leads:
        if not target.parent.exists():
            log.info("until the job ends, its checkpoints are in %s", target.parent.resolve())
            target.parent.mkdir()
        sync_all(within.output)
        within.output.rename(target)
        sync(target.parent)
