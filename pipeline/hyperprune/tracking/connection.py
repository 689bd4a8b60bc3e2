"""Opening an MLflow store so that one which is down, locked or half made costs seconds."""

import glob
import logging
import os
import socket
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from hyperprune.files import lock, replacing
from hyperprune.tracking.store import environment, is_server, openable, sibling, sqlite_path

if TYPE_CHECKING:
    from mlflow import MlflowClient

ARTIFACTS = "mlflow-artifacts"  # beside the run folders, unless a server keeps them
_PATIENCE = 5  # seconds to wait for a database
_DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the next pass is the retry
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",  # a pooled connection outlives a deleted file
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


def connect(uri: str) -> "MlflowClient":
    """A client for the store, which is created if it is a missing SQLite file."""
    os.environ.update(_DEFAULTS | dict(os.environ) | environment(uri))
    uri = os.environ["MLFLOW_TRACKING_URI"]
    _probe(uri)

    from mlflow import MlflowClient  # only now: it reads the variables, and takes seconds

    for name in ("mlflow", "alembic", "urllib3"):  # chatty, and their warnings quote the URI
        logging.getLogger(name).setLevel(logging.CRITICAL)
    path = sqlite_path(uri)
    if path and not path.exists():
        # MLflow's own creation survives neither a second creator nor a kill.
        with lock(path.with_name(f".{path.name}.lock"), wait=True):
            if not path.exists():
                for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial*"):  # by a killed creator
                    left.unlink()
                with replacing(path) as scratch:
                    MlflowClient(openable(sibling(uri, scratch.name))).search_experiments()
    return MlflowClient(openable(uri))


def open_experiment(client: "MlflowClient", uri: str, name: str, output: Path) -> str:
    """The id of the experiment of this name, created or restored if need be."""
    from mlflow.exceptions import MlflowException

    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        served = is_server(uri) or uri.startswith("databricks")
        location = None if served else (output.absolute() / ARTIFACTS).as_uri()
        # The kind makes the UI open on the table of runs, not on traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return client.create_experiment(name, location, tags)
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # another run may have been quicker
            if experiment is None:
                raise
    if experiment.lifecycle_stage == "deleted":  # it keeps its name, and refuses runs
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def _probe(uri: str) -> None:
    """Raise soon where MLflow would wait for a database for minutes."""
    if path := sqlite_path(uri):
        if path.exists():
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", _PATIENCE, uri=True)) as database:
                database.execute("BEGIN IMMEDIATE")
    elif port := _DATABASE_PORTS.get(uri.partition(":")[0].partition("+")[0]):
        from sqlalchemy import make_url

        if (url := make_url(uri)).host:
            socket.create_connection((url.host, url.port or port), _PATIENCE).close()
