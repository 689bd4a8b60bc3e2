"""Structure files of an architecture search, and the history of how it got there."""

from pathlib import Path
from typing import Any

from hyperprune.config.spaces import Genotype, Space
from hyperprune.files import read_json, write_json
from hyperprune.store.structures import STRUCTURE

FORMAT = 1
HISTORY = "history.json"


def save_found(genotype: Genotype, folder: Path, notes: dict[str, Any]) -> None:
    write_json(folder / STRUCTURE, {**notes, "groups": [], "genotype": genotype}, FORMAT)


def read_found(folder: Path) -> Genotype:
    return read_json(folder / STRUCTURE, FORMAT)["genotype"]


def save_history(
    space: Space,
    folder: Path,
    steps: list[int],
    weights: list[Any],
    notes: dict[str, Any],
) -> None:
    """`weights` has, for each of `steps`, a row for each edge and a column for each operation."""
    rounded = [[[round(weight, 5) for weight in edge] for edge in each] for each in weights]
    content = {"edges": space.edges, "options": space.operations, "steps": steps, "weights": rounded}
    write_json(folder / HISTORY, content | notes, FORMAT)
