import os
import subprocess
import sys
from pathlib import Path

import pytest

from hyperprune.errors import InputError
from hyperprune.tracking.store import environment, public, redact, sqlite_path, tracking_uri


def test_the_config_wins_over_the_environment_which_wins_over_the_default(tmp_path):
    assert tracking_uri(None, tmp_path) == f"sqlite:///{tmp_path}/mlflow.db"
    os.environ["MLFLOW_TRACKING_URI"] = "http://environment.invalid"
    assert tracking_uri(None, tmp_path) == "http://environment.invalid"
    assert tracking_uri("http://config.invalid", tmp_path) == "http://config.invalid"


def test_a_relative_database_is_pinned_to_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tracking_uri("sqlite:///a.db?timeout=3", Path()) == f"sqlite:///{tmp_path}/a.db?timeout=3"


def test_an_odd_path_survives_being_passed_on(tmp_path):
    output = tmp_path / "what? 100%41 #1 a@b"
    uri = tracking_uri(None, output)
    os.environ.update(environment(uri))
    assert tracking_uri(None, tmp_path) == public(uri) == uri
    assert sqlite_path(uri) == output / "mlflow.db"


@pytest.mark.parametrize("uri", ["mlruns", "file:///tmp/mlruns", "localhost:5000"])
def test_what_mlflow_would_take_for_a_folder_is_refused(uri):
    with pytest.raises(InputError, match=r"tracking\.uri: names neither a server nor a database"):
        tracking_uri(uri, Path())


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "databricks-uc"])
def test_databricks_is_refused_with_the_way_round_it(tmp_path, uri):
    os.environ |= {"MLFLOW_TRACKING_URI": uri, "MLFLOW_ALLOW_FILE_STORE": "true"}
    with pytest.raises(InputError, match=r"MLFLOW_TRACKING_URI: Databricks is not .* Set tracking\.uri"):
        tracking_uri(None, tmp_path)
    assert tracking_uri("sqlite:////own.db", tmp_path) == "sqlite:////own.db"


@pytest.mark.parametrize(
    ("written", "meant"), [("s3cret", "s3cret"), ("a%40b", "a@b"), ("a@/#:?b", "a@/#:?b")]
)
def test_a_login_moves_out_of_a_servers_uri(written, meant):
    uri = f"https://ada:{written}@host.invalid:5000/mlflow"
    variables = environment(uri)
    assert variables["MLFLOW_TRACKING_URI"] == public(uri) == "https://host.invalid:5000/mlflow"
    assert (variables["MLFLOW_TRACKING_USERNAME"], variables["MLFLOW_TRACKING_PASSWORD"]) == ("ada", meant)
    assert redact(f"{uri} refused {meant}", uri) == "https://***@host.invalid:5000/mlflow refused ***"


def test_a_database_keeps_its_login_but_never_shows_it():
    uri = "postgresql://ada:s3cret@host.invalid/db?sslpassword=other"
    assert environment(uri)["MLFLOW_TRACKING_URI"] == uri
    assert public(uri) == "postgresql://host.invalid/db"
    assert redact(uri, uri) == "postgresql://***@host.invalid/db?***"


def test_the_workflow_side_imports_nothing_heavy():
    code = (
        "import sys, hyperprune.tracking.uploader, hyperprune.cli.ui;"
        "print({'mlflow', 'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
