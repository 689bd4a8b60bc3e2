"""A federated run through real Snakemake and torchrun processes."""

import json
import re
import shutil
import statistics

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hyperprune
from commands import command
from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.data import Data
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan
from hyperprune.report.recommendation import Recommendation

CONFIG = """
extends: demo_federated
data: {limit: 640}
federated: {clients: 3, retrain: adaptive, device_budgets: {device1: macs=30%}}
pretrain: {epochs: 5}
search: {methods: [hypernet], steps: 30, recalibrate: 5}
retrain: {epochs: 4}
launch: {processes: 2, threads: 2}
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federated")
    (folder / "small.yaml").write_text(CONFIG)
    command("hyperprune", "run", "small.yaml", "--cores", 2, cwd=folder)
    return folder / "results/small"


def rows_of(run, method):
    return [row for row in json.loads((run / "summary.json").read_text())["rows"] if row["method"] == method]


@pytest.mark.parametrize("method", ["dense", "hypernet"])
def test_each_folder_alone_reproduces_its_row(run, tmp_path, method):
    data, rows = Data(run / "prepare/data"), rows_of(run, method)
    assert [row["member"] for row in rows] == [None, "device0", "device1", "device2"]
    for row, source in zip(rows, [data, *map(data.client, range(3))], strict=True):
        folder = shutil.copytree(run / row["model"], tmp_path / str(row["member"]))
        images, labels, _ = next(source.batches("test", 1000))
        with FlopCounterMode(display=False) as counter:
            logits = hyperprune.load(folder)(images).detach()
        assert counter.get_total_flops() == 2 * row["macs"] * row["examples"]
        assert 85 < 100 * (logits.argmax(1) == labels).double().mean().item() == pytest.approx(row["top1"])
        inputs = {"input": images.contiguous().numpy()}
        onnx = onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)[0]
        np.testing.assert_allclose(onnx, logits, atol=1e-3)

    shared, *devices = rows
    top1, examples = ([row[name] for row in devices] for name in ("top1", "examples"))
    assert (
        shared["mean_client_top1"],
        shared["worst_client_top1"],
        shared["pooled_client_top1"],
    ) == pytest.approx((statistics.fmean(top1), min(top1), statistics.fmean(top1, examples)))
    assert (
        shared["bytes_sent"]
        == sum(row["bytes_sent"] for row in devices)
        > 0
        < shared["communication_seconds"]
    )


def test_the_recommendation_is_of_the_devices_networks(run):
    shared, *devices = rows_of(run, "hypernet")
    text = Recommendation.of_run(run).as_text()
    assert f"{run}/best/device0/model.onnx" in text
    assert (run / "best/device2/model.onnx").read_bytes() == (run / devices[2]["onnx"]).read_bytes()
    assert f"{shared['pooled_client_top1']:.2f}% on 359 test examples (95%" in text
    assert f"x: {statistics.fmean(row['latency_ms'] for row in devices):.3g} ms;" in text


def test_each_device_meets_its_own_budget_with_the_shared_weights_and_its_own_statistics(run):
    dense, rows = rows_of(run, "dense")[0], rows_of(run, "hypernet")
    for row, share in zip(rows, (80, 50, 30, 50), strict=True):
        assert (
            row["member_budget"] == f"macs={share}%"
            and 0.97 <= row["macs"] / dense["macs"] * 100 / share <= 1
        )
    folders = (run / "seed0/hypernet-macs50/retrain" / (row["member"] or "") for row in rows)
    shared, *devices = (hyperprune.load(folder).net.features for folder in folders)
    for device in devices:
        outputs, inputs = (
            [whole.weight.tolist().index(scale) for scale in part.weight.tolist()]
            for whole, part in ((shared.bn3, device.bn3), (shared.bn2, device.bn2))
        )
        assert torch.equal(device.conv3.weight, shared.conv3.weight[outputs][:, inputs])
        assert not torch.allclose(device.bn3.running_mean, shared.bn3.running_mean[outputs], atol=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("federated.clients=2000", "federated.clients"),
        ("search.budgets=macs=900K", r"search.budgets\[0\]: macs=900K is above federated.shared_budget"),
        pytest.param(
            "federated.device_budgets.device9=macs=20%", "device9: names no", marks=pytest.mark.slow
        ),
        pytest.param("pretrain.batch_size=4", "batch_size: .* Use at least 6", marks=pytest.mark.slow),
    ],
)
def test_what_only_the_data_can_tell_is_refused_before_training(run, override, message):
    assert re.search(
        message, command("hyperprune", "run", "small.yaml", override, cwd=run.parent.parent, status=2)
    )


def config(*overrides):
    return load_config(["demo_federated"], map(read_override, overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["search.budgets=macs=90%"], "macs=90% is above federated.shared_budget, macs=80%"),
        (["federated.device_budgets={device1: macs=81%}"], "device_budgets.device1: macs=81% is above"),
        (["federated.device_tables.device1=none.json"], "device_tables.device1: "),
        (["federated.shared_budget=lots"], "federated.shared_budget: 'lots' is not a budget"),
        (["federated.retrain=adaptive", "search.budgets=latency=50%"], "federated.retrain=device"),
        (["search.methods=cotrain", "search.hyper_interval=7"], "multiple of federated.local_steps, 5"),
        (["engine.sync_bn=true"], "engine.sync_bn"),
        (["federated.client=3"], "Did you mean 'clients'"),
    ],
)
def test_bad_combinations_are_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        config(*overrides)


def test_each_setting_reruns_only_what_reads_it():
    def changed(override):
        before, after = make_plan(config()).jobs, make_plan(config(override)).jobs
        return {name.removeprefix("seed0/") for name in before if before[name].key != after[name].key}

    assert changed("federated.retrain=shared") == {
        "hypernet-macs50/retrain",
        "hypernet-macs50/personalise",
        "hypernet-macs50/evaluate",
        "report",
    }
    assert not any(
        name.startswith(("dense", "shared")) for name in changed("federated.shared_budget=macs=70%")
    )
    assert "dense/pretrain" in changed("federated.local_steps=2") & changed("federated.alpha=1")
    assert {name.rpartition("/")[2] for name in changed("federated.personalise.epochs=2")} == {
        "personalise",
        "evaluate",
        "report",
    }
    plain = make_plan(config("federated.personalise={prior: false, epochs: 0}"))
    assert "personalise" not in {job.stage for job in plain.jobs.values()}
    assert config("federated=null").federated is None
