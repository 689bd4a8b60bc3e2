"""`hyperprune.prune`: search and cut in one call, on the user's own loader and loss."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.config.budget import Budget
from hyperprune.config.merge import merge
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.search import METHODS, SearchConfig
from hyperprune.config.training import EngineConfig
from hyperprune.engine.loop import Engine
from hyperprune.errors import HyperpruneError, InputError, suggest
from hyperprune.protocols import Batch, Metrics, Replica
from hyperprune.pruning.calibration import norms_of, recalibrate_in_turn
from hyperprune.pruning.loader import Endless
from hyperprune.pruning.pool import Pool
from hyperprune.pruning.rehearsal import Rehearsal, space_for
from hyperprune.pruning.user_loss import UserLoss
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.profile import table_for
from hyperprune.search.methods import Problem, rank
from hyperprune.search.targets import settle, target_for
from hyperprune.store.folder import save_bare
from hyperprune.structure import ChannelSpace, Cost, Cut, Structure, count_cost
from hyperprune.structure.calls import Call, Example, parameters_of, tensors_in
from hyperprune.structure.copying import duplicate
from hyperprune.structure.gating import Gated
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.recomputation import no_checkpointing
from hyperprune.structure.soundness import unsound_weights
from hyperprune.structure.tracing import copy_of, excluded_by, require_traceable

_METHODS = ("hypernet", "logits", "magnitude", "uniform", "nested")
_DIVERGED = "Check that the loss has finite gradients on every batch of the loader."
_MISFIT = (
    "A cut model does not fit the code around it, which uses the pruned layers by a way that tracing does "
    "not see. `exclude` those layers, or leave `part` and `example_input` out. The loss fails"
)


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)  # a smaller copy, of the model's own class
    structure: Structure = field(repr=False)
    cost: Cost[int]
    dense_cost: Cost[int]
    _cut: Cut = field(repr=False)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the cut and `model`'s present weights, for `hyperprune.apply` or `hyperprune.load`."""
        _require("folder", folder, str | os.PathLike, "a path")
        save_bare(self.model, self._cut, Path(folder))


