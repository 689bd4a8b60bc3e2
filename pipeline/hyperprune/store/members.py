"""A model folder's members: further networks, each in a model folder of its own inside it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hyperprune.files import read_json, write_json

FORMAT = 1
MEMBERS = "members.json"


@dataclass(frozen=True)
class Member:
    name: str | None = None  # of its folder; None for the outer folder's own network
    client: int | None = None  # on whose data it is scored; None for all_gather's
    budget: str | None = None
    widths: dict[str, int] | None = None  # kept channels, by group
    cut: dict[str, Any] | None = None  # from the outer folder's network to this one


def save_members(members: list[Member], folder: Path) -> None:
    write_json(folder / MEMBERS, {"members": [asdict(member) for member in members]}, FORMAT)


def read_members(folder: Path) -> list[Member]:
    """The folder's own network comes first."""
    if not (folder / MEMBERS).exists():
        return [Member()]
    return [Member(**member) for member in read_json(folder / MEMBERS, FORMAT)["members"]]
