"""Classes that are far from balanced."""

import csv
import math

import numpy as np
import pytest
import torch

from commands import rows_of, unmanaged
from hyperprune.config.training import RetrainConfig
from hyperprune.data.balance import Balance
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.user_loss import with_own_loss
from hyperprune.protocols import Batch


@pytest.mark.parametrize(
    ("counts", "setting", "wanted"),
    [([90, 10], None, None), ([100, 10], None, True), ([50, 0, 40], None, None), ([100, 1], False, False)],
)
def test_a_tenfold_class_turns_balancing_on(counts, setting, wanted):
    assert Balance.of(np.repeat(range(len(counts)), counts), len(counts), setting).wanted is wanted


def test_the_best_logits_are_those_of_a_balanced_set():
    """Where the input tells nothing, no class is favoured, and one without examples is never the answer."""
    labels = torch.tensor([0] * 97 + [1] * 3)
    objective = Classification(offsets=Balance.of(labels.numpy(), 3, None).offsets())
    logits = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.Adam([logits], 0.1)
    for _ in range(300):
        optimiser.zero_grad()
        objective.loss(lambda x: x, Batch.of(logits.expand(100, 3), labels))["loss"].backward()
        optimiser.step()
    first, second, absent = logits.tolist()
    assert first == pytest.approx(second, abs=0.01) and absent < first - math.log(100)


@pytest.mark.parametrize("offsets", [(), (0.0, -3.0)])
def test_a_loss_of_the_users_own_is_said_to_end_the_balance(offsets, caplog):
    with_own_loss(Classification(offsets=offsets), RetrainConfig(loss="mine.py:plain"), lambda batch: batch)
    assert ("balances the classes" in caplog.text) == bool(offsets)


def test_a_rare_class_that_overlaps_the_common_one_survives_pruning(tmp_path):
    """The classes' mean brightness is two deviations apart, so the best plain top-1 finds a fifth of it."""
    random, arrays = np.random.default_rng(0), {}
    for split, counts in (("train", [1500, 45]), ("val", [200, 200]), ("test", [300, 300])):
        labels = arrays[f"y_{split}"] = np.repeat([0, 1], counts)
        level = 100 + 15 * (2 * labels + random.normal(size=len(labels)))
        pixels = level[:, None, None] + random.normal(0, 3, (len(labels), 8, 8))
        arrays[f"x_{split}"] = pixels.clip(0, 255).astype(np.uint8)
    np.savez(tmp_path / "rare.npz", **arrays)
    words = ["data.source=rare.npz", "data.augment=[]", "model.name=tinynet", "search.methods=magnitude"]
    printed = unmanaged(*words, "pretrain.epochs=3", "retrain.epochs=1", "search.recalibrate=4", cwd=tmp_path)
    run = tmp_path / "results/run"
    assert "Balance: '1' has 45 training examples" in printed
    assert "in mean class accuracy" in (run / "summary.json").read_text()
    assert {row["metric"] for row in rows_of(run).values()} == {"mean_class"}  # though validation is balanced
    for variant in ("dense", "magnitude-macs50"):
        rows = csv.DictReader((run / "seed0" / variant / "evaluate/predictions.csv").read_text().splitlines())
        assert np.mean([row["prediction"] == "1" for row in rows if row["label"] == "1"]) > 0.65
