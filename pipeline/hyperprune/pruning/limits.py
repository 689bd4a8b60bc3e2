"""What the budget of a call of `prune` comes to: its bench, its latency table and its levers."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from torch import Tensor, nn

from hyperprune.config.budget import Budget, levers_for
from hyperprune.config.levers import BEYOND_CONFIG
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.pruning.result import as_batch, require_type
from hyperprune.pruning.search import Limits
from hyperprune.pruning.session import Session
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.onnx_file import call_to_onnx, feeds_for
from hyperprune.runtimes.profile import table_for
from hyperprune.runtimes.quantisation import Quantised, tune
from hyperprune.search.levers import Levers
from hyperprune.structure import ChannelSpace, count_cost
from hyperprune.structure.calls import Call, parameters_of
from hyperprune.structure.copying import duplicate
from hyperprune.structure.edits import joined
from hyperprune.structure.parts import Parts
from hyperprune.structure.resolution import follows_scale

log = logging.getLogger("hyperprune")


def allowed_levers(
    budget: Budget, given: Sequence[str] | None, timing: LatencyConfig, fit_config: bool
) -> list[str]:
    require_type("levers", given, list | tuple | None, 'a list such as ["width", "int8"]')
    try:
        levers = list(levers_for(budget, given))
    except InputError as error:
        raise InputError(f"levers: {error}") from None
    if not isinstance(fit_config, bool):
        raise InputError(f"fit_config: expected True or False, not {type(fit_config).__name__}.")
    if fit_config:
        if barred := [name for name in given or () if name in BEYOND_CONFIG]:
            raise InputError(f"levers: {barred[0]} {BEYOND_CONFIG[barred[0]]} Remove it, or fit_config.")
        levers = [name for name in levers if name not in BEYOND_CONFIG]
    if timing.runtime == "onnxruntime":
        return levers
    if budget.resource == "size" or "int8" in (given or ()):
        asked = f"budget: {budget}" if budget.resource == "size" else "levers: int8"
        raise InputError(f"{asked} is about the ONNX file. Leave it out, or the runtime of `latency`.")
    return [name for name in levers if name != "int8"]


def limits_for(
    model: nn.Module, parts: Parts, session: Session, budget: Budget, levers: list[str], timing: LatencyConfig
) -> Limits:
    """A goal is the whole `model`'s, and any other budget that of its `parts`."""
    space, example, bench = session.space, session.example, None
    if budget.is_goal:
        call = _whole_call(session, f"budget: {budget}")
        bench = Bench(space.model, as_batch(model, call)[1], timing, partial(_around, model, parts, call))
    elif budget.timed and any(parts.entries):
        raise InputError("budget: latency is measured for a single `part`. Use speedup, macs or params.")
    elif budget.timed:
        bench = Bench(space.model, _plainest(space, example), timing)
    if bench and budget.is_goal and timing.runtime == "onnxruntime":
        try:
            bench.size(space.model)
        except HyperpruneError as error:
            raise InputError(
                f"budget: {budget} is measured on the ONNX file, but {error}\n"
                'Use params=, or for speed latency={"runtime": "pytorch"}.'
            ) from None
    int8 = _quantised(model, session, timing, budget) if "int8" in levers else None
    table = table_for(space, bench, int8 is not None) if bench and budget.timed else None
    resolution = "resolution" in levers and not any(parts.entries)
    offered = Levers.of(space, example, resolution, int8)
    if (
        offered.sizes
        and not session.classifies
        and follows_scale(space.model, example, offered.sizes[-1].resize)
    ):
        log.info("resolution is no lever, as the outputs shrink with the pictures")
        offered = replace(offered, sizes=())
    return Limits(budget, (), table, bench, offered, example)


def _whole_call(session: Session, asked: str) -> Call:
    if session.call is None or not session.call.tensors:
        raise InputError(f"{asked} is about the whole model, which the loss never calls. Leave it out.")
    return session.call


def _around(model: nn.Module, parts: Parts, call: Call, traced: nn.Module) -> nn.Module:
    """The whole model, with these in place of its parts."""
    if parts.paths == [""]:
        return as_batch(traced, call)[0]
    whole = duplicate(model, share_weights=True)
    for entry in parts.entries:
        whole.set_submodule(joined(parts.root, entry), traced.get_submodule(entry))
    return as_batch(whole, call)[0]


def _quantised(model: nn.Module, session: Session, timing: LatencyConfig, budget: Budget) -> Quantised | None:
    dense, call = as_batch(model, _whole_call(session, "levers: int8"))
    try:
        onnx = call_to_onnx(dense, call, dense is model)
        feeds = feeds_for(onnx, dense, call, [as_batch(model, each)[1] for each in session.calibration])
        if not feeds:
            raise InputError(
                "The loss passes the model other inputs than `example_input`, so none can calibrate."
            )
        return tune(onnx, feeds, timing, for_size=budget.resource == "size")
    except HyperpruneError as error:
        log.warning("%s\nThe search goes on without INT8.", error)
        return None


def _plainest(space: ChannelSpace, example: Call) -> Tensor | Call:
    """Its one tensor, if the other arguments are keywords that run no layer."""
    by_name = [example.kwargs.get(name) for name in islice(parameters_of(space.model), 1)]
    if len(inputs := example.args or by_name) == 1 and isinstance(x := inputs[0], Tensor):
        with suppress(InputError):
            if count_cost(space.model, x).macs == space.cost().macs:
                return x[:2]
    return example
