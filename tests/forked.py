"""What runs in a fork of a process that has torch imported, which spares a test seconds for each job."""

import logging
import os
import sys
from pathlib import Path

from hyperprune import cli
from hyperprune.cli.run import config_from
from hyperprune.config.stages import STAGES
from hyperprune.plan.entries import ENTRIES
from hyperprune.plan.families import make_plan
from hyperprune.plan.jobs import PREPARE, REPORT, Plan
from hyperprune.processes import plain_errors
from hyperprune.stages.job import start_logging
from hyperprune.workflow.folder import check_places, run_folder
from hyperprune.workflow.staleness import explanation, stale_jobs

IMPORTS = [
    *(f"hyperprune.stages.{entry.replace(':', '.')}" for entry in ENTRIES),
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


def job(folder):
    from hyperprune.stages.__main__ import lead

    plan = Plan.load(Path())
    lead(plan, plan.jobs[folder], threads=1)


def chain(words, until):
    """A config's unfinished jobs, one after another."""
    from hyperprune.stages.__main__ import check, lead
    from hyperprune.stages.report import report

    config = config_from(words)
    folder, plan = run_folder(config), make_plan(config)
    check_places(folder, plan)
    stale = stale_jobs(folder, plan, lambda: True)
    print(explanation(stale))
    plan.save(folder)
    os.chdir(folder)
    for job in map(plan.jobs.get, stale):
        if [*STAGES].index(job.stage) <= [*STAGES].index(until):
            start_logging(job, Path(os.devnull))
            logging.getLogger("hyperprune").handlers[-1].setLevel(logging.DEBUG)  # the screen is the log too
            if job.stage == REPORT:
                report(Path.cwd())
            else:
                (check if job.stage == PREPARE else lead)(plan, job, threads=1)
