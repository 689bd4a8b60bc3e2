"""Architecture search through the whole chain. The slow tests use Snakemake and torchrun."""

import json

import numpy as np
import onnxruntime
import pytest

import hyperprune
from commands import command, rows_of, unmanaged
from hyperprune.data import Data

CONFIG = """
extends: demo_oneshot
pretrain: {epochs: 3}
search: {methods: [oneshot], queries: 8}
retrain: {epochs: 6, lr: 0.05}
"""
FOUND = "results/small/seed0/oneshot-macs50"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    (folder / "small.yaml").write_text(CONFIG)
    unmanaged("small.yaml", cwd=folder)
    return folder


def top1(model, run, split):
    images, labels, _ = next(Data(run / "prepare/data").batches(split, 1000))
    return 100 * np.mean(np.argmax(model(images.contiguous()), 1) == labels.numpy())


def test_the_best_candidate_is_exported_as_it_was_scored_and_retrained(folder):
    run, search = folder / "results/small", folder / FOUND / "search"
    (row,) = rows_of(run).values()
    structure, history = (
        json.loads((search / name).read_text()) for name in ("structure.json", "history.json")
    )
    candidates = history["candidates"]
    best = max(candidates, key=lambda candidate: candidate["top1"])
    assert len(candidates) == 8 and all(
        each["macs"] <= structure["costliest"]["macs"] / 2 for each in candidates
    )
    assert (best["genotype"], best["macs"], best["params"]) == (
        structure["genotype"],
        row["macs"],
        row["params"],
    )

    exported = hyperprune.load(folder / FOUND / "export")
    assert top1(lambda images: exported(images).detach().numpy(), run, "val") == pytest.approx(best["top1"])
    session = onnxruntime.InferenceSession(run / row["model"] / "model.onnx")
    assert (
        85
        < top1(lambda x: session.run(None, {"input": x.numpy()})[0], run, "test")
        == pytest.approx(row["top1"])
    )
    assert best["genotype"]["layers"][-1] in (run / "report.html").read_text()


def test_an_unreachable_budget_is_refused_before_training(folder):
    output = command("hyperprune", "run", "small.yaml", "search.budgets=macs=1%", cwd=folder, status=2)
    assert "search.budgets[0]: macs=1% is out of reach" in output


@pytest.mark.slow
def test_the_result_teaches_a_given_genotype_and_is_pruned_by_a_second_run(folder):
    given = ["search.methods=given", f"search.genotype={FOUND}/search/structure.json", "name=taught"]
    taught = [f"retrain.distill={{teacher: {FOUND}/retrain, alpha: 1}}", "retrain.epochs=6"]
    command("hyperprune", "run", "small.yaml", *given, *taught, cwd=folder)
    found, student = rows_of(folder / "results/small")["oneshot"], rows_of(folder / "results/taught")["given"]
    assert student["macs"] == found["macs"] and student["top1"] > 80  # with α = 1 it never saw a label

    pruning = [f"model.weights={FOUND}/retrain", "pretrain.epochs=0", "search.steps=40", "retrain.epochs=2"]
    command("hyperprune", "run", "model.name=mobile", *pruning, cwd=folder)
    rows = rows_of(folder / "results/run")
    assert rows["dense"]["top1"] == found["top1"] and rows["hypernet"]["macs"] <= found["macs"] / 2


@pytest.mark.slow
def test_a_given_supernet_is_searched_without_training(folder):
    weights = "model.weights=results/small/seed0/supernet/pretrain"
    command("hyperprune", "run", "small.yaml", "name=again", weights, "pretrain.epochs=0", cwd=folder)
    histories = (folder / each / "search/history.json" for each in (FOUND, FOUND.replace("small", "again")))
    assert len({path.read_text() for path in histories}) == 1
