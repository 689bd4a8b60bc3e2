"""What users do to a store: delete its files or runs, move it, copy it and share it."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from hyperprune.cli import ui
from hyperprune.plan.jobs import REPORT, Plan
from hyperprune.tracking.connection import connect
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.receipt import is_mirrored
from hyperprune.tracking.store import artifacts_of, sqlite_path, sqlite_uri
from tracking.fixtures import free_port, models, runs
from tracking.folders import finish, finish_all, plan_run

DENSE, PRUNED = "seed0/dense", "seed0/method0-macs50"


def report(run, uri):
    """The report's part in tracking, without the time that it takes to draw."""
    (plot := run / "loss.png").write_bytes(b"a plot")
    receipt = deliver(run, Plan.load(run), uri, lambda variant: [plot])
    assert receipt.problem is None
    receipt.save(run / REPORT, run, uri)
    assert is_mirrored(run, uri)
    return receipt.run_ids


def dense_run(run, uri):
    finish_all(run, plan_run(run, methods=()))
    return report(run, uri)[DENSE]


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def owners_in(output):
    return {path.parent.name for path in (output / "mlflow-artifacts").rglob("artifacts")}


def store_in(output):
    return sqlite_uri(output / "mlflow.db")


def locations(uri):
    query = "SELECT artifact_uri FROM runs UNION SELECT artifact_location FROM experiments"
    query += " UNION SELECT artifact_location FROM logged_models"
    with closing(sqlite3.connect(sqlite_path(uri))) as database:
        return [location for (location,) in database.execute(query)]


@pytest.fixture
def output(tmp_path, uri):
    (folder := tmp_path / "results").mkdir()
    sqlite_path(uri).rename(folder / "mlflow.db")
    return folder


def test_lost_artifacts_are_noticed_and_delivered_again(tmp_path, run, uri):
    run_id = dense_run(run, uri)
    root = tmp_path / "mlflow-artifacts"
    own = root / run_id / "artifacts"
    logged = artifacts_of(tmp_path, models(uri)[run_id].model_id)
    whole = files_in(root).keys()
    assert Path(run_id, "artifacts/model/model.onnx") in whole
    for lose in (
        lambda: shutil.rmtree(root),
        (own / "plots/loss.png").unlink,
        (logged / "model.onnx").unlink,
        lambda: (own / "model/model.onnx").write_bytes(b"cut short"),
    ):
        lose()
        before = files_in(tmp_path)
        assert not is_mirrored(run, uri)
        assert files_in(tmp_path) == before
        assert report(run, uri) == {DENSE: run_id}
        assert files_in(root).keys() == whole
    assert (own / "model/model.onnx").read_bytes() == (run / DENSE / "pretrain/model.onnx").read_bytes()
    assert (own / "model/model.onnx").samefile(logged / "model.onnx")


def test_a_database_that_another_run_made_afresh_is_noticed(tmp_path, run, uri):
    empty = sqlite_path(uri).read_bytes()
    dense_run(run, uri)
    sqlite_path(uri).write_bytes(empty)
    assert not is_mirrored(run, uri)
    report(run, uri)
    assert len(runs(uri)) == 3


@pytest.mark.parametrize(
    ("transfer", "with_artifacts"), [(shutil.move, False), (shutil.copytree, True), (shutil.copytree, False)]
)
def test_a_moved_or_copied_output_uses_only_its_new_place(tmp_path, output, transfer, with_artifacts):
    first = dense_run(output / "demo", store_in(output))
    transfer(output, new := tmp_path / "new place 5%")
    if not with_artifacts:
        shutil.rmtree(new / "mlflow-artifacts")
    run, uri, left = new / "demo", store_in(new), files_in(output)
    assert not is_mirrored(run, uri)
    finish_all(run, plan_run(run))
    ids = report(run, uri)

    assert ids[DENSE] == first
    assert all(location.startswith(new.as_uri()) for location in locations(uri))
    assert {path.parts[-4] for path in new.glob("mlflow-artifacts/*/*/model/MLmodel")} == set(ids.values())
    assert len(list(new.glob("mlflow-artifacts/models/*/artifacts/model.onnx"))) == 2
    assert (files_in(output), output.exists()) == (left, transfer is shutil.copytree)


