import os
import subprocess
import sys

import pytest

from hyperprune.stages.report import report
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.receipt import is_mirrored
from hyperprune.tracking.store import environment
from hyperprune.tracking.uploader import LOG, Uploader
from tracking.fixtures import curve, eventually, free_port, runs
from tracking.folders import begin, finish_all, plan_run
from tracking.servers import serving

PRETRAIN = "tags.kind = 'pretrain'"


def test_it_delivers_while_a_stage_runs_and_shows_the_failure_when_its_parent_is_killed(run, uri):
    log = begin(run, plan_run(run).jobs["seed0/dense/pretrain"])
    log.metrics({"train/loss": 2.0}, step=1)
    code = (
        "import pathlib, sys; from hyperprune.tracking.uploader import Uploader;"
        "uploader = Uploader(pathlib.Path(sys.argv[1])); uploader.start(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", code, run], **pipes) as parent:
        try:
            eventually(lambda: runs(uri, f"{PRETRAIN} and status = 'RUNNING' and metrics.`train/loss` = 2"))
            log.metrics({"train/loss": 1.0}, step=2)
            log.end("FAILED")
        finally:
            parent.kill()
        assert parent.stdout.read() == b""
    eventually(lambda: runs(uri, "tags.kind = 'variant' and status = 'FAILED'"))
    assert curve(uri, *runs(uri, PRETRAIN)) == [(1, 2.0), (2, 1.0)]
    assert (run / LOG).read_text() == ""


def test_a_dead_server_reaches_only_its_log(run, dead_server, capfd):
    begin(run, plan_run(run).jobs["seed0/dense/pretrain"])
    os.environ.update(environment(f"postgresql://ada:s3cret@{dead_server}/db"))
    uploader = Uploader(run)
    uploader.start()
    uploader.stop()
    uploader.stop()
    (line,) = (run / LOG).read_text().splitlines()
    assert f"MLflow at postgresql://{dead_server}/db is not up to date" in line
    assert "s3cret" not in line
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_server_that_is_killed_in_mid_run_ends_with_whole_curves(tmp_path, run, capfd):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    os.environ.update(environment(f"http://ada:s3cret@127.0.0.1:{port}"))
    plan = plan_run(run, epochs=4)
    log = begin(run, plan.jobs["seed0/dense/pretrain"])
    uploader = Uploader(run)
    try:
        with serving(tmp_path / "server", port):
            uploader.start()
            log.metrics({"train/loss": 1.0}, step=10)
            eventually(lambda: runs(uri, "metrics.`train/loss` = 1"))
        log.metrics({"train/loss": 0.5}, step=20)
        eventually(lambda: "not up to date" in (run / LOG).read_text())
        with serving(tmp_path / "server", port):
            eventually(lambda: runs(uri, "metrics.`train/loss` = 0.5"))
            finish_all(run, plan)
            report(run)
            uploader.stop()
            assert curve(uri, *runs(uri, PRETRAIN)) == [(10, 1.0), (20, 0.5), (30, 1 / 3), (40, 0.25)]
            assert [found.info.status for found in runs(uri)] == ["FINISHED"] * 8
            assert is_mirrored(run, uri)
            lost, kept = tmp_path.glob("server/**/model/model.onnx")
            lost.unlink()
            uploaded = kept.stat().st_mtime_ns
            assert deliver(run, plan, uri).problem is None
            assert lost.exists() and kept.stat().st_mtime_ns == uploaded

            import mlflow

            (row,) = runs(uri, "params.method = 'hypernet'")
            assert mlflow.pyfunc.load_model(f"runs:/{row.info.run_id}/model").metadata.signature
    finally:
        uploader.stop()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert "s3cret" not in "".join(capfd.readouterr())
