import json
import socket
import subprocess
import sys
from urllib.parse import quote
from urllib.request import urlopen

import pytest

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


@pytest.mark.slow
def test_the_interface_lists_the_variants_and_compares_two(tmp_path, run, uri):
    ids = list(deliver(run, finish_all(run, plan_run(run)), uri).run_ids.values())
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    code = f"from hyperprune.cli.ui import serve; raise SystemExit(serve({uri!r}, {port}))"
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as ui:
        try:
            assert any(address in line for line in ui.stdout)
            structure = json.load(urlopen(f"{address}/get-artifact?run_uuid={ids[1]}&path=structure.json"))
            assert [group["kept"] for group in structure["groups"]] == [8, 16, 24]
            comparison = f"compare-runs?runs={quote(json.dumps(ids))}&experiments={quote(json.dumps(['1']))}"
            for page in ("experiments/1/runs?workflowType=machine_learning", comparison):
                options = ("--virtual-time-budget=30000", "--window-size=1400,900")
                shown = browse(f"{address}/#/{page}", tmp_path / "profile", *options).stdout
                assert "hypernet macs=50% seed0" in shown
                assert "dense seed0" in shown
            assert "latency_ms" in shown
        finally:
            ui.terminate()
    assert ui.returncode == 0
    assert not (tmp_path / "mlruns").exists()
    socket.create_server(("127.0.0.1", port)).close()  # nothing was left listening
