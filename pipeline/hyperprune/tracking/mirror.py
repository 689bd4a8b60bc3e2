"""One pass that makes an MLflow experiment match a run folder.

The store itself records what it has received, in tags that are set after the data that they
vouch for. A pass may so be cut off anywhere, and an emptied or different store is filled again.
Points carry the time at which they were made, so MLflow ignores one that is sent twice.
A run that the user deleted is neither written to nor made again.
"""

import hashlib
import json
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from hyperprune.plan.jobs import Plan, Variant
from hyperprune.tracking import artifacts
from hyperprune.tracking.connection import all_runs
from hyperprune.tracking.ledger import Ledger
from hyperprune.tracking.locations import Locations
from hyperprune.tracking.receipt import Sizes
from hyperprune.tracking.sharing import without_paths
from hyperprune.tracking.sources import (
    Attempt,
    attempts_of,
    figures_of,
    file_of,
    folder_id,
    params_of,
    rows_of,
)
from hyperprune.tracking.store import artifacts_of

KIND = "kind"  # "variant", or the stage's name
SUPERSEDED = "superseded"  # "true" once the run folder holds a newer result in its place
_ID = "hyperprune.id"  # which result this is; a variant's names the plan until it is evaluated
_OWNER = "hyperprune.owner"  # which run folder made it
_FOLDER = "hyperprune.folder"
_DELIVERED = "hyperprune.delivered"  # how many events have arrived
_FILES = "hyperprune.files"  # the sizes of the artifacts that have arrived, less the plots
_PLOTS = "hyperprune.plots"
_PLANNED = "plan-"
_PARENT = "mlflow.parentRunId"


