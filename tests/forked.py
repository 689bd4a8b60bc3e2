"""What runs in a fork of a process that has torch imported, which spares a test seconds for each job."""

import os
import shutil
import sys
from pathlib import Path

from hyperprune import cli
from hyperprune.cli.run import config_from
from hyperprune.cli.workflow import plain_errors, run_folder
from hyperprune.config.jobs import PREPARE, REPORT
from hyperprune.config.plan import make_plan
from hyperprune.stages.job import is_whole, publish, start_logging

STAGES = ("prepare", "pretrain", "search", "export", "retrain", "evaluate", "report")
IMPORTS = [
    *(f"hyperprune.stages.{stage}" for stage in STAGES),
    *("torch._dynamo", "torch.onnx", "torchvision", "onnx"),
]


def main(function, arguments, cwd, environment, screen):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(screen, os.O_WRONLY | os.O_APPEND), stream.fileno())
    with plain_errors():
        sys.exit(function(*arguments))


def command(words):
    sys.argv[1:] = words
    return cli.main()


def chain(words, until):
    """A config's unfinished jobs, one after another."""
    import torch

    from hyperprune.stages.__main__ import lead
    from hyperprune.stages.prepare import prepare
    from hyperprune.stages.report import report

    config = config_from(words)
    plan, folder = make_plan(config), run_folder(config)
    plan.save(folder)
    os.chdir(folder)
    torch.manual_seed(0)
    for job in plan.jobs.values():
        if is_whole(job.stamp) or STAGES.index(job.stage) > STAGES.index(until):
            continue
        start_logging(job, Path(os.devnull))
        if job.stage == PREPARE:
            shutil.rmtree(job.work, ignore_errors=True)
            job.staged.mkdir(parents=True)
            prepare(job)
            publish(job)
        elif job.stage == REPORT:
            report(Path.cwd())
        else:
            lead(plan, job, threads=1)
