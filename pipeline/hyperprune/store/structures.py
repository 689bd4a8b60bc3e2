"""Structure files: what a search hands to export."""

from pathlib import Path
from typing import Any

from hyperprune.files import read_json, write_json
from hyperprune.structure import ChannelSpace, Structure

FORMAT = 1
STRUCTURE = "structure.json"


def save_structure(space: ChannelSpace, structure: Structure, folder: Path, **notes: Any) -> None:
    """`kept` is the structure; the rest is for people and reports."""
    widths, cost = space.widths(structure), space.cost(structure)
    groups = [
        {"name": group.name, "width": group.width, "kept": widths[group.name]} for group in space.groups
    ]
    content = {"macs": cost.macs, "params": cost.params, **notes, "groups": groups}
    write_json(folder / STRUCTURE, content | {"kept": dict(structure.kept)}, FORMAT)


def read_structure(folder: Path) -> Structure:
    return Structure(read_json(folder / STRUCTURE, FORMAT)["kept"])
