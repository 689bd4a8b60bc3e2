"""The `federated` section."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from hyperprune.config.budget import Budget
from hyperprune.config.fields import SettingError, setting
from hyperprune.config.training import TrainConfig
from hyperprune.errors import suggest

PARTITIONS = ("iid", "dirichlet", "shards", "own")
DEFAULT_CLIENTS = 10
BUDGETS, TABLES, SHARED = (f"federated.{key}" for key in ("device_budgets", "device_tables", "shared_budget"))


@dataclass
class PartitionConfig:
    clients: int | None = setting(
        None, f"Default: {DEFAULT_CLIENTS}, or as many as the data names.", least=1, most=100_000
    )
    partition: str | None = setting(
        None,
        "`iid`, `dirichlet`, `shards`, or the data's `own`. Default: `own` if it has one, else `dirichlet`.",
        choices=PARTITIONS,
    )
    alpha: float = setting(0.5, "`dirichlet`: the lower, the more the clients' label mixes differ.", above=0)
    shards: int = setting(2, "`shards`: pieces of the label-sorted data that each client gets.", least=1)


@dataclass
class RoundConfig:
    local_steps: int = setting(5, "Steps that each client takes between two averages.", least=1)
    participation: float = setting(1.0, "Share of the clients that take part in a round.", above=0, most=1)
    weighting: str = setting(
        "size",
        "Weigh clients by the `size` of their training data, or as `equal`.",
        choices=("size", "equal"),
    )
    average_optimizer: bool = setting(
        True, "Average the optimiser's state too; else each client keeps its own."
    )


@dataclass
class PersonalConfig:
    prior: bool = setting(True, "Add to each device's logits what its client's label mix says.")
    epochs: int | None = setting(
        None, "Of fine-tuning each device on its client's data. Default: 1, or 0 without validation.", least=0
    )
    batch_size: int = setting(32, "Of one client, in that fine-tuning. Segmentation has 8.", least=1)
    lr: float | None = setting(
        None, "Its peak rate, with AdamW. Default: 0.2% of the weights' size.", above=0
    )

    def epochs_for(self, counts: Mapping[str, int]) -> int:
        """Fine-tuning harms clients that are alike, and only a validation split shows that."""
        return int(counts["val"] > 0) if self.epochs is None else self.epochs

    def training(self, epochs: int, size: float) -> TrainConfig:
        """For weights of this typical size."""
        config = TrainConfig(epochs, self.batch_size, "adamw", lr=self.lr or 0.002 * size)
        return config.resolved(self.batch_size)


@dataclass
class FederatedConfig(RoundConfig, PartitionConfig):
    shared_budget: str = setting("macs=80%", "Ceiling of the shared network, inside which the devices' lie.")
    device_budgets: dict[str, str] = setting(
        {}, "Budgets that replace `search.budgets` for some devices, by name or glob: `{device0: macs=25%}`."
    )
    device_tables: dict[str, str] = setting(
        {}, "Files that `hyperprune profile` made on some devices, by name or glob: `{device0: pi.json}`."
    )
    retrain: str = setting(
        "device",
        "Each client trains the `shared` network, its `device`'s, or an `adaptive` one that still moves.",
        choices=("shared", "device", "adaptive"),
    )
    personalise: PersonalConfig = field(default_factory=PersonalConfig)


def member_name(client: int) -> str:
    return f"device{client}"


def assigned(key: str, patterns: Iterable[str], names: Sequence[str]) -> list[str | None]:
    """For each of the clients called `names`, the last of the `patterns` under `key` that matches, if any."""
    found: list[str | None] = [None] * len(names)
    for pattern in patterns:
        matched = [
            client
            for client, name in enumerate(names)
            if any(each == pattern or fnmatchcase(each, pattern) for each in (name, member_name(client)))
        ]
        if not matched:
            raise SettingError(f"{key}.{pattern}", f"names no client. {suggest(pattern, names)}")
        for client in matched:
            found[client] = pattern
    return found


def device_budgets(usual: str, exceptions: Mapping[str, str], names: Sequence[str]) -> list[Budget]:
    patterns = assigned(BUDGETS, exceptions, names)
    return [Budget.parse(usual if pattern is None else exceptions[pattern]) for pattern in patterns]


def require_inside(key: str, device: Budget, shared: Budget, dense: float | None = None) -> None:
    """A share and an amount can be compared only once the `dense` network's cost is known."""
    comparable = device.resource == shared.resource and (
        dense or (device.unit == "%") == (shared.unit == "%")
    )
    if comparable and device.ceiling(dense or 1) > shared.ceiling(dense or 1):
        raise SettingError(
            key,
            f"{device} is above federated.shared_budget, {shared}, and a device's network lies inside the "
            "shared one. Lower this budget, or raise that one.",
        )
