"""`hyperprune inspect`: a model's groups, residual branches and costs, and what stays whole."""

from collections.abc import Sequence

import torch
from tabulate import tabulate

from hyperprune.cli.subject import Subject
from hyperprune.config.budget import short
from hyperprune.structure import Cost, Structure, trace


def inspect(subject: Subject, exclude: list[str]) -> int:
    space = trace(subject.net, subject.inputs, exclude, depth=True)
    dense = space.cost()
    shapes = ", ".join("x".join(map(str, x.shape[1:])) for x in subject.inputs)
    print(f"{subject.name} on {shapes}: {dense.macs:,} MACs, {dense.params:,} parameters\n")

    full = torch.tensor([group.units for group in space.groups], dtype=torch.float64)
    whole, less = space.cost_of(full), space.cost_of(full - torch.eye(len(full)))
    saved = (whole.macs - less.macs).tolist(), (whole.params - less.params).tolist()
    units = list(zip(space.groups, *saved, strict=True))
    groups = [
        (group.name, group.width, group.width // group.units, short(macs), short(params))
        for group, macs, params in units
        if not group.branch
    ]
    branches = [
        (group.name, _share(macs, dense.macs), _share(params, dense.params))
        for group, macs, params in units
        if group.branch
    ]
    print(f"{len(groups)} prunable groups. Channels go a unit at a time.")
    _table(groups, ["Group", "Width", "Unit", "MACs/unit", "Parameters/unit"])
    _table(space.whole, ["Layer", "Width", "Why"], "\nLeft whole:\n")
    print(f"\n{len(branches)} removable residual branch{'' if len(branches) == 1 else 'es'}.")
    _table(branches, ["Branch", "MACs", "Parameters"])
    _table(space.unremovable, ["Branch", "Why"], "\nBranches that stay:\n")

    thinnest = Structure({group.name: [0] for group in space.groups})
    print(f"\nSmallest reachable: {_shares(space.cost(thinnest), dense)}")
    if branches:
        print(f"Without those branches too: {_shares(space.cost(space.smallest()), dense)}")
    return 0


def _table(rows: Sequence[Sequence[object]], headers: list[str], title: str = "") -> None:
    if rows:
        print(title + tabulate(rows, headers, disable_numparse=True))


def _share(part: float, whole: int, unit: str = "") -> str:
    return f"{short(part)}{unit} ({part / max(1, whole):.1%})"


def _shares(cost: Cost[int], dense: Cost[int]) -> str:
    return f"{_share(cost.macs, dense.macs, ' MACs')}, {_share(cost.params, dense.params, ' parameters')}"
