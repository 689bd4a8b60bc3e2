"""One small run through real Snakemake and torchrun processes, and what can be done with it."""

import json
import re
import shlex
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from mlflow import MlflowClient
from PIL import Image
from scipy.stats import binomtest
from torch.utils.flop_counter import FlopCounterMode

import hyperprune
from commands import command, quick, results_of, rows_of
from hyperprune.files import lock
from hyperprune.plan.jobs import EVENTS

CONFIG = """
extends: demo
name: it's {a} run
output: out put
data: {limit: 640}
pretrain: {epochs: 4}
search:
  methods: [hypernet, {name: cotrain, start_epoch: 1}]
  budgets: [macs=50%]
  steps: 40
  batch_size: 16
  recalibrate: 5
retrain: {epochs: 2, control: true}
"""


class Chain:
    def __init__(self, folder):
        self.file, self.run = folder / "my config.yaml", folder / "out put" / "it's {a} run"
        self.file.write_text(CONFIG)
        self.output = self.snakemake()

    def snakemake(self, *options, status=0):
        return command("snakemake", "--cores", 2, "--configfile", self.file, *options, status=status)

    def planned(self, *overrides):
        output = command("hyperprune", "run", self.file, *overrides, "--", "-n")
        return {name: int(count) for name, count in re.findall(r"^(?!all|total)(\w+) +(\d+)$", output, re.M)}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return Chain(tmp_path_factory.mktemp("chain"))


def test_the_summary_has_a_row_for_each_variant_and_the_terminal_ends_with_them(chain):
    rows = rows_of(chain.run)
    assert {method: row["budget"] for method, row in rows.items()} == {
        "dense": None,
        "control": None,
        "hypernet": "macs=50%",
        "cotrain": "macs=50%",
    }
    assert all(row["top1"] > 85 and row["examples"] == 359 and row["latency_ms"] > 0 for row in rows.values())
    assert all(
        0.485 <= rows[method]["macs"] / rows["dense"]["macs"] <= 0.5 for method in ("hypernet", "cotrain")
    )
    assert (chain.run / "report/table.txt").read_text() in chain.output
    for stage in ("search", "export", "retrain", "evaluate"):
        assert list(chain.run.glob(f"seed0/hypernet-macs50/logs/{stage}-*.benchmark.tsv"))


def test_the_terminal_counts_the_stages_and_estimates_the_run_but_leaves_steps_to_the_logs(chain):
    stages = re.findall(r"^Stage (\d+) of 15(, about .* left)?: ([\w/-]+)", chain.output, re.M)
    assert {int(number) for number, _, _ in stages} == set(range(1, 16))
    assert all(left for _, left, folder in stages if folder != "prepare")
    (megabytes,) = re.findall(r"prepare: The run will take about .* more, and (.*) MB of disk", chain.output)
    used = sum(path.stat().st_size for path in chain.run.parent.rglob("*") if path.is_file())
    assert 0.5 < float(megabytes) * 1e6 / used < 2
    (log,) = chain.run.glob("seed0/dense/logs/pretrain-*.log")
    assert "epoch 4/4" in log.read_text() and "epoch 4/4" not in chain.output


def test_the_run_ends_with_a_file_to_ship_and_lines_that_run_it(chain, tmp_path):
    summary = json.loads((chain.run / "summary.json").read_text())
    row = rows_of(chain.run)[summary["best"]["method"]]
    assert row["budget"] and summary["best"]["onnx"] == "best/model.onnx"
    assert (chain.run / "best/model.onnx").read_bytes() == (chain.run / row["onnx"]).read_bytes()
    interval = binomtest(round(row["score"] * 3.59), 359).proportion_ci(method="wilson")
    assert f"interval {100 * interval.low:.2f}% to {100 * interval.high:.2f}%" in chain.output

    line, _, code = chain.output.partition("or in Python:\n")[2].partition("\n\n")
    exec(code, ran := {})
    expected = hyperprune.load(chain.run / "best")(torch.zeros(1, 1, 8, 8)).detach()
    np.testing.assert_allclose(ran["outputs"], expected, atol=1e-3)
    images, labels = examples(chain)
    Image.fromarray((images[0, 0] * 255).round().byte().numpy()).save(tmp_path / "digit.png")
    _, *words, _ = shlex.split(line)
    assert quick(*words, tmp_path / "digit.png").split("\t")[1] == str(int(labels[0]))


@pytest.mark.parametrize("method", ["dense", "hypernet", "cotrain"])
def test_a_model_folder_alone_reproduces_its_row(chain, tmp_path, method):
    row = rows_of(chain.run)[method]
    folder = shutil.copytree(chain.run / row["model"], tmp_path / "moved")
    model, (images, labels) = hyperprune.load(folder), examples(chain)
    with FlopCounterMode(display=False) as counter:
        logits = model(images).detach()
    assert counter.get_total_flops() == 2 * row["macs"] * len(images)
    assert sum(parameter.numel() for parameter in model.parameters()) == row["params"]
    assert 100 * (logits.argmax(1) == labels).double().mean().item() == pytest.approx(row["top1"])
    onnx = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": images.numpy()})[0]
    np.testing.assert_allclose(onnx, logits, atol=1e-3)


def examples(chain):
    from hyperprune.data import Data
    from hyperprune.protocols import Replica

    batch = next(Data(chain.run / "prepare/data", Replica()).batches("test", 1000))
    return batch.inputs.contiguous(), batch.labels


