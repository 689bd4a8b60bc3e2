"""`kill -9` at seeded moments, each followed by the same command again."""

import random
import re
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest

from disturbing import SMALL, Run, events_in, kill, wait_for

pytestmark = pytest.mark.slow

FEDERATED = """
extends: demo_federated
data: {limit: 320}
federated: {clients: 3, local_steps: 2, retrain: adaptive}
pretrain: {epochs: 8, keep: best}
search: {methods: [hypernet], steps: 30, recalibrate: 2}
retrain: {epochs: 8}
engine: {checkpoint_seconds: 0, device: cpu}
"""
QUANTISED = SMALL.replace("budgets: [macs=50%]", "budgets: [size=40kB], levers: [width, int8]")
DENSE, HALVED, SIZED = "seed0/dense", "seed0/hypernet-macs50", "seed0/hypernet-size40kB"
QUANTISED_PHASES = {
    "prepare": ["working"],
    f"{DENSE}/pretrain": ["training"] * 3 + ["publishing"],
    "seed0/int8/quantise": ["working"],
    f"{SIZED}/search": ["training"] * 3 + ["publishing"],
    f"{SIZED}/export": ["working", "publishing"],
    f"{SIZED}/retrain": ["training"] * 3 + ["publishing"],
    f"{SIZED}/quantise": ["working", "publishing"],
    f"{SIZED}/evaluate": ["publishing"],
    "report": ["working"],
}
FEDERATED_PHASES = {
    "prepare": ["working"],
    f"{DENSE}/pretrain": ["training"] * 3 + ["publishing"],
    f"{DENSE}/evaluate": ["working"],
    f"{HALVED}/search": ["training"] * 3 + ["publishing"],
    f"{HALVED}/export": ["working", "publishing"],
    f"{HALVED}/retrain": ["training"] * 3 + ["publishing"],
    f"{HALVED}/personalise": ["working", "publishing"],
    f"{HALVED}/evaluate": ["publishing"],
    "report": ["working"],
}


@dataclass
class Moment:
    """`delay` seconds after a job starts work, saves `step` or a later one, or starts to publish."""

    job: str
    phase: str
    step: int
    delay: float
    victim: str

    def has_come(self, run, attempt):
        if any((run.folder / self.job).glob(".done-*")):
            return True
        if self.job in ("prepare", "report"):
            return run.work(self.job).exists()
        events = events_in(run.work(self.job))
        starts = [
            i for i, e in enumerate(events) if e["event"] == "tags" and e["time"] > attempt.started * 1e3
        ]
        if not starts:
            return False
        if self.phase == "training":
            began = events[starts[0]]["time"] / 1e3
            with suppress(FileNotFoundError):
                states = run.states(self.job).items()
                return any(step >= self.step and path.stat().st_mtime > began for step, path in states)
            return False
        if self.phase == "publishing":
            return events[-1].get("status") == "FINISHED"
        return len(events) > starts[0] + 1  # its parameters follow the imports


def draw_moments(seed, jobs, undisturbed):
    """For each job, its moments in order. Those in training fall one into each part of it."""
    draw = random.Random(seed)
    victims = draw.sample(["command", "tree", "worker"] * 7, 21)
    moments = {}
    for job, phases in jobs.items():
        steps = max((event.get("step", 0) for event in events_in(undisturbed.folder / job)), default=0)
        part = 0.8 * steps / max(1, phases.count("training"))
        moments[job] = [
            Moment(
                job,
                phase,
                step=int(part * (i + draw.random())),
                delay=draw.uniform(0, 0.3 if phase == "working" else 0.05),
                victim=victims.pop(),
            )
            for i, phase in enumerate(phases)
        ]
    return moments


def hold(worker):
    """Stop a worker, so that it cannot end by itself before it is killed. False if it has."""
    with suppress(psutil.NoSuchProcess):
        worker.suspend()
        wait_for(lambda: worker.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        return worker.status() == psutil.STATUS_STOPPED
    return False


def strike(attempt, victim):
    if victim == "worker" and (worker := attempt.workers().get(0)) and hold(worker):
        worker.kill()
    else:
        kill(*([attempt.process] if victim == "command" else attempt.tree()))
    attempt.end(succeeds=False)


def kill_once(run, moments):
    attempt = run.start()
    moment = attempt.until(
        lambda: next((due[0] for due in moments.values() if due and due[0].has_come(run, attempt)), None)
    )
    time.sleep(moment.delay)
    strike(attempt, moment.victim)
    print(moments[moment.job].pop(0), flush=True)


@pytest.mark.parametrize(
    ("config", "phases", "seed"),
    [(QUANTISED, QUANTISED_PHASES, 0), (FEDERATED, FEDERATED_PHASES, 1)],
    ids=["pooled", "federated"],
)
def test_twenty_kills_change_no_bit_and_double_no_point(tmp_path, config, phases, seed):
    with Run(tmp_path / "undisturbed", config=config) as undisturbed:
        undisturbed.complete()
    moments = draw_moments(seed, phases, undisturbed)
    with Run(tmp_path / "killed", config=config) as run:
        while any(moments.values()):
            kill_once(run, moments)
        run.complete()

    assert sum(attempt.process.returncode != 0 for attempt in run.attempts) == 20
    output = "".join(attempt.output for attempt in run.attempts)
    for stage in ("pretrain", "search", "retrain"):
        assert len(set(re.findall(rf"/{stage}: resumed at step (\d+)", output))) >= 3, output
    assert run.differences(undisturbed) == []
    tracked = run.tracked()
    assert tracked == undisturbed.tracked()
    assert len(tracked) == (2 + 8 if config is FEDERATED else 3 + 9)  # the variants and their stages
    assert (run.folder / SIZED / "quantise/model.int8.onnx").exists() == (config is QUANTISED)
    assert all(status == "FINISHED" and set(points.values()) <= {1} for _, status, points in tracked)


def test_a_job_ends_promptly_when_one_of_two_ranks_is_killed(tmp_path):
    settings, job = ("launch.processes=2", "search.methods=[]"), f"{DENSE}/pretrain"
    with Run(tmp_path / "undisturbed", *settings) as undisturbed:
        undisturbed.complete()
    with Run(tmp_path / "killed", *settings) as run:
        for rank, step in ((1, 10), (0, 25)):
            attempt = run.start()
            attempt.until(lambda step=step: max(run.states(job), default=0) >= step)
            workers = attempt.workers()
            workers[rank].kill()
            survivor = workers[1 - rank]
            survivor.wait(15)  # well before torchrun would kill it
            assert f"error: {job}: a process was killed" in attempt.end(succeeds=False)
        assert "resumed at step" in run.complete()
    assert run.differences(undisturbed) == []
