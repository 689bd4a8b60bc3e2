"""Budgets such as `macs=50%`, `params=1.5M` and `latency=5ms`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from hyperprune.errors import InputError, suggest

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_MILLISECONDS = {"ms": Decimal(1), "us": Decimal("0.001"), "s": Decimal(1000)}
_UNITS: dict[str, Mapping[str, int | Decimal]] = {
    "macs": _COUNTS,
    "params": _COUNTS,
    "latency": _MILLISECONDS,
}
_FORM = re.compile(r"\s*(\w+)\s*=\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(%|[a-z]*)\s*", re.ASCII)


@dataclass(frozen=True)
class Budget:
    """A ceiling on one resource: a share kept of the dense network's, or an amount."""

    resource: str
    number: Decimal
    unit: str

    @classmethod
    def parse(cls, text: str) -> "Budget":
        form = _FORM.fullmatch(str(text).lower())
        if not form:
            raise InputError(f"{text!r} is not a budget. Write it like macs=50%, params=2M or latency=5ms.")
        resource, number, unit = form[1], Decimal(form[2]), form[3]
        if resource not in _UNITS:
            raise InputError(f"{text!r} limits an unknown resource. {suggest(resource, _UNITS)}")
        if unit != "%" and unit not in _UNITS[resource]:
            units = ", ".join(name for name in _UNITS[resource] if name)
            raise InputError(f"{text!r} has an unknown unit. Use % or one of: {units}.")
        if number == 0 or (unit == "%" and number > 100):
            raise InputError(f"{text!r} is out of range. A budget is what is kept: above 0, at most 100%.")
        if not unit and number <= 1:
            raise InputError(f"{text!r} has no unit. For a share, write {resource}={float(number) * 100:g}%.")
        return cls(resource, number, unit)

    def ceiling(self, dense: float) -> float:
        """The most that a network may cost, where the dense one costs `dense`."""
        if self.unit == "%":
            return float(Decimal(dense) * self.number / 100)
        return float(self.number * _UNITS[self.resource][self.unit])

    def require_reachable(self, smallest: float, dense: float, network: str, whole: str = "dense") -> None:
        if smallest > self.ceiling(dense):
            share = 100 * smallest / dense
            enough = math.ceil(share) if share > 1 else math.ceil(share * 100) / 100
            raise InputError(
                f"{self} is out of reach.\n"
                f"The smallest {network} costs {amount(smallest, self.resource)}, "
                f"{share:.1f}% of the {whole} network.\n"
                f"Use {self.resource}={enough}% or more, or choose a smaller model."
            )

    @property
    def slug(self) -> str:
        """The budget in a folder's name."""
        name = str(self).replace("=", "")
        return name[:-1] if self.unit == "%" else name if self.unit else f"{name}x"

    def __str__(self) -> str:
        unit = self.unit.upper() if self.unit in _COUNTS else self.unit
        return f"{self.resource}={self.number.normalize():f}{unit}"


def short(count: float) -> str:
    """1936000 as `1.94M`."""
    for suffix, size in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"


def amount(cost: float, resource: str) -> str:
    if resource == "latency":
        return f"{cost:.3g} ms"
    return f"{short(cost)} {'MACs' if resource == 'macs' else 'parameters'}"
