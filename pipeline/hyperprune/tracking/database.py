"""Bringing an SQL store to the installed MLflow's schema, which MLflow would do in place or not at all."""

import glob
import shlex
import sqlite3
import sys
import time
from contextlib import closing
from functools import cache
from pathlib import Path

import mlflow.db
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from mlflow.store import db_migrations
from mlflow.store.db.utils import create_sqlalchemy_engine
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import inspect

from hyperprune.errors import InputError
from hyperprune.files import lock, replacing
from hyperprune.tracking.store import artifact_root, is_own, openable, public, sqlite_path, sqlite_uri

_BASE = "base"  # the schema before the first migration


def make_ready(uri: str, output: Path) -> None:
    """Create the store if it is empty, and upgrade it if it is the output folder's own."""
    if _revision(uri) == _revisions()[0]:
        return
    if (path := sqlite_path(uri)) is None:
        _mend(uri, output)
        return
    with lock(path.with_name(f".{path.name}.lock"), wait=True):
        for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial*"):  # by a killed process
            left.unlink()
        _mend(uri, output)


def _mend(uri: str, output: Path) -> None:
    path, found = sqlite_path(uri), _revision(uri)
    if found is None:
        _create(uri, output)
    elif found not in _revisions():
        raise InputError(
            f"{path or public(uri)}: has the schema {found}, of a newer MLflow than {mlflow.__version__}. "
            f"Upgrade MLflow (pip install -U mlflow), or {_another(uri)}."
        )
    elif found != _revisions()[0]:
        if path and is_own(uri, output):
            _upgrade(path, found)
            return
        # Others may still open it with their older MLflow, so that is the user's choice.
        command = f"{shlex.quote(sys.executable)} -m mlflow db upgrade"
        if path:
            command = shlex.join(["cd", str(path.parent)]) + f" && {command} "
            command += shlex.quote(f"sqlite:///{path.name}")
        raise InputError(
            f"{path or public(uri)}: has the schema of an older MLflow than {mlflow.__version__}. Back it up "
            f"and run `{command}`{'' if path else ' with its URI'}, or set tracking.uri to another store."
        )


def _create(uri: str, output: Path) -> None:
    # MLflow would take the current folder for the artifacts, and paste its name into SQL unescaped.
    root = artifact_root(output).as_uri()
    if (path := sqlite_path(uri)) is None:
        SqlAlchemyStore(uri, root)
        return
    with replacing(path) as scratch:  # MLflow's own creation does not survive a kill
        scratch.touch()
        SqlAlchemyStore(openable(sqlite_uri(scratch)), root)


def _upgrade(path: Path, found: str) -> None:
    """A copy is upgraded, as a migration can fail half way. The file as it was stays beside it."""
    backup = path.with_name(f"{path.name}.{time.strftime('%Y%m%d-%H%M%S')}.backup")
    with replacing(path) as scratch:
        _copy(path, scratch)
        try:
            mlflow.db.upgrade.main([openable(sqlite_uri(scratch))], standalone_mode=False)
        except Exception as error:  # whatever a migration raises
            raise InputError(
                f"{path}: MLflow cannot upgrade its schema {found} ({type(error).__name__}), "
                f"so it is unchanged. To start afresh, {_another(sqlite_uri(path))}."
            ) from None
        _copy(path, backup)
    print(f"Upgraded {path} for MLflow {mlflow.__version__}. The old file is {backup.name}.", flush=True)


def _copy(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def _another(uri: str) -> str:
    return "move the file away" if sqlite_path(uri) else "set tracking.uri to another store"


def _revision(uri: str) -> str | None:
    """None for a store without MLflow's tables."""
    if (path := sqlite_path(uri)) and not path.exists():
        return None
    with create_sqlalchemy_engine(openable(uri)).connect() as database:
        if not inspect(database).has_table("experiments"):
            return None
        return MigrationContext.configure(database).get_current_revision() or _BASE


@cache
def _revisions() -> list[str]:
    """The schemas that this MLflow knows, its own first."""
    scripts = ScriptDirectory(db_migrations.__path__[0])
    return [*(script.revision for script in scripts.walk_revisions()), _BASE]
