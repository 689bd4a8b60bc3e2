"""Latency in evaluate: a seed's first network is timed outright, and every other against that one."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from hyperprune.config.schema import LatencyConfig
from hyperprune.files import read_json
from hyperprune.models.model import Model
from hyperprune.plan.jobs import FORMAT
from hyperprune.runtimes.clock import Call
from hyperprune.runtimes.measure import interleaved, telling_inputs, timed_call
from hyperprune.stages.context import Context
from hyperprune.stages.shipping import shipped


def inputs_for(context: Context, model: Model) -> Tensor:
    """What the first process checks and times the network's file on. They are never of the test split."""
    split = "val" if context.data.info.counts["val"] else "train"
    return telling_inputs(model, lambda: context.batches(split))


def call_of(context: Context, folder: Path, config: LatencyConfig) -> Call:
    model, file = context.load(folder), shipped(folder)
    return timed_call(model, inputs_for(context, model), config, file)


class Baseline:
    """The dense network, or without one the first variant, and the time that its row gives."""

    def __init__(self, context: Context, config: LatencyConfig) -> None:
        self._context, self.config = context, config
        if "baseline" in context.job.inputs:
            row = read_json(context.input("baseline") / "metrics.json", FORMAT)["rows"][0]
            self.folder, self.ms = Path(row["model"]), row["latency_ms"]
            self._is_dense = row["dense_latency_ms"] is not None
        else:
            self.folder, self._is_dense = context.input("model"), "dense" in context.job.inputs
            (self.ms,) = interleaved([self._call], self.config.threads)

    def call(self, folder: Path) -> Call:
        return call_of(self._context, folder, self.config)

    def time(self, calls: Sequence[Call]) -> list[float]:
        """The milliseconds that each would have taken when the baseline took `ms`."""
        *times, now = interleaved([*calls, self._call], self.config.threads)
        return [self.ms * ms / now for ms in times]

    def figures(self, ms: float) -> dict[str, float | None]:
        dense = self.ms if self._is_dense else None
        return {"latency_ms": ms, "dense_latency_ms": dense, "speedup": dense and dense / ms}

    @cached_property
    def _call(self) -> Call:
        return self.call(self.folder)
