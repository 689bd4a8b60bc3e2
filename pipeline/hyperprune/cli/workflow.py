"""The Snakefile's helper: the plan as rule inputs, and what happens as a run starts and ends."""

import atexit
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hyperprune.config.jobs import ERRORS, FORMAT, PREPARE, REPORT, STATE, Job
from hyperprune.config.load import load_config
from hyperprune.config.plan import make_plan
from hyperprune.config.schema import Config
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import lock, read_json
from hyperprune.processes import print_any_text
from hyperprune.stages.job import is_whole
from hyperprune.tracking.courier import Courier
from hyperprune.tracking.store import environment, public, sqlite_path, tracking_uri

# Jobs wait for this file, whose name never changes, rather than for the stamp of `prepare`, whose name does.
CHECKED = STATE / "checked"
SUMMARY_FILES = ("summary.json", "summary.csv", "report.html")


@contextmanager
def plain_errors() -> Iterator[None]:
    print_any_text()
    try:
        yield
    except HyperpruneError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except BrokenPipeError:  # as under `| head`; Python would otherwise flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE) from None
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def run_folder(config: Config) -> Path:
    folder = Path(config.output, config.name)
    try:
        (folder / STATE).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"output: {folder} cannot be made ({error.strerror}). Choose another.") from None
    return folder


def show_results(folder: Path) -> None:
    table = (folder / REPORT / "table.txt").read_text(encoding="utf-8")
    print(f"\nReport: {folder / 'report.html'}\n\n{table.rstrip()}", flush=True)


class Run:
    def __init__(self, files: Sequence[Path], overrides: dict[str, Any], leads: bool) -> None:
        """`leads` is false where Snakemake reads the Snakefile again for one job."""
        with plain_errors():
            self.config = load_config(files, [overrides])
            store = environment(tracking_uri(self.config.tracking.uri, Path(self.config.output)))
            self.plan = make_plan(self.config, public(store["MLFLOW_TRACKING_URI"]))
            self.folder = run_folder(self.config)
        os.environ.update(store)
        self.prepare, self.report = self.plan.jobs[PREPARE], self.plan.jobs[REPORT]
        self._courier: Courier | None = None
        self._lock: IO[str] | None = None
        if leads:
            (self.folder / CHECKED).touch()  # a failed `prepare` takes it away, which would rerun every job
            self._forget_damaged()

    def job(self, stage: str, wildcards: Any) -> Job:
        return self.plan.jobs[f"{wildcards.variant}/{stage}"]

    def inputs(self, job: Job) -> list[str]:
        return sorted({str(self.plan.jobs[folder].stamp) for folder in job.inputs.values()})

    def targets(self) -> list[str]:
        return [str(CHECKED), *(str(job.stamp) for job in self.plan.jobs.values())]

    def _forget_damaged(self) -> None:
        """A result that lost a file is made again, as is a summary that lacks its MLflow runs."""
        for job in self.plan.jobs.values():
            stamp = self.folder / job.stamp
            if stamp.exists() and not (self._summary_stands() if job is self.report else is_whole(stamp)):
                stamp.unlink()

    def _summary_stands(self) -> bool:
        needed = [self.folder / name for name in (*SUMMARY_FILES, f"{REPORT}/table.txt")]
        needed += filter(None, [sqlite_path(os.environ["MLFLOW_TRACKING_URI"])])
        try:
            rows = json.loads(needed[0].read_bytes())["rows"]
        except (OSError, ValueError, KeyError):
            return False
        return all(path.exists() for path in needed) and all(row["run_id"] for row in rows)

    def start(self) -> None:
        with plain_errors():
            try:
                self._lock = lock(self.folder / STATE / "run.lock", wait=False)
                shutil.rmtree(self.folder / ERRORS, ignore_errors=True)
                self.plan.save(self.folder)
            except BlockingIOError:
                raise InputError(
                    f"{self.folder}: another run is working here. Wait for it, or use another `name`."
                ) from None
            except OSError as error:
                raise HyperpruneError(f"{self.folder}: cannot be written ({error.strerror}).") from None
        self._courier = Courier(self.folder)
        self._courier.start()

    def succeed(self) -> None:
        self._stop_courier()
        if (self.folder / self.report.stamp).exists():
            atexit.register(show_results, self.folder)  # after Snakemake's own last words

    def fail(self) -> None:
        """End with the jobs' own messages, and with status 2 for bad input."""
        self._stop_courier()
        # Of a job's processes, the first to fail knows the cause; the others only lost contact with it.
        files = sorted((self.folder / ERRORS).glob("*.json"), key=os.path.getmtime, reverse=True)
        first_of_job = {path.name.split("-")[0]: path for path in files}
        notes = [read_json(path, FORMAT) for path in first_of_job.values()]
        if self._summary_is_behind():
            print("\nSome results are newer than the summary and report, until a run ends.", file=sys.stderr)
        for note in notes:
            print(f"\nerror: {note['message']}", file=sys.stderr)
        if notes:
            raise SystemExit(max(note["status"] for note in notes))
        print(f"\nThe jobs' logs are in the logs/ folders under {self.folder}.", file=sys.stderr)

    def _summary_is_behind(self) -> bool:
        summary = self.folder / SUMMARY_FILES[0]
        stamps = [self.folder / job.stamp for job in self.plan.jobs.values() if job is not self.prepare]
        times = [stamp.stat().st_mtime for stamp in stamps if stamp.exists()]
        return summary.exists() and max(times, default=0) > summary.stat().st_mtime

    def _stop_courier(self) -> None:
        if self._courier is not None:
            self._courier.stop()
