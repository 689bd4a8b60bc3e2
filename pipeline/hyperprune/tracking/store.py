"""Which MLflow store a run uses, and keeping its credentials out of sight. Imports no MLflow."""

import atexit
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from hyperprune.errors import InputError

ARTIFACTS = "mlflow-artifacts"  # beside the run folders, unless a server keeps them
DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
_DEFAULT = "mlflow.db"
_SQLITE = "sqlite:///"
# Greedy up to the last @, so that a password with a bare @, / or # is still found whole.
_LOGIN = re.compile(r"(?P<scheme>(?!sqlite:|file:)[\w+.-]+://)(?P<login>.*)@(?P<rest>[^@]*)", re.DOTALL)


def tracking_uri(configured: str | None, output: Path) -> str:
    """The configured store, else `MLFLOW_TRACKING_URI`, else SQLite at `<output>/mlflow.db`."""
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return sqlite_uri(default_path(output))
    if path := sqlite_path(uri):
        return sqlite_uri(path) + _query(uri)
    source = "tracking.uri" if configured else "MLFLOW_TRACKING_URI"
    if dialect(uri).lower() in ("databricks", "databricks-uc"):
        raise InputError(
            f"{source}: Databricks is not supported, as it names experiments by their workspace path. "
            "Set tracking.uri to an MLflow server or a database, such as sqlite:///mlflow.db."
        )
    is_folder = uri.startswith("file:") or "://" not in uri
    if is_folder and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise InputError(
            f"{source}: names neither a server nor a database. "
            "Write it like http://host:5000 or sqlite:///mlflow.db, or leave it unset."
        )
    return uri


def default_path(output: Path) -> Path:
    return output / _DEFAULT


def environment(uri: str) -> dict[str, str]:
    """The variables that tell a child process of the store. Pass them on, but never print them."""
    variables = {"MLFLOW_TRACKING_URI": uri, "MLFLOW_DISABLE_TELEMETRY": "true"}
    if is_server(uri) and (parts := _LOGIN.fullmatch(uri)):
        # MLflow quotes the URI in its errors, so the login travels beside it.
        user, _, password = parts["login"].partition(":")
        variables["MLFLOW_TRACKING_URI"] = parts["scheme"] + parts["rest"]
        variables["MLFLOW_TRACKING_USERNAME"] = unquote(user)
        variables["MLFLOW_TRACKING_PASSWORD"] = unquote(password)
    return variables


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def dialect(uri: str) -> str:
    return uri.partition(":")[0].partition("+")[0]


def is_database(uri: str) -> bool:
    return uri.startswith(_SQLITE) or dialect(uri) in DATABASE_PORTS


def is_own(uri: str, output: Path) -> bool:
    """Whether the store is the output folder's default one, which moves with it."""
    path = sqlite_path(uri)
    return path is not None and path.parent.resolve() / path.name == output.resolve() / _DEFAULT


def output_of(run: Path) -> Path:
    """The same in every process, though a job knows its folder only with links followed."""
    return run.resolve().parent


def artifact_root(output: Path) -> Path:
    return output.resolve() / ARTIFACTS


def is_model(identifier: str) -> bool:
    """Whether this is the id of a logged model, and not of a run."""
    return identifier.startswith("m-")


def artifacts_of(output: Path, identifier: str) -> Path:
    """Where MLflow puts the files of a run or a logged model."""
    return artifact_root(output) / ("models" if is_model(identifier) else "") / identifier / "artifacts"


def public(uri: str) -> str:
    """The URI without its login and its query, fit for a message or a file."""
    parts = _LOGIN.fullmatch(uri)
    return (parts["scheme"] + parts["rest"] if parts else uri).partition("?")[0]


def redact(text: str, uri: str) -> str:
    """Another library's message, without the secrets of `uri` or of MLflow's variables."""
    secrets = [os.environ.get(f"MLFLOW_TRACKING_{name}", "") for name in ("PASSWORD", "TOKEN")]
    parts = _LOGIN.fullmatch(uri)
    secrets.append(_query(parts["rest"] if parts else uri)[1:])
    if parts:
        password = parts["login"].partition(":")[2]
        secrets += [parts["login"], password, unquote(password)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def sqlite_path(uri: str) -> Path | None:
    """The database file, if the store is SQLite."""
    if not uri.startswith(_SQLITE):
        return None
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).absolute()


def openable(uri: str) -> str:
    """The URI to hand to MLflow, valid while this process lives.

    SQLAlchemy ends a path at `?`, and only some of its releases decode `%3F`. A file with
    either character in its path is therefore reached through a link.
    """
    path = sqlite_path(uri)
    if path is None:
        return uri
    return f"{_SQLITE}{_link(path) if re.search('[?%]', str(path)) else path}{_query(uri)}"


@cache
def _link(file: Path) -> Path:
    private = Path(tempfile.mkdtemp(prefix="hyperprune-"))
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    (private / "store").symlink_to(file)  # SQLite keeps its journal beside the file itself
    return private / "store"


def sqlite_uri(path: Path) -> str:
    return _SQLITE + str(path.absolute()).replace("%", "%25").replace("?", "%3F")


def _query(uri: str) -> str:
    return "".join(uri.partition("?")[1:])
