"""What each kind of job asks Slurm for."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from hyperprune.config.schema import Config
from hyperprune.config.slurm import RequestConfig
from hyperprune.errors import InputError
from hyperprune.workflow import sbatch
from hyperprune.workflow.resources import CPU_MEMORY, GPU_MEMORY, Kind, Needs, layout
from hyperprune.workflow.slurm import Nodes, Partition, objection, partition

SLURM_RESOURCES = (
    *("slurm_partition", "slurm_account", "runtime", "cpus_per_task", "gres", "tasks_per_gpu", "tasks"),
    *("mpi", "qos", "constraint", "slurm_extra"),
)
EARLY = 60  # seconds by which Slurm may send its warning sooner
_MINUTES, _CPUS = 720, 4
_PLACING = {"--constraint", "--exclude", "--nodefile", "--nodelist", "--reservation"}


def slurm_needs(config: Config, kinds: Collection[Kind], paths: Iterable[Path]) -> dict[str, Needs]:
    """By the kinds' names. `paths` will stand in the `sbatch` line, which passes through three shells."""
    if re.search(r"\s", sys.executable):
        raise InputError(
            f"{sys.executable}: Snakemake cannot start Slurm jobs from a Python with a space in its path. "
            "Make the virtual environment elsewhere."
        )
    for path in paths:
        if unsafe := re.search(r"""[$`'"\\%{}]""", str(path)):
            raise InputError(f"{path}: Snakemake cannot hand Slurm a path with {unsafe[0]} in it. Rename it.")
    requests = [_Request(config, kind) for kind in kinds]
    beside_gpus = {each for r in requests if r.gpus and r.kind.timed for each in r.fitting}
    return {request.kind.name: request.needs(beside_gpus) for request in requests}


