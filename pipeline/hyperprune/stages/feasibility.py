"""`prepare`'s checks that what the config asks for can be done with this model and data."""

import logging
from dataclasses import replace
from pathlib import Path

from hyperprune.config.budget import Budget, short
from hyperprune.config.federated import device_budgets, require_inside
from hyperprune.config.fields import SettingError
from hyperprune.config.schema import LatencyConfig
from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.files import read_json
from hyperprune.models.classifier import Card, Classifier
from hyperprune.models.heads import rows_for
from hyperprune.plan.jobs import FORMAT, PREPARE, RECORD, Job
from hyperprune.plan.settings import Clients, PrepareChannels
from hyperprune.runtimes.measure import bench_for
from hyperprune.runtimes.profile import table_for
from hyperprune.runtimes.table import TABLE, Table
from hyperprune.search.targets import target_for
from hyperprune.stages.job import is_whole
from hyperprune.store.folder import read_card
from hyperprune.structure import ChannelSpace, trace

log = logging.getLogger("hyperprune")


def unchanged(job: Job, *names: str) -> bool:
    """Whether the last run's result is whole, and had this origin and these settings' values."""
    if not any(is_whole(stamp) for stamp in Path(PREPARE).glob(".done-*")):
        return False
    earlier = read_json(Path(PREPARE, RECORD), FORMAT)
    same = all(earlier["settings"].get(name) == job.values.get(name) for name in names)
    return same and earlier.get("origin") == job.origin


def _latency_table(model: Classifier, space: ChannelSpace, job: Job, config: LatencyConfig) -> Table:
    if Path(PREPARE, TABLE).exists() and unchanged(job, "latency"):
        table = Table.load(Path(PREPARE, TABLE))
    else:
        config = replace(config, table=config.table and job.files[config.table])
        table = table_for(space, bench_for(model, config))
    table.save(job.staged / TABLE)
    return table


def check_budgets(model: Classifier, job: Job, settings: PrepareChannels) -> None:
    if not settings.budgets:
        return
    space = trace(model.net, model.normalise(model.example()), settings.exclude)
    dense = space.cost()
    log.info(
        "%s has %s MACs, %s parameters and %d prunable groups",
        *(model.card.name, short(dense.macs), short(dense.params), len(space.groups)),
    )
    budgets = {key: Budget.parse(text) for key, text in settings.budgets.items()}
    table = _latency_table(model, space, job, settings.latency) if settings.timed else None
    for key, budget in budgets.items():
        try:
            targets = [target_for(space, budget, model.card.name, n or None, table) for n in settings.aligns]
        except InputError as error:
            raise SettingError(key, str(error)) from None
        if shared := budgets.get("federated.shared_budget"):
            require_inside(key, budget, shared, targets[0].dense)


def check_clients(info: DataInfo, settings: Clients) -> None:
    count = len(info.clients)
    device_budgets("macs=100%", settings.exceptions, [client.name for client in info.clients])
    if settings.processes > count:
        raise SettingError(
            "launch.processes", f"{settings.processes} in all are too many for {count} clients. Use fewer."
        )
    for section, batch, passes in settings.batches:
        if batch < 2 * passes * count:
            raise SettingError(
                f"{section}.batch_size",
                f"is global, and {batch} leaves each of {count} clients fewer than 2 examples in a pass. "
                f"Use at least {2 * passes * count}.",
            )


def check_ensemble(card: Card, folders: list[Path]) -> None:
    for i, folder in enumerate(folders):
        other = read_card(folder)
        if rows_for(other.classes, card.classes) is None or "video" not in other.options:
            raise SettingError(
                f"video.ensemble[{i}]", "is no video model of this data's classes. Use one that is."
            )
