"""What this release offers and writes, later ones must still offer and open. Never rewrite the samples."""

import inspect
import json
from pathlib import Path

import pytest
import torch

import hyperprune
from commands import ROOT
from hyperprune.config.reference import reference
from hyperprune.latency.table import Table
from hyperprune.store.structures import read_structure
from toys import convnet

SAMPLES = Path(__file__).with_name("version1")
IMAGES = torch.linspace(0, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.mark.parametrize(("folder", "build"), [("classifier", None), ("bare", convnet)])
def test_model_folders_open(folder, build):
    logits = hyperprune.load(SAMPLES / folder, build)(IMAGES)
    torch.testing.assert_close(logits, torch.tensor(EXPECTED[folder]), atol=1e-5, rtol=1e-4)


def test_structure_files_and_latency_tables_open():
    space = hyperprune.trace(convnet(), IMAGES)
    assert space.widths(read_structure(SAMPLES)) == {"0": 6, "3": 10}
    table = Table.load(SAMPLES / "latency.json")
    assert (table.runtime, len(table.layers)) == ("onnxruntime", len(space.layers))


def test_the_public_api():
    functions = set(hyperprune.__all__) - {"InputError"}
    assert {
        name: " ".join(inspect.signature(getattr(hyperprune, name)).parameters) for name in functions
    } == {
        "apply": "folder model weights",
        "load": "folder build",
        "prune": "model loader budget method steps loss batch_loss part example_input "
        "exclude align latency seed",
        "register_rule": "cls rule channelwise",
        "trace": "model example_input exclude",
    }


def test_the_manual_lists_todays_settings():
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8").endswith(reference()), "run `make docs`"
