"""Making a latency table on this machine."""

import itertools
import logging
import math
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

from hyperprune.errors import InputError
from hyperprune.runtimes.layers import Probe, time_layers
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.table import TERMS, Table, Terms, signature
from hyperprune.structure import ChannelSpace, Layer, Structure

log = logging.getLogger("hyperprune")
# Whole networks to calibrate on: the range from which each group's kept share is drawn.
_SHARES = ((0, 0), (0.25, 0.25), (0.5, 0.5), (0.75, 0.75), (0.1, 0.9), (0.4, 1))


def table_for(space: ChannelSpace, bench: Bench) -> Table:
    """The table that `latency.table` names, or else one measured now."""
    if bench.config.table is None:
        return _profile(space, bench)
    table = Table.load(Path(bench.config.table))
    table.require_match(space, bench.config)
    return table


def _profile(space: ChannelSpace, bench: Bench) -> Table:
    log.info("timing the layers in %s", bench.config.runtime)
    if not space.layers:
        raise InputError("A latency budget needs convolution or linear layers to measure. Use macs instead.")
    cpu, config = torch.cpu.get_capabilities(), bench.config
    align = 16 if cpu.get("avx512_f") else 8
    layers = _time_grids({signature(layer): layer for layer in space.layers}, align, bench)
    terms, random = Terms(space, layers), np.random.default_rng(0)
    amounts, shares, dense = [terms(torch.tensor([g.units for g in space.groups]))], [1.0], []
    for low, high in _SHARES:
        counts = [
            _on_grid(group.units, random.uniform(low, high), group.stride(align)) for group in space.groups
        ]
        kept = Structure(
            {group.name: range(count) for group, count in zip(space.groups, counts, strict=True)}
        )
        ms, dense_ms = bench.beside_dense(space.extract(kept), seconds=0.5)
        amounts.append(terms(torch.tensor(counts)))
        shares.append(ms / dense_ms)
        dense.append(dense_ms)
    dense_ms = min(dense)
    weights = _calibrate(torch.stack(amounts).numpy(), np.array(shares) * dense_ms)
    machine = f"{cpu.get('cpu_name') or platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
    return Table(machine, config.runtime, config.batch_size, config.threads, align, dense_ms, weights, layers)


def _on_grid(dense: int, share: float, step: int) -> int:
    return dense if share == 1 else min(dense, max(1, round(dense * share / step)) * step)


def _time_grids(layers: dict[str, Layer], align: int, bench: Bench) -> dict[str, dict[str, Any]]:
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
        for grid, ms in zip(grids.values(), time_layers(probes, bench.config), strict=True):
            grid["ms"][i][j] = ms
    return grids


def _calibrate(amounts: np.ndarray, ms: np.ndarray) -> dict[str, float]:
    """Non-negative weights that best give the whole networks' times, with that of the layers held near 1."""
    scale = np.maximum(amounts[0], 1e-9)
    prior = np.zeros(len(TERMS))
    prior[0] = 0.1
    weights, _ = nnls(np.vstack([amounts / scale, prior]), np.append(ms, 0.1 * min(amounts[0, 0], ms[0])))
    return dict(zip(TERMS, np.where(amounts[0] > 0, weights / scale, 0).tolist(), strict=True))