class Mirror:
    """Raises TimeoutError when `deadline`, on the monotonic clock, passes."""

    def __init__(
        self,
        client: MlflowClient,
        experiment: Experiment,
        locations: Locations,
        run: Path,
        plan: Plan,
        deadline: float,
    ) -> None:
        self._client, self._experiment, self._locations = client, experiment.experiment_id, locations
        self._run, self._plan, self._deadline = run, plan, deadline
        self._owner, self._ledger = folder_id(run), Ledger(client, experiment, run)
        found = list(all_runs(client, self._experiment, f"tags.`{_ID}` != ''"))
        self._known = [known for known in found if known.info.lifecycle_stage == "active"]
        self._by_id = {known.data.tags[_ID]: known for known in self._known}
        self._ever = {known.data.tags[_ID]: known.info.run_id for known in found}
        self._deleted = (self._ledger.had | self._ever.keys()) - self._by_id.keys()

    def update(self, variant: Variant, plots: Sequence[Path], abandoned: bool) -> tuple[str, Sizes] | None:
        """Deliver a variant and its stages.

        Once it is complete, returns its run's id, and those of its artifacts that lie in the output folder.
        `abandoned` says that the workflow is over, so that whatever has not ended was killed.
        """
        attempts = [a for folder in variant.jobs for a in attempts_of(self._run, self._plan.jobs[folder])]
        evaluation = next((a for a in attempts if a.finished and a.job.folder == variant.jobs[-1]), None)
        # Parameters cannot change, so new settings or a new evaluation make a new run.
        planned = f"{_PLANNED}{self._owner}-{self._plan.jobs[variant.jobs[-1]].key}"
        identity = f"variant-{evaluation.id}" if evaluation else planned
        parent, done = None, None
        if attempts and identity not in self._deleted:
            parent = self._variant_run(variant, attempts, identity, planned)
        for attempt in attempts:
            self._stage_run(attempt, parent, abandoned)
        if parent and evaluation:
            done = parent.info.run_id, self._complete(parent, variant, evaluation, plots)
        elif parent:
            ended = [a.status for a in attempts if a.status in ("FAILED", "KILLED")]
            self._set_status(parent, ended[-1] if ended else "KILLED" if abandoned else "RUNNING")
        elif evaluation and identity in self._ever:
            done = self._ever[identity], {}  # the user can still restore it
        current = {identity, *(attempt.id for attempt in attempts)} if attempts else set()
        self._supersede({variant.folder, *variant.jobs}, current)
        return done

    def close(self) -> None:
        identities = {*self._ever, *(known.data.tags[_ID] for known in self._known)}
        self._ledger.add(identity for identity in identities if not identity.startswith(_PLANNED))

    def _variant_run(self, variant: Variant, attempts: list[Attempt], identity: str, planned: str) -> Run:
        name = " ".join(filter(None, (variant.method, variant.budget, f"seed{variant.seed}")))
        run = self._by_id.get(identity) or self._by_id.get(planned)
        run = run or self._create(identity, name, attempts[0].events[0]["time"])
        tags = {_ID: identity, KIND: "variant", **self._place(variant.folder)}
        events = attempts[-1].events
        logged = {k: v for event in events if event["event"] == "tags" for k, v in event["values"].items()}
        tags |= {name: value for name, value in logged.items() if name.startswith("mlflow.source.")}
        self._log(run, params=params_of(self._plan, variant), tags=tags)
        return run

    def _stage_run(self, attempt: Attempt, parent: Run | None, abandoned: bool) -> None:
        """Under a deleted variant, only a run that exists goes on."""
        job, events, run = attempt.job, attempt.events, self._by_id.get(attempt.id)
        if parent and attempt.id not in self._deleted:
            nested = {_PARENT: parent.info.run_id, KIND: job.stage, **self._place(job.folder)}
            name = f"{job.stage} ({parent.info.run_name})"
            run = run or self._create(attempt.id, name, events[0]["time"], nested)
            self._log(run, tags=nested)  # a reused stage moves to the variant that now uses it
        if run is None:
            return
        if new := events[int(run.data.tags.get(_DELIVERED, 0)) :]:
            values: dict[str, dict[str, Any]] = {"params": {}, "tags": {}}
            points = []
            for event in new:
                if event["event"] == "metrics":
                    points += _points(event["values"], event["time"], event["step"])
                elif event["event"] in values:
                    values[event["event"]] |= event["values"]
            self._log(run, points, values["params"], values["tags"])
        status = "KILLED" if abandoned and attempt.status == "RUNNING" else attempt.status
        if new or status != "RUNNING":  # what was found killed stays so until it logs again
            self._set_status(run, status, events[-1]["time"])
        self._log(run, tags={_DELIVERED: str(len(events))})

    def _complete(self, run: Run, variant: Variant, evaluation: Attempt, plots: Sequence[Path]) -> Sizes:
        """Artifacts can be deleted behind the store's back, so they are looked for each time."""
        run_id, tags = run.info.run_id, run.data.tags
        location = self._locations.claim(run_id, run.info.artifact_uri)
        repository = get_artifact_repository(location, tracking_uri=self._client.tracking_uri)
        if _FILES not in tags or not artifacts.holds(repository, json.loads(tags[_FILES])):
            rows, end = rows_of(self._run, variant), evaluation.events[-1]["time"]
            self._log(
                run,
                _points(figures_of(rows), end, 0),
                tags={"precision": file_of(self._run, rows[0])["precision"]},
            )
            with tempfile.TemporaryDirectory() as folder:
                artifacts.gather(self._run, self._plan, variant, rows[0], Path(folder))
                repository.log_artifacts(folder)
                sizes = artifacts.sizes_in(Path(folder))
            self._set_status(run, "FINISHED", end)
            self._log(run, tags={_FILES: sizes})
        drawn = {f"plots/{plot.name}": plot.stat().st_size for plot in plots}
        contents = hashlib.sha256(b"".join(plot.read_bytes() for plot in plots)).hexdigest()[:16]
        if plots and (tags.get(_PLOTS) != contents or not artifacts.holds(repository, drawn)):
            for plot in plots:
                self._check_time()
                repository.log_artifact(str(plot), "plots")
            self._log(run, tags={_PLOTS: contents})
        here = location == artifacts_of(self._locations.output, run_id).as_uri()
        return json.loads(tags[_FILES]) | drawn if here else {}

    def _supersede(self, folders: set[str], current: set[str]) -> None:
        for run in self._known:
            tags = run.data.tags
            if tags.get(_OWNER) == self._owner and tags.get(_FOLDER) in folders:
                if tags[_ID] in current or tags.get(SUPERSEDED) == "true":
                    continue
                if run.info.status == "RUNNING":
                    self._set_status(run, "KILLED")
                self._log(run, tags={SUPERSEDED: "true"})

    def _place(self, folder: str) -> dict[str, str]:
        return {_OWNER: self._owner, _FOLDER: folder, SUPERSEDED: "false"}

    def _create(self, identity: str, name: str, start: int, tags: Mapping[str, str] | None = None) -> Run:
        self._check_time()
        run = self._client.create_run(self._experiment, start, {_ID: identity, **(tags or {})}, name[:250])
        self._known.append(run)
        return run

    def _log(
        self,
        run: Run,
        points: Sequence[Metric] = (),
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        """Send the points, and those parameters and tags that the run lacks."""
        new_params = {k: v for k, v in _texts(params or {}).items() if k not in run.data.params}
        new_tags = {k: v for k, v in _texts(tags or {}).items() if run.data.tags.get(k) != v}
        if points or new_params or new_tags:
            self._check_time()
            self._client.log_batch(
                run.info.run_id,
                points,
                [Param(*item) for item in new_params.items()],
                [RunTag(*item) for item in new_tags.items()],
                synchronous=True,
            )
            run.data.tags.update(new_tags)

    def _set_status(self, run: Run, status: str, when: int | None = None) -> None:
        if status == run.info.status:
            return
        if status == "RUNNING":
            self._client.update_run(run.info.run_id, status)
        else:
            self._client.set_terminated(run.info.run_id, status, when)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError("the store is too slow")


def _points(values: Mapping[str, float | None], when: int, step: int) -> list[Metric]:
    return [
        Metric(_name(name), float(value), when, step) for name, value in values.items() if value is not None
    ]


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        _name(name): (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:5000]
        for name, value in without_paths(values).items()
    }


def _name(name: str) -> str:
    """One name that MLflow refuses would have it refuse the whole batch."""
    parts = re.sub(r"[^\w.:/ -]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
