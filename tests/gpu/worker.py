"""A process that runs one job after another as one rank, as torchrun's would, but imports torch only once."""

import logging
import multiprocessing
import os
import signal
import sys
import tomllib
from contextlib import ExitStack, chdir, nullcontext
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
ABSENT = ("mlflow", "snakemake", "snakemake_executor_plugin_slurm", "av")  # from a bare PyTorch image
_FOR_GOOD = ExitStack()


def start(real, rank):
    sys.modules.update(dict.fromkeys(ABSENT))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    import torch.distributed as dist

    from gpu.pretend import pretend_gpu
    from hyperprune.processes import collect_less, die_with_parent

    multiprocessing.set_start_method(None, force=True)  # a job's own, which is not this process's
    die_with_parent()
    collect_less()
    _FOR_GOOD.enter_context(nullcontext() if real else pretend_gpu())
    begin, end, running = dist.init_process_group, dist.destroy_process_group, []

    def share_group(backend, **more):
        """NCCL takes seconds to start, so a job takes over the group of the one before if it can."""
        if running != [backend]:
            if running:
                end()
            begin(backend, **more)
            running[:] = [backend]

    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    fakes = {
        "torch.distributed.init_process_group": share_group,
        "torch.distributed.destroy_process_group": lambda: None,
        "hyperprune.stages.job.version": lambda name: version,  # the package need not be installed
    }
    for target, fake in fakes.items():
        _FOR_GOOD.enter_context(patch(target, fake))


def plan(file):
    """Returns the run folder, and each job's folder with its number of processes."""
    from hyperprune.config.load import load_config
    from hyperprune.plan.families import make_plan
    from hyperprune.plan.jobs import REPORT
    from hyperprune.workflow.folder import run_folder
    from hyperprune.workflow.resources import Kind, layout

    with chdir(file.parent):
        config = load_config([file.name], [])
        run, planned = run_folder(config).resolve(), make_plan(config)
        planned.save(run)
    return run, {
        name: layout(config, Kind.of(job))[1] for name, job in planned.jobs.items() if name != REPORT
    }


def job(run, folder, processes, port, stop):
    """With `stop`, a job that trains gets SIGTERM when it first looks for it. Returns whether it finished."""
    import torch

    from hyperprune.engine.loop import _Loop
    from hyperprune.errors import Interrupted
    from hyperprune.plan.jobs import Plan
    from hyperprune.stages.__main__ import work
    from hyperprune.stages.job import start_logging

    def agree(loop, *args, own=_Loop.agree):
        if stop and loop.engine.resume is not None:
            signal.raise_signal(signal.SIGTERM)
        return own(loop, *args)

    os.environ.update(WORLD_SIZE=str(processes), LOCAL_WORLD_SIZE=str(processes), MASTER_PORT=str(port))
    rank, planned = int(os.environ["RANK"]), Plan.load(run)
    (log := run / planned.jobs[folder].log).parent.mkdir(parents=True, exist_ok=True)
    start_logging(planned.jobs[folder], log, rank)
    logging.getLogger("hyperprune").handlers.pop()  # the terminal's
    with chdir(run), patch.object(_Loop, "agree", agree):
        try:
            work(planned, planned.jobs[folder], rank, threads=processes)
        except Interrupted:
            return False
        finally:
            torch.use_deterministic_algorithms(False)
            torch.backends.cudnn.deterministic = False
    return True
