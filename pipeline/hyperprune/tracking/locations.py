"""Keeping a database's artifact paths, which MLflow stores whole, on the output folder as it moves.

MLflow has no call that changes them, so this speaks SQL. It touches only the paths that we gave.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlflow.store.db.utils import create_sqlalchemy_engine
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import Connection, column, select, table

from hyperprune.tracking.store import (
    ARTIFACTS,
    artifact_root,
    artifacts_of,
    is_database,
    is_model,
    is_own,
    openable,
)

KIND = {"mlflow.experimentKind": "custom_model_development"}  # the tag of an experiment that we made
_DEFAULT = 0  # the experiment that comes with a store
_RUNS = table("runs", column("run_uuid"), column("experiment_id"), column("artifact_uri"))
_MODELS = table("logged_models", column("model_id"), column("experiment_id"), column("artifact_location"))
_EXPERIMENTS = table("experiments", column("experiment_id"), column("artifact_location"))
_TAGS = table("experiment_tags", column("experiment_id"), column("key"), column("value"))


class _Owner(NamedTuple):
    """A row of `_RUNS` or `_MODELS`."""

    id: str
    experiment: int
    location: str


class Locations:
    """Does nothing with a server, which keeps the artifacts itself."""

    def __init__(self, uri: str, output: Path) -> None:
        self.output, self._own = output, is_own(uri, output)
        self._engine = create_sqlalchemy_engine(openable(uri)) if is_database(uri) else None

    def follow(self) -> None:
        """Point at the output folder the runs and models whose artifacts have been moved or copied there."""
        if self._engine:
            with self._engine.begin() as database:
                self._point(database, [each for each in self._elsewhere(database) if self._came_along(each)])
                used = select(_RUNS.c.run_uuid).where(_RUNS.c.experiment_id == _DEFAULT)
                if self._own and not database.scalar(used):
                    self._point_experiment(database, _DEFAULT)

    def claim(self, identifier: str, location: str) -> str:
        """Where to write a run's or model's files, if the store says `location`: in no other output."""
        if location == artifacts_of(self.output, identifier).as_uri() or not self._engine:
            return location
        key, _, place = (_MODELS if is_model(identifier) else _RUNS).c
        with self._engine.begin() as database:
            self._point(database, [each for each in self._elsewhere(database) if each.id == identifier])
            return database.scalars(select(place).where(key == identifier)).one()

    def _elsewhere(self, database: Connection) -> list[_Owner]:
        ((name, value),) = KIND.items()
        tagged = select(_TAGS.c.experiment_id).where(_TAGS.c.key == name, _TAGS.c.value == value)
        root, found = f"{artifact_root(self.output).as_uri()}/", []
        for owners, prefix in ((_RUNS, ""), (_MODELS, "models/m-")):
            _, experiment, place = owners.c
            ours = experiment.in_(tagged) | (self._own and experiment == _DEFAULT)
            given = place.like(f"file:%/{ARTIFACTS}/{prefix}{'_' * 32}/artifacts")
            found += [_Owner(*row) for row in database.execute(select(owners).where(ours, given))]
        return [owner for owner in found if not owner.location.startswith(root)]

    def _came_along(self, owner: _Owner) -> bool:
        """Another output folder may share the store, and its runs keep their files."""
        if artifacts_of(self.output, owner.id).exists():
            return True
        # Not Path.exists, which raises if the old place is another user's.
        return self._own and not os.access(local_file_uri_to_path(owner.location), os.F_OK)

    def _point(self, database: Connection, moved: Sequence[_Owner]) -> None:
        for owner in moved:
            owners = _MODELS if is_model(owner.id) else _RUNS
            key, _, place = owners.c
            here = artifacts_of(self.output, owner.id).as_uri()
            database.execute(owners.update().where(key == owner.id).values({place: here}))
        for experiment in {owner.experiment for owner in moved}:
            self._point_experiment(database, experiment)

    def _point_experiment(self, database: Connection, experiment: int) -> None:
        root, which = artifact_root(self.output).as_uri(), _EXPERIMENTS.c.experiment_id == experiment
        if database.scalar(select(_EXPERIMENTS.c.artifact_location).where(which)) != root:  # may be read-only
            database.execute(_EXPERIMENTS.update().where(which).values(artifact_location=root))
