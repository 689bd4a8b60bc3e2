"""Reading `sweep` from files and the command line."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from hyperprune.cli.run import config_from
from hyperprune.config.load import load_config
from hyperprune.errors import InputError

RATES = {"retrain.lr": [0.001, 0.003]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep_of(text, *words):
    Path("my.yaml").write_text(text)
    return config_from(["my.yaml", *words]).sweep


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sweep: {retrain.lr: [0.001, 3e-3]}", []),
        ("sweep:\n  retrain:\n    lr:\n      - 0.001\n      - 0.003", []),
        ("sweep.retrain.lr: [0.001, 0.003]", []),
        ("", ["sweep.retrain.lr=[0.001,0.003]"]),
        ("", ["sweep={retrain.lr: [0.001, 0.003]}", "retrain.lr=0.1"]),
        ("sweep: {retrain: {lr: [1, 2]}}", ["sweep.retrain.lr=[0.001,0.003]"]),
        ("sweep: {retrain.lr: [0.001, 0.003], search.steps: [1, 2]}", ["sweep.search.steps=null"]),
        ("sweep: {retrain.lr: [0.001, 0.003], search.steps: [1, 2]}", ["search.steps=5"]),
        ("sweep: {search.steps: [1, 2]}", ["sweep=null", "sweep.retrain.lr=[0.001,0.003]"]),
    ],
)
def test_spellings_and_layers(text, words):
    assert sweep_of(text, *words) == RATES


def test_values_have_their_keys_types_and_survive_the_frozen_copy(tmp_path):
    text = """sweep:
      retrain: {epochs: [0, 1e1], nesterov: [yes, no], clip: [null, 1], distill: {alpha: [0]}}
      data.augment: [[], [crop, flip]]
      search.exclude: ["${x}"]
    """
    found = sweep_of(text)
    assert json.dumps([*found.values()]) == json.dumps(
        [[0, 10], [True, False], [None, 1.0], [0.0], [[], ["crop", "flip"]], [["${x}"]]]
    )
    (tmp_path / "frozen.json").write_text(json.dumps(asdict(config := config_from(["my.yaml"]))))
    assert load_config(["frozen.json"]) == config


def test_paths_start_from_the_file_that_names_them(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/net.py").touch()
    (tmp_path / "sub/my.yaml").write_text("sweep: {model.name: [net.py:build, convnet]}")
    assert config_from(["sub/my.yaml"]).sweep == {"model.name": [f"{tmp_path}/sub/net.py:build", "convnet"]}


def test_only_the_combinations_need_to_make_sense():
    assert sweep_of("model: {weights: pretrained}\nsweep: {model.name: [resnet18, resnet34]}")


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("{retrain.rl: [1]}", "my.yaml: sweep.retrain.rl: unknown key. Did you mean 'retrain.lr'?"),
        ("{lr: [1]}", "sweep.lr: unknown key. A sweep takes"),
        ("{data.image_size: [8, 16]}", "sweep.data.image_size: cannot be swept. A sweep takes"),
        ("{seeds: [0, 1]}", "Set `seeds`"),
        ("{retrain.distill: [{alpha: 0}]}", "is a section. Sweep one of its keys, such as retrain.distill."),
        ("[retrain.lr]", "sweep: maps keys to lists"),
        ("{retrain.lr: 0.1}", "sweep.retrain.lr: '0.1' is not a list"),
        ("{retrain.lr: []}", "sweep.retrain.lr: is empty"),
        ("{retrain.lr: }", "my.yaml: sweep.retrain.lr: has no values"),
        ("{retrain.lr: [0.001, 1e-3]}", "my.yaml: sweep.retrain.lr: 0.001 is listed twice"),
        ("{retrain.lr: [1], retrain: {lr: [2]}}", "sweep.retrain.lr: is given twice"),
        ("{retrain.lr: [1, -1]}", "my.yaml: sweep.retrain.lr: -1.0 is out of range"),
        ("{retrain.epochs: [1, many]}", "sweep.retrain.epochs: 'many' is not a whole number"),
        ("{model.name: [convnet, nope]}", "sweep, with model.name=nope: model.name: 'nope' is not built in"),
    ],
)
def test_refusals(sweep, message):
    with pytest.raises(InputError) as caught:
        sweep_of(f"sweep: {sweep}")
    assert message in str(caught.value)


def test_a_large_sweep_is_refused_with_its_count_before_it_is_expanded():
    keys = ("retrain.epochs", "pretrain.epochs", "search.steps", "search.align", "retrain.accumulate")
    with pytest.raises(InputError, match=r"has 10000000000 combinations \(100 × 100 .* the limit is 100\."):
        config_from([f"sweep.{key}={list(range(1, 101))}" for key in keys])
