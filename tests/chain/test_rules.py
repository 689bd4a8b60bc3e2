"""Users' own rules beside ours, after `include:` and with ours as a `module`."""

import json
import re
import zipfile

import pytest

from commands import ROOT, command, unmanaged

SETTINGS = {
    "name": "small",
    "data": {"limit": 64},
    "model": {"name": "convnet"},
    "pretrain": {"epochs": 1},
    "search": {"methods": []},
    "engine": {"device": "cpu"},
}
MODEL = "seed0/dense/pretrain/model.onnx"
SHIP = """
rule ship:
    input: {!r}
    output: "shipped.onnx"
    shell: "cp {{input:q}} {{output}} && echo run >> shipped.log"

onstart:
    print("their own handler")
"""
INCLUDE = f'configfile: "small.yaml"\ninclude: "{ROOT}/Snakefile"\n' + SHIP.format(MODEL)
MODULE = f"""
configfile: "small.yaml"

module pruning:
    snakefile: "{ROOT}/Snakefile"
    config: config

use rule * from pruning as pruning_*
""" + SHIP.format(f"results/small/{MODEL}")


def snakemake(home, *words, **changes):
    (home / "small.yaml").write_text(json.dumps(SETTINGS | changes))
    return command("snakemake", *words, "--cores", 1, cwd=home)


def planned(home, *targets, **changes):
    printed = snakemake(home, *targets, "--dry-run", **changes)
    return set(re.findall(r"^(?!total)(\w+) +\d+$", printed, re.M))


@pytest.mark.slow
def test_a_modules_file_is_made_for_a_rule_that_reruns_when_the_model_changes_and_only_then(tmp_path):
    (tmp_path / "Snakefile").write_text(MODULE)
    model, shipped = tmp_path / "results/small" / MODEL, tmp_path / "shipped.onnx"
    assert "their own handler" in snakemake(tmp_path, "ship")
    assert shipped.read_bytes() == model.read_bytes()
    assert not (tmp_path / "results/small/summary.json").exists()

    others = {"latency": {"threads": 2}, "seeds": [0, 1]}
    assert "pruning_prepare" in (jobs := planned(tmp_path, "ship", "pruning_all", **others))
    assert "ship" not in jobs
    shipped.unlink()
    assert "ship" in planned(tmp_path, "ship", "pruning_all", **others)
    assert {"pruning_pretrain", "ship"} <= planned(tmp_path, "ship", pretrain={"epochs": 2})


def test_after_include_a_finished_runs_files_are_inputs_and_targets(tmp_path):
    (tmp_path / "Snakefile").write_text(INCLUDE)
    (tmp_path / "small.yaml").write_text(json.dumps(SETTINGS))
    unmanaged("small.yaml", cwd=tmp_path, until="evaluate")
    assert planned(tmp_path, "ship", "seed0/dense/evaluate/metrics.json", "summary.json") == {
        "ship",
        "report",
    }
    assert planned(tmp_path, "ship", pretrain={"epochs": 2}) == {"pretrain", "result", "ship"}


@pytest.mark.slow
def test_a_rule_can_ship_the_recommended_file(tmp_path):
    (tmp_path / "Snakefile").write_text(INCLUDE.replace(MODEL, "best/model.onnx"))
    pruned = {"search": {"methods": ["uniform"], "recalibrate": 1}, "retrain": {"epochs": 0}}
    (tmp_path / "small.yaml").write_text(json.dumps(SETTINGS | pruned))
    unmanaged("small.yaml", cwd=tmp_path, until="evaluate")
    snakemake(tmp_path, "ship", **pruned)
    run = tmp_path / "results/small"
    assert (run / "shipped.onnx").read_bytes() == (
        run / "seed0/uniform-macs50/retrain/model.onnx"
    ).read_bytes()
    assert not planned(tmp_path, "ship", **pruned)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "place"), [(INCLUDE, "results/small"), (MODULE, ".")], ids=["include", "module"]
)
def test_a_rule_follows_the_model_through_real_runs(tmp_path, text, place):
    (tmp_path / "Snakefile").write_text(text)
    model, home = tmp_path / "results/small" / MODEL, tmp_path / place
    page = "report.html" if text == INCLUDE else "results/small/report.html"

    def runs(**changes):
        snakemake(tmp_path, "ship", page, **changes)
        assert (home / "shipped.onnx").read_bytes() == model.read_bytes()
        return len((home / "shipped.log").read_text().split())

    assert [runs(), runs(), runs(latency={"batch_size": 2}), runs(pretrain={"epochs": 2})] == [1, 1, 1, 2]
    assert len(list(tmp_path.glob("results/small/superseded/*/summary.json"))) == 2
    snakemake(tmp_path, page, "--report", tmp_path / "all.zip", pretrain={"epochs": 2})
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        held = {archive.read(name) for name in archive.namelist() if not name.endswith("/")}
    assert {(model.parents[3] / name).read_bytes() for name in ("report.html", "summary.csv")} <= held


def test_snakemakes_lint_finds_nothing(tmp_path):
    assert "good condition" in command("snakemake", "--snakefile", ROOT / "Snakefile", "--lint", cwd=tmp_path)
