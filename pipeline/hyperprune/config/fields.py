"""Declaring a setting with its description and valid range, and checking values against that."""

import math
import re
from collections.abc import Collection
from copy import copy
from dataclasses import field, fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_type_hints

from hyperprune.errors import InputError, suggest

T = TypeVar("T")
FUNCTION = "FILE.py:function"  # among a setting's choices, it stands for any such


class SettingError(InputError):
    """A bad value for `key`. The loader adds the file that set it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


def setting(
    default: Any,
    doc: str,
    *,
    choices: Collection[str] | None = None,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> Any:
    """A dataclass field. Choices and bounds apply to each item of a list."""
    rules = {"doc": doc, "choices": choices, "least": least, "above": above, "most": most, "below": below}
    return field(default_factory=lambda: copy(default), metadata=rules)


def check(section: Any, prefix: str = "") -> None:
    """Raise SettingError for the first value of a dataclass that is out of range."""
    for entry in fields(section):
        key, value = prefix + entry.name, getattr(section, entry.name)
        if is_dataclass(value):
            check(value, f"{key}.")
        elif entry.metadata:
            for item in value if isinstance(value, list) else [value]:
                if item is not None and (problem := _problem(item, entry.metadata)):
                    raise SettingError(key, problem)


def _problem(value: Any, rules: Any) -> str | None:
    if FUNCTION in (rules["choices"] or ()) and re.fullmatch(r".+\.py:\w+", value, re.DOTALL):
        return None
    if rules["choices"] is not None and value not in rules["choices"]:
        return f"{value!r} is not known. {suggest(str(value), rules['choices'])}"
    if not isinstance(value, int | float):
        return None
    if not math.isfinite(value):
        return f"{value} is not a finite number. Give one."
    bounds = {
        "least": ("at least", lambda bound: value >= bound),
        "above": ("above", lambda bound: value > bound),
        "most": ("at most", lambda bound: value <= bound),
        "below": ("below", lambda bound: value < bound),
    }
    given = [
        (words, holds, rules[name]) for name, (words, holds) in bounds.items() if rules[name] is not None
    ]
    if all(holds(bound) for _, holds, bound in given):
        return None
    wanted = " and ".join(f"{words} {bound}" for words, _, bound in given)
    return f"{value} is out of range. Use a value that is {wanted}."


def restore(cls: type[T], values: dict[str, Any]) -> T:
    """Rebuild a settings dataclass from checked JSON, taking only the keys that it has."""
    hints = get_type_hints(cls)
    return cls(**{name: _restored(hints[name], value) for name, value in values.items() if name in hints})


def _restored(hint: Any, value: Any) -> Any:
    kind: Any = get_args(hint)[0] if isinstance(hint, UnionType) else hint
    return (
        restore(kind, value)
        if isinstance(value, dict) and isinstance(kind, type) and is_dataclass(kind)
        else value
    )
