"""Evaluate a federation's networks, and say what each device's own latency table predicts for its one."""

from hyperprune.plan.settings import EvaluateDevices
from hyperprune.runtimes.table import Table
from hyperprune.stages.channels.spaces import space_of
from hyperprune.stages.context import Context
from hyperprune.stages.evaluate import picture_rows, save_rows
from hyperprune.stages.tables import device_tables, predicted


def evaluate(context: Context, settings: EvaluateDevices) -> None:
    rows = picture_rows(context, settings.latency)
    if context.leads:
        space = space_of(context.model("dense"), settings.exclude)
        usual = Table.load(context.file(settings.usual)) if settings.usual else None
        tables = device_tables(context.job, settings.tables, context.data.info)
        for row, own in zip(rows[1:], tables, strict=True):
            if table := own or usual:
                row |= predicted(table, space, row.get("widths"))
    save_rows(context, rows)
