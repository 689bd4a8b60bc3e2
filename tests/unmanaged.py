"""A config's jobs one after another in one process, which spares a test their start-up."""

import os
import sys
from pathlib import Path

import torch

from hyperprune.cli.run import config_from
from hyperprune.cli.workflow import run_folder
from hyperprune.config.jobs import PREPARE, REPORT
from hyperprune.config.plan import make_plan
from hyperprune.stages.__main__ import lead
from hyperprune.stages.job import publish
from hyperprune.stages.prepare import prepare
from hyperprune.stages.report import report

if __name__ == "__main__":
    config = config_from(sys.argv[1:])
    plan, folder = make_plan(config), run_folder(config)
    plan.save(folder)
    os.chdir(folder)
    torch.manual_seed(0)
    for job in plan.jobs.values():
        if job.stage == PREPARE:
            job.staged.mkdir(parents=True)
            prepare(job)
            publish(job)
        elif job.stage == REPORT:
            report(Path.cwd())
        else:
            lead(plan, job, threads=1)
