"""Which results an experiment has had, so that a run that `mlflow gc` erased is not taken for a new one."""

import time
from collections.abc import Iterable
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Experiment

from hyperprune.config.paths import STATE
from hyperprune.files import read_json, write_json

_FORMAT = 1
_WRITTEN = "hyperprune.written"  # an older copy of the store lacks runs that nobody deleted


class Ledger:
    """Use it under the delivery's lock."""

    def __init__(self, client: MlflowClient, experiment: Experiment, run: Path) -> None:
        self._client, self._id = client, experiment.experiment_id
        self._path = run / STATE / f"mirrored-{self._id}-{experiment.creation_time}.json"
        self._written = int(experiment.tags.get(_WRITTEN, 0))
        self.had: set[str] = set()
        if self._path.exists() and (saved := read_json(self._path, _FORMAT))["written"] <= self._written:
            self.had = set(saved["had"])

    def add(self, identities: Iterable[str]) -> None:
        if new := set(identities) - self.had:
            self.had |= new
            self._written = max(self._written + 1, time.time_ns() // 10**6)
            self._client.set_experiment_tag(self._id, _WRITTEN, str(self._written))
            write_json(self._path, {"written": self._written, "had": sorted(self.had)}, _FORMAT)
