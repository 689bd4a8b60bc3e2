"""The ties that keep a search to the cuts which a transformers model's config can describe."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from hyperprune.errors import InputError
from hyperprune.search.ties import Tie, Ties
from hyperprune.structure import ChannelSpace, Cut, Structure
from hyperprune.structure.copying import duplicate
from hyperprune.structure.edits import joined
from hyperprune.structure.pretrained.building import outermost
from hyperprune.structure.pretrained.describing import Undescribed, independent
from hyperprune.structure.pretrained.proof import proved, unread
from hyperprune.structure.pretrained.sizes import Size, is_constant, survey, takes_fractions

Matrix = NDArray[np.float64]


def require_described(model: nn.Module) -> str:
    """The path of the one transformers model in `model`, which its config must describe as it is."""
    found = outermost(model)
    if len(found) != 1:
        cause = f"holds {len(found)} of them" if found else "is none, and holds none"
        raise InputError(
            f"fit_config: is for a single transformers model, and {type(model).__name__} {cause}. Remove it."
        )
    ((path, net),) = found.items()
    try:
        proved(net)
    except Undescribed as cause:
        raise InputError(
            f"fit_config: no {type(net.config).__name__} describes the model as it was given: {cause}. "
            "Start from one that from_pretrained opens, or remove the setting."
        ) from None
    return path


def ties_for(space: ChannelSpace, model: nn.Module | None = None, root: str = "") -> Ties:
    """`space` is that of the module at `root` of `model`. Every tie has been proved by a trial cut."""
    trials = _Trials(space, space.model if model is None else model, root)
    widths = list(_widths(trials))

    def passes(tried: list[Tie], place: float) -> bool:
        shares = tuple(tie.shares[int(place * (len(tie.shares) - 1))] for tie in tried)
        return Ties(space.groups, tried, trials.accepts).allows(shares)

    if not passes(widths, 0.5):
        widths = [tie for tie in widths if any(passes([tie], place) for place in (0.5, 0.75, 0.34))]
    blocks = []
    for each in _blocks(trials):  # one that can go has moved all those behind it to other numbers
        blocks += next((each[i:] for i, tie in enumerate(each) if passes([tie], 0)), [])
    return Ties(space.groups, widths + blocks, trials.accepts)


class _Trials:
    def __init__(self, space: ChannelSpace, model: nn.Module, root: str) -> None:
        self.space, self._model, self._root = space, model, root
        self.path = require_described(model)
        self.net: Any = model.get_submodule(self.path)
        self.accepts = cache(self._accepts)

    def cut(self, counts: Mapping[int, int]) -> Cut:
        """Of the whole model. The groups at these places keep so many units, and the others all."""
        kept = {g.name: range(counts.get(i, g.units)) for i, g in enumerate(self.space.groups)}
        return self.space.cut(Structure(kept)).under(self._root)

    def _accepts(self, counts: tuple[int, ...]) -> bool:
        small = self.cut(dict(enumerate(counts))).apply(duplicate(self._model, share_weights=True))
        with suppress(Undescribed):
            return bool(proved(small.get_submodule(self.path)))
        return False


def _widths(trials: _Trials) -> Iterator[Tie]:
    """One for each number of the config that is left free by what must stay, and by the groups' own ties."""
    known, groups, factors = survey(trials.net), trials.space.groups, proved(trials.net).factors
    on, filled, outside = _axes(trials)
    idle, rows = unread(trials.net), np.zeros((len(groups), len(known.factors)))
    fixed = []
    for size, powers in known.powers.items():
        if size in filled and len(on[size]) == 1:
            row = rows[on[size][0]]
            fixed += [powers - row] if row.any() else []
            row[:] = row if row.any() else powers
        elif isinstance(size[1], int) and size not in on and size[0] not in idle:
            fixed.append(powers)
    for size, powers in known.powers.items():  # what grows as a group does is a width, whatever its name
        if is_constant(size, known.sizes[size]) and not (rows == powers).all(1).any():
            fixed.append(powers)

    numbers = np.array([factors[place] for place in known.factors], float)
    fractional = np.array([takes_fractions(known, place) for place in known.factors], bool)
    moves = _free_moves(fixed, np.argsort(~fractional, kind="stable").tolist())
    powers = (rows @ moves.T).round(6)
    for i, move in enumerate(moves):  # a ratio that can be anything frees its groups from the other ties
        under = powers[:, i] != 0
        if fractional[move != 0].all() and len(np.unique(powers[under], axis=0)) == 1:
            powers[under] = np.eye(len(moves))[i]
    for move, column in zip(moves, powers.T, strict=True):
        steps = math.gcd(*(group.units for group, power in zip(groups, column, strict=True) if power))
        shares = np.arange(1, steps + 1) / max(steps, 1)
        values = (numbers * shares[:, None] ** move)[:, ~fractional]
        shares = shares[np.isclose(values, values.round(), 0, 1e-6).all(1)]
        if len(shares) > 1 and column.min() >= 0:
            yield Tie(column, shares.tolist())
    for i in outside:
        yield Tie(np.eye(len(groups))[i], [n / groups[i].units for n in range(1, groups[i].units + 1)])


def _axes(trials: _Trials) -> tuple[dict[Size, list[int]], set[Size], list[int]]:
    """The groups on each axis of the transformers model, the axes that one fills, and the groups on none."""
    on, filled, outside = defaultdict[Size, list[int]](list), set[Size](), []
    prefix = f"{trials.path}.".lstrip(".")
    for i, group in enumerate(trials.space.groups):
        tensors = {} if group.branch else trials.cut({i: group.units - 1}).tensors
        inside = {name.removeprefix(prefix): cut for name, cut in tensors.items() if name.startswith(prefix)}
        outside += [i] if tensors and not inside else []
        for name, cut in inside.items():
            for axis, kept in cut.kept.items():
                on[name, axis].append(i)
                if (cut.dense[axis] - len(kept)) * group.units == cut.dense[axis]:
                    filled.add((name, axis))
    state = trials.net.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    for name, tensor in state.items():  # a cut knows a shared tensor by its first name
        for axis in range(tensor.ndim) if first[id(tensor)] != name else ():
            if (first[id(tensor)], axis) in on:
                on[name, axis] = on[first[id(tensor)], axis]
    return on, filled, outside


def _free_moves(fixed: list[Matrix], order: list[int]) -> Matrix:
    """A basis of the vectors that all of `fixed` take to zero. Entries early in `order` follow the others."""
    moves, fixed = np.eye(len(order)), [fixed[i] for i in independent(fixed)]
    if not fixed:
        return moves
    matrix = np.array(fixed)
    bound = [order[i] for i in independent([matrix[:, column] for column in order])]
    moves[:, bound] -= np.linalg.solve(matrix[:, bound], matrix).T
    return np.delete(moves, bound, 0).round(6)


def _blocks(trials: _Trials) -> Iterator[list[Tie]]:
    """For each list that the config counts, the layers after its first that leave nothing when they go."""
    groups = trials.space.groups
    alone = {i: trials.cut({i: 0}) for i, group in enumerate(groups) if group.branch}
    for path in survey(trials.net).counts.values():
        ties = []
        for name, layer in list(trials.net.get_submodule(path).named_children())[1:]:
            weights = [key for key, _ in layer.named_parameters(joined(trials.path, path, name))]
            own = [i for i, cut in alone.items() if any(map(cut.removes, weights))]
            if own and all(map(trials.cut(dict.fromkeys(own, 0)).removes, weights)):
                ties.append(Tie(np.isin(np.arange(len(groups)), own).astype(float), [0.0, 1.0]))
        yield ties
