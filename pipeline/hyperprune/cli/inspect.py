"""`hyperprune inspect`: a model's groups and costs, and what stays whole."""

import torch
from tabulate import tabulate

from hyperprune.cli.subject import Subject
from hyperprune.config.budget import short
from hyperprune.structure import trace


def inspect(subject: Subject, exclude: list[str]) -> int:
    space = trace(subject.net, subject.inputs, exclude)
    dense, smallest = space.cost(), space.cost(space.smallest())
    shapes = ", ".join("x".join(map(str, x.shape[1:])) for x in subject.inputs)
    print(f"{subject.name} on {shapes}: {dense.macs:,} MACs, {dense.params:,} parameters\n")

    full = torch.tensor([group.units for group in space.groups], dtype=torch.float64)
    less = space.cost_of(full - torch.eye(len(full)))
    whole = space.cost_of(full)
    rows = [
        (group.name, group.width, group.width // group.units, short(float(macs)), short(float(params)))
        for group, macs, params in zip(
            space.groups, whole.macs - less.macs, whole.params - less.params, strict=True
        )
    ]
    print(f"{len(rows)} prunable groups. Channels go a unit at a time.")
    if rows:
        print(
            tabulate(rows, ["Group", "Width", "Unit", "MACs/unit", "Parameters/unit"], disable_numparse=True)
        )
    if space.whole:
        print("\nLeft whole:")
        print(
            tabulate(
                [(w.name, w.width, w.reason) for w in space.whole],
                ["Layer", "Width", "Why"],
                disable_numparse=True,
            )
        )
    print(
        f"\nSmallest reachable: {short(smallest.macs)} MACs ({smallest.macs / max(1, dense.macs):.1%}), "
        f"{short(smallest.params)} parameters ({smallest.params / max(1, dense.params):.1%})"
    )
    return 0
