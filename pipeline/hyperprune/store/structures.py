"""Structure files: what a search hands to export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hyperprune.config.budget import LEVERS
from hyperprune.config.given import FORMAT, STRUCTURE
from hyperprune.files import read_json, write_json
from hyperprune.structure import ChannelSpace, Cost, Structure

GENERATOR = "devices.safetensors"  # beside it: the state of the devices' generator


class Chosen(NamedTuple):
    structure: Structure
    budget: str | None
    size: tuple[int, int] | None = None  # the height and width that inputs shrink to
    int8: bool = False


def levers_used(space: ChannelSpace, chosen: Chosen) -> list[str]:
    kept = chosen.structure.kept
    cut = {g.branch for g in space.groups if len(kept[g.name]) < g.units and all(map(kept.get, g.inside))}
    used = False in cut, True in cut, chosen.size, chosen.int8
    return [name for name, is_used in zip(LEVERS, used, strict=True) if is_used]


def _described(space: ChannelSpace, chosen: Chosen, cost: Cost[int] | None = None) -> dict[str, Any]:
    """`kept`, `input_size` and `precision` are the choice; the rest is for people and reports."""
    structure, kept = chosen.structure, chosen.structure.kept
    widths, cost = space.widths(structure), cost or space.cost(structure)
    groups = [
        {"name": g.name, "width": g.width, "kept": widths[g.name]} for g in space.groups if not g.branch
    ]
    branches = [group for group in space.groups if group.branch]
    removed = [g.name for g in branches if not all(map(kept.get, (g.name, *g.inside)))]
    return {
        "macs": cost.macs,
        "params": cost.params,
        "budget": chosen.budget,
        "levers": levers_used(space, chosen),
        "input_size": chosen.size,
        "precision": "int8" if chosen.int8 else "fp32",
        "blocks": {"total": len(branches), "removed": removed},
        "groups": groups,
        **structure.to_json(),
    }


def save_structure(
    space: ChannelSpace,
    folder: Path,
    shared: Chosen,
    members: Sequence[Chosen] = (),
    cost: Cost[int] | None = None,  # where a resize changes it
) -> None:
    content = _described(space, shared, cost)
    if members:
        content["members"] = [_described(space, member) for member in members]
    beyond_width = shared.size or shared.int8 or content["blocks"]["total"]
    write_json(folder / STRUCTURE, content, FORMAT if beyond_width else 1)


def read_structure(folder: Path) -> Structure:
    return read_structures(folder)[0].structure


def read_structures(folder: Path) -> list[Chosen]:
    """The one or shared structure, then each member's."""
    content = read_json(folder / STRUCTURE, FORMAT)
    return [_chosen(each) for each in (content, *content.get("members", ()))]


def _chosen(entry: dict[str, Any]) -> Chosen:
    size = entry.get("input_size")
    return Chosen(
        Structure(entry["kept"]), entry["budget"], size and tuple(size), entry.get("precision") == "int8"
    )
