"""What the tests of the mirror and of the report share."""

import os
import shutil
import socket
import subprocess
import time
from functools import cache
from pathlib import Path

import pytest

import hyperprune
from hyperprune.tracking.connection import connect
from hyperprune.tracking.store import tracking_uri


@pytest.fixture(autouse=True)
def own_environment():
    """Connecting sets variables, and a developer's own store must never be reached."""
    before = dict(os.environ)
    for name in [name for name in before if name.startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["PYTHONPATH"] = str(Path(hyperprune.__file__).parents[1])
    yield
    os.environ.clear()
    os.environ.update(before)


@cache
def _empty_store(base: Path) -> Path:
    connect(f"sqlite:///{base}/empty/mlflow.db", base / "empty")
    del os.environ["MLFLOW_TRACKING_URI"]
    return base / "empty" / "mlflow.db"


@pytest.fixture
def uri(tmp_path, tmp_path_factory):
    """An empty store at the default place. Copying one is a second quicker than creating it."""
    shutil.copy(_empty_store(tmp_path_factory.getbasetemp()), tmp_path)
    return tracking_uri(None, tmp_path)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "demo"


@pytest.fixture
def dead_server():
    """An address on which this test holds the port and does not listen."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def runs(uri: str, where: str = "", experiment: str = "demo"):
    client = connect(uri)
    found = client.get_experiment_by_name(experiment)
    return list(client.search_runs([found.experiment_id], where)) if found else []


def models(uri: str, experiment: str = "demo"):
    """The logged models, by their run's id."""
    client = connect(uri)
    found = client.search_logged_models([client.get_experiment_by_name(experiment).experiment_id])
    assert len({model.source_run_id for model in found}) == len(found)
    return {model.source_run_id: model for model in found}


def curve(uri: str, run, name: str = "train/loss"):
    return sorted(
        (point.step, point.value) for point in connect(uri).get_metric_history(run.info.run_id, name)
    )


def eventually(condition):
    for _ in range(1200):
        if result := condition():
            return result
        time.sleep(0.2)
    pytest.fail("it never happened")


def chromium(profile: Path) -> list[str]:
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    command = [program, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    command += ["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    return [*command, f"--user-data-dir={profile}"]


def browse(address: str, profile: Path, *options: str) -> subprocess.CompletedProcess:
    """Open a page in headless Chromium. Its stdout is the DOM, and its stderr has the console."""
    command = [*chromium(profile), "--dump-dom", *options, address]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
