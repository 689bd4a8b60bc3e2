"""One pass that makes an MLflow experiment match a run folder.

The store itself records what it has received, in tags that are set after the data that they
vouch for. A pass may so be cut off anywhere, and an emptied or different store is filled again.
Points carry the time at which they were made, so MLflow ignores one that is sent twice.
A run that the user deleted is neither written to nor made again.
"""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from hyperprune.plan.jobs import Plan, Variant
from hyperprune.tracking import artifacts
from hyperprune.tracking.connection import all_runs
from hyperprune.tracking.labels import (
    FILES,
    FOLDER,
    ID,
    KIND,
    OWNER,
    RECOMMENDED,
    SOURCE,
    SUPERSEDED,
    points,
    texts,
)
from hyperprune.tracking.ledger import Ledger
from hyperprune.tracking.locations import Locations
from hyperprune.tracking.models import Models
from hyperprune.tracking.receipt import Receipt, Sizes
from hyperprune.tracking.settings import used_settings
from hyperprune.tracking.sources import (
    Attempt,
    attempts_of,
    figures_of,
    file_of,
    folder_id,
    headline_of,
    identity_of,
    is_client,
    rows_of,
)
from hyperprune.tracking.store import artifacts_of
from hyperprune.tracking.turn import Turn

_DELIVERED = "hyperprune.delivered"  # how many events have arrived
_PLOTS = "hyperprune.plots"
_PLANNED = "plan-"
_PARENT = "mlflow.parentRunId"
Rows = Sequence[dict[str, Any]]