class _Request:
    def __init__(self, config: Config, kind: Kind) -> None:
        self._config, self.kind = config, kind
        self._asked: RequestConfig = config.slurm.request(kind.rule)
        self._offered: Partition = partition(self._asked.partition)
        self._options = sbatch.parse(self._asked.extra)
        self._nodes, self._processes = layout(config, kind)
        self._on_device = kind.on_device and config.engine.device != "cpu"
        self.gpus = self._gpus()
        self.fitting = self._with_gpus() if self.gpus else list(self._offered.nodes)
        if self._nodes > _count(self.fitting):
            raise InputError(
                f"launch.nodes: {self._nodes} is more than the {_count(self.fitting)} of {self._offered.name}"
                f"{' that have such GPUs' * bool(self.gpus)}. Use fewer."
            )

    def needs(self, beside_gpus: Collection[Nodes]) -> Needs:
        """`beside_gpus` are the nodes on which the run's GPU jobs measure latency."""
        asked, options, nodes = self._asked, dict(self._options), self.fitting
        if options and (problem := objection(self._offered.name, asked.account, *sbatch.words_of(options))):
            raise InputError(f"slurm.extra: sbatch refuses it ({problem}). Correct it, or leave it out.")
        if self.kind.timed:
            nodes = self._for_timing(beside_gpus)
            if others := [each.names for each in self.fitting if each not in nodes]:
                options["--exclude"] = ",".join(others)
            if not any(each.gpus for each in nodes) if asked.exclusive is None else asked.exclusive:
                options.setdefault("--exclusive")
        cpus = self._cpus(nodes)
        needs: Needs = {
            **{"nodes": self._nodes, "processes": self._processes, "gpu_count": self.gpus},
            **{"threads": cpus, "cpus_per_task": cpus, "mem_mb": self._memory(nodes)},
            **{"runtime": self._minutes(), "slurm_partition": self._offered.name},
            "slurm_account": asked.account,
        }
        # The executor takes these two only as resources.
        needs |= {name[2:]: options.pop(name) for name in ("--qos", "--constraint") if name in options}
        if self.gpus:
            gpus = ":".join(filter(None, (asked.gpu_type, str(self.gpus))))
            if re.fullmatch(r"[\w.:]+", gpus, re.ASCII):
                needs |= {"gres": f"gpu:{gpus}", "tasks_per_gpu": 0}
            else:  # its `gres` cannot hold a type such as v100-32
                options["--gpus-per-node"] = gpus
        warning = {"--signal": f"TERM@{self._config.slurm.warning_seconds}"}
        needs["slurm_extra"] = sbatch.shell_line({**warning, **options})
        # With `mpi`, the executor leaves `srun` to the launch line.
        return needs | ({"tasks": self._nodes, "mpi": "srun"} if self._nodes > 1 else {})

    def _gpus(self) -> int:
        """One for each process that uses one. A rule's own number stands, as some clusters demand GPUs."""
        asked, device = self._asked, self._config.engine.device
        used = self._processes if self._on_device else 0
        if asked.gpus is None:
            wanted = device == "cuda" or asked.gpu_type or any(each.gpus for each in self._offered.nodes)
            return used if wanted else 0
        if asked.gpus < used and (asked.gpus or device == "cuda"):
            raise InputError(
                f"slurm.gpus: {asked.gpus} is too few for {self.kind.rule}, which needs {used} on each node. "
                "Leave it unset, or lower launch.processes."
            )
        own = "gpus" in self._config.slurm.rules.get(self.kind.rule, {})
        return asked.gpus if own else min(asked.gpus, used)

    def _with_gpus(self) -> list[Nodes]:
        wanted, name, nodes = self._asked.gpu_type, self._offered.name, self._offered.nodes
        types = {kind for each in nodes for kind, _ in each.gpus}
        if not types:
            raise InputError(
                f"slurm.partition: {name} has no GPUs, which {self.kind.rule} asks for. "
                "Name one that has, or set engine.device=cpu."
            )
        if wanted and wanted not in types:
            fix = f"Choose from {named}, or leave" if (named := ", ".join(sorted(types - {""}))) else "Leave"
            raise InputError(f"slurm.gpu_type: {name} has no {wanted!r}. {fix} it unset.")
        if (most := max(each.gpu_count(wanted) for each in nodes)) < self.gpus:
            raise InputError(
                f"launch.processes: {self.kind.rule} asks for {self.gpus} GPUs on a node, and those of "
                f"{name} have at most {most}. Use fewer, and more launch.nodes."
            )
        return [each for each in nodes if each.gpu_count(wanted) >= self.gpus]

    def _for_timing(self, beside_gpus: Collection[Nodes]) -> list[Nodes]:
        """What a search timed is timed again on the same sort of node. Else on one that is cheap to empty."""
        if self.gpus or _PLACING & self._options.keys():
            return self.fitting
        up = (each for each in self.fitting if each.up)
        roomy = [n for n in up if n.cpus >= self._cpus([n]) and n.memory_mb >= self._memory([n])]
        chosen = [each for each in roomy if each in beside_gpus] or [each for each in roomy if not each.gpus]
        return chosen if _count(chosen) >= self._nodes else self.fitting

    def _cpus(self, nodes: Sequence[Nodes]) -> int:
        config = self._config
        # A job that took all cores of a GPU node would keep others from its GPUs.
        most = min(max(1, each.cpus // 2) if each.gpus and not self.gpus else each.cpus for each in nodes)
        cpus = self._asked.cpus or config.launch.threads or min(_CPUS * self._processes, most)
        return max(cpus, config.latency.threads) if self.kind.timed else cpus

    def _memory(self, nodes: Sequence[Nodes]) -> int:
        if given := self._asked.memory_mb or (self._config.launch.memory_mb or 0) * self._processes:
            return given
        least = CPU_MEMORY * self._processes
        if not (self.gpus and self._on_device):
            return least
        share = min(each.memory_mb * self.gpus // each.gpu_count() for each in nodes)  # that of its GPUs
        return max(least, min(GPU_MEMORY * self._processes, share))

    def _minutes(self) -> int:
        limit = self._offered.minutes
        minutes = self._asked.minutes or min(_MINUTES, limit or _MINUTES)
        if limit and minutes > limit:
            raise InputError(
                f"slurm.minutes: {minutes} is over the limit of {self._offered.name}. "
                f"Use at most {limit}; a job that runs out of time resumes."
            )
        if 60 * minutes <= self._config.slurm.warning_seconds + EARLY:
            raise InputError(
                f"slurm.minutes: {minutes} leaves {self.kind.rule} no time before its warning. "
                "Raise it, or lower slurm.warning_seconds."
            )
        return minutes


def _count(nodes: Iterable[Nodes]) -> int:
    return sum(each.count for each in nodes)
