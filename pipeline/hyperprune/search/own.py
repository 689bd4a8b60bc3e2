"""A search method of the user's own, which returns a score for each unit of each group."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hyperprune.errors import suggest
from hyperprune.plan.parts import Part, kind_of, parameters_of, takes_any_keyword
from hyperprune.protocols import Batch, Objective
from hyperprune.search.repair import SURE
from hyperprune.structure import ChannelSpace
from hyperprune.structure.copying import duplicate, named_tensors
from hyperprune.structure.space import WeightAxis

_WHOLE, _EACH = ("groups", "model", "batches", "loss"), ("group", "weights")
_ALIASES = {"weight": "weights", "w": "weights", "loss_fn": "loss", "criterion": "loss", "loader": "batches"}


class Subject(NamedTuple):
    """The network, its batches and its loss, as the user knows them."""

    model: nn.Module  # a copy, which the method may change
    traced: nn.Module  # the part of it that is pruned
    batches: Callable[[], list[Any]]
    loss: Callable[[Any, Any], Tensor]


def subject_of(model: nn.Module, objective: Objective, batches: Callable[[], list[Batch]]) -> Subject:
    """For a model whose `net` is pruned. Without labels, its own outputs are the targets."""
    twin = duplicate(model).eval().requires_grad_()

    @torch.no_grad()
    def pairs() -> list[tuple[Any, Any]]:
        return [(x, twin(x) if labels is None else labels) for x, labels, _ in batches()]

    def loss(outputs: Any, targets: Any) -> Tensor:
        return objective.loss(lambda given: given, Batch.of(outputs, targets))["loss"]

    return Subject(twin, twin.get_submodule("net"), pairs, loss)


@dataclass(frozen=True, eq=False)
class ScoredGroup:
    """What a method is told of a group of channels. Each tensor has a row for each unit."""

    name: str
    units: int
    width: int
    _traced: nn.Module = field(repr=False)
    _axes: Sequence[WeightAxis] = field(repr=False)

    @property
    def weights(self) -> Tensor:
        """All that make or read the unit."""
        return self._rows(Tensor.detach)

    @property
    def grads(self) -> Tensor:
        """The gradients of `weights`, after a backward pass through the model."""
        tensors = named_tensors(self._traced)
        if all(each.grad is None for each in tensors.values()):
            raise RuntimeError("there are no gradients yet. Call loss(...).backward() first")
        return self._rows(lambda each: torch.zeros_like(each) if each.grad is None else each.grad)

    @property
    def layers(self) -> list[nn.Module]:
        """Those whose weights make or filter its channels."""
        paths = dict.fromkeys(each.tensor.rpartition(".")[0] for each in self._axes if each.makes)
        return list(map(self._traced.get_submodule, paths))

    def _rows(self, value: Callable[[Tensor], Tensor]) -> Tensor:
        tensors, columns = named_tensors(self._traced), []
        for name, axis, units, _ in self._axes:
            rows = value(tensors[name]).float().movedim(axis, 0).reshape(len(units), -1)
            order = units.argsort(stable=True)[int((units < 0).sum()) :]
            counts = units[order].bincount(minlength=self.units).tolist()
            columns.append(
                pad_sequence([*rows[order.to(rows.device)].split(counts)], batch_first=True).flatten(1)
            )
        return torch.cat(columns, 1)


def own_scores(part: Part, space: ChannelSpace, subject: Subject) -> list[Tensor]:
    """For each group of `space`. Branches are left to be ranked as for any baseline."""
    groups = [
        ScoredGroup(group.name, group.units, group.width, subject.traced, axes)
        for group, axes in zip(space.groups, space.weight_axes(), strict=True)
        if not group.branch
    ]
    names, function = _wanted(part), part.instance
    offered = {"groups": groups, "model": subject.model, "loss": subject.loss}
    offered |= {"batches": subject.batches()} if "batches" in names.values() else {}

    def call(group: ScoredGroup | None = None) -> Any:
        values = offered | ({"group": group, "weights": group.weights} if group else {})
        return function(**{name: values[meant] for name, meant in names.items()})

    with part.running(), torch.enable_grad():
        given = [*map(call, groups)] if set(_EACH) & set(names.values()) else call()
    scores = dict(zip(groups, _listed(part, given, groups), strict=True))
    checked = {group.name: _checked(part, group, each) for group, each in scores.items()}
    largest = max((float(each.abs().max()) for each in checked.values()), default=0)
    scale = 1 if largest < SURE else largest
    return [(checked[g.name] / scale).float() if g.name in checked else torch.zeros(1) for g in space.groups]


def _wanted(part: Part) -> dict[str, str]:
    """For each of its parameters that it is given, what that means."""
    names: dict[str, str] = {}
    for each in parameters_of(part.instance):
        if (meant := _ALIASES.get(each.name, each.name)) in (*_WHOLE, *_EACH):
            names[each.name] = meant
        elif each.default is each.empty:
            raise part.fault(
                f"needs {each.name!r}, which it cannot be given. Name any of {', '.join(_WHOLE)}, "
                "or `group` to be called for each."
            )
    rest = [name for name in _WHOLE if name not in names.values() and takes_any_keyword(part.instance)]
    return names | dict(zip(rest, rest, strict=True))


def _listed(part: Part, given: Any, groups: Sequence[ScoredGroup]) -> Sequence[Any]:
    names = [group.name for group in groups]
    if isinstance(given, Mapping):
        named = {getattr(key, "name", key): value for key, value in given.items()}
        for name in (name for name in named if name not in names):
            raise part.fault(f"returns scores for {name!r}, which is no group. {suggest(str(name), names)}")
        for name in (name for name in names if name not in named):
            raise part.fault(f"returns no scores for {name!r}. Return them for each of `groups`.")
        return [named[name] for name in names]
    if not isinstance(given, list | tuple) or len(given) != len(groups):
        found = f"{len(given)} items" if isinstance(given, list | tuple) else kind_of(given)
        raise part.fault(
            f"returns {found} for {len(groups)} groups. Return scores for each, in a list or by their names."
        )
    return given


def _checked(part: Part, group: ScoredGroup, given: Any) -> Tensor:
    try:
        scores = torch.as_tensor(given).detach().cpu().double()
    except (RuntimeError, TypeError, ValueError):
        scores = torch.empty(0, 0)
    if scores.shape != (group.units,):
        found = kind_of(scores if scores.numel() else given)
        raise part.fault(
            f"returns {found} for {group.name!r}, which has {group.units} units. Return one number for each."
        )
    if not scores.isfinite().all():
        raise part.fault(f"returns NaN or infinity for {group.name!r}. Return finite scores.")
    return scores
