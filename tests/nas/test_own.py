"""The user's own supernet."""

import itertools
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import hyperprune
from commands import ROOT, command, quick, rows_of, unmanaged
from hyperprune.config.load import load_config
from hyperprune.errors import InputError
from hyperprune.models.choice import mixing, names_in
from hyperprune.models.model import Card
from hyperprune.nas.costs import Costs
from hyperprune.nas.latency import network_of
from hyperprune.store.folder import fresh_network
from hyperprune.store.genotypes import read_found
from nas.supernets import Net, plain

CONFIG = """
data: {source: digits, limit: 600}
model: {name: net.py:Net}
pretrain: {epochs: 3, lr: 0.05}
search:
  methods:
    - oneshot
    - hypernet
    - {name: darts, epochs: 2, start_epoch: 1}
    - {name: given, genotype: {blocks.0: skip, blocks.1: attention, twice: k3}}
  queries: 4
  steps: 10
  recalibrate: 2
  ranked_paths: 4
retrain: {epochs: 3, lr: 0.05}
"""


def card():
    options = {"space": {}, "choices": names_in(Net(4))}
    return Card("net.py:Net", options, [*"0123"], [1, 8, 8], [0.0], [1.0], {})


def files(folder):
    shutil.copy(Path(__file__).with_name("supernets.py"), folder / "net.py")
    (folder / "own.yaml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unmanaged("own.yaml", cwd=(folder := files(tmp_path_factory.mktemp("own"))))
    return folder


def test_every_path_has_its_tabled_cost_and_the_supernets_logits():
    costs, supernet, images = Costs(card(), Net), fresh_network(card(), Net).eval(), torch.randn(3, 1, 8, 8)
    space = costs.space
    assert space.slots == [3, 2, 3]
    for choice in itertools.product(*map(range, space.slots)):
        alone = network_of(card(), choice, Net).net
        alone.load_state_dict({key: supernet.state_dict()[key] for key in alone.state_dict()})
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            expected = alone(images)
        size = sum(parameter.numel() for parameter in alone.parameters())
        assert costs.of(choice) == {"macs": counter.get_total_flops() // 6, "params": size}
        for mix in (route := space.route(choice), torch.eye(len(space.operations))[list(route)]):
            with mixing(mix):
                torch.testing.assert_close(supernet(images), expected)


def test_each_method_ships_a_path_that_opens_with_the_supernets_function(folder):
    run, images = folder / "results/own", torch.rand(5, 1, 8, 8)
    rows = rows_of(run)
    assert rows.keys() == {"oneshot", "hypernet", "darts", "given"}
    for method, row in rows.items():
        found = json.loads((run / row["model"]).with_name("search").joinpath("structure.json").read_text())
        model, chosen = hyperprune.load(run / row["model"], build=Net), found["genotype"]["choices"]
        assert type(model.net) is Net and row["top1"] > 40
        assert {path: [*model.net.get_submodule(path)] for path in chosen} == {
            k: [v] for k, v in chosen.items()
        }
        assert (row["macs"], row["params"]) == (found["macs"], found["params"])
        assert method == "given" or row["macs"] <= found["costliest"]["macs"] / 2
        (logits,) = onnxruntime.InferenceSession(run / row["onnx"]).run(None, {"input": images.numpy()})
        np.testing.assert_allclose(logits, model(images).detach(), atol=1e-3)
        applied = hyperprune.apply(run / row["model"], Net(10)).eval()
        torch.testing.assert_close(applied(model.normalise(images)), model(images))
    assert chosen == {"blocks.0": "skip", "blocks.1": "attention", "twice": "k3"}
    assert "between two halves of the validation split" in (run / "report.html").read_text()
    with pytest.raises(InputError, match=r"no Choice at 'blocks\.0'"):
        hyperprune.load(run / row["model"], build=plain)


def test_the_manuals_supernet_runs_from_search_to_onnx(tmp_path):
    page = (ROOT / "docs/supernets.md").read_text(encoding="utf-8")
    code, opening = re.findall(r"```python\n(.*?)```", page, re.S)
    (tmp_path / "supernet.py").write_text(code)
    short = ["data.limit=300", "pretrain.epochs=2", "retrain.epochs=3", "search={queries: 3, recalibrate: 2}"]
    unmanaged(
        *short,
        *re.search("^hyperprune run (.*)", page, re.M)[1].split(),
        "search.ranked_paths=0",
        cwd=tmp_path,
    )
    names, images = {}, torch.rand(3, 1, 8, 8)
    with chdir(tmp_path):
        exec(f"{code}\n{opening}", names)
    session = onnxruntime.InferenceSession(tmp_path / "results/run/best/model.onnx")
    (logits,) = session.run(None, {"input": images.numpy()})
    np.testing.assert_allclose(logits, names["model"](images).detach(), atol=1e-3)


def test_an_option_named_none_has_a_price_and_a_new_option_is_not_dropped(tmp_path):
    brief = [
        "own.yaml",
        "data.limit=64",
        "pretrain.epochs=1",
        "search.methods=oneshot",
        "search.budgets=macs=90%",
    ]
    unmanaged(*brief, "model.name=net.py:named_none", cwd=files(tmp_path), until="search")
    found = json.loads(next(tmp_path.glob("results/own/*/*/search/structure.json")).read_text())
    assert found["costliest"]["macs"] - found["macs"] == 4 * 4 * 9 * 64
    supernet = "results/own/seed0/supernet/pretrain"
    again = ["name=again", "model.name=net.py:grown", f"model.weights={supernet}"]
    assert "has the option 'new'" in unmanaged(*brief, *again, cwd=tmp_path, until="prepare", status=2)
    assert "is a supernet" in quick("predict", supernet, "any.png", cwd=tmp_path, status=2)


def test_a_latency_budget_has_an_estimate(tmp_path):
    unmanaged("own.yaml", "search.budgets=latency=90%", cwd=files(tmp_path), until="prepare")
    assert (tmp_path / "results/own/prepare/pace.json").exists()


def test_the_last_kept_epoch_of_darts_has_its_result(tmp_path):
    method = "search.methods=[{name: darts, epochs: 2, start_epoch: 1}]"
    settings = ["data.limit=128", "pretrain={save_every: 1, keep: last}", method]
    unmanaged("own.yaml", *settings, cwd=files(tmp_path), until="search")
    search = tmp_path / "results/own/seed0/darts-macs50/search"
    kept = search / "checkpoints/epoch2"
    assert read_found(kept) == read_found(search)
    assert (kept / "scores.safetensors").read_bytes() == (search / "scores.safetensors").read_bytes()


def test_the_path_is_pruned_by_a_second_run(folder):
    weights = "model.weights=results/own/seed0/given/retrain"
    pruning = ["pretrain.epochs=0", "search.methods=magnitude", "search.budgets=macs=70%", "retrain.epochs=0"]
    unmanaged("own.yaml", "name=cut", weights, *pruning, cwd=folder)
    rows, given = rows_of(folder / "results/cut"), rows_of(folder / "results/own")["given"]
    assert rows["dense"]["top1"] == given["top1"] and rows["magnitude"]["macs"] <= 0.7 * given["macs"]
    cut = hyperprune.load(folder / "results/cut" / rows["magnitude"]["model"], build=Net)
    assert sum(parameter.numel() for parameter in cut.parameters()) == rows["magnitude"]["params"]


@pytest.mark.slow
def test_the_other_methods_on_two_processes_under_a_latency_budget(tmp_path):
    methods = "[logits, random, {name: oneshot, paths: fair}, {name: darts, epochs: 1, unrolled: exact}]"
    more = [f"search.methods={methods}", "search.budgets=latency=80%", "launch.processes=2"]
    command("hyperprune", "run", "own.yaml", *more, cwd=files(tmp_path))
    found = [json.loads(path.read_text()) for path in tmp_path.glob("results/own/*/*/search/structure.json")]
    assert len(found) == 4 and all(each["latency"] <= 0.8 * each["slowest"]["latency"] for each in found)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.name=net.py:plain", "has no hyperprune.Choice"),
        ("model.name=net.py:unequal", "the Choice 1: same returns 2×4×8×8, but wide returns 2×8×8×8"),
        ("model.name=net.py:failing", "the option wrong fails"),
        ("model.name=net.py:nested", "the Choice 1.conv lies inside an option of 1"),
        ("model.name=net.py:half", "Rename that option"),
        ("model.name=net.py:plain search.methods=magnitude", "set model.supernet=false"),
        ("model.name=net.py:listed", "needs a dict"),
        ("model.name=net.py:uncalled", "the Choice spare is never called"),
        ("model.supernet=false search.methods=magnitude", "Set model.supernet=true"),
        ("search.methods=given search.genotype={twice:\xa0k3}", "lacks blocks.0. Give it one of: writing"),
        ("search.supernet_width=8", "does not apply to your own supernet"),
    ],
)
def test_what_cannot_be_searched_is_named_before_training(tmp_path, settings, message):
    given = [each.replace("\xa0", " ") for each in settings.split(" ")]
    assert message in unmanaged("own.yaml", *given, cwd=files(tmp_path), until="prepare", status=2)


@pytest.mark.parametrize(
    ("text", "searched"),
    [
        ("from hyperprune import Choice as Pick", True),
        ("import hyperprune as hp\nhp.Choice", True),
        ("from parts.blocks import stage", True),
        ("import hyperprune\nimport click  # no Choice", False),
        ("from click import Choice\nimport net", False),
    ],
)
def test_a_supernet_is_known_by_its_code(tmp_path, text, searched):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/blocks.py").write_text("from .layers import Choice")
    (tmp_path / "parts/layers.py").write_text("from hyperprune import Choice")
    (tmp_path / "net.py").write_text(text, encoding="utf-8-sig")
    assert load_config([], [{"model": {"name": f"{tmp_path}/net.py:build"}}]).model.supernet is searched
