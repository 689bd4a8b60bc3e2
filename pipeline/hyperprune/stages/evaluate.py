"""Accuracy, cost and latency of a finished network. No other stage reads the test split."""

import logging

from hyperprune.config.jobs import FORMAT
from hyperprune.config.schema import LatencyConfig
from hyperprune.engine.loop import averaged
from hyperprune.files import write_json
from hyperprune.latency.measure import interleaved, timed_call
from hyperprune.stages.context import Context
from hyperprune.store.folder import ONNX
from hyperprune.structure import count_cost
from hyperprune.tasks.classify import score

log = logging.getLogger("hyperprune")


def evaluate(context: Context) -> None:
    model, data = context.model("model"), context.data
    scores = {
        split: averaged(score(model, data.batches(split, context.inference_batch)), context.replica)
        for split in ("val", "test")
        if data.info.counts[split]
    }
    if not context.leads:
        return

    cost = count_cost(model, model.example())
    latency, dense_latency = _latencies(context)
    figures = {
        "top1": scores["test"]["top1"],
        "top5": scores["test"]["top5"],
        "val_top1": scores["val"]["top1"] if "val" in scores else None,
        "examples": int(scores["test"]["examples"]),
        "macs": cost.macs,
        "params": cost.params,
        "latency_ms": latency,
        "dense_latency_ms": dense_latency,
    }
    context.record({name: value for name, value in figures.items() if value is not None})
    log.info("top-1 %.2f, %.3g ms", figures["top1"], latency)
    row = {"member": None, **figures, "model": str(context.input("model"))}
    write_json(context.output / "metrics.json", {"rows": [row]}, FORMAT)


def _latencies(context: Context) -> tuple[float, float]:
    """Of the network and of the dense one, timed in turns."""
    config = LatencyConfig(**context.settings["latency"])
    calls = []
    for role in ["model"] if context.input("model") == context.input("dense") else ["model", "dense"]:
        model, onnx = context.model(role), context.input(role) / ONNX
        calls.append(timed_call(model, model.example(), config, onnx.read_bytes() if onnx.exists() else None))
    times = interleaved(calls, config.threads)
    return times[0], times[-1]
