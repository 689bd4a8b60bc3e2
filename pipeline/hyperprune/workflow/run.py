"""The Snakefile's helper: the plan as rule inputs, and what happens as a run starts and ends."""

import atexit
import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from hyperprune.config.merge import merge
from hyperprune.config.paths import HOME, STATE
from hyperprune.config.schema import Config
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import read_json, write_json
from hyperprune.plan import contents
from hyperprune.plan.families import make_plan
from hyperprune.plan.jobs import ERRORS, FORMAT, PREPARE, REPORT, SUMMARY_FILES, Job, Plan
from hyperprune.processes import plain_errors
from hyperprune.report.recommendation import Recommendation
from hyperprune.tracking.receipt import is_mirrored
from hyperprune.tracking.store import environment, tracking_uri
from hyperprune.tracking.uploader import Uploader
from hyperprune.workflow.allocation import EARLY, slurm_needs
from hyperprune.workflow.embedding import add_handlers, config_of, keep_to_quota, prefix_of
from hyperprune.workflow.executor import follow_lost_jobs
from hyperprune.workflow.folder import check_places, holding, make, run_folder, stand_in
from hyperprune.workflow.machine import visible_gpus
from hyperprune.workflow.progress import Progress
from hyperprune.workflow.resources import TRAINING, Kind, Needs, local_needs
from hyperprune.workflow.slurm import cancel_jobs
from hyperprune.workflow.staleness import explanation, stale_jobs

# Jobs wait for this file, whose name never changes, rather than for the stamp of `prepare`, whose name does.
_CHECKED = STATE / "checked"
REQUESTS = STATE / "slurm.json"  # what the jobs ask for, if the last run was on Slurm
_RUN = "HYPERPRUNE_RUN"  # tells a job its run folder
_GRACE = 30  # seconds for a job to save, off Slurm


def show_results(folder: Path) -> None:
    table = (folder / REPORT / "table.txt").read_text(encoding="utf-8")
    print(f"\nReport: {folder / 'report.html'}\n\n{table.rstrip()}", flush=True)
    if recommendation := Recommendation.of_run(folder):
        print(f"\n{recommendation.as_text()}", flush=True)


