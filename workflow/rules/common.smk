# The run, and the helpers that the rules use.
#
# A rule's output is a stamp inside its result folder, named by a hash of the job's settings and inputs. So a
# stale result is noticed without .snakemake/, and Snakemake never deletes a result before its successor exists.

import json
import os

from hyperprune.workflow.allocation import SLURM_RESOURCES
from hyperprune.workflow.run import Run

RUN = Run(workflow, config)
MODEL_FILE = r"([^/]+/)?(model\.((int8\.)?onnx|json|safetensors)|quantisation\.json)"


def stamp_of(stage):
    return RUN.path(rf"{{variant,seed\d+/[^/]+}}/{stage}/.done-{{key,[0-9a-f]+}}")


def log_of(stage, suffix):
    return RUN.path(f"{{variant}}/logs/{stage}-{{key}}.{suffix}")


def stamps_of(job, folders):
    """Their times mean nothing while `job` stands, as copying a run sets them in any order."""
    flag = ancient if RUN.stands(job) else str
    return [flag(RUN.path(RUN.plan.jobs[folder].stamp)) for folder in sorted(set(folders))]


def checks_of(job):
    """A job that runs waits for `prepare`. Through one that stands, Snakemake would overlook users' rules."""
    if job.folder in RUN.stale:
        return RUN.checked
    apart = RUN.stands(job) and os.path.exists(RUN.checked)
    return before_update(ancient(RUN.checked)) if apart else ancient(RUN.checked)


def inputs_of(stage):
    def stamps(wildcards):
        job = RUN.job(stage, wildcards)
        return stamps_of(job, job.inputs.values()) + [checks_of(job)] * (job is not RUN.prepare)

    return stamps


def stamp_beside(wildcards):
    job = RUN.plan.jobs[wildcards.result]
    return stamps_of(job, [job.folder])


def settings_of(stage):
    return lambda wildcards: json.dumps(RUN.job(stage, wildcards).values, sort_keys=True)


def command_of(stage):
    """As it follows from `threads`, Snakemake does not rerun a job because its paths have changed."""
    return lambda wildcards, threads: RUN.command(RUN.job(stage, wildcards), threads)


def need(stage, name):
    return lambda wildcards: RUN.needs(RUN.job(stage, wildcards)).get(name)


def resources_of(stage):
    """Those of Slurm are None elsewhere, which leaves them out."""
    return {name: need(stage, name) for name in ("processes", "nodes", "mem_mb", *SLURM_RESOURCES)}
