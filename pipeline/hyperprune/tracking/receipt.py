"""What a delivery achieved, and telling quickly whether that still holds. Imports no MLflow."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from hyperprune.errors import InputError
from hyperprune.files import digest, read_json, write_json
from hyperprune.plan.jobs import REPORT
from hyperprune.tracking.store import artifacts_of, output_of, public, sqlite_path

_NAME, _FORMAT = "mlflow.json", 1
Sizes = dict[str, int]  # bytes, by path among a run's artifacts


@dataclass
class Receipt:
    run_ids: dict[str, str] = field(default_factory=dict)  # by folder, for the variants that arrived whole
    files: dict[str, Sizes] = field(default_factory=dict)  # by run id, where they lie in the output folder
    models: dict[str, Sizes] = field(default_factory=dict)  # the same, by the id of a logged model
    problem: str | None = None  # why the pass stopped early, without credentials
    passing: bool = True  # whether it may go away by itself; if not, it names its own fix

    def save(self, folder: Path, run: Path, uri: str) -> None:
        """`folder` becomes the result of the report."""
        runs = {run_id: self.files.get(run_id, {}) for run_id in self.run_ids.values()}
        content = {"whole": not self.problem, "place": _place(run, uri, runs), "runs": runs}
        write_json(folder / _NAME, content | {"models": self.models}, _FORMAT)


def is_mirrored(run: Path, uri: str) -> bool:
    """Whether the last report delivered everything, and none of it was lost or moved. Writes nothing."""
    output = output_of(run)
    try:
        saved = read_json(run / REPORT / _NAME, _FORMAT)
        runs: dict[str, Sizes] = saved["runs"]
        if not saved["whole"] or saved["place"] != _place(run, uri, runs):
            return False
        files: dict[str, Sizes] = runs | saved["models"]
        for owner, sizes in files.items():
            folder = artifacts_of(output, owner)
            if any((folder / name).stat().st_size != size for name, size in sizes.items()):
                return False
        path = sqlite_path(uri)
        return path is None or _in_database(path, output, files)
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY  # another run is writing to it
    except (InputError, OSError, KeyError):
        return False


def _in_database(path: Path, output: Path, files: dict[str, Sizes]) -> bool:
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=1, uri=True)) as database:
        stored = dict(database.execute("SELECT run_uuid, artifact_uri FROM runs"))
        stored.update(database.execute("SELECT model_id, artifact_location FROM logged_models"))
    return all(
        owner in stored and (not sizes or stored[owner] == artifacts_of(output, owner).as_uri())
        for owner, sizes in files.items()
    )


def _place(run: Path, uri: str, runs: dict[str, Sizes]) -> str:
    return digest([public(uri), str(output_of(run)) if any(runs.values()) else None])
