"""The Snakefile's helper: the plan as rule inputs, and what happens as a run starts and ends."""

import atexit
import os
import shutil
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from hyperprune.config.load import load_config
from hyperprune.config.merge import merge
from hyperprune.config.paths import STATE
from hyperprune.config.schema import Config
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import read_json, write_json
from hyperprune.plan import contents
from hyperprune.plan.families import make_plan
from hyperprune.plan.jobs import ERRORS, FORMAT, PREPARE, REPORT, SUMMARY_FILES, Job, Plan
from hyperprune.processes import plain_errors
from hyperprune.tracking.receipt import is_mirrored
from hyperprune.tracking.store import environment, tracking_uri
from hyperprune.tracking.uploader import Uploader
from hyperprune.workflow.folder import check_places, holding, make, run_folder, stand_in
from hyperprune.workflow.resources import Needs, kind, local_needs, slurm_needs
from hyperprune.workflow.slurm import cancel_jobs
from hyperprune.workflow.staleness import explanation, stale_jobs

# Jobs wait for this file, whose name never changes, rather than for the stamp of `prepare`, whose name does.
CHECKED = STATE / "checked"
REQUESTS = STATE / "slurm.json"  # what the jobs ask for, if the last run was on Slurm
_RUN = "HYPERPRUNE_RUN"  # tells a job its run folder


def show_results(folder: Path) -> None:
    table = (folder / REPORT / "table.txt").read_text(encoding="utf-8")
    print(f"\nReport: {folder / 'report.html'}\n\n{table.rstrip()}", flush=True)


class Run:
    def __init__(self, workflow: Any) -> None:
        """`workflow` is Snakemake's."""
        self._workflow = workflow
        self._uploader: Uploader | None = None
        self._lock: IO[str] | None = None
        self._stale: dict[str, str] = {}
        with plain_errors():
            if not workflow.is_main_process and _RUN in os.environ:
                # A job on another node reads the Snakefile again. The user's files may have changed since.
                self.folder = self.workdir = Path(os.environ[_RUN])
                self.plan = Plan.load(self.folder)
                self.config = merge(Config, [self.plan.config])
            else:
                self._make_plan()
                self._survey()
        self.prepare, self.report = self.plan.jobs[PREPARE], self.plan.jobs[REPORT]

    def _make_plan(self) -> None:
        settings = self._workflow.config_settings
        self.config = load_config(settings.configfiles, [dict(settings.config)])
        self.folder = run_folder(self.config)
        store = environment(tracking_uri(self.config.tracking.uri, Path(self.config.output)))
        contents.recall(self.folder)
        self.plan = make_plan(self.config)
        check_places(self.folder, self.plan)
        os.environ.update(store | {_RUN: str(self.folder)})

    def _survey(self) -> None:
        """See what is to be done, and where Snakemake may work. No result is touched before `start`."""
        dry = self._workflow.output_settings.dryrun
        self._stale = stale_jobs(self.folder, self.plan, self._summary_stands)
        if dry or not make(self.folder):
            self.workdir = stand_in(self.folder)
        else:
            self.workdir = self.folder
            with suppress(OSError):  # on a full disk, a finished run still shows its results
                contents.remember(self.folder)
        if not (self.workdir / CHECKED).exists():  # a failed `prepare` takes it away
            (self.workdir / CHECKED).touch()
        if dry:
            self._explain()

    def _explain(self) -> None:
        if text := explanation(self._stale):
            print(text, flush=True)

    @cached_property
    def _requests(self) -> dict[str, Needs]:
        """Empty off Slurm. Snakemake knows its executor only after it has read the Snakefile."""
        with plain_errors():
            if not self._workflow.is_main_process:
                return (
                    read_json(self.folder / REQUESTS, FORMAT)["jobs"]
                    if (self.folder / REQUESTS).exists()
                    else {}
                )
            on_slurm = "slurm" in type(self._workflow.executor_settings).__module__
            paths = [self.folder, self._workflow.workdir_init, *self._workflow.config_settings.configfiles]
            return slurm_needs(self.config, paths) if on_slurm else {}

    def needs(self, job: Job) -> Needs:
        if self._requests:
            return self._requests[kind(job.stage, job.settings.timed)]
        return local_needs(self.config, job.stage, job.settings.timed, self._workflow.cores)

    def job(self, stage: str, wildcards: Any) -> Job:
        return self.plan.jobs[stage if stage in (PREPARE, REPORT) else f"{wildcards.variant}/{stage}"]

    def inputs(self, job: Job) -> list[str]:
        return sorted({str(self.plan.jobs[folder].stamp) for folder in job.inputs.values()})

    def stands(self, job: Job) -> bool:
        """If so, its inputs' times mean nothing: copying a folder sets them in any order.

        If not, Snakemake is told to run it even where its stamp exists. So call this as the DAG is built.
        """
        asked = self._workflow.dag_settings
        if job.folder in self._stale and (self.folder / job.stamp).exists():
            self._workflow.dag.forcefiles.add(str(job.stamp))
        return job.folder not in self._stale and not (asked.forcerun or asked.forceall or asked.forcetargets)

    def targets(self) -> list[str]:
        return [str(CHECKED), *(str(job.stamp) for job in self.plan.jobs.values())]

    def _summary_stands(self) -> bool:
        written = all((self.folder / name).exists() for name in SUMMARY_FILES)
        return written and is_mirrored(self.folder, os.environ["MLFLOW_TRACKING_URI"])

    def start(self) -> None:
        with plain_errors():
            self._lock = holding(self.folder)
            try:
                shutil.rmtree(self.folder / ERRORS, ignore_errors=True)
                self._take_over()
            except OSError as error:
                raise HyperpruneError(f"{self.folder}: cannot be written ({error.strerror}).") from None
        self._explain()
        self._uploader = Uploader(self.folder)
        self._uploader.start()

    def _take_over(self) -> None:
        if self.config.launch.nodes > 1 and not self._requests:
            raise InputError("launch.nodes: more than one needs Slurm. Add --profile slurm, or set it to 1.")
        if (self.folder / REQUESTS).exists() and shutil.which("squeue"):
            cancel_jobs(self.folder)  # they outlive a Snakemake that was killed
            shutil.rmtree(self.folder / ERRORS, ignore_errors=True)
        self.plan.save(self.folder)
        if self._requests:
            write_json(self.folder / REQUESTS, {"jobs": self._requests}, FORMAT)
        else:
            (self.folder / REQUESTS).unlink(missing_ok=True)

    def succeed(self) -> None:
        self._stop_uploader()
        if (self.folder / self.report.stamp).exists():
            atexit.register(show_results, self.folder)  # after Snakemake's own last words

    def fail(self) -> None:
        """End with the jobs' own messages, and with status 2 for bad input."""
        self._stop_uploader()
        # Of a job's processes, the first to fail knows the cause; the others only lost contact with it.
        files = sorted((self.folder / ERRORS).glob("*.json"), key=os.path.getmtime, reverse=True)
        first_of_job = {path.name.split("-")[0]: path for path in files}
        retried = {job.key for job in self.plan.jobs.values() if (self.folder / job.stamp).exists()}
        notes = [read_json(path, FORMAT) for key, path in first_of_job.items() if key not in retried]
        if self._summary_is_behind():
            print("\nThe summary and report lack the newest results, until a run ends.", file=sys.stderr)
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

    def _stop_uploader(self) -> None:
        if self._uploader is not None:
            self._uploader.stop()
