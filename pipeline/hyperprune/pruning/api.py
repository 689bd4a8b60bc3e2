"""`hyperprune.prune`: the whole recipe in one call, on the user's own loader and loss."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import permutations
from math import inf
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.accelerators import forked_generators, seed_generators
from hyperprune.config.budget import Budget
from hyperprune.config.data import BATCHWISE
from hyperprune.config.merge import merge
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.search import SearchConfig, settings_class
from hyperprune.config.training import RetrainConfig
from hyperprune.errors import HyperpruneError, InputError, suggest
from hyperprune.plan.parts import Handed, Part
from hyperprune.pruning.calibration import norms_of
from hyperprune.pruning.limits import allowed_levers, limits_for
from hyperprune.pruning.loader import Endless
from hyperprune.pruning.pool import Pool
from hyperprune.pruning.result import Result, Shipping, require_type, whole_cost
from hyperprune.pruning.session import Session
from hyperprune.pruning.user_model import Losses
from hyperprune.search.describable import require_described, ties_for
from hyperprune.search.levers import require_reachable
from hyperprune.search.targets import Costs
from hyperprune.store.structures import Chosen, levers_used
from hyperprune.structure.calls import Call, Example, tensors_in
from hyperprune.structure.copying import duplicate
from hyperprune.structure.edits import joined
from hyperprune.structure.history import remember
from hyperprune.structure.parallel import one_replica, undistributed
from hyperprune.structure.parts import Parts
from hyperprune.structure.pretrained.saving import handed_back
from hyperprune.structure.recomputation import no_checkpointing
from hyperprune.structure.soundness import unsound_weights
from hyperprune.structure.tracing import excluded_by, require_traceable

_METHODS = ("hypernet", "logits", "magnitude", "uniform", "nested", "taylor", "random")


def prune(
    model: nn.Module,
    loader: Iterable[Any],
    budget: str = "macs=50%",
    method: str | Callable[..., Any] = "hypernet",
    steps: int = SearchConfig().steps,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    batch_loss: Callable[[nn.Module, Any], Tensor] | None = None,
    part: str | Sequence[str] = "",
    example_input: Example | None = None,
    exclude: Sequence[str] = (),
    align: int | None = None,
    latency: Mapping[str, Any] | None = None,
    seed: int = 0,
    epochs: int = 0,
    lr: float | None = None,
    optimizer: str | Callable[..., torch.optim.Optimizer] | None = None,
    augment: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    val_loader: Iterable[Any] | None = None,
    levers: Sequence[str] | None = None,
    fit_config: bool = False,
) -> Result:
    """Find a structure within `budget`, cut it out of a copy of `model`, and recover from the cut.

    A goal, such as "speedup=4x" or "size=2MB", may use all of width, depth, resolution and int8, and any
    other budget width alone, unless `levers` lists others. With `epochs`, the copy is then retrained by
    distillation from `model`. `val_loader` chooses among the recovered networks and the epochs.

    `loader` yields `(input, ..., target)` for `loss(outputs, target)`, by default cross-entropy, or inputs
    alone, on which the model's outputs are imitated. For any other kind of batch, or a model that computes
    its own loss, give `batch_loss(model, batch)`; the model then stays in the mode that you set. With `part`,
    only that submodule is traced and pruned, or those of a list: a detector's "backbone", say. A budget is
    then theirs, and a goal the whole model's. `exclude`, `align` and `latency` are as in the config.

    `method`, `optimizer` and `augment` take a built-in name or a callable of your own, as the config does.
    The last two are for retraining.

    With `fit_config`, a transformers model is cut only as its config can describe, so that `from_pretrained`
    opens what its `save_pretrained` writes.
    """
    require_traceable(model := undistributed(model))
    method = _named("method", method, _METHODS)
    for name, number in {"steps": steps, "epochs": epochs, "seed": seed}.items():
        require_type(name, number, Integral, "a whole number")
    require_type("align", align, Integral | None, "a whole number")
    require_type("lr", lr, Real | None, "a number")
    require_type("latency", latency, Mapping | None, "a dict of settings")
    optimizer = None if optimizer is None else _named("optimizer", optimizer, ("sgd", "lars", "adamw"))
    listed = augment if isinstance(augment, list | tuple) else [] if augment is None else [augment]
    changes = [_named("augment", each, BATCHWISE) for each in listed]
    if (optimizer or changes) and not epochs:
        raise InputError(
            f"{'optimizer' if optimizer else 'augment'}: is for retraining. Give `epochs`, or leave it out."
        )
    is_module = isinstance(loss, type) and issubclass(loss, nn.Module)
    function: Any = Part("loss", Handed.of(loss)).instance if loss and is_module else loss
    if not abs(seed := int(seed)) < 2**63:
        raise InputError(f"seed: {seed} is too large. Use one below 2**63.")
    own, losses = _parts_of(model, part), Losses(function, batch_loss)
    if any(own.entries) and example_input is not None:
        raise InputError("example_input: each of several parts has inputs of its own. Leave it out.")
    parts, excluded = Parts(joined("net", own.root), own.entries), excluded_by(own.traced(model), exclude)
    limit = Budget.parse(budget)
    shared = merge(SearchConfig, [{"steps": int(steps), "align": None if align is None else int(align)}])
    training = merge(RetrainConfig, [{"epochs": int(epochs), "lr": None if lr is None else float(lr)}])
    training.optimizer = optimizer
    timing = merge(LatencyConfig, [dict(latency or {})], "latency.")
    allowed = allowed_levers(limit, levers, timing, fit_config)
    if fit_config:
        require_described(model)
    device = next(model.parameters(), torch.empty(0)).device

    with (
        forked_generators(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        no_checkpointing(),
        one_replica(),
    ):
        seed_generators(seed, device)
        pool = partial(Pool, seed=seed, normalises=bool(norms_of(model)), classes=loss is batch_loss is None)
        wanted = shared.steps + shared.recalibrate
        data = Endless(loader, val_loader, partial(losses.read, model), device, pool, wanted)
        session = Session(model, parts, losses, data, example_input, excluded, seed, allowed)
        space, example = session.space, session.example
        session.take_parts(training, changes)
        if not _finite(space.model, example):
            raise InputError(
                "The model's outputs are not finite in eval mode, though its weights are. "
                "Check the scale of its weights, its running statistics and its inputs."
            )
        session.cut_out(space.cut(space.sample(blocks=0.5)), retrained=epochs > 0)  # to fail early
        limits = limits_for(model, own, session, limit, allowed, timing)
        limits = replace(limits, ties=ties_for(space, model, own.root) if fit_config else None)
        costs = Costs(space, limit, shared.align, limits.table, limits.bench, example, ties=limits.ties)
        require_reachable(costs, limits.levers, " + ".join(own.entries) or type(space.model).__name__)

        with _unfused_attention():
            config = settings_class(method)(**shared.shared_with(settings_class(method)))
            found = session.search(limits, method, config, retrained=epochs > 0)
            structure, form = found.structure, found.form
            smaller, cut = session.cut_out(space.cut(structure).then(form.resize))
            if changed := structure != space.full() or form.size:
                smaller = session.recover(smaller, cut, shared.recalibrate)
            if epochs and (changed or not limit.is_goal):
                session.finetune(smaller, cut, training)
        if unsound_weights(smaller) or not _finite(parts.traced(smaller), example):
            raise HyperpruneError(
                "The pruned model's outputs are not finite. Allow a larger budget, or `exclude` the layers "
                "whose channels the model divides by."
            )
        net, counted = remember(smaller.as_given(), cut), (costs.cost(structure, form), space.cost())
        wholes = [whole_cost(each, session.call) for each in (net, model)] if part else counted
        size, speedup = int(limit.ceiling(0)) if limit.resource == "size" else None, None
        if form.int8 and limit.timed and limits.bench and costs.measures(form):
            ms, dense_ms = limits.bench.beside_dense(parts.traced(smaller), 0.5)
            speedup = ms / limit.ceiling(dense_ms)
        handed_back(net)
        shipping = Shipping(form.int8, session.calibration if form.int8 else (), timing, speedup, size)
    used = tuple(levers_used(space, Chosen(structure, budget, form.size, form.int8 is not None)))
    return Result(net, structure, *counted, wholes[0], wholes[1], cut, session.call, used, shipping)


def _named(argument: str, given: Any, names: Sequence[str]) -> str:
    if callable(given):
        return Handed.of(given)
    require_type(argument, given, str, "a name or a function")
    if given not in names:
        raise InputError(f"{argument}: prune() has no {argument} {given!r}. {suggest(given, names)}")
    return given


def _parts_of(model: nn.Module, part: str | Sequence[str]) -> Parts:
    paths, modules = list(part) if isinstance(part, list | tuple) else [part], dict(model.named_modules())
    for path in paths or [None]:
        require_type("part", path, str, "the path of a submodule, such as 'backbone', or a list of such")
        if path not in modules:
            raise InputError(f"part: the model has no module {path!r}. {suggest(str(path), modules)}")
    for outer, inner in permutations(paths, 2):
        if modules[str(inner)] in modules[str(outer)].modules():
            raise InputError(f"part: {inner!r} is within {outer!r} already. Leave one of them out.")
    return Parts(part) if isinstance(part, str) else Parts("", tuple(part))


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """PyTorch's fast path hides a transformer's layers, and blanks what they give for padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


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
    return bool((x < inf).all() and x.isfinite().any())
