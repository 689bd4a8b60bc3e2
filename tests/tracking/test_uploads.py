"""Large models, and stores that take long over them."""

import json
import os
import socket
import threading
import time
from filecmp import cmp

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from hyperprune.stages.report import report
from hyperprune.tracking.connection import connect
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.receipt import is_mirrored
from hyperprune.tracking.store import environment
from hyperprune.tracking.turn import TIMEOUT, Turn
from hyperprune.tracking.uploader import LOG, Uploader
from tracking.fixtures import eventually, free_port, models, runs
from tracking.folders import finish_all, plan_run
from tracking.servers import SlowLink, postgresql, serving

IMAGES = np.ones((2, 1, 2, 2), np.float32)


def enlarge(run, size, **saving):
    """Give the dense network a hidden layer of `size` bytes. Returns its file, and its logits for IMAGES."""
    file, random = run / "seed0/dense/pretrain/model.onnx", np.random.default_rng(0)
    first, second = (random.random(shape, np.float32) for shape in ((4, size // 28), (size // 28, 3)))
    model = onnx.load(file)
    del model.graph.initializer[:], model.graph.node[1:]
    model.graph.initializer.extend(map(numpy_helper.from_array, (first, second), "ab"))
    model.graph.node.append(helper.make_node("MatMul", ["flat", "a"], ["hidden"]))
    model.graph.node.append(helper.make_node("MatMul", ["hidden", "b"], ["logits"]))
    onnx.save(model, file, **saving)
    return file, np.ones((2, 4)) @ first @ second


def test_a_model_with_external_weights_loads_from_the_store(run, uri):
    import mlflow

    plan = finish_all(run, plan_run(run, methods=()))
    file, logits = enlarge(run, 100_000, save_as_external_data=True, location="model.onnx.data")
    (run_id,) = deliver(run, plan, uri).run_ids.values()
    weights = file.with_name("model.onnx.data").rename(run / "weights")
    stored = list(run.parent.glob("mlflow-artifacts/**/model.onnx.data"))
    assert [cmp(each, weights, shallow=False) for each in stored] == [True, True]
    mlflow.set_tracking_uri(uri)
    try:
        for address in (f"runs:/{run_id}/model", models(uri)[run_id].model_uri):
            model = mlflow.pyfunc.load_model(address)
            np.testing.assert_allclose(model.predict(IMAGES)["logits"], logits, rtol=1e-4)
            assert model.metadata.model_size_bytes > weights.stat().st_size
    finally:
        mlflow.set_tracking_uri(None)


def test_an_upload_uses_up_neither_its_own_turn_nor_the_patience_of_the_next(run):
    os.environ[TIMEOUT] = "10"
    entered = []

    def wait_for_a_turn():
        with Turn(run, 0.5):
            entered.append(True)

    waiting = threading.Thread(target=wait_for_a_turn)
    with Turn(run, 0.5) as turn:
        with turn.uploading(100 * 10**6):
            waiting.start()
            time.sleep(1)
            assert (os.environ[TIMEOUT], entered) == ("360", [])
        turn.check()
    waiting.join()
    assert (os.environ[TIMEOUT], entered) == ("10", [True])
    with Turn(run, 0) as turn:
        with pytest.raises(TimeoutError, match="another delivery"):
            Turn(run, 0.1).__enter__()
        with pytest.raises(TimeoutError, match="too slow"):
            turn.check()


def test_a_server_that_never_answers_is_given_up(run):
    os.environ[TIMEOUT] = "1"
    plan = finish_all(run, plan_run(run, methods=()))
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "timed out" in deliver(run, plan, f"http://127.0.0.1:{mute.getsockname()[1]}").problem


@pytest.mark.slow
def test_100_mb_reach_a_server_on_postgresql_through_a_slow_link(tmp_path, run, capfd):
    """Each of the two copies takes 40 s: longer than a request may, and together longer than a pass."""
    import mlflow

    plan, port, uploader = finish_all(run, plan_run(run, methods=())), free_port(), Uploader(run)
    file, logits = enlarge(run, 100_000_020)
    with postgresql() as store, serving(tmp_path / "server", port, store), SlowLink(port, 2.5e6) as link:
        os.environ.update(environment(link.address))
        uploader.start()
        try:
            eventually(lambda: link.sent > 10**6)
            report(run)
        finally:
            uploader.stop()
        assert "Waiting for an upload" in capfd.readouterr().err
        assert is_mirrored(run, link.address) and "not up to date" not in (run / LOG).read_text()
        assert 2 * 10**8 < link.sent < 2.1 * 10**8  # through the link, and nothing twice
        copies = tmp_path.glob("server/**/model.onnx")
        assert [cmp(each, file, shallow=False) for each in copies] == [True, True]

        (row,) = json.loads((run / "summary.json").read_text())["rows"]
        assert connect(link.address).get_run(row["run_id"]).info.artifact_uri.startswith("mlflow-artifacts:")
        model = mlflow.pyfunc.load_model(models(link.address)[row["run_id"]].model_uri)
        np.testing.assert_allclose(model.predict(IMAGES)["logits"], logits, rtol=1e-2)
        assert [found.info.status for found in runs(store)] == ["FINISHED"] * 3

        other = tmp_path / "other"  # straight into the database
        assert deliver(other, finish_all(other, plan_run(other)), store).problem is None
        assert len(runs(store, experiment="other")) == 2 + 6  # the variants and their stages
        assert deliver(run, plan, link.address).run_ids == {"seed0/dense": row["run_id"]}
