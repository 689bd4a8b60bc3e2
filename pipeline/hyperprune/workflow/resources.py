"""What each job takes: cores of this machine, or an allocation on Slurm."""

import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hyperprune.config.schema import Config
from hyperprune.config.slurm import RULES
from hyperprune.config.stages import STAGES
from hyperprune.errors import InputError
from hyperprune.workflow.slurm import partition

Needs = dict[str, Any]  # Snakemake's resources, and `threads`
SLURM_RESOURCES = (
    *(
        "slurm_partition",
        "slurm_account",
        "runtime",
        "cpus_per_task",
        "gres",
        "tasks_per_gpu",
        "tasks",
        "mpi",
    ),
    *("qos", "constraint", "slurm_extra"),
)
_MINUTES, _CPUS = 720, 4
_EARLY = 60  # seconds by which Slurm may send its warning sooner


def kind(rule: str, timed: bool) -> str:
    """Jobs of one rule differ only in whether they measure latency."""
    return f"{rule} timed" if timed else rule


def local_needs(config: Config, rule: str, timed: bool, cores: int) -> Needs:
    """A job that measures latency takes all cores, so that it runs alone."""
    launch, stage = config.launch, STAGES[rule]
    # A client's data stays with its process. Pooled data is exported by one process, and scored on one node.
    spread = stage.shared or (stage.on_device and config.federated is not None)
    processes = launch.processes if spread else 1
    return {
        "threads": cores if timed or rule == "prepare" else launch.threads or cores,
        "processes": processes,
        "nodes": launch.nodes if stage.trains or (spread and config.federated) else 1,
        "mem_mb": launch.memory_mb * processes,
    }


def slurm_needs(config: Config, paths: Iterable[Path]) -> dict[str, Needs]:
    """For each kind of job. `paths` will stand in the `sbatch` line, which passes through three shells."""
    if re.search(r"\s", sys.executable):
        raise InputError(
            f"{sys.executable}: Snakemake cannot start Slurm jobs from a Python with a space in its path. "
            "Make the virtual environment elsewhere."
        )
    for path in paths:
        if unsafe := re.search(r"""[$`'"\\%{}]""", str(path)):
            raise InputError(f"{path}: Snakemake cannot hand Slurm a path with {unsafe[0]} in it. Rename it.")
    return {kind(rule, timed): _request(config, rule, timed) for rule in RULES for timed in (False, True)}


def _request(config: Config, rule: str, timed: bool) -> Needs:
    asked, needs = config.slurm.request(rule), local_needs(config, rule, timed, 0)
    offered, processes, nodes = partition(asked.partition), needs["processes"], needs["nodes"]
    if nodes > offered.nodes:
        raise InputError(
            f"launch.nodes: {nodes} is more than the {offered.nodes} of {offered.name}. Use fewer."
        )
    minutes = asked.minutes or min(_MINUTES, offered.minutes or _MINUTES)
    if offered.minutes and minutes > offered.minutes:
        raise InputError(
            f"slurm.minutes: {minutes} is over the limit of {offered.name}. "
            f"Use at most {offered.minutes}; a job that runs out of time resumes."
        )
    if 60 * minutes <= config.slurm.warning_seconds + _EARLY:
        raise InputError(
            f"slurm.minutes: {minutes} leaves {rule} no time before its warning. "
            "Raise it, or lower slurm.warning_seconds."
        )
    cpus = asked.cpus or config.launch.threads or min(_CPUS * processes, offered.cpus)
    gpus = asked.gpus
    if gpus is None:
        wanted = config.engine.device == "cuda" or (config.engine.device == "auto" and offered.gpus)
        gpus = processes if wanted and STAGES[rule].on_device else 0
    options = [
        f"--signal=TERM@{config.slurm.warning_seconds}",
        *["--exclusive"] * (timed and asked.exclusive),
    ]
    for option in asked.extra:  # the plugin takes these two only as resources
        if named := re.fullmatch(r"--(qos|constraint)=(.*)", option):
            needs[named[1]] = named[2]
        else:
            options.append(option)
    needs |= {
        "threads": cpus,
        "cpus_per_task": cpus,
        "mem_mb": asked.memory_mb or needs["mem_mb"],
        "runtime": minutes,
        "slurm_partition": offered.name,
        "slurm_account": asked.account,
        "slurm_extra": shlex.join(options),
    }
    if gpus:
        needs |= {"gres": ":".join(filter(None, ("gpu", asked.gpu_type, str(gpus)))), "tasks_per_gpu": 0}
    # With `mpi`, the plugin leaves `srun` to the launch line.
    return needs | ({"tasks": nodes, "mpi": "srun"} if nodes > 1 else {})
