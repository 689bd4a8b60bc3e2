"""Opening an MLflow store so that one which is down, locked or half made costs seconds."""

import logging
import os
import socket
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from hyperprune.errors import InputError
from hyperprune.tracking.store import (
    DATABASE_PORTS,
    artifact_root,
    dialect,
    environment,
    is_database,
    is_server,
    openable,
    sqlite_path,
)
from hyperprune.tracking.turn import TIMEOUT

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, LoggedModel, Run

_PATIENCE = 5  # seconds to wait for a database
_TABLES = {"experiments", "runs", "metrics", "latest_metrics", "params", "tags"}
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the next pass is the retry
    TIMEOUT: "10",  # but for uploads
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",  # a pooled connection outlives a deleted file
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


def connect(uri: str, output: Path = Path()) -> "MlflowClient":
    """A client for the store, which is created if need be. An InputError says that waiting will not help."""
    os.environ.update(_DEFAULTS | dict(os.environ) | environment(uri))
    uri = os.environ["MLFLOW_TRACKING_URI"]
    _probe(uri)

    from mlflow import MlflowClient  # only now: it reads the variables, and takes seconds

    for name in ("mlflow", "alembic", "urllib3"):  # chatty, and their warnings quote the URI
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if is_database(uri):
        from hyperprune.tracking.database import make_ready

        make_ready(uri, output)
    return MlflowClient(openable(uri))


def open_experiment(client: "MlflowClient", uri: str, name: str, output: Path) -> "Experiment":
    """The experiment of this name, created or restored if need be."""
    from mlflow.exceptions import MlflowException

    from hyperprune.tracking.locations import KIND

    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        location = None if is_server(uri) else artifact_root(output).as_uri()
        try:
            return client.get_experiment(client.create_experiment(name, location, KIND))
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # another run may have been quicker
            if experiment is None:
                raise
    if experiment.lifecycle_stage == "deleted":  # it keeps its name, and refuses runs
        deleted = list(all_runs(client, experiment.experiment_id))
        client.restore_experiment(experiment.experiment_id)  # which brings them all back
        for run in deleted:
            client.delete_run(run.info.run_id)
        for model in all_models(client, experiment.experiment_id) or ():
            client.delete_logged_model(model.model_id)
    return experiment


def all_runs(client: "MlflowClient", experiment: str, where: str = "") -> Iterator["Run"]:
    """The deleted ones too."""
    from mlflow.entities import ViewType

    token = None
    while True:
        page = client.search_runs([experiment], where, ViewType.ALL, page_token=token)
        yield from page
        if not (token := page.token):
            return


def all_models(client: "MlflowClient", experiment: str) -> list["LoggedModel"] | None:
    """Less the deleted ones. None from a server of MLflow 2, which has no logged models."""
    from mlflow.exceptions import MlflowException

    try:
        models = list(page := client.search_logged_models([experiment]))
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            return None
        raise
    while page.token:
        models += (page := client.search_logged_models([experiment], page_token=page.token))
    return models


def _probe(uri: str) -> None:
    """Raise soon where MLflow would wait for a database for minutes, or add its tables to another's."""
    if path := sqlite_path(uri):
        if path.exists() and not (path.is_file() and _is_store(path)):
            raise InputError(
                f"{path}: is no MLflow database, or is damaged, so it is left as it is. "
                "Move it away, or set tracking.uri to another store."
            )
    elif port := DATABASE_PORTS.get(dialect(uri)):
        from sqlalchemy import make_url

        if (url := make_url(uri)).host:
            socket.create_connection((url.host, url.port or port), _PATIENCE).close()


def _is_store(path: Path) -> bool:
    """Whether the file is MLflow's, or empty. Raises if it stays locked."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", _PATIENCE, uri=True)) as database:
            names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            if names >= _TABLES and os.access(path, os.W_OK):
                database.execute("BEGIN IMMEDIATE")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return False
        raise
    return names >= _TABLES or not path.stat().st_size
