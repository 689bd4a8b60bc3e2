"""Choosing how to quantise a file, by the error and the time of trial files."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError
from hyperprune.runtimes.clock import in_turns
from hyperprune.runtimes.graphs import integer_operators
from hyperprune.runtimes.judges import judge_for
from hyperprune.runtimes.nodes import WEIGHTED
from hyperprune.runtimes.onnx_file import runner, session
from hyperprune.runtimes.quantisation import Feed, Quantisation, Quantised
from hyperprune.runtimes.quantiser import Quantiser, refusing
from hyperprune.runtimes.ranges import singly

log = logging.getLogger("hyperprune")
TOLERANCE = 0.1  # of the outputs' spread; it costs a ResNet-56 0.3 points of top-1
_NOTED, _RUINED = 0.15, 0.35  # errors
_PERCENTILES = (100.0, 99.999, 99.99)
_HELD_OUT = 64  # examples that judge a file
_GAIN = 1.03  # a smaller one may be the clock's noise
_SECONDS, _ROUNDS = 0.1, 8


class Tuner:
    def __init__(self, file: bytes, feeds: Sequence[Feed], latency: LatencyConfig) -> None:
        with refusing():
            runtime = session(file)
            examples = list(singly(runtime, feeds))
            every = max(4, len(examples) // _HELD_OUT)  # spread out, as the feeds may be sorted by class
            self._held_out = examples[::every]
            self._judge = judge_for(runtime, self._held_out)
            self._latency, self._float = latency, runner(file, examples[0], latency)
        self._quantiser = Quantiser(file, [x for i, x in enumerate(examples) if i % every] or examples)
        self.file, self.error = lru_cache(3)(self._quantiser), cache(self._error)

    def result(self, how: Quantisation) -> Quantised:
        error, operators = self.error(how), integer_operators(self.file(how))
        if error > _RUINED:
            raise HyperpruneError(
                f"In INT8, the outputs are off by {error:.0%} of their spread, which would ruin the network. "
                "Ask for less, or leave int8 out of the levers."
            )
        if error > _NOTED:
            log.warning(
                "in INT8, the outputs are off by %.0f%% of their spread, so check the score.", 100 * error
            )
        products = sum(count for kind, count in operators.items() if any(op in kind for op in WEIGHTED))
        if products < (wanted := len(self._quantiser.integer_layers(how))):
            log.warning(
                "ONNX Runtime has integer kernels for only %d of %d quantised layers.", products, wanted
            )
        return Quantised(self.file(how), how, error, self.speedups(how)[0], operators)

    def speedups(self, *hows: Quantisation) -> list[float]:
        calls = [runner(self.file(how), self._held_out[0], self._latency) for how in hows]
        *times, before = in_turns([*calls, self._float], self._latency.threads, _SECONDS, _ROUNDS)
        return [before / ms for ms in times]

    def static_or_dynamic(self, how: Quantisation) -> Quantisation:
        """Static on a tie, since an example's outputs then do not depend on the others in its batch."""
        if not self._quantiser.kinds["MatMul"]:
            return how
        other = replace(how, dynamic=True)
        needed = max(TOLERANCE, 1.5 * self.error(other)) < self.error(how)
        return other if needed or self._outruns(other, how) else how

    def calibrated(self, how: Quantisation) -> Quantisation:
        if self.error(how) <= TOLERANCE / 2:
            return how
        return min((replace(how, percentile=each) for each in _PERCENTILES), key=self.error)

    def accurate(self, how: Quantisation, speedup: float | None, size: int | None) -> Quantisation:
        """With as few more layers in float as bring the error within tolerance, and the limits allow."""

        def too_costly(trial: Quantisation) -> bool:
            too_large = size is not None and len(self.file(trial)) > size
            return too_large or (speedup is not None and self.speedups(trial)[0] < speedup)

        if self.error(how) <= TOLERANCE:
            return how
        worst = self._worst_first(how)
        trials = [self._without(how, worst[:count]) for count in range(len(worst) + 1)]
        if how.packed and self.error(trials[-1]) > TOLERANCE:  # it is the weights that must not be rounded
            trials = [how, *(replace(trial, unpacked=trial.float_layers) for trial in trials)]
        count = bisect_left(
            trials, True, hi=len(trials) - 1, key=lambda trial: self.error(trial) <= TOLERANCE
        )
        if too_costly(trials[count]):
            count = max(0, bisect_left(trials, True, hi=count, key=too_costly) - 1)
        return trials[count]

    def quickest(self, how: Quantisation) -> Quantisation:
        """With the sets of layers in float that are no quicker in integers.

        Whole files are timed, since a change of precision in the middle of a network has a price of its own.
        """
        tried = {how, self._without(how, self._quantiser.layers)}
        for layers in self._suspects():
            if (other := self._without(how, layers)) not in tried:
                tried.add(other)
                how = other if self._outruns(other, how) else how
        return how

    def packable(self, how: Quantisation) -> Quantisation:
        """Also safe for a size goal."""
        harmed = how.float_layers and self.error(replace(how, packed=True)) > 1.2 * max(
            TOLERANCE, self.error(how)
        )
        return replace(how, unpacked=how.float_layers) if harmed else how

    def _outruns(self, one: Quantisation, other: Quantisation) -> bool:
        readings = (self.speedups(one, other) for _ in range(2))  # one may be luck
        return all(first > _GAIN * max(1, second) for first, second in readings)

    def _suspects(self) -> Iterator[Sequence[str]]:
        layers = self._quantiser.layers
        yield from (layers[:1], layers[: len(layers) // 4], layers[: len(layers) // 2])  # few channels
        yield from self._quantiser.kinds.values()

    def _worst_first(self, how: Quantisation) -> list[str]:
        """The integer layers, by the squared error of each alone over what it would cost in float."""
        layers, work = self._quantiser.layers, self._quantiser.work()
        usual = sum(work.values()) / max(1, len(layers))  # stands for the conversions around it

        def harm(layer: str) -> float:
            alone = replace(how, float_layers=tuple(each for each in layers if each != layer), packed=False)
            return self._error(alone, quickly=True) ** 2 / (work[layer] + usual)

        return sorted((layer for layer in layers if layer not in how.float_layers), key=harm, reverse=True)

    def _without(self, how: Quantisation, layers: Sequence[str]) -> Quantisation:
        return replace(how, float_layers=tuple(sorted({*how.float_layers, *layers})))

    def _error(self, how: Quantisation, quickly: bool = False) -> float:
        with refusing():
            return self._judge.error(session(self.file(how)), quickly)
