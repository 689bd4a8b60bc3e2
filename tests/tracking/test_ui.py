import json
import os
import re
import socket
import subprocess
import sys
from urllib.parse import quote
from urllib.request import urlopen

import pytest

from hyperprune.cli import ui
from hyperprune.cli.ui import serve
from hyperprune.errors import InputError
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.store import tracking_uri
from tracking.fixtures import browse, free_port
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


@pytest.mark.slow
def test_the_printed_address_and_a_click_show_the_runs_of_a_moved_output(tmp_path):
    run = tmp_path / "results" / "demo"
    receipt = deliver(run, finish_all(run, plan_run(run)), tracking_uri(None, run.parent))
    ids, port = list(receipt.run_ids.values()), free_port()
    run.parent.rename(tmp_path / "moved")
    del os.environ["MLFLOW_TRACKING_URI"]  # which connecting has set
    command = [sys.executable, "-m", "hyperprune", "ui", "output=moved", f"--port={port}"]

    def shown(address, profile):
        options = ("--virtual-time-budget=30000", "--window-size=1400,900")
        return browse(address, tmp_path / profile, *options, f"--screenshot={tmp_path / profile}.png").stdout

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            printed = next(line.split()[1] for line in server.stdout if line.startswith("Open "))
            front = f"http://127.0.0.1:{port}"
            structure = json.load(urlopen(f"{front}/get-artifact?run_uuid={ids[1]}&path=structure.json"))
            assert [group["kept"] for group in structure["groups"]] == [8, 16, 24]
            link = re.search(r'href="/?(#[^"]*)"[^>]*>demo<', shown(f"{front}/#/experiments", "click"))[1]
            comparison = f"compare-runs?runs={quote(json.dumps(ids))}&experiments={quote(json.dumps(['1']))}"
            pages = {"printed": printed, "click": f"{front}/{link}", "compare": f"{front}/#/{comparison}"}
            for profile, address in pages.items():
                page = shown(address, profile)
                assert "hypernet macs=50% seed0" in page, profile
                assert "dense seed0" in page
            assert "latency_ms" in page
        finally:
            server.terminate()
    assert server.returncode == 0
    assert not (tmp_path / "mlruns").exists() and not run.parent.exists()
    socket.create_server(("127.0.0.1", port)).close()  # nothing was left listening
