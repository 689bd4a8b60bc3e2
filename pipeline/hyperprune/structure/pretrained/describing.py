"""The config's values under which a transformers class builds the shapes of a cut model."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from hyperprune.errors import HyperpruneError, gist
from hyperprune.structure.pretrained.building import Values, absent_from, built, config_from, shapes_of
from hyperprune.structure.pretrained.sizes import (
    Place,
    Size,
    Survey,
    at,
    changed,
    head_sizes,
    is_constant,
    per_layer,
    sizes_of,
    survey,
)
from hyperprune.structure.resize import shrink_of


class Undescribed(HyperpruneError):
    """No config gives this model. The message is the cause, as a clause."""


@dataclass(frozen=True)
class Description:
    values: Values
    factors: dict[Place, float]  # among them
    kept: dict[str, list[int]]  # the entries that stay, of each list of layers that lost some
    absent: list[str]  # modules that the model was built without
    idle: dict[str, tuple[int, ...]]  # the new shapes of tensors that are uncut, as no pass reads them

    def renamed(self, name: str) -> str:
        """The name of a tensor or module, once the layers that stay are numbered anew."""
        parts = name.split(".")
        kept = (self.kept.get(".".join(parts[:i])) for i in range(len(parts)))
        return ".".join(
            x if own is None else str(own.index(int(x))) for x, own in zip(parts, kept, strict=True)
        )


def describe(net: Any, unread: Callable[[], Collection[str]]) -> Description:
    """By shapes alone, so it is yet to be proved. `unread` names the tensors that `net` does not read."""
    if any(map(shrink_of, net.modules())):
        raise Undescribed("it shrinks its pictures itself")
    known = survey(net)
    factors, kept = _factors(known, sizes_of(net)), dict[str, list[int]]()
    new: dict[Place, Any] = dict(factors)
    modules = dict(net.named_modules())
    for place, path in known.counts.items():
        pairs = list(zip(modules.get(path, ()), known.model.get_submodule(path), strict=False))  # type: ignore[call-overload]
        stay = [i for i, (own, usual) in enumerate(pairs) if _is_skipped(usual) or not _is_skipped(own)]
        gone = len(pairs) - len(stay)
        new |= per_layer(known.values, place, stay if gone else range(at(known.values, place)))
        if gone:
            kept[path], new[place] = stay, at(known.values, place) - gone

    values, absent = changed(known.values, new, known.derived), absent_from(net, known.model)
    try:
        config = config_from(type(net.config), values)
        usual = shapes_of(built(type(net), config, absent=absent))
    except Exception as error:
        wanted = ", ".join(f"{_title(p)}={x}" for p, x in new.items() if x != at(known.values, p))
        raise Undescribed(f"it needs {wanted}, which transformers refuses ({gist(error)})") from None
    listed, implied = net.config.to_dict(), head_sizes(config).items()
    needless = [p for p, n in implied if factors.get(p) == n and p[-1] not in at(listed, p[:-1])]
    found = Description(changed(values, {}, needless), factors, kept, absent, {})
    found.idle.update(_misfits(net, found, usual, shapes_of(known.model), unread))
    return found


def independent(vectors: Sequence[NDArray[np.float64]]) -> list[int]:
    """The places of those that are no combination of earlier ones."""
    chosen: list[int] = []
    seen = set()
    for i, vector in enumerate(vectors):
        if (key := vector.tobytes()) not in seen:
            seen.add(key)
            if np.linalg.matrix_rank(np.array([*(vectors[j] for j in chosen), vector])) > len(chosen):
                chosen.append(i)
    return chosen


def _factors(known: Survey, sizes: dict[Size, float]) -> dict[Place, float]:
    """Solved from the surest sizes. A factor that those leave open stays as it is."""

    def doubt(size: Size) -> tuple[int, int, float]:
        cut = sizes[size] != known.sizes[size]
        if isinstance(size[1], int):
            kind = 0 if cut else 2
        else:
            kind = 1 if is_constant(size, sizes[size]) else 3 if cut else 4
        return kind, int(np.count_nonzero(known.powers[size])), -sizes[size]  # small lengths are rounded

    sure = [size for size in sorted(known.powers.keys() & sizes.keys(), key=doubt) if doubt(size)[0] < 4]
    chosen = [sure[i] for i in independent([known.powers[size] for size in sure])]
    factors = {place: at(known.values, place) for place in known.factors}
    if chosen:
        powers = np.array([known.powers[size] for size in chosen])
        columns = independent(list(powers.T))
        logs = np.linalg.solve(powers[:, columns], [math.log(sizes[s] / known.sizes[s]) for s in chosen])
        for column, log in zip(columns, logs, strict=True):
            place = known.factors[column]
            factors[place] = _scaled(factors[place], math.exp(log))
    return factors


def _scaled(number: float, share: float) -> float:
    if math.isclose(share, 1):
        return number
    if math.isclose(exact := number * share, round(exact)):
        return type(number)(round(exact))
    if math.isclose(exact, round(64 * exact) / 64):
        return round(64 * exact) / 64
    return round(exact + 1e-6, 6)  # a ratio's products are rounded down


def _misfits(
    net: nn.Module,
    found: Description,
    usual: dict[str, tuple[int, ...]],
    dense: dict[str, tuple[int, ...]],
    unread: Callable[[], Collection[str]],
) -> dict[str, tuple[int, ...]]:
    """Those that do no harm. Any other is refused."""
    own = shapes_of(net)
    names = {found.renamed(name): name for name in own}
    if lacking := [name for name in usual if name not in names]:
        raise Undescribed(f"it has no {lacking[0]}, which its config would bring back")
    if extra := [name for new, name in names.items() if new not in usual]:
        raise Undescribed(f"its config would leave out {extra[0]}")
    misfits = {name: usual[new] for new, name in names.items() if own[name] != usual[new]}
    harmful = [name for name in misfits if own[name] != dense.get(name)]
    if misfits and not harmful:
        idle = unread()
        harmful = [name for name in misfits if name not in idle]
    if harmful:
        name = harmful[0]
        raise Undescribed(
            f"{name} has shape {list(own[name])}, and the nearest config gives {list(misfits[name])}"
        )
    return misfits


def _is_skipped(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is None


def _title(place: Place) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).lstrip(".")