class Run:
    """By itself or after `include:`, the workflow moves to the run folder. As a `module`, it does not."""

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        """Both are Snakemake's."""
        self._workflow, self._is_module = workflow, not workflow.modifier.is_main_snakefile()
        self._uploader: Uploader | None = None
        self._progress: Progress | None = None
        self._lock: IO[str] | None = None
        self._refusal: HyperpruneError | None = None  # of what the jobs would ask Slurm for
        self.stale: dict[str, str] = {}
        variable = f"{_RUN}_{workflow.modifier.namespace}" if self._is_module else _RUN
        with plain_errors():
            if not workflow.is_main_process and variable in os.environ:
                # A job on another node reads the Snakefile again. The user's files may have changed since.
                self.folder = Path(os.environ[variable])
                self.plan, self._writes = Plan.load(self.folder), True
                self.config = merge(Config, [self.plan.config])
            else:
                keep_to_quota(workflow)
                self._survey(config_of(workflow, config))
                os.environ[variable] = str(self.folder)
            self._prefix = prefix_of(workflow, config, self.folder) if self._is_module else Path()
        self.workdir = (
            Path.cwd() if self._is_module else self.folder if self._writes else stand_in(self.folder)
        )
        # One rule runs those that are due, so that all have passed before any other job starts.
        self.prepares = [job for job in self.plan.prepares if job.folder in self.stale] or self.plan.prepares
        self.prepare, self.report = (
            max(self.prepares, key=lambda job: job.settings.timed),
            self.plan.jobs[REPORT],
        )
        self.checked = self.path(_CHECKED)
        if (self._writes or not self._is_module) and not (self.workdir / self.checked).exists():
            (self.workdir / self.checked).touch()  # a failed `prepare` takes it away

    def _survey(self, config: Config) -> None:
        """See what is to be done. No result is touched before `_start`."""
        self.config, self.folder = config, run_folder(config)
        store = environment(tracking_uri(config.tracking.uri, Path(config.output)))
        self._store = store["MLFLOW_TRACKING_URI"]
        if not (config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")):
            del store["MLFLOW_TRACKING_URI"]  # jobs know the default, and it is no business of other rules
        os.environ.update(store)
        contents.recall(self.folder)
        self.plan = make_plan(config)
        check_places(self.folder, self.plan)
        self.stale = stale_jobs(self.folder, self.plan, lambda: is_mirrored(self.folder, self._store))
        dry = self._workflow.output_settings.dryrun
        self._writes = not dry and make(self.folder)
        if dry:
            self._explain()
        elif self._writes:
            with suppress(OSError):  # on a full disk, a finished run still shows its results
                contents.remember(self.folder)

    def path(self, inside: str | Path) -> str:
        """A path in the run folder, as rules write it."""
        return str(self._prefix / inside)

    @property
    def results(self) -> str:
        """A pattern for the folders of the variants' results."""
        jobs = self.plan.jobs.values()
        return "|".join(re.escape(job.folder) for job in jobs if job.stage not in (PREPARE, REPORT))

    def _explain(self) -> None:
        if text := explanation(self.stale):
            print(text, flush=True)

    @cached_property
    def _requests(self) -> dict[str, Needs]:
        """Empty off Slurm. Snakemake knows its executor only after it has read the Snakefile."""
        workflow, saved = self._workflow, self.folder / REQUESTS
        if not workflow.is_main_process:
            return read_json(saved, FORMAT)["jobs"] if saved.exists() else {}
        if "slurm" in type(workflow.executor_settings).__module__:
            paths = [self.folder, workflow.workdir_init, *workflow.config_settings.configfiles]
            kinds = [Kind.of(job) for job in self.plan.jobs.values() if job is not self.report]
            try:
                return slurm_needs(self.config, dict.fromkeys([*kinds, TRAINING]), paths)
            except HyperpruneError as error:  # Snakemake would dress it up as a fault of a rule
                self._refusal = error
        return {}

    def needs(self, job: Job) -> Needs:
        return self._needs(Kind.of(job))

    def _needs(self, kind: Kind) -> Needs:
        if self._requests:
            return self._requests[kind.name]
        alike = sum(job.stage == kind.rule for job in self.plan.jobs.values())
        return local_needs(self.config, kind, self._workflow.cores, self._gpus, alike)

    @cached_property
    def _gpus(self) -> int:
        return 0 if self.plan.device == "cpu" else len(visible_gpus())

    def job(self, stage: str, wildcards: Any) -> Job:
        only = {PREPARE: self.prepare, REPORT: self.report}
        return only.get(stage) or self.plan.jobs[f"{wildcards.variant}/{stage}"]

    def command(self, job: Job, threads: int) -> str:
        """For a shell."""
        *first, last = (
            self._line(each, threads) for each in (self.prepares if job is self.prepare else [job])
        )
        return " && ".join(
            [*[f"cd {shlex.quote(str(self.folder))}"] * self._is_module, *first, f"exec {last}"]
        )

    def _line(self, job: Job, threads: int) -> str:
        """A job must not outlive a Snakemake that was killed."""
        own = [job.folder, str(threads), str(job.log)]
        if job.stage == REPORT:
            words = ["hyperprune.stages.report", "."]
        elif job.stage == PREPARE:
            words = ["hyperprune.stages", *own]
        else:
            needs, device = self.needs(job), self.plan.device_of(job)
            grace = str(self.config.slurm.warning_seconds + EARLY if self._requests else _GRACE)
            words = ["hyperprune.workflow.launch", needs["nodes"], needs["processes"], device, grace, *own]
        tied = ["setpriv", "--pdeathsig", "TERM"] if shutil.which("setpriv") else []
        return shlex.join(map(str, [*tied, sys.executable, "-m", *words]))

    def targets(self) -> list[str]:
        return [self.checked, *(self.path(job.stamp) for job in self.plan.jobs.values())]

    def stands(self, job: Job) -> bool:
        """Whether its result is up to date. Call this as the DAG is built."""
        return not self._is_forced and job.folder not in self.stale

    @cached_property
    def _is_forced(self) -> bool:
        """Whether the user has asked for any of our jobs again. The first call takes charge of the DAG."""
        workflow, asked = self._workflow, self._workflow.dag_settings
        # Left to itself, Snakemake skips a job whose stamp is there, or whose files for other rules are.
        workflow.dag.forcefiles.update(self.path(self.plan.jobs[folder].stamp) for folder in self.stale)
        theirs = {
            rule.name for rule in workflow.rules if not rule.snakefile.startswith(str(HOME / "workflow"))
        }
        forced = bool(asked.forceall or asked.forcetargets or set(asked.forcerun) - theirs)
        if self.stale or forced:
            add_handlers(workflow, self._start, self._succeed, self._fail)
        return forced

    def _start(self) -> None:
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
        self._progress = self._follower()
        self._progress.start()

    def _follower(self) -> Progress:
        workflow, jobs = self._workflow, self.plan.jobs
        made = {str(file) for job in workflow.dag.needrun_jobs() for file in job.output}
        due = [job for job in jobs.values() if self.path(job.stamp) in made]
        needs = {folder: self.needs(job) for folder, job in jobs.items() if job is not self.report}
        needs |= {REPORT: {"threads": 1}, "retrain": self._needs(TRAINING)}
        alone = any(each.name == "ALL" for each in workflow.output_settings.quiet or ())  # on the terminal
        return Progress(self.folder, self.plan, due, needs, None if self._requests else workflow.cores, alone)

    def _take_over(self) -> None:
        if not self._requests and self._refusal:
            raise self._refusal
        if self.config.launch.nodes > 1 and not self._requests:
            raise InputError("launch.nodes: more than one needs Slurm. Add --profile slurm, or set it to 1.")
        if (self.folder / REQUESTS).exists() and shutil.which("squeue"):
            cancel_jobs(self.folder)  # they outlive a Snakemake that was killed
            shutil.rmtree(self.folder / ERRORS, ignore_errors=True)
        self.plan.save(self.folder)
        if self._requests:
            write_json(self.folder / REQUESTS, {"jobs": self._requests}, FORMAT)
            follow_lost_jobs(self._workflow.scheduler._executor)
        else:
            (self.folder / REQUESTS).unlink(missing_ok=True)

    def _succeed(self) -> None:
        self._stop_helpers()
        if (self.folder / self.report.stamp).exists():
            atexit.register(show_results, self.folder)  # after Snakemake's own last words

    def _fail(self) -> None:
        """End with the jobs' own messages, and with status 2 for bad input."""
        self._stop_helpers()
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
        stamps = [self.folder / job.stamp for job in self.plan.jobs.values() if job.stage != PREPARE]
        times = [stamp.stat().st_mtime for stamp in stamps if stamp.exists()]
        return summary.exists() and max(times, default=0) > summary.stat().st_mtime

    def _stop_helpers(self) -> None:
        for helper in (self._progress, self._uploader):
            if helper is not None:
                helper.stop()