def prune(
    model: nn.Module,
    loader: Iterable[Any],
    budget: str = "macs=50%",
    method: str = "hypernet",
    steps: int = SearchConfig().steps,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    batch_loss: Callable[[nn.Module, Any], Tensor] | None = None,
    part: str = "",
    example_input: Example | None = None,
    exclude: Sequence[str] = (),
    align: int | None = None,
    latency: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Result:
    """Find a structure within `budget`, cut it out of a copy of `model`, and recalibrate its BatchNorm.

    `loader` yields `(input, ..., target)`. The search descends `loss(outputs, target)`, by default
    cross-entropy. For any other kind of batch, or a model that computes its own loss, give
    `batch_loss(model, batch)`; the model then stays in the mode that you set. With `part`, only that
    submodule is traced and pruned, and the budget is its own: a detector's "backbone", say.
    `exclude`, `align` and `latency` are as in the config.
    """
    require_traceable(model)
    _require("method", method, str, "a method's name")
    _require("steps", steps, Integral, "a whole number")
    _require("seed", seed, Integral, "a whole number")
    _require("align", align, Integral | None, "a whole number")
    _require("part", part, str, "the path of one submodule, such as 'backbone'")
    _require("latency", latency, Mapping | None, "a dict of settings")
    if method not in _METHODS:
        raise InputError(f"method: prune() has no method {method!r}. {suggest(method, _METHODS)}")
    if not abs(seed := int(seed)) < 2**63:
        raise InputError(f"seed: {seed} is too large. Use one below 2**63.")
    if part not in (paths := dict(model.named_modules())):
        raise InputError(f"part: the model has no module {part!r}. {suggest(part, paths)}")
    user_loss, excluded = UserLoss(loss, batch_loss), excluded_by(paths[part], exclude)
    limit = Budget.parse(budget)
    shared = merge(SearchConfig, [{"steps": int(steps), "align": None if align is None else int(align)}])
    timing = merge(LatencyConfig, [dict(latency or {})], "latency.")
    device = next(model.parameters(), torch.empty(0)).device

    generators = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with generators, torch.inference_mode(False), torch.enable_grad(), no_checkpointing():
        torch.manual_seed(seed)
        whole, normalises = copy_of(model), bool(norms_of(model))
        piece, wanted = whole.get_submodule(part), shared.steps + shared.recalibrate
        pool = partial(Pool, loader, wanted, seed, normalises, classes=loss is None and batch_loss is None)
        data = Endless(loader, device, pool)
        by_batch = data.representative

        rehearsal = Rehearsal(model, whole, piece)
        with user_loss.frozen(whole, by_batch), rehearsal.watching():
            for batch in data.samples:
                user_loss.checked(whole, batch, "The loss fails on the model as it was given")
        example = None if example_input is None else Call.of(piece, example_input).map(lambda x: x.to(device))
        space = space_for(rehearsal, example, excluded)
        example = example or rehearsal.calls[0]

        if not _finite(piece, example):
            raise InputError(
                "The model's outputs are not finite in eval mode, though its weights are. "
                "Check the scale of its weights, its running statistics and its inputs."
            )
        _cut_out(model, _inside(part, space.cut(space.sample())), user_loss, data)  # to fail early
        bench = table = None
        if limit.resource == "latency":
            table = table_for(space, bench := Bench(space.model, _only(space, example), timing))
        target = target_for(space, limit, type(piece).__name__, shared.align, table)

        def metrics(gated: Gated, batch: Batch) -> Metrics:
            with gated.applied_to(piece):
                return {"loss": user_loss.checked(whole, batch, "The loss fails during the search")}

        space.cut(space.full()).apply(piece)  # the gates need plain weights
        engine = Engine(
            seed, "search", Replica(device=device), EngineConfig(precision="fp32"), advice=_DIVERGED
        )
        config = METHODS[method](**shared.shared_with(METHODS[method]))
        with user_loss.frozen(whole, by_batch):
            ranking = rank(method, Problem(space, target, data, 1, metrics, engine), config)
        structure = settle(space, ranking, target, limit, bench)

        smaller = _cut_out(model, cut := _inside(part, space.cut(structure)), user_loss, data)
        if structure != space.full():
            _recalibrate(smaller, user_loss, data, shared.recalibrate)
        if unsound_weights(smaller) or not _finite(smaller.get_submodule(part), example):
            raise HyperpruneError(
                "The pruned model's outputs are not finite. Allow a larger budget, or `exclude` the layers "
                "whose channels the model divides by."
            )
    return Result(smaller, structure, space.cost(structure), space.cost(), cut)


def _cut_out(model: nn.Module, cut: Cut, user_loss: UserLoss, data: Endless) -> nn.Module:
    """A cut copy, on which the loss is known to run."""
    smaller = cut.apply(duplicate(model))
    with user_loss.frozen(smaller, data.representative), torch.no_grad():
        for batch in data.samples:
            user_loss.of(smaller, batch, _MISFIT)
    return smaller


def _recalibrate(model: nn.Module, user_loss: UserLoss, data: Endless, batches: int) -> None:
    failure = "The loss fails on the pruned model"
    if data.representative:
        run = partial(user_loss.checked, model, failure=failure)
        recalibrate(model, islice(data.feed(1, 0), batches), run, user_loss.own_mode)
    elif norms_of(model):
        run = partial(user_loss.of, model, failure=failure)
        with user_loss.frozen(model, by_batch=False):  # each batch tells less, so more are taken
            recalibrate_in_turn(model, lambda: islice(data.epoch(), 3 * batches), run)
            for batch in islice(data.epoch(), 3 * batches):
                user_loss.checked(model, batch, failure)


def _require(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InputError(f"{name}: expected {wanted}, not {type(value).__name__}.")


def _finite(model: nn.Module, call: Call) -> bool:
    """In eval mode, if it takes `call` there."""
    outputs = []
    with torch.no_grad(), suppress(Exception):
        outputs = list(tensors_in(call.copy().on(duplicate(model, share_weights=True).eval())))
    return all(map(_is_finite, outputs))


def _is_finite(x: Tensor) -> bool:
    """Minus infinity may mask some logits."""
    if not x.is_floating_point() or not x.numel():
        return True
    return bool((x < torch.inf).all() and x.isfinite().any())


def _inside(part: str, cut: Cut) -> Cut:
    """The cut of a submodule, as one of the whole model."""

    def path(name: str) -> str:
        return f"{part}.{name}".strip(".")

    tensors = {path(name): each for name, each in cut.tensors.items()}
    return Cut(
        tensors, {path(name): each for name, each in cut.attributes.items()}, tuple(map(path, cut.folded))
    )


def _only(space: ChannelSpace, example: Call) -> Tensor:
    """The one tensor to time the model on. Other arguments must be keywords that run no layer."""
    by_name = [example.kwargs.get(name) for name in islice(parameters_of(space.model), 1)]
    if len(inputs := example.args or by_name) == 1 and isinstance(x := inputs[0], Tensor):
        with suppress(InputError):
            if count_cost(space.model, x).macs == space.cost().macs:
                return x[:2]
    raise InputError("budget: latency is measured for models of one input tensor. Use macs or params.")