def test_the_interface_finds_moved_artifacts_with_no_run_in_between(tmp_path, output, monkeypatch):
    run_id = dense_run(output / "demo", store_in(output))
    uri = store_in(output.rename(tmp_path / "moved"))
    monkeypatch.setattr(ui, "_supervise", lambda *_: 0)
    ui.serve(uri, free_port())
    assert "config.yaml" in [file.path for file in connect(uri).list_artifacts(run_id)]
    files = connect(uri).list_logged_model_artifacts(models(uri)[run_id].model_id)
    assert "model.onnx" in [file.path for file in files]


def test_outputs_that_share_a_store_keep_their_own_artifacts(tmp_path, run, uri):
    other = tmp_path / "other" / "demo"
    ids = {folder: dense_run(folder, uri) for folder in (run, other)}
    report(run, uri)
    for folder, run_id in ids.items():
        assert is_mirrored(folder, uri)
        assert owners_in(folder.parent) == {run_id, models(uri)[run_id].model_id}


def test_an_experiment_that_the_user_made_keeps_its_location(tmp_path, run, uri):
    theirs = tmp_path / "team" / "mlflow-artifacts"
    connect(uri).create_experiment("demo", theirs.as_uri())
    run_id = dense_run(run, uri)
    assert report(run, uri) == {DENSE: run_id}
    assert (theirs / run_id / "artifacts/config.yaml").exists()
    assert not (tmp_path / "mlflow-artifacts").exists()


def test_deleted_runs_stay_deleted_even_once_erased(tmp_path, run, uri):
    finish_all(run, plan_run(run))
    ids, client = report(run, uri), connect(uri)
    gone = [ids[PRUNED], runs(uri, "tags.kind = 'pretrain'")[0].info.run_id]
    for run_id in gone:
        client.delete_run(run_id)
    shutil.rmtree(tmp_path / "mlflow-artifacts")
    left = {found.info.run_id for found in runs(uri)}

    assert report(run, uri) == ids
    assert {found.info.run_id for found in runs(uri)} == left
    assert owners_in(tmp_path) == {ids[DENSE], models(uri)[ids[DENSE]].model_id}
    for run_id in gone:
        client._tracking_client.store._hard_delete_run(run_id)  # as `mlflow gc` does
    assert report(run, uri) == {DENSE: ids[DENSE]}
    assert {found.info.run_id for found in runs(uri)} == left


def test_a_deleted_experiment_returns_with_new_results_only(run, uri):
    dense_run(run, uri)
    connect(uri).delete_experiment(runs(uri)[0].info.experiment_id)
    finish_all(run, plan_run(run))
    ids = report(run, uri)
    assert [found.info.run_id for found in runs(uri, "tags.kind = 'variant'")] == [ids[PRUNED]]
    assert len(runs(uri)) == 5
    assert list(models(uri)) == [ids[PRUNED]]


def test_a_deleted_model_stays_deleted_even_once_erased(tmp_path, run, uri):
    run_id, client = dense_run(run, uri), connect(uri)
    model_id = models(uri)[run_id].model_id
    client.delete_logged_model(model_id)
    assert (report(run, uri), models(uri)) == ({DENSE: run_id}, {})
    client._tracking_client.store._hard_delete_logged_model(model_id)  # as `mlflow gc` does
    shutil.rmtree(artifacts_of(tmp_path, model_id))
    assert (report(run, uri), models(uri)) == ({DENSE: run_id}, {})
    assert (artifacts_of(tmp_path, run_id) / "model/model.onnx").exists()


def test_a_store_from_a_backup_is_brought_up_to_date(run, uri):
    dense_run(run, uri)
    backup, plan = sqlite_path(uri).read_bytes(), Plan.load(run)
    finish(run, plan, plan.variants[0], plan.jobs[f"{DENSE}/evaluate"], top1=12.5)
    report(run, uri)
    sqlite_path(uri).write_bytes(backup)
    assert connect(uri).get_run(report(run, uri)[DENSE]).data.metrics["top1"] == 12.5
