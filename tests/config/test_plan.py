import os

import pytest

from hyperprune.cli.run import config_from
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan
from hyperprune.plan.revisions import REVISIONS, Revision

BASE = ["demo", "search.budgets=macs=50%"]
AFTER_SEARCH = ["search", "export", "retrain", "evaluate"]


def keys(*overrides):
    return {folder: job.key for folder, job in make_plan(config_from([*BASE, *overrides])).jobs.items()}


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
        ("search.levers=width", set()),
        ("search.levers=[depth,width]", jobs("hypernet-macs50 magnitude-macs50", AFTER_SEARCH)),
        (
            "search.budgets=[macs=50%,size=9kB]",
            jobs("hypernet-size9kB magnitude-size9kB", [*AFTER_SEARCH, "quantise"])
            | jobs("int8", ["quantise", "evaluate"]),
        ),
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


def test_a_method_skips_the_budgets_that_it_names():
    searches = {folder for folder in keys("search.budgets=[macs=50%,speedup=1.50x]") if "search" in folder}
    assert searches == jobs("hypernet-macs50 magnitude-macs50 hypernet-speedup1.5x", ["search"])
    with pytest.raises(InputError, match=r"search.methods\[0\].skip: 'half' is not a budget"):
        keys("search.methods=[{name: uniform, skip: half}]")


def test_seeds_methods_and_budgets_fan_out_from_one_pretraining():
    folders = keys("seeds=[0,1]", "search.budgets=[macs=50%,macs=25%]", "search.methods=[uniform,cotrain]")
    assert sum(folder.endswith("/search") for folder in folders) == 8
    assert {folder for folder in folders if folder.endswith("pretrain")} == {
        f"seed{seed}/{kind}/pretrain" for seed in (0, 1) for kind in ("dense", "cotrain")
    }


@pytest.mark.parametrize(
    ("words", "levers"),
    [
        (["demo"], ["width", "depth", "resolution", "int8"]),
        (["demo", "latency.runtime=pytorch"], ["width", "depth", "resolution"]),
        (["demo", "search.levers=int8"], ["int8"]),
        (["demo_video"], ["width", "depth", "int8"]),
        (["demo_video", "video.full_resolution=true"], ["width", "depth"]),
    ],
)
def test_a_goal_gets_the_levers_that_the_run_allows(words, levers):
    planned = make_plan(config_from([*words, "search.budgets=speedup=2x"])).jobs
    assert planned["seed0/hypernet-speedup2x/search"].settings.levers == levers
    assert any(job.stage == "quantise" for job in planned.values()) == ("int8" in levers)


def test_a_file_counts_by_its_content(tmp_path):
    first, moved = tmp_path / "a.pt", tmp_path / "b.pt"
    first.write_text("one")
    before = keys(f"model.weights={first}")
    assert keys(f"model.weights={first.rename(moved)}") == before
    moved.write_text("two")
    os.utime(moved, (0, 0))
    assert not keys(f"model.weights={moved}").items() & before.items()


@pytest.mark.parametrize(
    ("stage", "reruns"),
    [
        ("retrain", jobs("hypernet-macs50 magnitude-macs50", ["retrain", "evaluate"]) | {"report"}),
        ("report", {"report"}),
    ],
)
def test_a_new_revision_reruns_its_stage_and_what_follows(monkeypatch, stage, reruns):
    before = keys()
    monkeypatch.setitem(REVISIONS, stage, Revision(99, "better"))
    assert {folder for folder, _ in keys().items() - before.items()} == reruns


def test_a_new_revision_of_prepare_reruns_everything(monkeypatch):
    before = keys()
    monkeypatch.setitem(REVISIONS, "prepare", Revision(99, "better"))
    assert not keys().items() & before.items()


def test_a_large_file_counts_by_its_content_too(tmp_path):
    path = tmp_path / "large.pt"
    with path.open("wb") as file:
        file.truncate(2**29 + 1)
    before = keys(f"model.weights={path}")
    os.utime(path, (0, 0))
    assert keys(f"model.weights={path}") == before
    with path.open("r+b") as file:
        file.write(b"1")
    os.utime(path, (0, 0))
    assert keys(f"model.weights={path}") != before


def test_an_override_may_be_longer_than_a_file_name():
    assert len(config_from([f"seeds={list(range(100))}"]).seeds) == 100


@pytest.mark.parametrize("key", ["output", "data.source", "model.weights"])
def test_a_path_that_is_too_long_is_named_by_its_key(key):
    with pytest.raises(InputError, match=f"{key}: x+... is too long"):
        config_from([f"{key}={'x' * 300}"])


def test_a_name_that_is_also_a_folder_here_is_asked_about(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits/cat").mkdir(parents=True)
    (tmp_path / "pretrained").mkdir()  # no model folder, so no rival
    with pytest.raises(InputError, match=r"Write ./digits for yours, or named:digits"):
        config_from(["data.source=digits"])
    assert config_from(["data.source=./digits"]).data.source == str(tmp_path / "digits")
    assert (
        config_from(["data.source=named:digits"]).data.source == config_from(["demo"]).data.source == "digits"
    )
    assert config_from(["model.name=resnet18", "model.weights=pretrained"]).model.weights == "pretrained"
