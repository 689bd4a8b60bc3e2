"""No job holds a whole split as floats."""

import re

import numpy as np
import pytest

import commands
import counting

SPLIT, MOST = 2000, 1600  # examples in each split, and in the samples that a job may keep to reconstruct
COMMON = ["data.source=set.npz", "data.limit=null", "pretrain.epochs=1", "retrain.epochs=1"]
COMMON += ["search.recalibrate=2", "latency.runtime=pytorch", "engine.precision=fp32"]
WIDTHS = ["demo_slimmable", "slimmable.widths=[0.5]", "model.name=tinynet"]
ONE_SHOT = ["demo_oneshot", "search.methods=[oneshot]", "search.queries=2"]
CHANNELS = ["model.name=tinynet", "search.steps=4"]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("words", "until"),
    [
        pytest.param([*WIDTHS, "pretrain.task=supervised"], "pretrain", id="widths"),
        pytest.param(WIDTHS, "evaluate", id="contrastive and probe", marks=slow),
        pytest.param(ONE_SHOT, "evaluate", id="supernet", marks=slow),
        pytest.param(CHANNELS, "evaluate", id="channels", marks=slow),
        pytest.param(
            [*CHANNELS, "search.budgets=[size=30kB]", "latency.runtime=onnxruntime"],
            "evaluate",
            id="goal",
            marks=slow,
        ),
        pytest.param(
            ["demo_federated", "federated.clients=2", *CHANNELS], "evaluate", id="clients", marks=slow
        ),
    ],
)
def test_no_job_holds_a_split_as_floats(tmp_path, words, until):
    random, labels, content = np.random.default_rng(0), np.arange(SPLIT) % 4, {}
    for split in ("train", "val", "test"):
        images = random.integers(0, 64, (SPLIT, 8, 8)) + 60 * labels[:, None, None]
        content |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    np.savez(tmp_path / "set.npz", **content)
    recipe = [word for word in words if "=" not in word]
    words = [*recipe, *COMMON, *words[len(recipe) :]]
    printed = commands._forked(counting.chain, [words, until], tmp_path, 0)
    jobs = {
        job: (int(held), int(seen)) for job, held, seen in re.findall(r"(\S+) held (\d+) of (\d+)", printed)
    }
    assert max(seen for _, seen in jobs.values()) >= 2 * SPLIT
    assert not {job: held for job, (held, _) in jobs.items() if held > MOST}
