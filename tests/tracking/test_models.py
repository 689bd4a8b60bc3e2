"""Logged models: their marks, members and names, and passes or stores that fall short."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest

from hyperprune.tracking.connection import connect
from hyperprune.tracking.delivery import deliver
from tracking.federated_folders import change_rows
from tracking.fixtures import eventually, free_port, models, runs
from tracking.folders import CLASSES, finish_all, plan_run

HALF, QUARTER = "seed0/method0-macs50", "seed0/method0-macs25"


def delivered(run, plan, uri, **options):
    receipt = deliver(run, plan, uri, **options)
    assert receipt.problem is None
    return receipt.run_ids


def marked(uri, tag):
    """The runs with this mark, which must be those whose models have it."""
    found = {each.info.run_id for each in runs(uri, f"tags.{tag} = 'true' and tags.kind LIKE 'variant%'")}
    assert found == {run_id for run_id, model in models(uri).items() if model.tags.get(tag) == "true"}
    return found


def files_of(uri, model):
    return {file.path for file in connect(uri).list_logged_model_artifacts(model.model_id)}


def test_the_marks_follow_the_recommendation_and_the_config(run, uri):
    both = finish_all(run, plan_run(run, budgets=["macs=50%", "macs=25%"], epochs=1))
    ids = delivered(run, both, uri, recommended=(HALF, None))
    assert (marked(uri, "recommended"), marked(uri, "superseded")) == ({ids[HALF]}, set())
    delivered(run, both, uri, recommended=(QUARTER, None))
    delivered(run, both, uri)
    assert marked(uri, "recommended") == {ids[QUARTER]}
    delivered(run, plan_run(run, epochs=1), uri)
    assert (marked(uri, "recommended"), marked(uri, "superseded")) == (set(), {ids[QUARTER]})
    assert delivered(run, both, uri) == ids
    assert not runs(uri, "tags.superseded = 'true'")


def test_members_odd_labels_and_networks_without_a_file_or_a_dense_one(run, uri):
    plan = finish_all(run, plan_run(run, methods=["a/b.py:\"c'"], budgets=["macs=12.5%"]))
    del plan.variants[0]
    (variant,) = plan.variants
    shutil.copytree(run / variant.jobs[-2], run / "narrow")
    member = {"member": "width0.5", "model": "narrow", "top1": 70, "latency_ms": 0.125}
    whole = {"model": None, "dense_latency_ms": None}
    change_rows(run, variant, lambda rows: (rows.append(rows[0] | member), rows[0].update(whole)))
    (run_id,) = delivered(run, plan, uri, recommended=(variant.folder, "width0.5")).values()

    (member_id,), logged = marked(uri, "recommended"), models(uri)
    assert logged[member_id].name == "a_b_py__c_ macs=12_5pct seed0 width0_5"
    assert {(m.key, m.value) for m in logged[member_id].metrics} >= {("score", 70), ("speedup", 16)}
    assert "model.onnx" in files_of(uri, logged[member_id])
    assert (logged[run_id].status, files_of(uri, logged[run_id])) == ("READY", {"MLmodel"})
    metrics = connect(uri).get_run(run_id).data.metrics
    assert (metrics["score"], metrics["width0.5/top1"], "speedup" in metrics) == (86.5, 70, False)


def test_passes_that_are_cut_off_after_each_call_make_one_whole_model(run, uri, monkeypatch):
    plan, client = finish_all(run, plan_run(run, methods=())), type(connect(uri))

    def cut(call, *arguments, **options):
        call(*arguments, **options)
        raise ConnectionError("cut off")

    for name in ("create_logged_model", "log_outputs", "set_tag", "finalize_logged_model"):
        with monkeypatch.context() as patch:
            patch.setattr(client, name, partial(cut, getattr(client(uri), name)))
            assert "cut off" in deliver(run, plan, uri).problem
    (run_id,) = delivered(run, plan, uri).values()
    (model,) = models(uri).values()
    assert (model.status, len(model.metrics), "model.onnx" in files_of(uri, model)) == ("READY", 8, True)
    assert len(connect(uri).get_run(run_id).outputs.model_outputs) == 1


def test_a_store_without_logged_models_gets_the_runs_and_later_their_models(run, uri, monkeypatch):
    from mlflow.exceptions import MlflowException
    from mlflow.protos.databricks_pb2 import ENDPOINT_NOT_FOUND

    def unknown(*arguments, **options):
        raise MlflowException("404", ENDPOINT_NOT_FOUND)

    plan = finish_all(run, plan_run(run, methods=()))
    with monkeypatch.context() as patch:
        patch.setattr(type(connect(uri)), "search_logged_models", unknown)
        ids = delivered(run, plan, uri)
    assert models(uri) == {}
    assert delivered(run, plan, uri) == ids
    assert list(models(uri)) == list(ids.values())


@pytest.mark.slow
def test_a_server_keeps_the_models_and_gets_lost_files_again(tmp_path, run, uri, monkeypatch):
    import mlflow

    port, kept = free_port(), tmp_path / "kept"
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
    command += [f"--backend-store-uri={uri}", f"--artifacts-destination={kept}"]
    log = (tmp_path / "server.log").open("w")
    with log, subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log, process_group=0) as server:
        try:
            eventually(lambda: "Uvicorn running" in (tmp_path / "server.log").read_text())
            plan = finish_all(run, plan_run(run))
            ids = delivered(run, plan, address, recommended=(QUARTER, None))
            shutil.rmtree(kept)
            assert delivered(run, plan, address, recommended=(HALF, None)) == ids
            assert marked(address, "recommended") == {ids[HALF]}
            for model in (f"runs:/{ids[HALF]}/model", models(address)[ids[HALF]].model_uri):
                assert mlflow.pyfunc.load_model(model).metadata.metadata == {"classes": CLASSES}
            delivered(run, plan_run(run, methods=()), address)
            assert (marked(address, "recommended"), marked(address, "superseded")) == (set(), {ids[HALF]})
        finally:
            os.killpg(server.pid, signal.SIGTERM)
    assert not (tmp_path / "mlflow-artifacts").exists()
