"""Making a latency table on this machine."""

import itertools
import logging
import math
import platform
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

from hyperprune.errors import InputError
from hyperprune.runtimes.layers import Probe, time_layers
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.quantisation import Quantisation
from hyperprune.runtimes.table import TERMS, Table, Terms, signature
from hyperprune.structure import ChannelSpace, Layer, Structure

log = logging.getLogger("hyperprune")
# Whole networks to calibrate on: the range from which each group's kept share is drawn, and that of branches.
_SHARES = (
    (0, 0, 0),
    (0.25, 0.25, 1),
    (0.5, 0.5, 0.5),
    (0.75, 0.75, 1),
    (0.1, 0.9, 1),
    (0.4, 1, 0.6),
    (1, 1, 0.3),
)
_SECONDS = 0.25
_INT8_ALIGN = 16  # the quickest integer kernels take no other widths


def table_for(space: ChannelSpace, bench: Bench, int8: bool = False) -> Table:
    """The table that `latency.table` names, or else one measured now. With `int8`, it has that part too."""
    if bench.config.table is None:
        table = _profile(space, bench)
        return replace(table, int8=_profile(space, bench, table)) if int8 else table
    table = Table.load(Path(bench.config.table))
    table.require_match(space, bench.config)
    if int8 and table.int8 is None:
        raise InputError(
            "latency.table: has no times in INT8. Make it again with `hyperprune profile`, "
            "or leave int8 out of the levers."
        )
    return table


def _profile(space: ChannelSpace, bench: Bench, float32: Table | None = None) -> Table:
    """In float32, or in INT8 once that is known."""
    cpu, config, int8 = torch.cpu.get_capabilities(), bench.config, float32 is not None
    log.info("timing the layers in %s%s", config.runtime, ", in INT8" * int8)
    if not space.layers:
        raise InputError("A budget of time needs convolution or linear layers to measure. Use macs instead.")
    align = _INT8_ALIGN if int8 else 16 if cpu.get("avx512_f") else 8
    layers = _time_grids({signature(layer): layer for layer in space.layers}, align, bench, int8)
    terms, whole = Terms(space, layers), tuple(group.units for group in space.groups)
    shares, dense = {whole: 1.0}, []
    cuts = [counts for counts in dict.fromkeys(_cuts(space, align)) if counts != whole]
    for counts in [whole, *cuts] if int8 or not cuts else cuts:
        kept = Structure(
            {group.name: range(count) for group, count in zip(space.groups, counts, strict=True)}
        )
        ms, dense_ms = bench.beside_dense(space.extract(kept), _SECONDS, Quantisation() if int8 else None)
        shares[counts] = ms / dense_ms
        dense.append(dense_ms)
    times = np.array(list(shares.values())) * (float32.dense_ms if float32 else min(dense))
    weights = _calibrate(terms(torch.tensor(list(shares))).numpy(), times)
    machine = f"{cpu.get('cpu_name') or platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
    return Table(
        machine, config.runtime, config.batch_size, config.threads, align, float(times[0]), weights, layers
    )


def _cuts(space: ChannelSpace, align: int) -> Iterator[tuple[int, ...]]:
    random = np.random.default_rng(0)
    for seed, (low, high, blocks) in enumerate(_SHARES):
        kept = space.sample(1.0, seed, blocks).kept
        yield tuple(
            len(kept[g.name]) if g.branch else _on_grid(g.units, random.uniform(low, high), g.stride(align))
            for g in space.groups
        )


def _on_grid(dense: int, share: float, step: int) -> int:
    return dense if share == 1 else min(dense, max(1, round(dense * share / step)) * step)


def _time_grids(layers: dict[str, Layer], align: int, bench: Bench, int8: bool) -> dict[str, dict[str, Any]]:
    """Each layer at its narrowest, half and full width, on both sides."""
    grids: dict[str, dict[str, Any]] = {}
    for name, layer in layers.items():
        if layer.depthwise:
            kept = [_on_grid(layer.groups, share, align) for share in (0, 0.5, 1)]
            sides = [
                [n * width // layer.groups for n in kept] for width in (layer.in_channels, layer.out_channels)
            ]
        else:
            step = math.lcm(align, layer.groups)
            sides = [
                [_on_grid(width, share, step) for share in (0, 0.5, 1)]
                for width in (layer.in_channels, layer.out_channels)
            ]
        grids[name] = {"inputs": sides[0], "outputs": sides[1], "ms": [[0.0] * 3 for _ in range(3)]}
    for i, j in itertools.product(range(3), repeat=2):
        probes = [
            # A depthwise layer's two sides shrink together.
            Probe(layer, grids[name]["inputs"][j if layer.depthwise else i], grids[name]["outputs"][j])
            for name, layer in layers.items()
        ]
        for grid, ms in zip(grids.values(), time_layers(probes, bench.config, int8), strict=True):
            grid["ms"][i][j] = ms
    return grids


def _calibrate(amounts: np.ndarray, ms: np.ndarray) -> dict[str, float]:
    """Non-negative weights that best give the whole networks' times, with that of the layers held near 1."""
    largest = np.abs(amounts).max(0)
    scale, prior = np.maximum(largest, 1e-9), np.zeros(len(TERMS))
    prior[0] = 0.1
    emphasis = np.sqrt(ms[0] / ms)  # the same error matters more in a quick network
    rows = np.vstack([emphasis[:, None] * amounts / scale, prior])
    weights, _ = nnls(rows, np.append(emphasis * ms, 0.1 * min(amounts[0, 0], ms[0])))
    return dict(zip(TERMS, np.where(largest > 0, weights / scale, 0).tolist(), strict=True))
