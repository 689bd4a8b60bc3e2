# The run, and the helpers that the rules use.
#
# A rule's output is a stamp inside its result folder, named by a hash of the job's settings and inputs. So a
# stale result is noticed without .snakemake/, and Snakemake never deletes a result before its successor exists.

import json
import shutil
import sys

from hyperprune.workflow.resources import SLURM_RESOURCES
from hyperprune.workflow.run import CHECKED, Run

RUN = Run(workflow)
DEVICE = RUN.config.engine.device
PYTHON = sys.executable
# A job must not outlive a Snakemake that was killed.
EXEC = "exec setpriv --pdeathsig TERM" if shutil.which("setpriv") else "exec"


wildcard_constraints:
    variant=r"seed\d+/[^/]+",
    key=r"[0-9a-f]+",


def stamps_before(job):
    return list(map(ancient if RUN.stands(job) else str, RUN.inputs(job)))


def inputs_of(stage):
    return lambda wildcards: stamps_before(RUN.job(stage, wildcards))


def settings_of(stage):
    return lambda wildcards: json.dumps(RUN.job(stage, wildcards).values, sort_keys=True)


def need(stage, name):
    return lambda wildcards: RUN.needs(RUN.job(stage, wildcards)).get(name)


def resources_of(stage):
    """Those of Slurm are None elsewhere, which leaves them out."""
    return {name: need(stage, name) for name in ("processes", "nodes", "mem_mb", *SLURM_RESOURCES)}


def torchrun(stage):
    """`launch` becomes torchrun. The stage writes the first log and draws its progress on standard output."""
    return (
        "{EXEC} {PYTHON:q} -m hyperprune.workflow.launch {resources.nodes} {resources.processes} {DEVICE} "
        "{wildcards.variant:q}/" + stage + " {threads} {log[0]:q} 2> {log[1]:q}"
    )
