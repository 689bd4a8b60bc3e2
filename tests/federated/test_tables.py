"""Devices with goals and latency tables of their own."""

import json
import re

import pytest
import torch

import hyperprune
from commands import quick, unmanaged
from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.plan.families import make_plan
from hyperprune.search.repair import Ranking, Target, choose, counts_of
from hyperprune.structure import Structure
from toys import convnet

CONFIG = """
extends: demo_federated
data: {limit: 120, image_size: 8}
model: {name: tinynet}
federated:
  clients: 3
  device_budgets: {device1: latency=30ms, device2: params=40%}
  device_tables: {"device[01]": slow.json, device0: flat.json}
  personalise: {prior: false, epochs: 0}
pretrain: {epochs: 1}
search:
  methods: [hypernet, {name: magnitude, label: shared, per_device: false}]
  budgets: [speedup=2x]
  steps: 4
  recalibrate: 1
retrain: {epochs: 0}
"""


def layers_of(width):
    """Each layer's inputs and outputs, from the kept channels."""
    return list(zip([1, *width], [*width, 10], strict=True))


def flat_ms(widths):
    return sum(outputs for _, outputs in layers_of(widths)) / 100


def slow_ms(widths):
    return sum(inputs * outputs for inputs, outputs in layers_of(widths)) / 250


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two made-up devices, whose times are linear in each width and so known exactly."""
    folder, dense = tmp_path_factory.mktemp("tables"), [32, 64, 128, 128]
    (folder / "own.yaml").write_text(CONFIG)
    quick("profile", "tinynet", "--input", "1x8x8", "--classes", 10, "--output", "here.json", cwd=folder)
    for name, total, each in (
        ("flat", flat_ms, lambda i, o: o / 100),
        ("slow", slow_ms, lambda i, o: i * o / 250),
    ):
        table = json.loads((folder / "here.json").read_text())
        table |= {"machine": name, "dense_ms": total(dense), "threads": 4}
        table["weights"] = dict.fromkeys(table["weights"], 0) | {"layers": 1}
        for grid in table["layers"].values():
            grid["ms"] = [[each(i, o) for o in grid["outputs"]] for i in grid["inputs"]]
        (folder / f"{name}.json").write_text(json.dumps(table))
    return folder


def test_each_device_meets_its_own_kind_of_budget_by_its_own_table(folder):
    unmanaged("own.yaml", cwd=folder, until="evaluate")
    run = folder / "results/own"

    def rows_of(variant):
        return json.loads((run / "seed0" / variant / "evaluate/metrics.json").read_text())["rows"]

    rows = rows_of("dense")
    assert not (run / "prepare/latency.json").exists()  # this machine has no say
    assert [row.get("predicted_speedup") for row in rows] == [None, pytest.approx(1), pytest.approx(1), None]
    for method, least in (("hypernet", 0.85), ("shared", 0)):
        _, first, second, third = own = rows_of(f"{method}-speedup2x")
        flat, slow = (
            [
                m.out_channels
                for m in hyperprune.load(run / row["model"]).modules()
                if hasattr(m, "out_channels")
            ]
            for row in (first, second)
        )
        assert [row["member_budget"] for row in own[1:]] == ["speedup=2x", "latency=30ms", "params=40%"]
        assert (first["predicted_on"], second["predicted_on"]) == ("flat", "slow")
        assert (first["predicted_ms"], second["predicted_ms"]) == pytest.approx(
            (flat_ms(flat), slow_ms(slow))
        )
        shares = 2 / first["predicted_speedup"], slow_ms(slow) / 30, third["params"] / rows[0]["params"] / 0.4
        assert least < min(shares) and 0.85 < max(shares) <= 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.budgets=speedup=500x", r"speedup=500x is out of reach.\nThe fastest tinynet on device0"),
        pytest.param(
            "federated.device_tables.device9=flat.json", "device9: names no", marks=pytest.mark.slow
        ),
        pytest.param(
            "federated.device_tables.device2=own.yaml", "device2: .*own.yaml", marks=pytest.mark.slow
        ),
        pytest.param("model.name=convnet", "slow.json has no times for", marks=pytest.mark.slow),
    ],
)
def test_tables_are_checked_before_any_training(folder, override, message):
    assert re.search(message, unmanaged("own.yaml", "name=bad", override, cwd=folder, status=2))
    assert not (folder / "results/bad/seed0").exists()


def test_a_table_counts_by_its_contents_and_its_place_in_the_list(folder, monkeypatch):
    def keys(tables):
        override = read_override(f"federated.device_tables={tables}")
        jobs = make_plan(
            load_config(["demo_federated"], [override, {"search": {"budgets": "speedup=2x"}}])
        ).jobs
        return jobs["seed0/dense/pretrain"].key, jobs["seed0/hypernet-speedup2x/search"].key

    monkeypatch.chdir(folder)
    (folder / "copy.json").write_bytes((folder / "flat.json").read_bytes())
    given = keys("{'*': slow.json, device0: flat.json}")
    assert given == keys("{'*': slow.json, device0: copy.json}")
    for other in ("{'*': slow.json, device0: here.json}", "{device0: flat.json, '*': slow.json}"):
        assert [a == b for a, b in zip(given, keys(other), strict=True)] == [True, False]


def test_a_device_spends_nothing_on_channels_that_the_shared_network_lacks():
    groups = hyperprune.trace(convnet(), torch.rand(2, 3, 8, 8)).groups
    shared = Structure({groups[0].name: range(4), groups[1].name: range(20)})
    ranking, target = Ranking([torch.ones(12), -torch.ones(20)]), Target(lambda n: n.sum(-1), 16, 32, 1)
    assert counts_of(groups, choose(groups, ranking, target, shared)) == [4, 12]
