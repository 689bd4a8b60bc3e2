"""What each job takes of a machine, on Slurm or off it."""

from typing import Any, NamedTuple

from hyperprune.config.schema import Config
from hyperprune.config.stages import STAGES
from hyperprune.plan.jobs import Job

Needs = dict[str, Any]  # Snakemake's resources, `threads`, and the `gpu_count` on each node
CPU_MEMORY, GPU_MEMORY = 4000, 16000  # megabytes for a process; CUDA's libraries alone take gigabytes


class Kind(NamedTuple):
    """Jobs of one kind need the same."""

    rule: str
    timed: bool
    on_device: bool

    @classmethod
    def of(cls, job: Job) -> "Kind":
        return cls(job.stage, job.settings.timed, job.on_device)

    @property
    def name(self) -> str:
        return " ".join([self.rule, *["timed"] * self.timed, *["on device"] * self.on_device])


TRAINING = Kind("retrain", timed=False, on_device=True)


def layout(config: Config, kind: Kind) -> tuple[int, int]:
    """A job's nodes, and its processes on each."""
    launch, stage = config.launch, STAGES[kind.rule]
    # A client's data stays with its process. Pooled data is exported by one process, and scored on one node.
    spread = stage.shared or (stage.on_device and config.federated is not None)
    nodes = launch.nodes if (stage.trains and kind.on_device) or (spread and config.federated) else 1
    return nodes, launch.processes if spread else 1


def local_needs(config: Config, kind: Kind, cores: int, gpus: int = 0, alike: int = 1) -> Needs:
    """A job that measures latency takes all cores, so that it runs alone.

    Any other leaves cores to as many of the plan's `alike` jobs of its rule as the machine has `gpus` for.
    """
    nodes, processes = layout(config, kind)
    gpus *= kind.on_device
    share = max(1, cores // max(1, min(gpus // processes, alike)))
    return {
        "threads": cores if kind.timed or kind.rule == "prepare" else config.launch.threads or share,
        "processes": processes,
        "nodes": nodes,
        "mem_mb": (config.launch.memory_mb or (GPU_MEMORY if gpus else CPU_MEMORY)) * processes,
    }
