"""The devices' own latency tables: checking them, and what they predict."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from hyperprune.config.federated import TABLES, assigned
from hyperprune.config.fields import SettingError
from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.plan.jobs import Job
from hyperprune.runtimes.table import Predictor, Table, signature
from hyperprune.structure import ChannelSpace

log = logging.getLogger("hyperprune")


def device_tables(job: Job, given: Mapping[str, str], info: DataInfo) -> list[Table | None]:
    """Each client's, from fingerprints by pattern. Clients with one file share one object."""
    tables = {known: Table.load(Path(job.files[known])) for known in set(given.values())}
    patterns = assigned(TABLES, given, [client.name for client in info.clients])
    return [None if pattern is None else tables[given[pattern]] for pattern in patterns]


def check_tables(job: Job, given: Mapping[str, str], space: ChannelSpace) -> None:
    """A table speaks for its device, so its runtime, batch and threads need not be this machine's."""
    for pattern, known in given.items():
        key, path = f"{TABLES}.{pattern}", Path(job.files[known])
        try:
            table = Table.load(path)
        except InputError as error:
            raise SettingError(key, str(error)) from None
        if missing := [layer for layer in space.layers if signature(layer) not in table.layers]:
            raise SettingError(
                key,
                f"{path} has no times for {missing[0].path} ({signature(missing[0])}). "
                "Run `hyperprune profile` on that device for this model, input size and number of classes.",
            )
        log.info(
            "%s: by %s, the dense network takes %.3g ms on %s (%s, batch_size %d, threads %d)",
            *(
                pattern,
                path.name,
                table.dense_ms,
                table.machine,
                table.runtime,
                table.batch_size,
                table.threads,
            ),
        )


def predicted(table: Table, space: ChannelSpace, widths: Mapping[str, int] | None) -> dict[str, float | str]:
    """For the row of a device with these kept channels, or with all."""
    counts = [widths[g.name] * g.units // g.width if widths else g.units for g in space.groups]
    ms = float(Predictor(space, table)(torch.tensor(counts, dtype=torch.float64)))
    return {"predicted_ms": ms, "predicted_speedup": table.dense_ms / ms, "predicted_on": table.machine}
