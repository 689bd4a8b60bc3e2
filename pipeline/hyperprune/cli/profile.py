"""`hyperprune profile`: measure a latency table on this machine, for `latency.table` on another."""

from pathlib import Path

from torch import nn

from hyperprune.cli.subject import Subject
from hyperprune.config.merge import merge
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.models.model import Model
from hyperprune.runtimes.measure import Bench, bench_for
from hyperprune.runtimes.profile import table_for
from hyperprune.runtimes.quantisation import Quantisation
from hyperprune.runtimes.table import Table
from hyperprune.structure import trace
from hyperprune.structure.calls import Call


def profile(subject: Subject, settings: dict[str, str], output: Path) -> int:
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
    space, inputs = trace(subject.net, subject.inputs, depth=True), subject.inputs
    bench = Bench(space.model, Call(inputs) if len(inputs) > 1 else inputs[0], config)
    bench = bench_for(Model(space.model, subject.card), config) if subject.card else bench
    table = table_for(space, bench, config.runtime == "onnxruntime" and _quantises(space.model, bench))
    table.save(output)
    times = f"{table.dense_ms:.3g} ms" + (f" ({table.int8.dense_ms:.3g} ms in INT8)" if table.int8 else "")
    print(f"{subject.name} takes {times} in {table.runtime} on {table.machine}. Wrote {output}")
    return 0


def _quantises(net: nn.Module, bench: Bench) -> bool:
    bench.size(net)  # if it cannot be exported at all, there is no table
    try:
        bench.size(net, Quantisation())
    except HyperpruneError as error:
        print(f"The table will have no times in INT8, as {error}")
        return False
    return True
