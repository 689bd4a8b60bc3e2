"""The training loop of every stage."""

import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from hyperprune.config.training import EngineConfig
from hyperprune.engine.checkpoints import load_state, save_state
from hyperprune.engine.federation import Federation, Rounds
from hyperprune.engine.replicas import add_up, everyone
from hyperprune.engine.scores import is_count
from hyperprune.engine.step import Stepper, seed_of
from hyperprune.errors import HyperpruneError, Interrupted
from hyperprune.parts import Replica, Source, Task

log = logging.getLogger("hyperprune")
_GPU_STEPS_BETWEEN_CHECKS = 25  # a check waits for the device
_SHOWN = (
    "train/loss",
    "search/loss",
    "search/cost_ratio",
    "search/device_cost_ratio",
    "search/skips",
    "search/best_top1",
    "val/top1",
    "val/mean_class_top1",
    "val/worst_top1",
    "images_per_second",
)


@dataclass(frozen=True)
class Course:
    """Steps `first` to `stop` of a rate schedule that is `total` steps long."""

    total: int
    period: int  # steps between reports
    first: int = 0
    stop: int | None = None
    validate: int = 0  # the batch size with which to validate at each report; 0 for no validation
    keep_best: bool = False


@dataclass
class Engine:
    """Where and how a job trains."""

    seed: int
    title: str = "train"
    replica: Replica = field(default_factory=Replica)
    config: EngineConfig = field(default_factory=EngineConfig)
    resume: Path | None = None
    record: Callable[[dict[str, float], int], None] = lambda values, step: None
    federation: Federation | None = None

    def phase(self, name: str) -> "Engine":
        """For a job that fits twice: the same engine, with other batches and its own resume state."""
        return replace(self, seed=seed_of(self.seed, name), resume=self.resume and self.resume / name)

    def fit(self, task: Task, data: Source, course: Course) -> None:
        """Train `task` in place."""
        loop = _Loop(self, task, data, course)
        with loop.saving_on_signals():
            loop.run()


class _Loop:
    def __init__(self, engine: Engine, task: Task, data: Source, course: Course) -> None:
        self.engine, self.task, self.course = engine, task, course
        self.replica = replica = engine.replica
        strategy = Stepper if engine.federation is None else partial(Rounds, engine.federation)
        self.stepper = strategy(task, data, replica, engine.config, engine.seed)
        self.best: dict[str, Any] = {}
        self.signalled = False
        self.saved_at = self.reported_at = time.perf_counter()

    def run(self) -> None:
        course = self.course
        stop = course.total if course.stop is None else course.stop
        interval = _GPU_STEPS_BETWEEN_CHECKS if self.replica.device.type == "cuda" else 1
        done = checked = self.restore()
        with self.progress_bar(done, stop) as bar:
            while done < stop:
                report_at = min(stop, (done // course.period + 1) * course.period)
                steps = self.stepper.advance(range(done, report_at), course.total)
                bar.update(steps)
                done += steps
                if done < report_at and done - checked < interval:
                    continue
                checked, loss = done, self.stepper.running_loss()
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                signalled, due = self.agree(loss, done)
                if done == report_at:
                    self.report(done, stop)
                if signalled or due or done == stop:
                    self.save(done)
                if signalled:
                    everyone(None, self.replica)  # a process that ends takes with it the one that is saving
                    raise _stopped(done)
        self.finish(stop)
        if self.signalled:  # after the last vote; the state is saved already
            raise _stopped(stop)

    def progress_bar(self, start: int, stop: int) -> tqdm:
        shown = self.replica.rank == 0 and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        title = self.engine.title
        return tqdm(
            desc=title,
            initial=start,
            total=stop,
            unit="step",
            file=sys.stdout,
            leave=False,
            disable=not shown,
        )

    def agree(self, loss: float, done: int) -> tuple[bool, bool]:
        """Whether to stop and whether to save. Clocks and signals differ by process, so they vote."""
        due = time.perf_counter() - self.saved_at >= self.engine.config.checkpoint_seconds
        votes = {"diverged": not math.isfinite(loss), "signalled": self.signalled, "due": due}
        counts = add_up({name: torch.tensor(vote) for name, vote in votes.items()}, self.replica)
        if counts["diverged"]:
            raise _diverged(done)
        return counts["signalled"] > 0, counts["due"] > 0

    def report(self, done: int, stop: int) -> None:
        values = self.stepper.take_means(time.perf_counter() - self.reported_at) | self.task.figures()
        position = f"step {done}/{stop}"
        if "train" in self.task.optimisers:
            values["epoch"] = done / self.course.period
            position = f"epoch {values['epoch']:g}/{stop / self.course.period:g}"
        if self.course.validate:
            values |= self.validate(done)
        self.engine.record(values, done)
        log.info("%s  %s", position, "  ".join(f"{k} {values[k]:.4g}" for k in _SHOWN if k in values))
        self.reported_at = time.perf_counter()

    def validate(self, done: int) -> dict[str, float]:
        with torch.no_grad():
            scores = self.stepper.validate(self.course.validate)
            self.task.validated(scores)
        if self.course.keep_best and scores["top1"] >= self.best.get("top1", 0):
            weights = {k: v.to("cpu", copy=True) for k, v in self.task.module.state_dict().items()}
            self.best = {"top1": scores["top1"], "step": done, "weights": weights}
        return {f"val/{name}": score for name, score in scores.items() if not is_count(name)}

    def finish(self, stop: int) -> None:
        module = self.task.module
        self.stepper.finish()
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise _diverged(stop)
        if self.best:
            module.load_state_dict(self.best["weights"])
            log.info("keeping step %d, with validation top-1 %.2f", self.best["step"], self.best["top1"])
            self.engine.record({"best_step": self.best["step"], "best_val_top1": self.best["top1"]}, stop)

    def save(self, done: int) -> None:
        if self.engine.resume is not None:
            state = {"stepper": self.stepper.state_dict(), "module": self.task.module.state_dict()}
            if self.replica.rank == 0:
                save_state(self.engine.resume, done, state | {"best": self.best})
        self.saved_at = time.perf_counter()

    def restore(self) -> int:
        if self.engine.resume is None or (state := load_state(self.engine.resume)) is None:
            return self.course.first
        self.task.module.load_state_dict(state["module"])
        self.stepper.load_state_dict(state["stepper"])
        self.best = state["best"]
        log.info("resumed at step %d", state["step"])
        return state["step"]

    @contextmanager
    def saving_on_signals(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT) if self.engine.resume is not None else ()
        before = {n: signal.signal(n, lambda *_: setattr(self, "signalled", True)) for n in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _stopped(step: int) -> Interrupted:
    return Interrupted(f"stopped at step {step}. Run the same command again to go on.")


def _diverged(step: int) -> HyperpruneError:
    return HyperpruneError(
        f"the loss became NaN or infinite by step {step}, so no model was written.\n"
        "Lower this stage's `lr`, set its `clip`, or use engine.precision=fp32."
    )
