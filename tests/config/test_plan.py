import os

import pytest

from hyperprune.cli.run import config_from
from hyperprune.config.plan import make_plan

AFTER_SEARCH = ["search", "export", "retrain", "evaluate"]


def keys(*overrides):
    return {folder: job.key for folder, job in make_plan(config_from(["demo", *overrides])).jobs.items()}


def jobs(variants, stages):
    return {f"seed0/{variant}/{stage}" for variant in variants.split() for stage in stages}


@pytest.mark.parametrize(
    ("override", "reruns"),
    [
        ("retrain.epochs=3", jobs("hypernet-macs50 magnitude-macs50", ["retrain", "evaluate"])),
        ("search.steps=3", jobs("hypernet-macs50", AFTER_SEARCH)),
        ("search.objective=labels", jobs("hypernet-macs50", AFTER_SEARCH)),
        ("retrain.distill.features=0", jobs("hypernet-macs50 magnitude-macs50", ["retrain", "evaluate"])),
        ("search.recalibrate=3", jobs("hypernet-macs50 magnitude-macs50", AFTER_SEARCH[1:])),
        ("search.budgets=[macs=50%,params=9%]", jobs("hypernet-params9 magnitude-params9", AFTER_SEARCH)),
        ("retrain.control=true", jobs("control", ["retrain", "evaluate"])),
        ("latency.threads=2", jobs("dense hypernet-macs50 magnitude-macs50", ["evaluate"])),
        ("launch.processes=2", set()),
        ("data.workers=1", set()),
        ("data.root=elsewhere", set()),
        ("report.tolerance=3", set()),
    ],
)
def test_a_setting_reruns_only_what_it_affects(override, reruns):
    changed = {folder for folder, _ in keys(override).items() - keys().items()}
    assert changed - {"prepare", "report"} == reruns


def test_seeds_methods_and_budgets_fan_out_from_one_pretraining():
    folders = keys("seeds=[0,1]", "search.budgets=[macs=50%,macs=25%]", "search.methods=[uniform,cotrain]")
    assert sum(folder.endswith("/search") for folder in folders) == 8
    assert {folder for folder in folders if folder.endswith("pretrain")} == {
        f"seed{seed}/{kind}/pretrain" for seed in (0, 1) for kind in ("dense", "cotrain")
    }


def test_a_file_counts_by_its_content(tmp_path):
    first, moved = tmp_path / "a.pt", tmp_path / "b.pt"
    first.write_text("one")
    before = keys(f"model.weights={first}")
    assert keys(f"model.weights={first.rename(moved)}") == before
    moved.write_text("two")
    os.utime(moved, (0, 0))
    assert not keys(f"model.weights={moved}").items() & before.items()


def test_an_upgrade_reruns_no_finished_job():
    """The key that the first release gave the demo's last job. A new setting belongs in `planner._NEWER`."""
    assert keys()["seed0/magnitude-macs50/evaluate"] == "f78567b23204cfbf"
