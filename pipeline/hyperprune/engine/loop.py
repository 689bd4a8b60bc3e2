"""The training loop of every stage."""

import fnmatch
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

from hyperprune.accelerators import no_tf32
from hyperprune.config.training import EngineConfig
from hyperprune.engine.averaging import average_for
from hyperprune.engine.checkpoints import load_state, save_state
from hyperprune.engine.federation import Federation, Rounds
from hyperprune.engine.keeping import Checkpoint, Keeper, snapshot
from hyperprune.engine.replicas import add_up, all_gather
from hyperprune.engine.step import Stepper
from hyperprune.engine.validation import Validation
from hyperprune.errors import Diverged, Interrupted
from hyperprune.files import seed_of
from hyperprune.protocols import Replica, Scores, Source, Task

log = logging.getLogger("hyperprune")
_GPU_STEPS_BETWEEN_CHECKS = 25  # a check waits for the device
_SHOWN = ("train/loss", "search/loss", "search/*cost_ratio", "search/skips", "search/best_*")


@dataclass(frozen=True)
class StepRange:
    """Steps `first` to `stop` of a rate schedule that is `total` steps long."""

    total: int
    period: int  # steps between reports
    first: int = 0
    stop: int | None = None
    validate: int = 0  # the batch size with which to validate at each report; 0 for no validation
    keep_best: bool = False
    guarded: bool = False  # without `keep_best`: the last weights are kept only if they have not collapsed
    given: bool = False  # the weights are trained already, and stay if training makes them worse
    fresh_cut: bool = False  # they were cut, and not trained since
    sample: int = 0  # training examples that stand in for a missing validation split
    validate_every: int = 1  # periods; the last report always validates
    save_every: int = 0  # periods between calls of the engine's `checkpoint`; 0 for none
    log_every: int = 0  # steps between points of the weights' loss and rate; 0 for none

    def ends(self, periods: int, done: int) -> bool:
        """Whether so many steps are a multiple of so many periods."""
        return periods > 0 and done % (periods * self.period) == 0

    def logs(self, before: int, done: int) -> bool:
        """Whether a point falls due in these steps. A federated round is not cut short for one."""
        return self.log_every > 0 and done // self.log_every > before // self.log_every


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
    advice: str | None = None  # on what to do if training diverges, where there is no config to change
    # Is told the share of the steps that is done, and the seconds that all take. Without it, there is a bar.
    progress: Callable[[float, float], None] | None = None
    note: Callable[[dict[str, Any]], None] = lambda values: None  # takes defaults as they are worked out
    checkpoint: Callable[[int], None] = lambda epoch: None  # all processes call it, to keep the task as it is
    augmented: Callable[[Source], Source] = lambda data: data  # changes the batches that train weights

    def phase(self, name: str) -> "Engine":
        """For a job that fits twice: the same engine, with other batches and its own resume state."""
        return replace(self, seed=seed_of(self.seed, name), resume=self.resume and self.resume / name)

    def assess(self, task: Task, data: Source, step_range: StepRange) -> Scores:
        """The scores of `task` as it is, which `fit` can compare its own with."""
        return _Loop(self, task, data, step_range).scores()

    def fit(self, task: Task, data: Source, step_range: StepRange, given: Checkpoint | None = None) -> int:
        """Train `task` in place. Returns the step whose weights it ends with.

        `given` is what they started as, if an earlier fit has changed them since.
        """
        loop = _Loop(self, task, data, step_range)
        self.note({"engine": {"device": self.replica.device.type, "precision": loop.stepper.precision}})
        if gates := task.optimisers.get("search"):
            self.note({"search": {"lr": gates.core.defaults["lr"], "batch_size": gates.batch_size}})
        with loop.saving_on_signals():
            return loop.run(given)


