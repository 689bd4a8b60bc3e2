"""A job's process, in the run folder. torchrun starts it for each stage of a variant."""

import argparse
import os
import shutil
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from hyperprune.errors import Interrupted
from hyperprune.files import lock
from hyperprune.plan.jobs import EVENTS, PREPARE, Job, Plan
from hyperprune.processes import collect_less, die_with_parent
from hyperprune.stages.inputs import recording, unchanging
from hyperprune.stages.job import log, publish, reporting_failure, start_logging
from hyperprune.stages.lineage import lineage
from hyperprune.stages.usage import Usage
from hyperprune.tracking.events import EventLog


def entry_of(job: Job) -> Callable[..., None]:
    module = import_module(f"hyperprune.stages.{job.entry.replace(':', '.')}")
    return getattr(module, job.entry.rpartition(":")[2])


def run(plan: Plan, job: Job, events: EventLog | None, threads: int) -> None:
    import torch
    import torch.distributed as dist

    from hyperprune.engine.hardware import be_deterministic, join, name_of, tune
    from hyperprune.stages.context import Context

    tune(max(1, threads // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    context = Context(plan.of(job), job, join(plan.device_of(job)), events)
    if plan.deterministic and context.replica.device.type == "cuda":
        be_deterministic()
    kernels = ", with deterministic kernels" * torch.are_deterministic_algorithms_enabled()
    log.debug(
        "starting on %s%s; processes: %d", name_of(context.replica.device), kernels, context.replica.count
    )
    context.note(
        {k: v for k, v in job.values.items() if v is not None} | {"processes": context.replica.count}
    )
    context.note({"resolved": {"launch": {"threads": threads}}})
    try:
        with unchanging(context.plan, job):
            entry_of(job)(context, job.settings)
    finally:
        log.debug("%s", context.usage())
    context.close()
    if context.replica.count > 1:
        dist.barrier()
        dist.destroy_process_group()


def lead(plan: Plan, job: Job, threads: int) -> None:
    """The first process also keeps the events, and publishes the result."""
    # A killed run's worker may still be saving.
    with lock(job.work.parent.with_suffix(".lock"), wait=True):
        tags = lineage(plan.of(job), job)
        # A forced rerun upstream can change this job's input without changing its key.
        parent = job.work / f"parent-{tags.get('parent_checkpoint_sha256')}"
        if not (parent.exists() and job.staged.exists()):  # or the state outlived its published result
            shutil.rmtree(job.work, ignore_errors=True)
        job.staged.mkdir(parents=True, exist_ok=True)
        parent.touch()
        for partial in job.work.rglob(".*.partial"):
            partial.unlink()
        events = EventLog(job.staged / EVENTS)
        events.tags(tags)
        try:
            run(plan, job, events, threads)
        except BaseException as error:
            events.end("KILLED" if isinstance(error, Interrupted | KeyboardInterrupt) else "FAILED")
            raise
        events.end("FINISHED")
        publish(job)


def check(plan: Plan, job: Job, threads: int) -> None:
    """`prepare`, which is one process, and leaves nothing to resume."""
    import torch

    from hyperprune.engine.hardware import tune

    tune(threads)
    torch.manual_seed(0)
    with lock(job.work.parent.with_suffix(".lock"), wait=True):
        shutil.rmtree(job.work.parent, ignore_errors=True)
        job.staged.mkdir(parents=True)
        try:
            with recording(plan.of(job), job):
                entry_of(job)(job, job.settings)
            publish(job)
        finally:
            shutil.rmtree(job.work.parent, ignore_errors=True)
            log.debug("%s", Usage.now("cpu", "fp32"))


def work(plan: Plan, job: Job, rank: int, threads: int) -> None:
    if job.stage == PREPARE:
        check(plan, job, threads)
    elif rank == 0:
        lead(plan, job, threads)
    else:
        run(plan, job, None, threads)


def main() -> None:
    die_with_parent()
    collect_less()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the job's folder in the plan")
    parser.add_argument("threads", type=int)
    parser.add_argument("log", type=Path)
    args = parser.parse_args()
    plan = Plan.load(Path())
    job = plan.jobs[args.folder]
    rank = 0 if job.stage == PREPARE else int(os.environ.get("RANK", 0))
    start_logging(job, args.log, rank)
    with reporting_failure(job, args.log, rank):
        work(plan, job, rank, args.threads)


if __name__ == "__main__":
    main()
