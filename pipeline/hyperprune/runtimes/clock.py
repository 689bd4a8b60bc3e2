"""The one clock: how long calls take when nothing disturbs them, read on a machine where something does."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

Call = Callable[[], object]
_QUANTILE = 0.1  # other programs only ever add time, so the quick calls are the true ones
_PRECISION = 0.02
_PATIENCE = 5  # times the seconds asked for
_LONG_MS = 1.0  # asking the scheduler cools the caches by some 0.01 ms, and shorter calls have no need of it
_SCHEDULER = Path("/proc/thread-self/schedstat")  # Linux: nanoseconds on a core, then waiting for one


@dataclass(frozen=True)
class Varying:
    """The same call on several inputs, where its time depends on them. It takes the mean of their times."""

    calls: Sequence[Call]

    def __call__(self) -> object:
        return self.calls[0]()


class Stopwatch:
    """Times one call again and again: elapsed time, less waits for a core that another program held.

    A call that outlasts the scheduler's time slice is interrupted every time, which no statistic would undo.
    CPU time would also drop a call's own waits. Several threads wait side by side, so they get elapsed time.
    """

    def __init__(self, call: Call, threads: int) -> None:
        self.call, self._discounts = call, threads == 1 and _SCHEDULER.exists()
        self.times: list[float] = []  # milliseconds

    def read(self) -> None:
        discounts = self._discounts and (not self.times or self.times[-1] > _LONG_MS)
        before = _own_time() if discounts else 0
        start = time.perf_counter()
        self.call()
        elapsed = time.perf_counter() - start  # spares an uninterrupted call the cost of asking
        self.times.append(1000 * (min(elapsed, _own_time() - before) if discounts else elapsed))


def _own_time() -> float:
    while True:
        queued, now = _queued(), time.perf_counter()
        if _queued() == queued:  # else a wait fell between the two readings
            return now - queued


def _queued() -> float:
    return int(_SCHEDULER.read_bytes().split()[1]) / 1e9


def in_turns(calls: Sequence[Call], threads: int, seconds: float, rounds: int) -> list[float]:
    """The milliseconds of each call, from at least `seconds` and `rounds`, and more while one is unsettled.

    They take turns, so that a change in the machine's speed meets all alike. Each turn times the later of
    two calls, since the first finds the caches full of the other network.
    """
    inputs = (call.calls if isinstance(call, Varying) else [call] for call in calls)
    watches = [[Stopwatch(call, threads) for call in each] for each in inputs]
    done, rounds, start = 0, max(rounds, *map(len, watches)), time.perf_counter()
    for stretch in range(1, _PATIENCE + 1):
        while done < rounds or time.perf_counter() < start + stretch * seconds:
            for watch in (each[done % len(each)] for each in watches):
                watch.call()
                watch.read()
            done += 1
        if all(_settled(watch.times) for watch in chain(*watches)):
            break
    return [fmean(undisturbed(watch.times) for watch in each) for each in watches]


def undisturbed(times: Sequence[float]) -> float:
    return sorted(times)[int(_QUANTILE * len(times))]


def _settled(times: Sequence[float]) -> bool:
    """Whether the readings two standard errors either side of the quantile agree."""
    ordered, rank = sorted(times), _QUANTILE * len(times)
    error = 2 * math.sqrt(rank * (1 - _QUANTILE))
    return ordered[int(rank + error)] <= (1 + _PRECISION) * ordered[max(0, int(rank - error))]
