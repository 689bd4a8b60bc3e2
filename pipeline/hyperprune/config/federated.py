"""The `federated` section."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from hyperprune.config.budget import Budget
from hyperprune.config.fields import SettingError, setting
from hyperprune.errors import suggest

PARTITIONS = ("iid", "dirichlet", "shards", "own")
DEFAULT_CLIENTS = 10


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
class FederatedConfig(RoundConfig, PartitionConfig):
    shared_budget: str = setting("macs=80%", "Ceiling of the shared network, inside which the devices' lie.")
    device_budgets: dict[str, str] = setting(
        {}, "Budgets that replace `search.budgets` for some devices, by name or glob: `{device0: macs=25%}`."
    )
    retrain: str = setting(
        "device",
        "Each client trains the `shared` network, its `device`'s, or an `adaptive` one that still moves.",
        choices=("shared", "device", "adaptive"),
    )


def member_name(client: int) -> str:
    return f"device{client}"


def device_budgets(usual: str, exceptions: Mapping[str, str], names: Sequence[str]) -> list[Budget]:
    """The budget of each of the clients called `names`. Of several patterns that match, the last counts."""
    budgets = [usual] * len(names)
    for pattern, budget in exceptions.items():
        matched = [
            client
            for client, name in enumerate(names)
            if any(each == pattern or fnmatchcase(each, pattern) for each in (name, member_name(client)))
        ]
        if not matched:
            raise SettingError(
                f"federated.device_budgets.{pattern}", f"names no client. {suggest(pattern, names)}"
            )
        for client in matched:
            budgets[client] = budget
    return [Budget.parse(budget) for budget in budgets]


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
