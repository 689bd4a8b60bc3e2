import os
import socket
import subprocess
import sys

import onnx
import pytest

from hyperprune.cli import ui
from hyperprune.cli.ui import serve
from hyperprune.errors import InputError
from hyperprune.files import write_json
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.store import tracking_uri
from tracking.browser import new_browser
from tracking.fixtures import eventually, free_port
from tracking.folders import finish_all, plan_run


def test_a_missing_store_is_an_error_and_stays_missing(tmp_path):
    with pytest.raises(InputError, match=r"mlflow\.db: there is no MLflow store here"):
        serve(tracking_uri(None, tmp_path), free_port())
    assert not list(tmp_path.iterdir())


def test_a_taken_or_impossible_port_is_an_error(uri):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Choose another"):
        serve(uri, taken.getsockname()[1])
    with pytest.raises(InputError, match="70000 is not a port"):
        serve(uri, 70000)


def test_a_server_needs_only_its_address(capsys):
    assert serve("https://ada:s3cret@mlflow.invalid/team", 5000) == 0
    assert capsys.readouterr().out == "This store has its own interface. Open https://mlflow.invalid/team\n"


def test_the_address_is_that_of_the_named_experiments_runs_or_the_latest(tmp_path, uri, monkeypatch):
    for name in ("first", "second"):
        deliver(tmp_path / name, finish_all(tmp_path / name, plan_run(tmp_path / name, methods=())), uri)
    monkeypatch.setattr(ui, "_supervise", lambda command, variables, address: address)
    port = free_port()
    for name, number in (("first", 1), ("second", 2), ("absent", 2)):
        page = f"experiments/{number}/runs?workflowType=machine_learning"
        assert serve(uri, port, tmp_path, name) == f"http://127.0.0.1:{port}/#/{page}"


def test_a_folder_or_a_file_names_the_store(tmp_path, monkeypatch):
    def opened(word):
        return ui.ui([word], 5000)

    def summarise(run, store):
        write_json(tmp_path / run / "summary.json", {"tracking_uri": store}, 1)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ui, "serve", lambda uri, port, output, name=None: (uri, output, name))
    output = tmp_path / "lr=0.1"
    own = tracking_uri(None, output)
    summarise("lr=0.1/demo", "sqlite:////before/it/moved/mlflow.db")
    summarise("lr=0.1/apart", f"sqlite:///{tmp_path}/team.db")
    summarise("served/demo", "https://mlflow.invalid")
    for database in (output / "mlflow.db", tmp_path / "team.db"):
        database.touch()
    os.environ["MLFLOW_TRACKING_URI"] = "https://another.invalid"
    assert opened("lr=0.1") == opened("lr=0.1/mlflow.db") == (own, output, None)
    assert opened("lr=0.1/demo/") == (own, output, "demo")
    assert opened("lr=0.1/apart")[0] == f"sqlite:///{tmp_path}/team.db"
    assert opened("served")[0] == opened("served/demo")[0] == "https://mlflow.invalid"
    assert opened("demo") == ("https://another.invalid", tmp_path / "results", "demo")  # the recipe


@pytest.mark.slow
def test_from_the_printed_address_to_a_comparison_a_download_and_a_curve(tmp_path):
    run, port = tmp_path / "results" / "demo", free_port()
    uri, pruned = tracking_uri(None, run.parent), "seed0/method0-macs50"
    deliver(run, finish_all(run, plan_run(run, budgets=["macs=50%", "macs=25%"], epochs=2)), uri)
    plan = finish_all(run, plan_run(run))
    onnx.save(onnx.helper.make_model(onnx.load(file := run / pruned / "retrain/model.onnx").graph), file)
    assert deliver(run, plan, uri, recommended=(pruned, None)).problem is None
    shipped = file.read_bytes()  # unlike any other
    run.parent.rename(tmp_path / "moved")
    del os.environ["MLFLOW_TRACKING_URI"]  # which connecting has set
    command = [sys.executable, "-m", "hyperprune", "ui", "moved", f"--port={port}"]

    def column(name):
        return browser.texts(f".ag-cell[col-id='{name}']")

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            printed = next(line.split()[1] for line in server.stdout if line.startswith("Open "))
            with new_browser(tmp_path) as browser:
                browser.open(printed)
                for heading in ("score", "speedup", "latency_ms", "size_mb", "recommended"):
                    assert browser.sees(heading, ".ag-header-cell *")
                eventually(lambda: column("metrics.`speedup`") == ["2", "1"])
                listed = browser.texts(".ag-pinned-left-cols-container a")
                assert listed == ["hypernet macs=50% seed0", "dense seed0"]
                assert column("tags.`recommended`") == ["true", "-"]

                browser.click(".ag-header-select-all")
                browser.click("button", "Compare")
                names, score, setting = (
                    browser.place(".CompareRunView *", text)["y"]
                    for text in ("dense seed0", "score", "network")
                )
                assert names < score < min(setting, 900)

                browser.click("a", "Models")
                browser.place("a", "hypernet macs=50pct seed0")
                assert len(browser.texts(".ag-pinned-left-cols-container .ag-row")) == 2
                browser.click("a", "hypernet macs=50pct seed0")
                browser.click("a, button", "Artifacts")
                browser.click("body *", "model.onnx")
                browser.click("button[data-component-id*=artifactview]")
                eventually((tmp_path / "model.onnx").exists)
                assert (tmp_path / "model.onnx").read_bytes() == shipped

                browser.open(f"http://127.0.0.1:{port}/#/experiments")
                for link in ("demo", "hypernet macs=50% seed0", "retrain (hypernet macs=50% seed0)"):
                    browser.click("a", link)
                browser.place("a", "train/loss")
        finally:
            server.terminate()
    assert server.returncode == 0
    assert not (tmp_path / "mlruns").exists() and not run.parent.exists()
    socket.create_server(("127.0.0.1", port)).close()  # nothing was left listening
