"""What the terminal shows while a run goes on: the stage among all stages, and the time left.

It reads only the run folder, so it follows jobs on other machines too.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hyperprune.config.budget import amount
from hyperprune.errors import InputError
from hyperprune.files import modified, read_json
from hyperprune.plan.jobs import FORMAT, PREPARE, REPORT, Job, Plan
from hyperprune.plan.pace import PACE, Pace
from hyperprune.processes import CLEAR_LINE
from hyperprune.workflow.estimate import Estimate, Work, duration, spoken
from hyperprune.workflow.resources import Needs

_LOOK = 0.5  # seconds between looks at the run folder
_REPEAT = 120  # seconds between lines on one stage, where a line cannot be redrawn
_DOUBT = 20  # seconds of training that must be seen, for the measured pace to count half


class Progress:
    def __init__(
        self,
        run: Path,
        plan: Plan,
        jobs: Sequence[Job],
        needs: Mapping[str, Needs],
        cores: int | None,
        redraw: bool,
    ) -> None:
        """`jobs` are those to be run. On a cluster, there is no limit to the `cores`."""
        self._run, self._plan, self._jobs, self._needs, self._cores = run, plan, jobs, needs, cores
        self._redraw = redraw and sys.stdout.isatty()
        self._earlier = {job.folder: modified(run / job.stamp) for job in jobs}
        self._work: dict[str, Work] = {}
        self._begun: dict[str, float] = {}  # in order
        self._loops: dict[str, float] = {}  # the seconds that a job's whole loop takes, as measured
        self._said_at, self._over = 0.0, threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._over.set()
        self._thread.join()

    def _follow(self) -> None:
        with suppress(OSError):  # the terminal has gone
            while not self._over.is_set():
                self.look()
                self._over.wait(_LOOK)
            self._estimate([job for job in self._jobs if not self._is_done(job)])
            self._say("", passing=True)

    def look(self) -> None:
        waiting = [job for job in self._jobs if not self._is_done(job)]
        self._estimate(waiting)
        running = [job for job in waiting if (self._run / job.alive).exists()]
        running += [job for job in waiting if job.stage == REPORT and len(waiting) == 1]
        new = [
            job
            for job in self._jobs
            if job.folder not in self._begun and (job in running or job not in waiting)
        ]
        self._begun |= {job.folder: time.time() for job in new}
        again = running and (self._redraw or time.time() > self._said_at + _REPEAT)
        for job in new or (running[:1] if again else ()):
            number, left = [*self._begun].index(job.folder) + 1, self._left(waiting)
            about = f", about {spoken(left)} left" if left else ""
            self._say(
                f"Stage {number} of {len(self._jobs)}{about}: {job.folder}{self._share(job)}", passing=True
            )

    def _is_done(self, job: Job) -> bool:
        return modified(self._run / job.stamp) not in (None, self._earlier[job.folder])

    def _estimate(self, waiting: Sequence[Job]) -> None:
        """Once, when `prepare` has ended."""
        prepares, threads = self._plan.prepares, self._needs["retrain"]["threads"]
        if (
            self._work
            or any(job.stage == PREPARE for job in waiting)
            or not all((self._run / job.folder / PACE).exists() for job in prepares)
        ):
            return
        estimates = {}
        for job in prepares:
            pace = Pace.load(self._run / job.folder)
            estimates[job.folder] = Estimate(self._plan.of(job), pace, threads)
        self._work = {job.folder: estimates[job.prepared].of(job) for job in self._plan.jobs.values()}
        rest = [job for job in self._jobs if job.stage != PREPARE]
        # With nothing but `prepare` asked for, tell of the run that it prepares.
        rest = rest or [job for job in self._plan.jobs.values() if not (self._run / job.stamp).exists()]
        if all(job.stage == REPORT for job in rest):
            return
        disk = sum(self._work[job.folder].disk for job in rest)
        made = [self._run / job.folder for job in prepares if job.folder in self._earlier]
        files = [path.stat() for folder in made for path in folder.rglob("*") if path.is_file()]
        stored = sum({each.st_ino: each.st_size for each in files}.values())  # they link to the same pictures
        size = amount(float(f"{disk + stored:.2g}"), "size")
        text = f"The run will take about {spoken(self._left(rest))} more, and {size} of disk."
        if self._cores is None:
            text += " Waits in the queue come on top."
        if pace.device == "cpu" and self._needs["retrain"].get("gpu_count"):
            text += " That is the time on a CPU, until the first GPU job has shown its pace."
        if disk > (free := shutil.disk_usage(self._run).free):
            text += f" Only {amount(free, 'size')} is free, so make room."
        self._say(f"{PREPARE}: {text}")

    def _left(self, waiting: Sequence[Job]) -> float:
        if not self._work:
            return 0
        loops = {job.folder: self._loop(job) for job in waiting if job.folder in self._begun}
        expected = sum(self._work[folder].loop for folder in self._loops)
        slower = (sum(self._loops.values()) + _DOUBT) / (expected + _DOUBT)
        seconds = {}
        for job in waiting:
            work, now = self._work[job.folder], time.time()
            if loop := loops.get(job.folder):
                end = loop["time"] + loop["seconds"] * (1 - loop["share"])
                seconds[job.folder] = max(
                    end + slower * work.after - now, work.after / 10, end - loop["time"]
                )
            else:
                whole = work.before + slower * (work.loop + work.after)
                seconds[job.folder] = max(whole - (now - self._begun.get(job.folder, now)), whole / 10)
        slots = {job.folder: self._needs[job.folder]["threads"] if self._cores else 1 for job in waiting}
        return duration(waiting, seconds, slots, self._cores or len(self._plan.jobs))

    def _loop(self, job: Job) -> dict[str, float] | None:
        """What the job's training loop last wrote in this run."""
        with suppress(InputError):
            if (loop := read_json(self._run / job.progress, FORMAT))["time"] > self._begun[job.folder]:
                self._loops[job.folder] = loop["seconds"]
                return loop
        return None

    def _share(self, job: Job) -> str:
        loop = self._loop(job) if self._work else None
        return f" ({loop['share']:.0%})" if loop and loop["share"] < 1 else ""

    def _say(self, text: str, passing: bool = False) -> None:
        """On a terminal, a `passing` line gives way to the next."""
        if self._redraw and passing:
            width = os.get_terminal_size(sys.stdout.fileno()).columns or 80
            sys.stdout.write(f"{CLEAR_LINE}{text[: width - 1]}\r")  # so that any other line covers it
        elif text:
            sys.stdout.write(f"{CLEAR_LINE * self._redraw}{text}\n")
        sys.stdout.flush()
        self._said_at = time.time()
