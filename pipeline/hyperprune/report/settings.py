"""The settings that a run's variants used, as one short list."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hyperprune.report.table import Cell

_MOST_VALUES, _MOST_NAMES = 3, 2


def by_section(used: Sequence[tuple[str, Mapping[str, Any]]]) -> dict[str, dict[str, list[Cell]]]:
    """From each variant's label and settings. Where they differ, each value says whose it is."""
    users: dict[str, dict[str, dict[str, None]]] = {}  # by key and value
    for label, settings in used:
        for key, value in settings.items():
            users.setdefault(key, {}).setdefault(shown(value), {})[label] = None
    sections: dict[str, dict[str, list[Cell]]] = {}
    for key, values in users.items():
        section, _, name = key.partition(".")
        numbers = [settings[key] for _, settings in used if type(settings.get(key)) in (int, float)]
        if len(values) == 1:
            cells = [Cell(*values)]
        elif len(values) > _MOST_VALUES and numbers:
            cells = [Cell(f"{shown(min(numbers))} to {shown(max(numbers))}", "by variant")]
        else:
            cells = [Cell(value, _some(list(labels))) for value, labels in values.items()]
        sections.setdefault(section, {})[name] = cells
    return sections


def shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _some(labels: list[str]) -> str:
    more = len(labels) - _MOST_NAMES
    return ", ".join(labels[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
