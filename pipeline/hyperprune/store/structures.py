"""Structure files: what a search hands to export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hyperprune.files import read_json, write_json
from hyperprune.structure import ChannelSpace, Structure

FORMAT = 1
STRUCTURE = "structure.json"
GENERATOR = "devices.safetensors"  # beside it: the state of the devices' generator


class Chosen(NamedTuple):
    structure: Structure
    budget: str | None
    size: tuple[int, int] | None = None  # the height and width that inputs shrink to
    int8: bool = False


def _described(space: ChannelSpace, structure: Structure, budget: str | None) -> dict[str, Any]:
    """`kept` is the structure; the rest is for people and reports."""
    widths, cost = space.widths(structure), space.cost(structure)
    groups = [
        {"name": group.name, "width": group.width, "kept": widths[group.name]} for group in space.groups
    ]
    return {
        "macs": cost.macs,
        "params": cost.params,
        "budget": budget,
        "groups": groups,
        **structure.to_json(),
    }


def save_structure(space: ChannelSpace, folder: Path, shared: Chosen, members: Sequence[Chosen] = ()) -> None:
    content = _described(space, *shared[:2])
    if members:
        content["members"] = [_described(space, *member[:2]) for member in members]
    write_json(folder / STRUCTURE, content, FORMAT)


def read_structure(folder: Path) -> Structure:
    return read_structures(folder)[0].structure


def read_structures(folder: Path) -> list[Chosen]:
    """The one or shared structure, then each member's."""
    content = read_json(folder / STRUCTURE, FORMAT)
    return [
        Chosen(Structure(each["kept"]), each["budget"]) for each in (content, *content.get("members", ()))
    ]
