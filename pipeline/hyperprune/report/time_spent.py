"""Where the time goes: a profile's many layers and operators, as a few bars."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from hyperprune.report.results import Profile

_MOST_PARTS = 16
_OPENED = 0.5  # a module with more of the time than this is shown by its submodules
_KINDS = {  # by words in the operators' names; the first that matches counts
    "Convolutions": ("Conv",),
    "Matrix products": ("MatMul", "Gemm", "Attention", "Einsum", "LSTM", "GRU"),
    "To and from INT8": ("uantizeLinear",),
    "Normalisation": ("Norm",),
    "Pooling and resizing": ("Pool", "Reduce", "Resize"),
    "Selecting boxes": ("NonMaxSuppression", "TopK", "NonZero", "RoiAlign"),
    "Moving data": (
        *("Reorder", "Transpose", "Reshape", "Flatten", "queeze", "Shape", "Concat", "Split", "Slice"),
        *("Gather", "Pad", "Expand", "Cast"),
    ),
}
_OTHER = "Activations and the rest"


@dataclass(frozen=True)
class Bar:
    name: str
    times: list[float]  # milliseconds, for each profile


def by_part(profiles: Sequence[Profile]) -> list[Bar]:
    """In network order. The first profile settles the parts."""
    weight = Counter(profiles[0]["layers"])
    layers = list(dict.fromkeys(name for profile in profiles for name in profile["layers"]))
    parts = _children(layers, 1)
    while True:
        heaviest = max(parts, key=lambda name: sum(weight[layer] for layer in parts[name]))
        inside = _children(parts[heaviest], heaviest.count(".") + 2)
        if sum(weight[layer] for layer in parts[heaviest]) <= _OPENED * weight.total() or heaviest in inside:
            break
        opened = (inside if name == heaviest else {name: own} for name, own in parts.items())
        parts = {name: own for each in opened for name, own in each.items()}
    times = {name: [sum(p["layers"].get(x, 0) for x in own) for p in profiles] for name, own in parts.items()}
    runs = [[name] for name in parts if any(times[name])]
    while len(runs) > _MOST_PARTS:  # the lightest neighbours share a bar, siblings first

        def cost(pair: tuple[list[str], list[str]]) -> tuple[bool, float]:
            names = pair[0] + pair[1]
            return len({name.rpartition(".")[0] for name in names}) > 1, sum(times[n][0] for n in names)

        first, second = min(pairwise(runs), key=cost)
        runs.remove(second)
        first += second
    return [
        Bar(
            " to ".join(dict.fromkeys((run[0], run[-1]))), [*map(sum, zip(*map(times.get, run), strict=True))]
        )
        for run in runs
    ]


def _children(layers: Sequence[str], depth: int) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for layer in layers:
        found.setdefault(".".join(layer.split(".")[:depth]), []).append(layer)
    return found


def by_operator(profiles: Sequence[Profile]) -> list[Bar]:
    """The slowest kind first."""
    sums = [_by_kind(profile["operators"]) for profile in profiles]
    bars = [Bar(kind, [each.get(kind, 0) for each in sums]) for kind in (*_KINDS, _OTHER)]
    return sorted((bar for bar in bars if any(bar.times)), key=lambda bar: bar.times, reverse=True)


def _by_kind(times: Mapping[str, float]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for operator, ms in times.items():
        kind = next((kind for kind, words in _KINDS.items() if any(w in operator for w in words)), _OTHER)
        sums[kind] = sums.get(kind, 0) + ms
    return sums
