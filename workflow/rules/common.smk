# The run, and the helpers that the rules use.
#
# A rule's output is a stamp inside its result folder, named by a hash of the job's settings and inputs. So a
# stale result is noticed without .snakemake/, and Snakemake never deletes a result before its successor exists.

import json
import shutil
import sys

from hyperprune.cli.workflow import CHECKED, Run

RUN = Run(
    workflow.config_settings.configfiles, dict(workflow.config_settings.config), workflow.is_main_process
)
LAUNCH = RUN.config.launch
EXPORTERS = LAUNCH.processes if RUN.config.federated else 1  # a client's data stays with its process
PYTHON = sys.executable
# A job must not outlive a Snakemake that was killed.
EXEC = "exec setpriv --pdeathsig TERM" if shutil.which("setpriv") else "exec"


wildcard_constraints:
    variant=r"seed\d+/[^/]+",
    key=r"[0-9a-f]+",


def inputs_of(stage):
    return lambda wildcards: RUN.inputs(RUN.job(stage, wildcards))


def settings_of(stage):
    return lambda wildcards: json.dumps(RUN.job(stage, wildcards).settings, sort_keys=True)


def all_cores():
    """A job that measures latency takes them all, so that it runs alone."""
    return workflow.cores


def training_threads():
    return LAUNCH.threads or workflow.cores


def search_threads(wildcards):
    return all_cores() if "latency" in RUN.job("search", wildcards).settings else training_threads()


def torchrun(stage):
    """The stage writes the first log and draws its progress on standard output."""
    return (
        "{EXEC} {PYTHON:q} -m torch.distributed.run --standalone --local-addr 127.0.0.1 "
        "--nproc-per-node {resources.processes} -m hyperprune.stages {wildcards.variant:q}/" + stage + " "
        "{threads} {log[0]:q} 2> {log[1]:q}"
    )