class Mirror:
    """Raises TimeoutError when its `turn` is up."""

    def __init__(
        self,
        client: MlflowClient,
        experiment: Experiment,
        locations: Locations,
        run: Path,
        plan: Plan,
        turn: Turn,
    ) -> None:
        self._client, self._experiment, self._locations = client, experiment.experiment_id, locations
        self._run, self._plan, self._turn = run, plan, turn
        self._owner, self._ledger = folder_id(run), Ledger(client, experiment, run)
        found = list(all_runs(client, self._experiment, f"tags.`{ID}` != ''"))
        self._known = [known for known in found if known.info.lifecycle_stage == "active"]
        self._by_id = {known.data.tags[ID]: known for known in self._known}
        self._ever = {known.data.tags[ID]: known.info.run_id for known in found}
        self._deleted = (self._ledger.had | self._ever.keys()) - self._by_id.keys()
        self._models = Models(client, self._experiment, locations, turn)
        self._current: set[str] = set()  # the results that the run folder holds

    def update(self, variant: Variant, plots: Sequence[Path], abandoned: bool, receipt: Receipt) -> None:
        """Deliver a variant, its stages and its models, and enter it in `receipt` once it is complete.

        `abandoned` says that the workflow is over, so that whatever has not ended was killed.
        """
        attempts = [a for folder in variant.jobs for a in attempts_of(self._run, self._plan.jobs[folder])]
        evaluation = next((a for a in attempts if a.finished and a.job.folder == variant.jobs[-1]), None)
        # Parameters cannot change, so new settings or a new evaluation make a new run.
        planned = f"{_PLANNED}{self._owner}-{self._plan.jobs[variant.jobs[-1]].key}"
        identity = f"variant-{evaluation.id}" if evaluation else planned
        parent = None
        if attempts and identity not in self._deleted:
            parent = self._variant_run(variant, attempts, identity, planned)
        for attempt in attempts:
            if attempt.id not in self._current:  # a stage that variants share lies under the first
                self._stage_run(attempt, parent, abandoned)
        if parent and evaluation:
            rows, end = rows_of(self._run, variant), evaluation.events[-1]["time"]
            receipt.files[parent.info.run_id] = self._complete(parent, variant, rows, end, plots)
            receipt.models |= self._log_models(parent, variant, rows, end)
            receipt.run_ids[variant.folder] = parent.info.run_id
        elif parent:
            ended = [a.status for a in attempts if a.status in ("FAILED", "KILLED")]
            self._set_status(parent, ended[-1] if ended else "KILLED" if abandoned else "RUNNING")
        elif evaluation and identity in self._ever:
            receipt.run_ids[variant.folder] = self._ever[identity]  # the user can still restore it
        if attempts:
            self._current |= {identity, *(attempt.id for attempt in attempts)}

    def close(self, recommended: tuple[str, str | None] | None) -> None:
        """After all variants: mark what is superseded, and what is `recommended` (a folder and a member)."""

        def standing(tags: Mapping[str, str]) -> tuple[bool, bool]:
            result, _, member = tags[ID].partition("/")
            current = result in self._current
            if recommended is None:
                return current, current and RECOMMENDED in tags
            return current, current and (tags.get(FOLDER), member or None) == recommended

        for run in [run for run in self._known if run.data.tags.get(OWNER) == self._owner]:
            current, chosen = standing(run.data.tags)
            if not current and run.info.status == "RUNNING":
                self._set_status(run, "KILLED")
            if not chosen and RECOMMENDED in run.data.tags:
                self._client.delete_tag(run.info.run_id, RECOMMENDED)
            self._log(run, tags={SUPERSEDED: not current} | ({RECOMMENDED: True} if chosen else {}))
        for model in [model for model in self._models.known.values() if model.tags[OWNER] == self._owner]:
            current, chosen = standing(model.tags)
            if not chosen:
                self._models.untag(model, RECOMMENDED)
            self._models.tag(model, {SUPERSEDED: not current} | ({RECOMMENDED: True} if chosen else {}))
        identities = {*self._ever, *(known.data.tags[ID] for known in self._known)}
        self._ledger.add(identity for identity in identities if not identity.startswith(_PLANNED))

    def _variant_run(self, variant: Variant, attempts: list[Attempt], identity: str, planned: str) -> Run:
        name = f"{variant.label} seed{variant.seed}"
        run = self._by_id.get(identity) or self._by_id.get(planned)
        run = run or self._create(identity, name, attempts[0].events[0]["time"])
        tags = {ID: identity, KIND: "variant", **self._place(variant.folder)}
        events = attempts[-1].events
        logged = {k: v for event in events if event["event"] == "tags" for k, v in event["values"].items()}
        tags |= {name: value for name, value in logged.items() if name.startswith("mlflow.source.")}
        self._log(run, params=identity_of(variant), tags=tags)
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
            metrics = []
            for event in new:
                if event["event"] == "metrics":
                    metrics += points(event["values"], event["time"], event["step"])
                elif event["event"] in values:
                    values[event["event"]] |= event["values"]
            self._log(run, metrics, values["params"], values["tags"])
        status = "KILLED" if abandoned and attempt.status == "RUNNING" else attempt.status
        if new or status != "RUNNING":  # what was found killed stays so until it logs again
            self._set_status(run, status, events[-1]["time"])
        self._log(run, tags={_DELIVERED: str(len(events))})

    def _complete(self, run: Run, variant: Variant, rows: Rows, end: int, plots: Sequence[Path]) -> Sizes:
        """Returns the run's artifacts that lie in the output folder.

        They can be deleted behind the store's back, so they are looked for each time.
        """
        run_id, tags = run.info.run_id, run.data.tags
        location = self._locations.claim(run_id, run.info.artifact_uri)
        repository = get_artifact_repository(location, tracking_uri=self._client.tracking_uri)
        if FILES not in tags or not artifacts.holds(repository, json.loads(tags[FILES])):
            precision = {"precision": file_of(self._run, rows[0])["precision"]}
            self._log(run, points(figures_of(rows), end), self._params(variant), precision)
            with tempfile.TemporaryDirectory() as folder:
                artifacts.gather(self._run, self._plan, variant, rows[0], Path(folder))
                sizes = artifacts.upload(Path(folder), repository, self._turn)
            self._set_status(run, "FINISHED", end)
            self._log(run, tags={FILES: sizes})
        drawn = {f"plots/{plot.name}": plot.stat().st_size for plot in plots}
        contents = hashlib.sha256(b"".join(plot.read_bytes() for plot in plots)).hexdigest()[:16]
        if plots and (tags.get(_PLOTS) != contents or not artifacts.holds(repository, drawn)):
            for plot in plots:
                self._turn.check()
                with self._turn.uploading(plot.stat().st_size):
                    repository.log_artifact(str(plot), "plots")
            self._log(run, tags={_PLOTS: contents})
        here = location == artifacts_of(self._locations.output, run_id).as_uri()
        return json.loads(tags[FILES]) | drawn if here else {}

    def _log_models(self, parent: Run, variant: Variant, rows: Rows, end: int) -> dict[str, Sizes]:
        """Clients get none, as there may be hundreds."""
        files: dict[str, Sizes] = {}
        settings = self._params(variant)
        for row in rows:
            self._turn.check()
            params = settings | ({"member": row["member"]} if row["member"] else {})
            if row is rows[0]:
                run: Run | None = parent
            else:
                run = None if is_client(row) else self._member_run(parent, variant, row, end)
            if run:
                file = file_of(self._run, row)["onnx"]
                figures = headline_of(self._run, rows, row)
                files |= self._models.deliver(run, file and self._run / file, figures, params, end)
        return files

    def _member_run(self, parent: Run, variant: Variant, row: dict[str, Any], end: int) -> Run | None:
        """A model's metrics are also its run's, so each width of a slimmable network needs its own."""
        identity, name = f"{parent.data.tags[ID]}/{row['member']}", f"{parent.info.run_name} {row['member']}"
        if identity in self._deleted:
            return None
        tags = {KIND: "variant-member", **self._place(variant.folder)}
        tags["precision"] = file_of(self._run, row)["precision"]
        run = self._by_id.get(identity) or self._create(identity, name, end, tags)
        self._log(run, params=identity_of(variant) | {"member": row["member"]}, tags=tags)
        self._set_status(run, "FINISHED", end)
        return run

    def _params(self, variant: Variant) -> dict[str, Any]:
        """Only once it is complete, as its jobs work out some values, and parameters cannot change."""
        return used_settings(self._run, self._plan, variant) | identity_of(variant)

    def _place(self, folder: str) -> dict[str, str]:
        return {OWNER: self._owner, FOLDER: folder, SUPERSEDED: "false", **SOURCE}

    def _create(self, identity: str, name: str, start: int, tags: Mapping[str, str] | None = None) -> Run:
        self._turn.check()
        run = self._client.create_run(self._experiment, start, {ID: identity, **(tags or {})}, name[:250])
        self._known.append(run)
        return run

    def _log(
        self,
        run: Run,
        metrics: Sequence[Metric] = (),
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        """Send the metrics, and those parameters and tags that the run lacks."""
        new_params = {k: v for k, v in texts(params or {}).items() if k not in run.data.params}
        new_tags = {k: v for k, v in texts(tags or {}).items() if run.data.tags.get(k) != v}
        if metrics or new_params or new_tags:
            self._turn.check()
            self._client.log_batch(
                run.info.run_id,
                metrics,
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
