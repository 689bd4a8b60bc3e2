"""The `slurm` section: what each rule asks the cluster for."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from hyperprune.config.fields import SettingError, setting
from hyperprune.config.merge import merge
from hyperprune.config.stages import STAGES
from hyperprune.errors import suggest

RULES = tuple(name for name, stage in STAGES.items() if stage.submitted)


@dataclass
class RequestConfig:
    partition: str | None = setting(None, "Default: the cluster's.")
    account: str | None = setting(None, "Default: your usual one.")
    minutes: int | None = setting(
        None, "Time limit of a job. Default: 720, or the partition's limit if that is lower.", least=1
    )
    memory_mb: int | None = setting(
        None, "On each node. Default: `launch.memory_mb` for each process.", least=1
    )
    cpus: int | None = setting(
        None,
        "On each node. Default: `launch.threads`, else 4 for each process if the nodes have them.",
        least=1,
    )
    gpus: int | None = setting(
        None,
        "On each node, for jobs that use them. Default: one for each process, if any node has GPUs.",
        least=0,
    )
    gpu_type: str | None = setting(None, "As Slurm names it, such as `a100`.")
    exclusive: bool | None = setting(
        None, "Give a job that measures latency a whole node. Default: if that has no GPUs."
    )
    extra: list[str] = setting([], "Further `sbatch` options, such as `[--qos=long]`.")


@dataclass
class SlurmConfig(RequestConfig):
    warning_seconds: int = setting(120, "How long before its time limit a job saves and stops.", least=1)
    rules: dict[str, Any] = setting({}, "Other values for some rules, such as `{pretrain: {minutes: 2880}}`.")

    def request(self, rule: str) -> RequestConfig:
        shared = {entry.name: asdict(self)[entry.name] for entry in fields(RequestConfig)}
        return merge(RequestConfig, [shared, self.rules.get(rule, {})], f"slurm.rules.{rule}.")

    def check(self) -> None:
        for rule in self.rules:
            if rule not in RULES:
                raise SettingError(f"slurm.rules.{rule}", f"is not a rule. {suggest(rule, RULES)}")
            self.request(rule)
