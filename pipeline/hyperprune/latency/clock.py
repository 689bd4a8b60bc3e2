"""The one clock: how long calls take when nothing disturbs them, read on a machine where something does."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

Call = Callable[[], object]
_QUANTILE = 0.1  # other programs only ever add time, so the quick calls are the true ones
_PRECISION = 0.02
_PATIENCE = 5  # times the seconds asked for
_SCHEDULER = Path("/proc/thread-self/schedstat")  # Linux: nanoseconds on a core, then waiting for one


class Stopwatch:
    """Elapsed time, less what the thread spent waiting for a core that another program held.

    A call that outlasts the scheduler's time slice is interrupted every time, which no statistic would undo.
    CPU time would also drop a call's own waits. Several threads wait side by side, so they get elapsed time.
    """

    def __init__(self, threads: int) -> None:
        self._discounts = threads == 1 and _SCHEDULER.exists()

    def __call__(self, call: Call) -> float:
        """Milliseconds."""
        before = self._own_time()
        start = time.perf_counter()
        call()
        elapsed = time.perf_counter() - start  # spares an uninterrupted call the cost of asking the scheduler
        return 1000 * min(elapsed, self._own_time() - before)

    def _own_time(self) -> float:
        while True:
            queued, now = self._queued(), time.perf_counter()
            if self._queued() == queued:  # else a wait fell between the two readings
                return now - queued

    def _queued(self) -> float:
        return int(_SCHEDULER.read_bytes().split()[1]) / 1e9 if self._discounts else 0


def in_turns(calls: Sequence[Call], threads: int, seconds: float, rounds: int) -> list[float]:
    """The milliseconds of each call, from at least `seconds` and `rounds`, and more while one is unsettled.

    They take turns, so that a change in the machine's speed meets all alike. Each turn times the later of
    two calls, since the first finds the caches full of the other network.
    """
    times: list[list[float]] = [[] for _ in calls]
    stopwatch, start = Stopwatch(threads), time.perf_counter()
    for stretch in range(1, _PATIENCE + 1):
        while len(times[0]) < rounds or time.perf_counter() < start + stretch * seconds:
            for call, taken in zip(calls, times, strict=True):
                call()
                taken.append(stopwatch(call))
        if all(map(_settled, times)):
            break
    return [undisturbed(taken) for taken in times]


def undisturbed(times: Sequence[float]) -> float:
    return sorted(times)[int(_QUANTILE * len(times))]


def _settled(times: Sequence[float]) -> bool:
    """Whether the readings two standard errors either side of the quantile agree."""
    ordered, rank = sorted(times), _QUANTILE * len(times)
    error = 2 * math.sqrt(rank * (1 - _QUANTILE))
    return ordered[int(rank + error)] <= (1 + _PRECISION) * ordered[max(0, int(rank - error))]
