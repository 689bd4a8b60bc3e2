"""`hyperprune profile`: measure a latency table on this machine, for `latency.table` on another."""

from pathlib import Path

from hyperprune.cli.subject import Subject
from hyperprune.config.merge import merge
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import InputError
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.profile import table_for
from hyperprune.runtimes.table import Table
from hyperprune.structure import trace


def profile(subject: Subject, settings: dict[str, str], output: Path) -> int:
    if len(subject.inputs) > 1:
        raise InputError("--input: latency is measured for models of one input. Give it once.")
    if output.is_dir():
        raise InputError(f"--output: {output} is a folder. Name a file, such as {output / 'latency.json'}.")
    if output.exists():
        try:
            Table.load(output)
        except InputError:
            raise InputError(
                f"--output: {output} exists, and is no latency table. Name another file."
            ) from None
    config = merge(LatencyConfig, [settings], "latency.")
    space = trace(subject.net, subject.inputs)
    table = table_for(space, Bench(space.model, subject.inputs[0], config))
    table.save(output)
    print(
        f"{subject.name} takes {table.dense_ms:.3g} ms in {table.runtime} on {table.machine}. Wrote {output}"
    )
    return 0
