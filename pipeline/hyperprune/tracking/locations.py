"""Keeping a database's artifact paths, which MLflow stores whole, on the output folder as it moves.

MLflow has no call that changes them, so this speaks SQL. It touches only the paths that we gave.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlflow.store.db.utils import create_sqlalchemy_engine
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import Connection, column, select, table

from hyperprune.tracking.store import ARTIFACTS, artifact_root, artifacts_of, is_database, is_own, openable

KIND = {"mlflow.experimentKind": "custom_model_development"}  # the tag of an experiment that we made
_DEFAULT = 0  # the experiment that comes with a store
_RUNS = table("runs", column("run_uuid"), column("experiment_id"), column("artifact_uri"))
_EXPERIMENTS = table("experiments", column("experiment_id"), column("artifact_location"))
_TAGS = table("experiment_tags", column("experiment_id"), column("key"), column("value"))


class Locations:
    """Does nothing with a server, which keeps the artifacts itself."""

    def __init__(self, uri: str, output: Path) -> None:
        self.output, self._own = output, is_own(uri, output)
        self._engine = create_sqlalchemy_engine(openable(uri)) if is_database(uri) else None

    def follow(self) -> None:
        """Point at the output folder the runs whose artifacts have been moved or copied there."""
        if self._engine:
            with self._engine.begin() as database:
                self._point(database, [run for run in self._elsewhere(database) if self._came_along(run)])
                used = select(_RUNS.c.run_uuid).where(_RUNS.c.experiment_id == _DEFAULT)
                if self._own and not database.scalar(used):
                    self._point_experiment(database, _DEFAULT)

    def claim(self, run_id: str, location: str) -> str:
        """Where to write a run's artifacts, if the store says `location`: never in another output folder."""
        here = artifacts_of(self.output, run_id).as_uri()
        if location == here or not self._engine:
            return location
        with self._engine.begin() as database:
            self._point(database, self._elsewhere(database, _RUNS.c.run_uuid == run_id))
            return database.scalars(select(_RUNS.c.artifact_uri).where(_RUNS.c.run_uuid == run_id)).one()

    def _elsewhere(self, database: Connection, *conditions: Any) -> list[Any]:
        ((key, value),) = KIND.items()
        tagged = select(_TAGS.c.experiment_id).where(_TAGS.c.key == key, _TAGS.c.value == value)
        ours = _RUNS.c.experiment_id.in_(tagged) | (self._own and _RUNS.c.experiment_id == _DEFAULT)
        given = _RUNS.c.artifact_uri.like(f"file:%/{ARTIFACTS}/{'_' * 32}/artifacts")
        found = database.execute(select(_RUNS).where(ours, given, *conditions))
        root = f"{artifact_root(self.output).as_uri()}/"
        return [run for run in found if not run.artifact_uri.startswith(root)]

    def _came_along(self, run: Any) -> bool:
        """Another output folder may share the store, and its runs keep their files."""
        if artifacts_of(self.output, run.run_uuid).exists():
            return True
        # Not Path.exists, which raises if the old place is another user's.
        return self._own and not os.access(local_file_uri_to_path(run.artifact_uri), os.F_OK)

    def _point(self, database: Connection, runs: Sequence[Any]) -> None:
        for run in runs:
            here = artifacts_of(self.output, run.run_uuid).as_uri()
            database.execute(_RUNS.update().where(_RUNS.c.run_uuid == run.run_uuid).values(artifact_uri=here))
        for experiment in {run.experiment_id for run in runs}:
            self._point_experiment(database, experiment)

    def _point_experiment(self, database: Connection, experiment: int) -> None:
        root, which = artifact_root(self.output).as_uri(), _EXPERIMENTS.c.experiment_id == experiment
        if database.scalar(select(_EXPERIMENTS.c.artifact_location).where(which)) != root:  # may be read-only
            database.execute(_EXPERIMENTS.update().where(which).values(artifact_location=root))
