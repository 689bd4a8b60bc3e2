"""`hyperprune ui`: MLflow's own interface on a store, for this machine only."""

import os
import signal
import socket
import subprocess
import sys
from collections import deque
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from hyperprune.cli.run import config_from
from hyperprune.config.paths import STATE, recipes
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import read_json
from hyperprune.tracking.connection import connect
from hyperprune.tracking.delivery import cause
from hyperprune.tracking.store import (
    ARTIFACTS,
    default_path,
    environment,
    is_server,
    openable,
    public,
    redact,
    sqlite_path,
    sqlite_uri,
    tracking_uri,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

_HOST = "127.0.0.1"
_SUMMARY = "summary.json"
_DATABASES = (".db", ".sqlite", ".sqlite3")
_VIEW = "?workflowType=machine_learning"  # MLflow's default view is for traces of language models


def ui(words: list[str], port: int) -> int:
    """`words` name an output folder, a run folder or a database file, or else a config."""
    path = Path(words[0]).expanduser() if len(words) == 1 else None
    if path and os.path.isdir(path):  # noqa: PTH112 (any length)
        folder = path.resolve()
        if (folder / STATE).is_dir() or (folder / _SUMMARY).is_file():
            return serve(_store_of(folder), port, folder.parent, folder.name)
        if (own := default_path(folder)).is_file():
            return serve(sqlite_uri(own), port, folder)
        if words[0] not in recipes():
            latest = max(folder.glob(f"*/{_SUMMARY}"), key=os.path.getmtime, default=None)
            return serve(_store_of(latest.parent) if latest else tracking_uri(None, folder), port, folder)
    elif path and path.suffix in _DATABASES and (os.path.isfile(path) or "=" not in words[0]):  # noqa: PTH113
        path = sqlite_path(words[0]) or path.absolute()
        return serve(sqlite_uri(path), port, path.parent)
    config = config_from(words)
    output = Path(config.output)
    return serve(tracking_uri(config.tracking.uri, output), port, output, config.name)


def _store_of(run: Path) -> str:
    """The store that the run's report went to. An output folder's own has moved with it."""
    usual = tracking_uri(None, run.parent)
    named = read_json(run / _SUMMARY, 1).get("tracking_uri") if (run / _SUMMARY).is_file() else None
    if not named or named == public(usual):  # which may add the login
        return usual
    path, own = sqlite_path(named), default_path(run.parent)
    moved = path and (not os.access(path, os.F_OK) or os.access(path.parent / run.name, os.F_OK))
    return sqlite_uri(own) if moved and own.is_file() else named


def serve(uri: str, port: int, output: Path = Path(), name: str | None = None) -> int:
    """Serve until interrupted, and return the exit status. `name` is the experiment to open."""
    if is_server(uri):
        print(f"This store has its own interface. Open {public(uri)}")
        return 0
    if (path := sqlite_path(uri)) and not path.is_file():
        raise InputError(
            f"{path}: there is no MLflow store here. Start a run first, or name the folder "
            "of an earlier one, as in `hyperprune ui results`."
        )
    _require_free(port)
    if path and (path.parent / ARTIFACTS).is_dir():
        output = path.parent  # the store may be named by its URI alone
    print(f"Starting MLflow on {public(uri)} ...", flush=True)
    try:
        page = _page(connect(uri, output), name)
    except InputError:
        raise
    except Exception as error:  # MLflow passes on the errors of every driver
        raise HyperpruneError(f"MLflow at {public(uri)} cannot be opened ({cause(error, uri)}).") from None
    _follow(uri, output)
    variables = environment(uri) | {
        "MLFLOW_TRACKING_URI": openable(uri),
        "MLFLOW_BACKEND_STORE_URI": openable(uri),  # not an argument, where `ps` would show a password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # with one worker: 0.5 GB in place of 3.4 GB
    }
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    command += ["--workers", "1", "--no-serve-artifacts", "--uvicorn-opts", "--no-access-log"]
    command += [f"--app-name={app.name}" for app in entry_points(group="mlflow.app", name="hyperprune")][:1]
    return _supervise(command, variables, f"http://{_HOST}:{port}/#/{page}{_VIEW}")


def _page(client: "MlflowClient", name: str | None) -> str:
    """The runs of the named experiment, or else of the one that last began a run."""
    ids = {experiment.name: experiment.experiment_id for experiment in client.search_experiments()}
    for among in ([ids[name]] if name in ids else [], list(ids.values())):
        if among and (latest := client.search_runs(among, max_results=1)):
            return f"experiments/{latest[0].info.experiment_id}/runs"
    return "experiments"


def _follow(uri: str, output: Path) -> None:
    from sqlalchemy.exc import DBAPIError

    from hyperprune.tracking.locations import Locations

    try:
        Locations(uri, output).follow()
    except DBAPIError as error:  # a read-only store still shows its runs
        print(f"warning: the artifacts' paths cannot be updated ({cause(error, uri)}).", file=sys.stderr)


def _require_free(port: int) -> None:
    if not 0 < port < 2**16:
        raise InputError(f"--port: {port} is not a port. Use a number from 1024 to 65535.")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, port))
        except OSError as error:
            raise InputError(f"--port: {port} cannot be used ({error.strerror}). Choose another.") from None


def _supervise(command: list[str], variables: dict[str, str], address: str) -> int:
    """MLflow starts a child that outlives it, so the whole process group is stopped."""
    server = subprocess.Popen(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )
    endings = (signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        last: deque[str] = deque(maxlen=10)  # its chatter matters only if it stops by itself
        for line in server.stdout or ():
            last.append(line)
            if "Uvicorn running on" in line:
                print(f"Open {address} in a browser. Ctrl-C stops it.", flush=True)
        said = redact("".join(last), variables["MLFLOW_TRACKING_URI"])
        print(f"error: MLflow stopped. Its last lines were:\n{said}", end="", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0
    finally:
        _stop(server)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stop(server: "subprocess.Popen[str]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        try:
            os.killpg(server.pid, number)
            server.communicate(timeout=10)  # the pipe closes when the last of the group has gone
            return
        except ProcessLookupError:
            return
        except subprocess.TimeoutExpired:
            continue
