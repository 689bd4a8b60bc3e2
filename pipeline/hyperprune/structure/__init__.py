"""Which channels of a model can go, what that saves, and how to cut them out.

`trace` records the forward pass (`recording`), follows an id for every channel through it (`analysis`,
`ops`), collects tied ids into groups (`grouping`) and proves them by trial cuts (`proof`). The result is a
`ChannelSpace`, which prices (`cost`), gates (`gating`) and cuts (`layout`, `cut`) any `Structure`.
Residual branches are found in the same graphs (`wiring`, `branches`), proved by trial runs (`depth`), and
removed by edits (`removal`, `stand_ins`).
"""

from hyperprune.structure.cost import Cost, Layer
from hyperprune.structure.cut import Cut
from hyperprune.structure.grouping import Group, Whole
from hyperprune.structure.rules import register_rule
from hyperprune.structure.selection import Structure
from hyperprune.structure.space import ChannelSpace
from hyperprune.structure.tracing import count_cost, trace

__all__ = [
    "ChannelSpace",
    "Cost",
    "Cut",
    "Group",
    "Layer",
    "Structure",
    "Whole",
    "count_cost",
    "register_rule",
    "trace",
]
