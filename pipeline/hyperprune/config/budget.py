"""Budgets such as `macs=50%` and `latency=5ms`, the goals `speedup=6x` and `size=2MB`, and their levers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from hyperprune.errors import InputError, suggest

LEVERS = ("width", "depth", "resolution", "int8")
_IDLE = {"macs": ["int8"], "params": ["resolution", "int8"], "size": ["resolution"]}  # these do not lower it
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_MILLISECONDS = {"ms": Decimal(1), "us": Decimal("0.001"), "s": Decimal(1000)}
_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_UNITS: dict[str, Mapping[str, int | Decimal]] = {
    "macs": _COUNTS,
    "params": _COUNTS,
    "latency": _MILLISECONDS,
    "speedup": {"x": 1},
    "size": _BYTES,
}
_FORM = re.compile(r"\s*(\w+)\s*=\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(%|[a-z]*)\s*", re.A | re.I)


@dataclass(frozen=True)
class Budget:
    """A ceiling on one resource: a share kept of the dense network's, an amount, or a speed-up over it."""

    resource: str
    number: Decimal
    unit: str

    @classmethod
    def parse(cls, text: str) -> "Budget":
        form = _FORM.fullmatch(" ".join(str(text).replace("\N{MULTIPLICATION SIGN}", "x").split()))
        if not form:
            raise InputError(
                f"{text!r} is not a budget. "
                "Write it like speedup=4x, size=2MB, macs=50%, params=2M or latency=5ms."
            )
        resource, number, unit = form[1].lower(), Decimal(form[2]), form[3].lower()
        if resource not in _UNITS:
            raise InputError(f"{text!r} limits an unknown resource. {suggest(resource, _UNITS)}")
        if resource == "speedup":
            return cls(resource, number, _speedup_unit(text, number, unit))
        if resource == "size":
            return cls(resource, number, _size_unit(text, number, form[3]))
        if unit != "%" and unit not in _UNITS[resource]:
            units = ", ".join(name for name in _UNITS[resource] if name)
            raise InputError(f"{text!r} has an unknown unit. Use % or one of: {units}.")
        if number == 0 or (unit == "%" and number > 100):
            raise InputError(f"{text!r} is out of range. A budget is what is kept: above 0, at most 100%.")
        if not unit and number <= 1:
            raise InputError(f"{text!r} has no unit. For a share, write {resource}={float(number) * 100:g}%.")
        return cls(resource, number, unit)

    @property
    def is_goal(self) -> bool:
        return self.resource in ("speedup", "size")

    @property
    def timed(self) -> bool:
        return self.resource in ("latency", "speedup")

    def ceiling(self, dense: float) -> float:
        """The most that a network may cost, where the dense one costs `dense`: a count, ms or bytes."""
        if self.resource == "speedup":
            return dense / float(self.number)
        if self.unit == "%":
            return float(Decimal(dense) * self.number / 100)
        return float(self.number * _UNITS[self.resource][self.unit])

    def require_reachable(self, smallest: float, dense: float, network: str, whole: str = "dense") -> None:
        if smallest <= self.ceiling(dense):
            return
        cost, share = amount(smallest, self.resource), 100 * smallest / dense
        if self.resource == "speedup":
            best = _rounded(dense / smallest, ROUND_FLOOR)
            found = f"The fastest {network} takes {cost}, which is {best:f}x as fast as the {whole} network."
            safe = _rounded(0.95 * dense / smallest, ROUND_FLOOR)  # the next reading of the clock may differ
            advice = f"speedup={max(safe, Decimal(1)):f}x or less"
        elif self.resource == "size":
            found = f"The smallest {network} is a file of {cost}, {share:.1f}% of the {whole} network's."
            unit = _unit_for(smallest)
            advice = f"size={_rounded(smallest / _BYTES[unit], ROUND_CEILING):f}{unit} or more"
        else:
            found = f"The smallest {network} costs {cost}, {share:.1f}% of the {whole} network."
            enough = math.ceil(share) if share > 1 else math.ceil(share * 100) / 100
            advice = f"{self.resource}={enough}% or more"
        other = "another" if self.resource == "speedup" else "a smaller"
        raise InputError(f"{self} is out of reach.\n{found}\nUse {advice}, or choose {other} model.")

    @property
    def slug(self) -> str:
        """The budget in a folder's name."""
        name = str(self).replace("=", "")
        return name[:-1] if self.unit == "%" else name if self.unit else f"{name}x"

    def __str__(self) -> str:
        unit = self.unit.upper() if self.unit in _COUNTS else self.unit
        return f"{self.resource}={self.number.normalize():f}{unit}"


def _speedup_unit(text: str, number: Decimal, unit: str) -> str:
    if unit == "%":
        raise InputError(
            f"{text!r} could mean several things. Write a factor, such as speedup=1.5x, "
            "or the share of the time that is kept, such as latency=50%."
        )
    if unit not in ("", "x"):
        raise InputError(f"{text!r} has an unknown unit. Write a factor, such as speedup=4x.")
    if number < 1:
        raise InputError(f"{text!r} is slower than the dense network. For half its time, write speedup=2x.")
    return "x"


def _size_unit(text: str, number: Decimal, written: str) -> str:
    unit = next((name for name in _BYTES if name.lower() == written.lower()), None)
    if unit is None:
        raise InputError(f"{text!r} needs a unit of bytes, as in size=2MB. Use one of: {', '.join(_BYTES)}.")
    if written.endswith("b") and not written.islower():
        raise InputError(f"{text!r} could mean bits. For bytes, write size={number.normalize():f}{unit}.")
    if number == 0:
        raise InputError(f"{text!r} is out of range. Give the most that the file may take, such as size=2MB.")
    return unit


def levers_for(budget: Budget, given: Sequence[str] | None) -> tuple[str, ...]:
    """What may be used to meet `budget`, in the order of `LEVERS`."""
    if given is None:
        return LEVERS if budget.is_goal else ("width",)
    if unknown := [name for name in given if name not in LEVERS]:
        raise InputError(f"{unknown[0]!r} is not a lever. {suggest(str(unknown[0]), LEVERS)}")
    useful = [name for name in LEVERS if name not in _IDLE.get(budget.resource, ())]
    if not set(given) & set(useful):
        raise InputError(f"[{', '.join(given)}] cannot meet {budget}. Add any of: {', '.join(useful)}.")
    return tuple(name for name in LEVERS if name in given)


def _rounded(value: float, rounding: str) -> Decimal:
    return Context(3, rounding).create_decimal(str(value)).normalize()


def _unit_for(size: float) -> str:
    return next((unit for unit in ("GB", "MB", "kB") if size >= _BYTES[unit] * 0.9995), "B")


def short(count: float) -> str:
    """1936000 as `1.94M`."""
    for suffix, size in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"


def amount(cost: float, resource: str) -> str:
    if resource in ("latency", "speedup"):
        return f"{cost:.3g} ms"
    if resource == "size":
        return f"{cost / _BYTES[_unit_for(cost)]:.3g} {_unit_for(cost)}"
    return f"{short(cost)} {'MACs' if resource == 'macs' else 'parameters'}"
