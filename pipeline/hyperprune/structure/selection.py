"""A structure: which units of each group stay. A residual branch that is removed keeps none."""

import operator
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from hyperprune.errors import InputError, gist


class Structure:
    """The kept units of each group, by its name. Immutable, hashable, and equal when the units are."""

    __slots__ = ("_kept",)

    def __init__(self, kept: Mapping[str, Iterable[int]]) -> None:
        try:
            self._kept = {name: tuple(sorted(map(operator.index, units))) for name, units in kept.items()}
        except (AttributeError, TypeError) as error:
            raise InputError(
                f"A structure maps group names to lists of whole numbers ({gist(error)})."
            ) from None
        for name, units in self._kept.items():
            if min(units, default=0) < 0 or len(set(units)) < len(units):
                raise InputError(f"Group {name!r} must list its units each once, counted from 0.")

    @property
    def kept(self) -> Mapping[str, tuple[int, ...]]:
        return MappingProxyType(self._kept)

    def to_json(self) -> dict[str, Any]:
        return {"kept": {name: list(units) for name, units in self._kept.items()}}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Structure":
        if not isinstance(content, Mapping) or "kept" not in content:
            raise InputError("This is not a structure: it has no 'kept'. Pass what Structure.to_json() gave.")
        return cls(content["kept"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._kept == other._kept

    def __hash__(self) -> int:
        return hash(frozenset(self._kept.items()))

    def __repr__(self) -> str:
        return f"<Structure: {sum(map(len, self._kept.values()))} units in {len(self._kept)} groups>"
