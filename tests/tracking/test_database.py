"""Stores at odd places, of other MLflow releases, and files that are no store."""

import re
import sqlite3
import subprocess
from contextlib import closing

import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base
from sqlalchemy import create_engine

from hyperprune.cli.ui import serve
from hyperprune.errors import InputError
from hyperprune.stages.report import main
from hyperprune.tracking.connection import connect
from hyperprune.tracking.database import _revisions
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.store import sqlite_uri, tracking_uri
from tracking.fixtures import free_port, runs
from tracking.folders import finish_all, plan_run

ODD = """take :2 "Ada's" 5%41 a?b#c;d=é\\ """


def change(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def older_store(path):
    """As MLflow made it three migrations ago, with an experiment of the user's."""
    uri = f"sqlite:///{path}"
    Base.metadata.create_all(create_engine(uri))
    command.upgrade(_get_alembic_config(uri), _revisions()[3])
    columns = "experiment_id, name, lifecycle_stage"
    change(path, f"INSERT INTO experiments ({columns}) VALUES (7, 'mine', 'active')")
    return path.read_bytes()


def test_any_name_tracks_from_inside_its_folder(tmp_path, monkeypatch):
    output = tmp_path / ODD
    uri = tracking_uri(None, output)
    for name in (ODD, "Default"):  # MLflow has an experiment of that name already
        plan = finish_all(output / name, plan_run(output / name, methods=()))
        monkeypatch.chdir(output / name)
        receipt = deliver(output / name, plan, uri)
        assert receipt.problem is None
        assert len(runs(uri, experiment=name)) == 3
        assert (output / "mlflow-artifacts" / receipt.run_ids["seed0/dense"] / "artifacts/model").is_dir()
    assert list(tmp_path.iterdir()) == [output]


def test_the_outputs_own_store_is_upgraded_and_the_old_file_kept(tmp_path, run):
    older_store(tmp_path / "mlflow.db")
    uri = tracking_uri(None, tmp_path)
    assert deliver(run, finish_all(run, plan_run(run, methods=())), uri).problem is None
    assert (len(runs(uri)), connect(uri).get_experiment("7").name) == (3, "mine")
    (backup,) = tmp_path.glob("mlflow.db.*.backup")
    with closing(sqlite3.connect(backup)) as database:
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [(_revisions()[3],)]


@pytest.mark.slow
def test_another_older_store_is_left_alone_with_a_command_that_upgrades_it(tmp_path, run):
    before = older_store(tmp_path / "team.db")
    (tmp_path / ODD).mkdir()
    path = (tmp_path / "team.db").rename(tmp_path / ODD / "team.db")
    plan = finish_all(run, plan_run(run, methods=()))
    problem = deliver(run, plan, sqlite_uri(path)).problem
    assert path.read_bytes() == before
    subprocess.run(re.search("`(.*)`", problem)[1], shell=True, check=True, capture_output=True)
    assert deliver(run, plan, sqlite_uri(path)).problem is None


@pytest.mark.filterwarnings("ignore:Unnamed CHECK constraint")
@pytest.mark.parametrize(
    ("revision", "said"), [(lambda: "f00", "Upgrade MLflow"), (lambda: _revisions()[-2], "cannot upgrade")]
)
def test_a_schema_that_cannot_be_upgraded_stays_and_the_advice_works(tmp_path, run, uri, revision, said):
    path = tmp_path / "mlflow.db"
    empty = path.read_bytes()
    change(path, f"UPDATE alembic_version SET version_num = '{revision()}'")
    before, plan = path.read_bytes(), finish_all(run, plan_run(run, methods=()))
    receipt = deliver(run, plan, uri)
    assert said in receipt.problem and receipt.problem.endswith("move the file away")
    assert (receipt.passing, path.read_bytes()) == (False, before)
    assert not list(tmp_path.glob("*.backup"))
    path.write_bytes(empty)
    assert deliver(run, plan, uri).problem is None


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("notes on MLflow\n" * 100),
        lambda path: change(path, "CREATE TABLE experiments (name); INSERT INTO experiments VALUES ('mine')"),
    ],
)
def test_a_file_that_is_no_store_is_never_written_to(tmp_path, run, make, capsys):
    make(path := tmp_path / "mlflow.db")
    before = path.read_bytes()
    finish_all(run, plan_run(run, methods=(), epochs=0))
    assert main([str(run)]) == 0
    said = capsys.readouterr().err
    assert "is no MLflow database" in said and "set tracking.uri" in said and "again" not in said
    with pytest.raises(InputError, match="is no MLflow database"):
        serve(tracking_uri(None, tmp_path), free_port())
    assert (path.read_bytes(), set(tmp_path.iterdir())) == (before, {path, run})
