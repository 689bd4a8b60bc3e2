"""The clock, against calls of known length: on a simulated machine, and on this one while it is kept busy."""

import os
import random
import subprocess
import sys
import time

import pytest

from hyperprune.runtimes import clock
from hyperprune.runtimes.measure import interleaved

SLICE = 0.003


class Machine:
    """Stands in for the time and the scheduler. `rivals` and `slowdown` are functions of the time."""

    def __init__(self, monkeypatch, rivals=lambda now: 0, slowdown=lambda now: 1, tells=True):
        self.now = self.queued = self.used = self.asked = 0
        self.rivals, self.slowdown, self.tells, self.random = rivals, slowdown, tells, random.Random(0)
        monkeypatch.setattr(clock, "time", self)
        monkeypatch.setattr(clock, "_SCHEDULER", self)

    def work(self, ms):
        seconds = ms / 1000 * self.slowdown(self.now) * (1 + self.random.expovariate(100))
        slices, self.used = divmod(self.used + seconds, SLICE)
        waited = slices * SLICE * self.rivals(self.now)
        self.now += seconds + waited
        self.queued += waited

    def calls(self, *lengths):
        return [lambda ms=ms: self.work(ms) for ms in lengths]

    def perf_counter(self):
        return self.now

    def exists(self):
        return self.tells

    def read_bytes(self):
        self.asked += 1
        self.work(0.03)  # the thread may lose its core here too
        return b"0 %d 0" % (self.queued * 1e9)


def spells(period, share, inside, outside):
    return lambda now: inside if now % period < share * period else outside


@pytest.mark.parametrize("lengths", [(0.127, 0.208), (1.2, 2), (2, 20), (90, 150)])
@pytest.mark.parametrize(
    "disturbance",
    [
        {},
        {"rivals": lambda now: 3},
        {"slowdown": spells(0.7, 0.6, 1.6, 1)},
        {"rivals": spells(0.23, 0.7, 4, 0), "slowdown": spells(0.9, 0.5, 1.5, 1)},
    ],
    ids=["quiet", "crowded", "slow-spells", "both"],
)
def test_calls_read_their_own_length(monkeypatch, lengths, disturbance):
    calls = Machine(monkeypatch, **disturbance).calls(*lengths)
    assert interleaved(calls, 1) == pytest.approx(lengths, rel=0.02)


@pytest.mark.parametrize(("threads", "tells"), [(1, False), (2, True)])
def test_elapsed_time_alone_withstands_bursts(monkeypatch, threads, tells):
    calls = Machine(monkeypatch, spells(0.4, 0.6, 3, 0), tells=tells).calls(3, 5)
    assert interleaved(calls, threads) == pytest.approx([3, 5], rel=0.02)


def test_a_call_on_several_inputs_takes_their_mean_and_not_the_quickest(monkeypatch):
    machine = Machine(monkeypatch, lambda now: 3)
    calls = [clock.Varying(machine.calls(2, 4, 6, 12)), *machine.calls(5)]
    assert interleaved(calls, 1) == pytest.approx([6, 5], rel=0.02)


def test_a_machine_that_stays_slow_keeps_the_ratio(monkeypatch):
    short, long = interleaved(Machine(monkeypatch, lambda now: 2, lambda now: 1.7).calls(1, 10), 1)
    assert long / short == pytest.approx(10, rel=0.02)


def test_it_goes_on_until_the_readings_settle_but_not_for_ever(monkeypatch):
    quiet = Machine(monkeypatch)
    interleaved(quiet.calls(1, 2), 1)
    assert quiet.now < 1.1
    calming = Machine(monkeypatch, slowdown=lambda now: 1 + max(0, 1.5 - now))
    assert interleaved(calming.calls(5, 10), 1) == pytest.approx([5, 10], rel=0.02)
    restless = Machine(monkeypatch, slowdown=lambda now: 10 - now)
    interleaved(restless.calls(1, 2), 1)
    assert 5 < restless.now < 5.1


def test_short_calls_are_spared_the_questions_to_the_scheduler(monkeypatch):
    machine = Machine(monkeypatch)
    interleaved(machine.calls(0.2), 1)
    assert machine.asked < 10


def spin(ms):
    end = time.thread_time() + ms / 1000
    while time.thread_time() < end:
        pass


@pytest.mark.slow
@pytest.mark.skipif(not clock._SCHEDULER.exists(), reason="needs Linux's scheduler statistics")
def test_real_calls_beside_three_rivals_for_their_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        times = interleaved([lambda: spin(0.5), lambda: spin(20), lambda: time.sleep(0.01)], 1)
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert times == pytest.approx([0.5, 20, 10], rel=0.05)
