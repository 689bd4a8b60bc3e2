import math
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hyperprune.plan.jobs import Plan
from hyperprune.tracking import connection
from hyperprune.tracking.connection import connect
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.store import artifacts_of, sqlite_path, tracking_uri
from tracking.fixtures import curve, models, runs
from tracking.folders import CLASSES, COMMIT, WEIGHTS, begin, finish, finish_all, plan_run

PRUNED = "seed0/method0-macs50"
LOSS = [(10, 1.0), (20, 0.5), (30, 1 / 3)]


def delivered(run, plan, uri, **options):
    receipt = deliver(run, plan, uri, **options)
    assert receipt.problem is None
    return receipt.run_ids


def children(uri, parent):
    return {child.data.tags["kind"]: child for child in runs(uri, f"tags.mlflow.parentRunId = '{parent}'")}


def test_a_variant_is_one_row_with_its_stages_nested_and_a_model_that_loads(
    tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "odd? 5%41 #" / "demo"
    uri = tracking_uri(None, run.parent)
    ids = delivered(run, finish_all(run, plan_run(run)), uri)

    row = connect(uri).get_run(ids[PRUNED])
    assert (row.info.run_name, row.info.status) == ("hypernet macs=50% seed0", "FINISHED")
    figures = {"top1": 88, "top5": 99, "val_top1": 89, "macs": 1e6, "params": 25e3, "latency_ms": 1}
    size = (file := run / PRUNED / "retrain/model.onnx").stat().st_size
    headline = {"score": 88, "val_score": 89, "speedup": 2, "size_bytes": size, "size_mb": size / 1e6}
    headline |= {name: figures[name] for name in ("latency_ms", "macs", "params")}
    assert row.data.metrics == figures | headline | {"examples": 360, "dense_latency_ms": 2}
    params = {"method": "hypernet", "budget": "macs=50%", "seed": "0", "network": "tiny"}
    assert row.data.params.items() >= (params | {"retrain.epochs": "3"}).items()
    assert "retrain.epochs" not in connect(uri).get_run(ids["seed0/dense"]).data.params
    assert row.data.tags["mlflow.source.git.commit"] == COMMIT
    stages = children(uri, ids[PRUNED])
    assert set(stages) == {"search", "export", "retrain", "evaluate"}
    assert curve(uri, stages["retrain"]) == LOSS
    assert stages["retrain"].data.tags["parent_checkpoint"] == "earlier"
    assert stages["retrain"].data.params["train.lr"] == "0.1"

    logged = models(uri)[ids[PRUNED]]
    assert (logged.name, logged.status) == ("hypernet macs=50pct seed0", "READY")
    assert {metric.key: metric.value for metric in logged.metrics} == headline
    assert logged.params == row.data.params and "null" not in logged.params.values()
    assert [output.model_id for output in row.outputs.model_outputs] == [logged.model_id]
    assert {each.data.tags["mlflow.source.name"] for each in runs(uri)} == {"hyperprune"}
    first, second = (artifacts_of(run.parent, each) for each in (ids[PRUNED], logged.model_id))
    assert (first / "model/model.onnx").samefile(second / "model.onnx")
    assert (second / "model.onnx").read_bytes() == file.read_bytes()

    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", connection.openable(uri))
    images = np.random.default_rng(0).random((5, 1, 2, 2), dtype=np.float32)
    for address in (f"runs:/{ids[PRUNED]}/model", f"models:/{logged.model_id}"):
        # MLflow cannot load in place from a folder with this name.
        model = mlflow.pyfunc.load_model(address, dst_path=str(tmp_path_factory.mktemp("model")))
        np.testing.assert_allclose(model.predict(images)["logits"], images.reshape(5, 4) @ WEIGHTS, rtol=1e-5)
        assert model.metadata.signature.inputs.inputs[0].shape == (-1, 1, 2, 2)
        assert model.metadata.metadata == {"classes": CLASSES}
    files = {path.name for path in (run.parent / "mlflow-artifacts" / ids[PRUNED]).rglob("*")}
    assert files >= {"config.yaml", "structure.json", "MLmodel", "model.onnx"}
    assert not [name for name in files if name.endswith(".pkl")]
    assert list(Path().iterdir()) == [Path(run.parent.name)]


def test_a_stage_is_one_run_through_failure_kill_and_resume(run, uri):
    plan = plan_run(run, methods=())
    variant, job = plan.variants[0], plan.jobs["seed0/dense/pretrain"]

    def statuses(**options):
        delivered(run, plan, uri, **options)
        return {found.data.tags["kind"]: found.info.status for found in runs(uri)}

    assert statuses() == {}
    log = begin(run, job)
    log.metrics({"train/loss": 1.0}, step=10)
    assert statuses() == {"variant": "RUNNING", "pretrain": "RUNNING"}
    first = {found.info.run_id for found in runs(uri)}
    assert statuses(abandoned=True) == {"variant": "KILLED", "pretrain": "KILLED"}
    log.end("FAILED")
    assert statuses() == {"variant": "FAILED", "pretrain": "FAILED"}
    begin(run, job).metrics({"train/loss": 0.5}, step=20)
    assert statuses() == {"variant": "RUNNING", "pretrain": "RUNNING"}
    finish(run, plan, variant, job)
    finish_all(run, plan)
    assert statuses() == dict.fromkeys(["variant", "pretrain", "evaluate"], "FINISHED")
    assert len(runs(uri)) == 3
    assert first < {found.info.run_id for found in runs(uri)}
    assert curve(uri, *runs(uri, "tags.kind = 'pretrain'")) == LOSS


def test_replay_doubles_no_point_even_a_nan_or_one_with_a_refused_name(run, uri):
    plan = plan_run(run, methods=())
    log = begin(run, plan.jobs["seed0/dense/pretrain"])
    log.metrics({"train/loss": 1.0, "acc@1": 7}, step=1)
    log.metrics({"train/loss": math.nan}, step=2)
    log.params({"methods[0]": "x" * 7000})
    delivered(run, plan, uri)
    (stage,) = runs(uri, "tags.kind = 'pretrain'")
    connect(uri).delete_tag(stage.info.run_id, "hyperprune.delivered")  # as if cut off before the receipt
    log.metrics({"train/loss": 0.25}, step=3)
    delivered(run, plan, uri)
    np.testing.assert_equal(curve(uri, stage), [(1, 1.0), (2, math.nan), (3, 0.25)])
    assert curve(uri, stage, "acc_1") == [(1, 7)]
    assert stage.data.params["methods_0_"] == "x" * 5000


def test_new_settings_supersede_the_row_and_take_over_the_reused_stages(run, uri):
    old = delivered(run, finish_all(run, plan_run(run)), uri)
    search = children(uri, old[PRUNED])["search"].info.run_id
    plan = plan_run(run, epochs=2)
    assert PRUNED not in delivered(run, plan, uri)  # the folders still hold the stale results
    new = delivered(run, finish_all(run, plan), uri)

    assert new["seed0/dense"] == old["seed0/dense"]
    current = runs(uri, "tags.kind = 'variant' and tags.superseded = 'false'")
    assert {row.info.run_id for row in current} == set(new.values())
    assert connect(uri).get_run(new[PRUNED]).data.params["retrain.epochs"] == "2"
    assert children(uri, new[PRUNED])["search"].info.run_id == search
    assert curve(uri, children(uri, new[PRUNED])["retrain"]) == LOSS[:2]
    superseded = runs(uri, "tags.superseded = 'true'")
    assert sorted(found.data.tags["kind"] for found in superseded) == ["evaluate", "retrain", "variant"]


def test_a_forced_rerun_makes_a_new_row(run, uri):
    plan = finish_all(run, plan_run(run, methods=()))
    (old,) = delivered(run, plan, uri).values()
    finish(run, plan, plan.variants[0], plan.jobs["seed0/dense/evaluate"], top1=12.5)
    (new,) = delivered(run, plan, uri).values()
    rows = {
        r.info.run_id: (r.data.metrics["top1"], r.data.tags["superseded"])
        for r in runs(uri, "params.seed = '0'")
    }
    assert rows == {old: (90, "true"), new: (12.5, "false")}
    assert {key: model.tags["superseded"] for key, model in models(uri).items()} == {
        old: "true",
        new: "false",
    }


def test_results_that_an_upgrade_redoes_get_new_runs_and_the_old_ones_stay_whole(run, uri):
    plan = finish_all(run, plan_run(run, methods=()))
    (old,) = delivered(run, plan, uri).values()
    (run / "superseded").mkdir()
    (run / "seed0").rename(run / "superseded" / "seed0")
    plan = replace(plan, jobs={name: replace(job, key=f"{job.key}2") for name, job in plan.jobs.items()})
    begin(run, plan.jobs["seed0/dense/pretrain"]).metrics({"train/loss": 9.0}, step=10)
    assert delivered(run, plan, uri) == {}
    (new,) = delivered(run, finish_all(run, plan, top1=95.0), uri).values()

    for run_id, top1, loss, superseded in ((old, 90, 1.0, "true"), (new, 95, 9.0, "false")):
        row, stages = connect(uri).get_run(run_id), children(uri, run_id)
        assert (row.data.metrics["top1"], curve(uri, stages["pretrain"])) == (top1, [(10, loss), *LOSS[1:]])
        states = [(each.info.status, each.data.tags["superseded"]) for each in (row, *stages.values())]
        assert states == [("FINISHED", superseded)] * 3
        assert connect(uri).list_artifacts(run_id, "model")
    assert len(runs(uri)) == 6


def test_a_deleted_database_is_filled_again(run, uri):
    plan = finish_all(run, plan_run(run, methods=()))
    ids = delivered(run, plan, uri)
    sqlite_path(uri).unlink()
    assert (again := delivered(run, plan, uri)).keys() == ids.keys()
    assert list(models(uri)) == list(again.values())
    assert len(runs(uri)) == 3
    assert curve(uri, *runs(uri, "tags.kind = 'pretrain'")) == LOSS


def test_two_folders_of_one_name_leave_each_other_alone(tmp_path, uri):
    folders = [tmp_path / "a" / "demo", tmp_path / "b" / "demo"]
    plans = {run: plan_run(run, methods=()) for run in folders}
    for run, plan in plans.items():
        begin(run, plan.jobs["seed0/dense/pretrain"])
        delivered(run, plan, uri)
    for run, plan in plans.items():
        delivered(run, finish_all(run, plan), uri)
    assert [found.data.tags["superseded"] for found in runs(uri)] == ["false"] * 6


@pytest.mark.slow
def test_processes_that_start_together_make_one_store_and_no_run_twice(tmp_path):
    first, second = tmp_path / "demo", tmp_path / "other"
    for run in (first, second):
        finish_all(run, plan_run(run, methods=()))
    command = [sys.executable, "-m", "hyperprune.stages.report"]
    reports = [subprocess.Popen([*command, run], stderr=subprocess.PIPE) for run in (first, second)]
    uri = tracking_uri(None, tmp_path)
    delivered(first, Plan.load(first), uri)
    assert [(report.communicate()[1], report.returncode) for report in reports] == [(b"", 0)] * 2
    assert [len(runs(uri, experiment=name)) for name in ("demo", "other")] == [3, 3]


def test_a_locked_database_is_a_problem_that_passes(run, uri, monkeypatch):
    monkeypatch.setattr(connection, "_PATIENCE", 0.05)
    plan = finish_all(run, plan_run(run, methods=()))
    with closing(sqlite3.connect(sqlite_path(uri))) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert "database is locked" in deliver(run, plan, uri).problem
    assert list(delivered(run, plan, uri)) == ["seed0/dense"]


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_a_dead_store_is_named_without_its_password(run, dead_server, scheme):
    receipt = deliver(run, plan_run(run), f"{scheme}://ada:s3cret@{dead_server}")
    assert receipt.problem.startswith(f"MLflow at {scheme}://{dead_server} is not up to date")
    assert receipt.problem.endswith("Connection refused)")
    assert "s3cret" not in receipt.problem
    assert receipt.run_ids == {}
