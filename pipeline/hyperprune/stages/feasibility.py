"""`prepare`'s checks that what the config asks for can be done with this model and data."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

from torch import Tensor

from hyperprune.config.budget import Budget, short
from hyperprune.config.federated import BUDGETS, SHARED, assigned, device_budgets, require_inside
from hyperprune.config.fields import SettingError
from hyperprune.data import Data, DataInfo
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import read_json
from hyperprune.models.heads import rows_for
from hyperprune.models.model import Card, Model
from hyperprune.plan.jobs import FORMAT, RECORD, Job
from hyperprune.plan.settings import Clients, PrepareChannels
from hyperprune.runtimes.measure import Bench, bench_for, telling_inputs
from hyperprune.runtimes.profile import table_for
from hyperprune.runtimes.quantisation import Quantisation
from hyperprune.runtimes.table import TABLE, Table
from hyperprune.search.describable import ties_for
from hyperprune.search.devices import on_device
from hyperprune.search.levers import Levers, require_reachable
from hyperprune.search.targets import Costs
from hyperprune.stages.channels.spaces import example_of, space_of
from hyperprune.stages.job import is_whole
from hyperprune.stages.tables import check_tables, device_tables
from hyperprune.stages.tryout import try_structures
from hyperprune.store.folder import read_card
from hyperprune.structure import ChannelSpace

log = logging.getLogger("hyperprune")
_PICTURES = 16


def unchanged(job: Job, *names: str) -> bool:
    """Whether the last run's result is whole, and had this origin and these settings' values."""
    if not any(is_whole(stamp) for stamp in Path(job.prepared).glob(".done-*")):
        return False
    earlier = read_json(Path(job.prepared, RECORD), FORMAT)
    same = all(earlier["settings"].get(name) == job.values.get(name) for name in names)
    return same and earlier.get("origin") == job.origin


def prepared_inputs(job: Job, model: Model) -> Tensor:
    """What the network's file is checked and timed on, from the data that this `prepare` has stored."""
    return telling_inputs(model, lambda: Data(job.staged / "data").batches("train", _PICTURES))


def _latency_table(space: ChannelSpace, bench: Bench, job: Job, int8: bool) -> Table:
    earlier = Path(job.prepared, TABLE)
    table = Table.load(earlier) if earlier.exists() and unchanged(job, "latency") else None
    if table is None or (int8 and table.int8 is None):
        table = table_for(space, bench, int8)
    table.save(job.staged / TABLE)
    return table


def check_budgets(model: Model, job: Job, settings: PrepareChannels, trained: bool = True) -> None:
    traced = cache(partial(space_of, model, settings.exclude))
    tied = cache(lambda levers: ties_for(traced(levers)) if settings.fit_config else None)
    config = replace(settings.latency, table=settings.latency.table and job.files[settings.latency.table])
    if settings.clients and (settings.tables or config.table):  # `evaluate` reads them, whatever the budgets
        check_tables(job, settings.tables, traced(("width",)))
        if config.table:
            Table.load(Path(config.table)).require_match(traced(("width",)), config)
    own_tables = _tables_by_budget(job, settings)
    try_structures(model, job, settings)
    if not settings.budgets:
        return
    budgets = {key: Budget.parse(text) for key, text in settings.budgets.items()}
    allowed = {name for levers in settings.levers.values() for name in levers}
    space = traced(_cutting(allowed))
    dense, branches = space.cost(), sum(group.branch for group in space.groups)
    log.info(
        "%s has %s MACs, %s parameters%s%s",
        *(model.card.name, short(dense.macs), short(dense.params)),
        f" and {len(space.groups) - branches} prunable groups" if "width" in allowed else "",
        f", and {branches} removable blocks" if branches else "",
    )
    bench = bench_for(model, config, prepared_inputs(job, model), trained)
    int8 = _quantisable(bench, model) if "int8" in allowed else None
    timed = [key for key, budget in budgets.items() if budget.timed and None in own_tables[key].values()]
    in_int8 = int8 is not None and any("int8" in settings.levers[key] for key in timed)
    table = _latency_table(space, bench, job, in_int8) if timed else None
    offered = Levers.of(space, example := example_of(model), "resolution" in allowed)
    for key, budget in budgets.items():
        levers = settings.levers[key]
        sizes = offered.sizes if "resolution" in levers else ()
        own = replace(offered, sizes=sizes, int8=int8 if "int8" in levers else None)
        for (where, theirs), align in product(own_tables[key].items(), settings.aligns):
            cutting = _cutting(levers)
            usual = Costs(traced(cutting), budget, align or None, table, bench, example, ties=tied(cutting))
            costs = on_device(usual, budget, theirs)
            try:
                require_reachable(costs, own, model.card.name + where)
            except InputError as error:
                raise SettingError(key, str(error)) from None
            if theirs is None and (shared := budgets.get(SHARED)):
                require_inside(key, budget, shared, costs.target().dense)


def _tables_by_budget(job: Job, settings: PrepareChannels) -> dict[str, dict[str, Table | None]]:
    """By each budget's key, the tables that it is met by, each under a device's name. None is the usual."""
    found: dict[str, dict[str, Table | None]] = {key: {"": None} for key in settings.budgets}
    if not (settings.clients and settings.tables):
        return found
    info = DataInfo.load(job.staged / "data")
    names, tables = [client.name for client in info.clients], device_tables(job, settings.tables, info)
    patterns = assigned(BUDGETS, settings.clients.exceptions, names)
    for key in (key for key, text in settings.budgets.items() if key != SHARED and Budget.parse(text).timed):
        pattern = key.removeprefix(f"{BUDGETS}.") if key.startswith(BUDGETS) else None
        under = [
            (f" on {name}", t) for name, t, own in zip(names, tables, patterns, strict=True) if own == pattern
        ]
        found[key] = dict(
            {id(table): (where if table else "", table) for where, table in under[::-1]}.values()
        )
    return found


def _quantisable(bench: Bench, model: Model) -> Quantisation | None:
    """INT8 at its fastest, if the quantiser can take the model."""
    with suppress(HyperpruneError):
        bench.size(model.net, Quantisation())
        return Quantisation()
    return None


def _cutting(levers: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in ("width", "depth") if name in levers)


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