def test_a_frozen_search_hands_on_the_dense_weights_and_cotraining_its_own(chain):
    def stem(folder):
        return hyperprune.load(chain.run / "seed0" / folder).net.conv1.weight

    assert torch.equal(stem("hypernet-macs50/export"), stem("dense/pretrain"))
    assert not torch.equal(stem("cotrain-macs50/export"), stem("cotrain/pretrain"))


def test_features_are_matched_only_where_the_weights_came_from_the_dense_ones(chain):
    matched = {
        path.parent.relative_to(chain.run / "seed0").as_posix()
        for path in chain.run.glob(f"seed0/*/*/{EVENTS}")
        if "feature_error" in path.read_text()
    }
    assert matched == {"control/retrain", "hypernet-macs50/search", "hypernet-macs50/retrain"}


def test_mlflow_has_each_variant_with_its_stages_curves_and_lineage(chain):
    client, row = MlflowClient(f"sqlite:///{chain.run.parent}/mlflow.db"), rows_of(chain.run)["hypernet"]
    variant = client.get_run(row["run_id"])
    assert variant.data.metrics["top1"] == pytest.approx(row["top1"])
    stages = client.search_runs([variant.info.experiment_id], f"tags.mlflow.parentRunId = '{row['run_id']}'")
    assert [run.info.status for run in stages] == ["FINISHED"] * 4
    (retrain,) = [run for run in stages if "train/loss" in run.data.metrics]
    assert [point.step for point in client.get_metric_history(retrain.info.run_id, "val/top1")] == [20, 40]
    assert retrain.data.tags["parent_checkpoint"] == "seed0/hypernet-macs50/export/model.safetensors"


def test_predict_labels_files_and_names_a_broken_one(chain, tmp_path):
    folder, (images, _) = chain.run / rows_of(chain.run)["hypernet"]["model"], examples(chain)
    for i in range(5):
        Image.fromarray((images[i, 0] * 255).round().byte().numpy()).save(tmp_path / f"{i} é.PNG")
    (tmp_path / "9.png").write_text("not an image")
    lines = command("hyperprune", "predict", folder, tmp_path, status=2).splitlines()
    expected = hyperprune.load(folder)(images[:5]).argmax(1).tolist()
    assert [int(line.split("\t")[1]) for line in lines if "\t" in line] == expected
    assert any(line.startswith("error:") and "9.png" in line for line in lines)


def test_reruns_follow_the_settings_even_without_snakemakes_own_records(chain):
    assert "Nothing to be done" in chain.snakemake()
    shutil.rmtree(chain.run / ".snakemake")
    assert chain.planned() == {}
    assert chain.planned("retrain.epochs=3") == {"retrain": 3, "evaluate": 3, "report": 1}
    assert chain.planned("search.budgets=[macs=50%,params=40%]") == {
        "prepare": 1,
        **dict.fromkeys(("search", "export", "retrain", "evaluate"), 2),
        "report": 1,
    }


def test_a_second_run_at_the_same_time_is_refused(chain):
    with lock(chain.run / ".state/run.lock", wait=False):
        assert "another run is working" in command("hyperprune", "run", chain.file, "seeds=5", status=2)


@pytest.mark.slow
def test_two_processes_score_given_weights_as_one_did(chain, tmp_path):
    row = rows_of(chain.run)["hypernet"]
    only_evaluate = [f"model.weights={chain.run / row['model']}", "pretrain.epochs=0", "search.methods=[]"]
    command("hyperprune", "run", *only_evaluate, "launch.processes=2", "data.limit=640", cwd=tmp_path)
    again = rows_of(tmp_path / "results/run")["dense"]
    for name in ("top1", "top5", "val_top1", "examples", "macs", "params"):
        assert again[name] == row[name]


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        (["retrain.epoch=1"], 2, "Did you mean 'epochs'"),
        (["search.budgets=macs=1%"], 2, r"search.budgets\[0\]: macs=1% is out of reach"),
        (["data.source=gone.npz"], 2, "gone.npz does not exist"),
        (["model.name=resnet32", "model.weights=DENSE"], 2, "layer1.3.conv1.weight: missing"),
        (["retrain.lr=1e30", "search.methods=[]"], 1, "seed0/control/retrain: the loss became NaN"),
    ],
)
def test_a_failure_says_why_and_leaves_earlier_results_untouched(chain, tmp_path, overrides, status, message):
    def results():
        return {
            path: time
            for path, time in results_of(chain.run).items()
            if status == 2 or "prepare" not in path.parts
        }

    before, dense = results(), shutil.copy(chain.run / "seed0/dense/pretrain/model.safetensors", tmp_path)
    words = [word.replace("DENSE", dense) for word in overrides]
    assert re.search(
        f"error: .*{message}", command("hyperprune", "run", chain.file, *words, status=status), re.S
    )
    assert results() == before
    assert not list(chain.run.glob(".state/work/**/model.safetensors"))


@pytest.mark.slow
def test_a_result_that_lost_a_file_is_made_again_bit_for_bit(chain):
    folder = chain.run / "seed0/hypernet-macs50/retrain"
    weights, before = (folder / "model.safetensors").read_bytes(), results_of(chain.run)
    (folder / "model.safetensors").unlink()
    chain.snakemake()
    assert (folder / "model.safetensors").read_bytes() == weights
    redone = {path.parent for path, time in results_of(chain.run).items() if before.get(path) != time}
    assert {path for path in redone if "seed0" in path.parts} == {folder, folder.with_name("evaluate")}
    assert json.loads((folder / "stage.json").read_text())["settings"]["train"]["epochs"] == 2