class _Loop:
    def __init__(self, engine: Engine, task: Task, data: Source, step_range: StepRange) -> None:
        self.engine, self.task, self.step_range = engine, task, step_range
        self.replica = replica = engine.replica
        strategy = Stepper if engine.federation is None else partial(Rounds, engine.federation)
        self.stepper = strategy(task, engine.augmented(data), replica, engine.config, engine.seed)
        self.average = average_for(task, data, engine.seed, replica)
        self.validation = Validation(step_range.validate, step_range.sample)
        self.keeper: Keeper | None = None
        self.latest: Scores | None = None  # of the last report
        self.signalled = False
        self.saved_at = self.reported_at = time.perf_counter()

    def run(self, given: Checkpoint | None) -> int:
        step_range = self.step_range
        if step_range.validate and (step_range.keep_best or step_range.guarded):
            if (
                step_range.given and given is None
            ):  # a resumed job starts from the same weights, so it is not saved
                given = Checkpoint(0, self.scores(), snapshot(self.task.module))
            self.keeper = Keeper(
                self.task.objective.metric, step_range.keep_best, given, step_range.fresh_cut
            )
        stop = step_range.total if step_range.stop is None else step_range.stop
        interval = _GPU_STEPS_BETWEEN_CHECKS if self.replica.device.type == "cuda" else 1
        done = checked = self.restore()
        self.reported_at = time.perf_counter()
        tell, warm = self.engine.progress, None
        with progress_bar(self.engine.title, stop, done, self.replica.rank == 0 and not tell) as bar:
            while done < stop:
                report_at = min(stop, (done // step_range.period + 1) * step_range.period)
                steps = self.stepper.advance(range(done, report_at), step_range.total)
                bar.update(steps)
                done += steps
                self.average.update(done)
                logs = step_range.logs(done - steps, done)
                if done < report_at and done - checked < interval and not logs:
                    continue
                checked, loss = done, self.stepper.running_loss()
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                signalled, due = self.agree(loss, done)
                if logs:
                    self.engine.record(self.stepper.take_point(), done)
                if done == report_at:
                    self.report(done, stop)
                    if step_range.ends(step_range.save_every, done):
                        self.checkpoint(done)
                        due = True  # so that the run goes on from the epoch that was kept
                    self.reported_at = time.perf_counter()
                warm = warm or (done, time.perf_counter())  # the first step is slow
                if tell and done > warm[0]:
                    total, each = stop - step_range.first, (time.perf_counter() - warm[1]) / (done - warm[0])
                    tell(1 - (stop - done) / total, total * each)
                if signalled or due or done == stop:
                    self.save(done)
                if signalled:
                    all_gather(None, self.replica)  # a process that ends takes with it the one that is saving
                    raise _stopped(done)
        kept = self.finish(stop)
        if self.signalled:  # after the last vote; the state is saved already
            raise _stopped(stop)
        return kept

    def agree(self, loss: float, done: int) -> tuple[bool, bool]:
        """Whether to stop and whether to save. Clocks and signals differ by process, so they vote."""
        due = time.perf_counter() - self.saved_at >= self.engine.config.checkpoint_seconds
        votes = {"diverged": not math.isfinite(loss), "signalled": self.signalled, "due": due}
        counts = add_up({name: torch.tensor(vote) for name, vote in votes.items()}, self.replica)
        if counts["diverged"]:
            raise self.diverged("the loss", done)
        return counts["signalled"] > 0, counts["due"] > 0

    def report(self, done: int, stop: int) -> None:
        values = self.stepper.take_means(time.perf_counter() - self.reported_at) | self.task.figures()
        position = f"step {done}/{stop}"
        if "train" in self.task.optimisers:
            values["epoch"] = done / self.step_range.period
            position = f"epoch {values['epoch']:g}/{stop / self.step_range.period:g}"
        shown = [name for pattern in _SHOWN for name in fnmatch.filter(values, pattern)]
        if self.step_range.validate:
            self.stepper.finish()  # in every epoch, so that it does not matter which are validated
            if done == stop or self.step_range.ends(self.step_range.validate_every, done):
                with self.average.adopted():
                    values |= self.validate(done)
            metric = self.task.objective.metric
            shown += [f"val/{each.key}" for each in (metric, *metric.beside)]
            shown += [f"val/worst_{metric.key}", f"train_sample/{metric.key}"]
        self.engine.record(values, done)
        figures = (f"{name} {values[name]:.4g}" for name in (*shown, "images_per_second") if name in values)
        log.debug("%s  %s", position, "  ".join(figures))

    def checkpoint(self, done: int) -> None:
        self.stepper.finish()
        with self.average.adopted():
            self.stepper.finish()
            self.engine.checkpoint(done // self.step_range.period)

    @torch.no_grad()
    @no_tf32()
    def scores(self) -> dict[str, float]:
        return self.task.assess() or self.stepper.validate(self.validation)

    def validate(self, done: int) -> dict[str, float]:
        scores = self.latest = self.scores()
        if not self.step_range.sample:
            self.task.validated(scores)
        if self.keeper:
            self.keeper.offer(done, scores, self.task.module)
        split = "train_sample" if self.step_range.sample else "val"
        return {f"{split}/{name}": score for name, score in self.task.objective.metric.logged(scores).items()}

    def finish(self, stop: int) -> int:
        module = self.task.module
        self.average.adopt()
        self.stepper.finish()
        if not all(each.isfinite().all() for each in module.parameters() if each.requires_grad):
            raise self.diverged("the weights", stop)
        if self.keeper is None:
            return stop
        last, metric = Checkpoint(stop, self.latest or self.scores(), {}), self.keeper.metric
        if not any(metric.is_finite(c.scores) for c in (last, self.keeper.best, self.keeper.given) if c):
            raise self.diverged("the network's outputs", stop)
        kept = self.keeper.choose(last, self.validation.name, self.advice())
        if kept.step and self.step_range.stop is None and metric.only_guesses(kept.scores):
            log.warning(
                "on %s, the network is no better than always guessing the same answer. "
                "Train for more epochs, or at another rate.",
                self.validation.name,
            )
        if kept is not last:
            module.load_state_dict(kept.weights)
            self.engine.record({"best_step": kept.step}, stop)
            if not self.step_range.sample:
                self.engine.record({f"best_val_{metric.key}": kept.scores[metric.key]}, stop)
        return kept.step

    def advice(self) -> str:
        return self.engine.advice or self.stepper.advice()

    def diverged(self, what: str, step: int) -> Diverged:
        return Diverged(
            f"{what} became NaN or infinite by step {step}, so no model was written.\n{self.advice()}"
        )

    def save(self, done: int) -> None:
        if self.engine.resume is not None:
            state = {"stepper": self.stepper.state_dict(), "module": self.task.module.state_dict()}
            best = self.keeper.best._asdict() if self.keeper and self.keeper.best else {}
            if self.replica.rank == 0:
                save_state(self.engine.resume, done, state | {"best": best} | self.average.state_dict())
        self.saved_at = time.perf_counter()

    def restore(self) -> int:
        if self.engine.resume is None or (state := load_state(self.engine.resume)) is None:
            return self.step_range.first
        if self.keeper and (best := state["best"]):
            if "scores" not in best:  # release 0.1 saved only one of them
                self.task.module.load_state_dict(best["weights"])
                best["scores"] = self.scores()
            self.keeper.best = Checkpoint(best["step"], best["scores"], best["weights"])
        self.task.module.load_state_dict(state["module"])
        self.stepper.load_state_dict(state["stepper"])
        self.average.load_state_dict(state)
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


def progress_bar(title: str, total: int, initial: int = 0, shown: bool = True) -> tqdm:
    """Only a terminal or a notebook shows it."""
    hidden = not (shown and (sys.stdout.isatty() or "ipykernel" in sys.modules))
    return tqdm(
        None, title, total, leave=False, file=sys.stdout, disable=hidden, unit="step", initial=initial
    )


def _stopped(step: int) -> Interrupted:
    return Interrupted(f"stopped at step {step}. Run the same command again to go on.")
