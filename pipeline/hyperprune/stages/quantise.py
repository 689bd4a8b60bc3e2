"""Add the INT8 file to a model folder: the dense network's, or a variant's whose search chose INT8."""

import logging
import shutil
from itertools import islice
from typing import Any

from hyperprune.config.budget import Budget, amount
from hyperprune.errors import HyperpruneError
from hyperprune.plan.jobs import HUGGINGFACE
from hyperprune.plan.settings import Quantise
from hyperprune.runtimes.measure import interleaved
from hyperprune.runtimes.onnx_file import INPUT
from hyperprune.runtimes.quantisation import QUANTISATION, Feed, Quantised, examples_for, tune
from hyperprune.stages.context import Context
from hyperprune.stages.shipping import require_size
from hyperprune.stages.timing import call_of
from hyperprune.store.cards import CARD
from hyperprune.store.folder import WEIGHTS
from hyperprune.store.onnx_data import INT8_ONNX, ONNX, write_onnx
from hyperprune.store.structures import read_structures

log = logging.getLogger("hyperprune")
_EXAMPLES, _CLIPS, _BATCH = 256, 64, 8  # for calibration


def quantise(context: Context, settings: Quantise) -> None:
    source = context.input("model")
    if not (source / ONNX).exists():
        raise HyperpruneError(f"{source} has no {ONNX} to quantise. Leave int8 out of search.levers.")
    for name in (CARD, WEIGHTS):
        shutil.copyfile(source / name, context.output / name)
    write_onnx(source / ONNX, context.output)
    if (source / HUGGINGFACE).is_dir():
        shutil.copytree(source / HUGGINGFACE, context.output / HUGGINGFACE, copy_function=shutil.copyfile)
    if "search" not in context.job.inputs:
        try:
            _add_file(context, settings)
        except HyperpruneError as error:
            log.warning("%s\nThe run goes on without INT8.", error)
    elif read_structures(context.input("search"))[0].int8:
        start = Quantised.load(context.input("quantised") / QUANTISATION).how
        _add_file(context, settings, start=start, **_limits(context, settings))
        if settings.budget:
            require_size(context.output, Budget.parse(settings.budget))
    else:
        log.info("the search chose float32, so the file to ship is %s", ONNX)


def _add_file(context: Context, settings: Quantise, **limits: Any) -> None:
    made = tune(context.output / ONNX, _calibration(context), settings.latency, **limits)
    write_onnx(made.file, context.output, INT8_ONNX)
    made.save(context.output / QUANTISATION)
    floats = len(made.how.float_layers)
    context.record({"int8_error": made.error, "int8_speedup": made.speedup, "float_layers": floats})
    log.debug(
        "%s has %s, and is %.2fx as fast as %s; layers kept in float: %d",
        *(INT8_ONNX, amount(len(made.file), "size"), made.speedup, ONNX, floats),
    )


def _calibration(context: Context) -> list[Feed]:
    """Random training examples, as evaluation would see them."""
    info = context.data.info
    usual = _CLIPS if "video" in info.preprocess else min(_EXAMPLES, 8 * context.inference_batch)
    count = -(-min(examples_for(info.task, info.shape, usual), info.counts["train"]) // _BATCH)
    batches = islice(context.data.unaugmented().feed(_BATCH, context.seed), count)
    return [{INPUT: batch.inputs.contiguous().numpy()} for batch in batches]


def _limits(context: Context, settings: Quantise) -> dict[str, Any]:
    """What the budget leaves for INT8 to do."""
    budget = Budget.parse(settings.budget) if settings.budget else None
    if budget and budget.resource == "size":
        return {"size": int(budget.ceiling(0)), "for_size": True}
    if budget and budget.timed:
        calls = [call_of(context, context.input(role), settings.latency) for role in ("model", "dense")]
        ms, dense_ms = interleaved(calls, settings.latency.threads)
        return {"speedup": ms / budget.ceiling(dense_ms)}
    return {}
