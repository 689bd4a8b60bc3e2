"""An experiment's logged models: one for the run of each variant, or of each of its members.

As with runs, a tag is set after what it vouches for, and what the user deleted is not made again.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Run
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from hyperprune.tracking import artifacts
from hyperprune.tracking.connection import all_models
from hyperprune.tracking.labels import FILES, FOLDER, ID, OWNER, SUPERSEDED, model_name, points, texts
from hyperprune.tracking.locations import Locations
from hyperprune.tracking.receipt import Sizes
from hyperprune.tracking.store import artifacts_of
from hyperprune.tracking.turn import Turn

_MODEL = "hyperprune.model"  # on a run that has had one; the store hides a deleted model


class Models:
    def __init__(self, client: MlflowClient, experiment: str, locations: Locations, turn: Turn) -> None:
        self._client, self._experiment, self._locations, self._turn = client, experiment, locations, turn
        found = all_models(client, experiment)
        self._offered = found is not None
        self.known = {model.tags[ID]: model for model in found or () if ID in model.tags}

    def deliver(
        self, run: Run, file: Path | None, figures: Mapping[str, float], params: Mapping[str, Any], when: int
    ) -> dict[str, Sizes]:
        """Give the run its model. Returns its files by its id, if they lie in the output folder."""
        model = self.known.get(run.data.tags[ID])
        if model is None and (_MODEL in run.data.tags or not self._offered):
            return {}
        model = model or self._create(run, params)
        model_id, run_id = model.model_id, run.info.run_id
        if _MODEL not in run.data.tags:
            outputs = self._client.get_run(run_id).outputs
            if not (outputs and any(each.model_id == model_id for each in outputs.model_outputs)):
                self._client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
            self._client.log_batch(run_id, points(figures, when, model_id=model_id), synchronous=True)
            self._client.set_tag(run_id, _MODEL, model_id, synchronous=True)
        location = self._locations.claim(model_id, model.artifact_location)
        repository = get_artifact_repository(location, tracking_uri=self._client.tracking_uri)
        if FILES not in model.tags or not artifacts.holds(repository, json.loads(model.tags[FILES])):
            with tempfile.TemporaryDirectory() as folder:
                artifacts.save_model(file, Path(folder), model)
                sizes = artifacts.upload(Path(folder), repository, self._turn)
            self._client.finalize_logged_model(model_id, "READY")
            self.tag(model, {FILES: sizes})
        own = artifacts_of(self._locations.output, model_id)
        if location != own.as_uri():
            return {}
        artifacts.store_once(artifacts_of(self._locations.output, run_id), own)
        return {model_id: json.loads(model.tags[FILES])}

    def tag(self, model: LoggedModel, tags: Mapping[str, Any]) -> None:
        if new := {name: value for name, value in texts(tags).items() if model.tags.get(name) != value}:
            self._client.set_logged_model_tags(model.model_id, new)
            model.tags.update(new)

    def untag(self, model: LoggedModel, name: str) -> None:
        if model.tags.pop(name, None):
            self._client.delete_logged_model_tag(model.model_id, name)

    def _create(self, run: Run, params: Mapping[str, Any]) -> LoggedModel:
        inherited = (ID, OWNER, FOLDER, SUPERSEDED, "precision", "mlflow.source.")
        tags = {name: value for name, value in run.data.tags.items() if name.startswith(inherited)}
        name = model_name(run.info.run_name)
        model = self._client.create_logged_model(self._experiment, name, run.info.run_id, tags, texts(params))
        self.known[tags[ID]] = model
        return model
