"""What this release offers and writes, later ones must still offer and open. Never rewrite the samples."""

import inspect
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import hyperprune
from commands import ROOT
from data.samples import as_inputs, whole
from hyperprune.config.reference import reference
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.data import Data
from hyperprune.data.info import NAMES
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.files import read_json
from hyperprune.models.widths import Widths
from hyperprune.nas.latency import Timer
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.training import Train
from hyperprune.plan.jobs import Plan
from hyperprune.plan.pace import Pace
from hyperprune.report.choice import choose
from hyperprune.report.page import render
from hyperprune.report.plots import draw_plots
from hyperprune.report.recommendation import Recommendation
from hyperprune.report.results import read_results
from hyperprune.report.summary import write_summary
from hyperprune.runtimes.quantisation import Quantised
from hyperprune.runtimes.table import Table
from hyperprune.store.genotypes import read_found
from hyperprune.store.members import read_members
from hyperprune.store.norms import read_norms
from hyperprune.store.structures import read_structure, read_structures
from hyperprune.workflow.estimate import Estimate
from nas.supernets import Net
from toys import Blobs, convnet

SAMPLES = Path(__file__).with_name("version1")
IMAGES = torch.linspace(0, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.mark.parametrize(("folder", "build"), [("classifier", None), ("bare", convnet)])
def test_model_folders_open(folder, build):
    logits = hyperprune.load(SAMPLES / folder, build)(IMAGES)
    torch.testing.assert_close(logits, torch.tensor(EXPECTED[folder]), atol=1e-5, rtol=1e-4)


def test_a_model_folder_of_format_2_opens():
    """It is the classifier of format 1, for BGR input."""
    logits = hyperprune.load(SAMPLES.with_name("version2") / "bgr")(IMAGES.flip(1))
    torch.testing.assert_close(logits, torch.tensor(EXPECTED["classifier"]), atol=1e-5, rtol=1e-4)


def test_the_folder_of_an_imitation_opens():
    """It is the classifier of format 1, with its outputs listed."""
    model = hyperprune.load(SAMPLES.with_name("version2") / "imitation")
    torch.testing.assert_close(model(IMAGES), torch.tensor(EXPECTED["classifier"]), atol=1e-5, rtol=1e-4)
    assert list(model.card.outputs) == ["output"]


def test_the_folder_of_a_regression_opens():
    """It is the classifier of format 1, with units."""
    model = hyperprune.load(SAMPLES.with_name("version4") / "regression")
    torch.testing.assert_close(model(IMAGES), 1000 + 50 * torch.tensor(EXPECTED["classifier"]))
    assert model.card.task == "regression"


def test_a_saved_transformers_model_opens_without_build():
    """A ViT with a smaller hidden size, from `result.save`."""
    folder = SAMPLES.with_name("version2") / "transformers"
    model, expected = hyperprune.load(folder), json.loads((folder / "expected.json").read_text())
    torch.testing.assert_close(model(IMAGES).logits, torch.tensor(expected), atol=1e-5, rtol=1e-4)
    assert model.config.id2label == {0: "dog", 1: "cat"}


def test_the_files_of_a_goal_open():
    """A ResNet-20 with fewer channels and blocks, that shrinks its pictures."""
    folder = SAMPLES.with_name("version2") / "levers"
    model, expected = hyperprune.load(folder), json.loads((folder / "expected.json").read_text())
    torch.testing.assert_close(model(IMAGES), torch.tensor(expected), atol=1e-5, rtol=1e-4)
    (chosen,) = read_structures(folder)
    assert (chosen.size, chosen.int8, list(chosen.structure.kept.values()).count(())) == ((6, 6), True, 5)
    table = Table.load(folder / "latency.json")
    assert table.int8.align == 16 and table.int8.layers.keys() == table.layers.keys()
    assert Quantised.load(folder / "quantisation.json").how.reduce_range


def test_a_model_folder_of_format_3_opens():
    """A ViT of transformers with fewer channels, that shrinks its pictures."""
    folder = SAMPLES.with_name("version3") / "transformers"
    model, expected = hyperprune.load(folder), json.loads((folder / "expected.json").read_text())
    inputs = torch.linspace(0, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32)
    torch.testing.assert_close(model(inputs), torch.tensor(expected), atol=1e-5, rtol=1e-4)
    assert list(model.net.config.id2label.values()) == model.card.classes == ["red", "blue", "green"]


def test_the_folder_of_a_segmenter_opens():
    """A `unet` with one logit for two classes and few channels left, that shrinks its pictures."""
    folder = SAMPLES.with_name("version5") / "unet"
    logits = hyperprune.load(folder)(torch.linspace(0, 1, 3 * 48 * 64).sin().view(1, 3, 48, 64))
    expected = json.loads((folder / "expected.json").read_text())
    torch.testing.assert_close(logits[..., ::16, ::16], torch.tensor(expected), atol=1e-5, rtol=1e-4)


def test_a_model_folder_and_prepared_data_of_arrays_open():
    """A Conv1d network that takes 16-bit signals of 2×12 as they are, and normalises them."""
    folder = SAMPLES.with_name("version4") / "signals"
    expected = json.loads((folder / "expected.json").read_text())
    inputs, _ = whole(Data(folder / "data"), "test")
    assert inputs.tolist() == expected["inputs"]

    def build(num_classes):
        return torch.nn.Sequential(
            torch.nn.Conv1d(2, 4, 3), torch.nn.Flatten(), torch.nn.Linear(40, num_classes)
        )

    logits = hyperprune.load(folder, build)(inputs)
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-5, rtol=1e-4)


def test_a_path_of_the_users_supernet_opens_with_its_searchs_files():
    folder = SAMPLES.with_name("version2") / "supernet"
    model, expected = hyperprune.load(folder, Net), json.loads((folder / "expected.json").read_text())
    torch.testing.assert_close(model(IMAGES[:, :1]), torch.tensor(expected), atol=1e-5, rtol=1e-4)
    assert read_found(folder) == model.card.options["genotype"]
    groups, scores = read_json(folder / "scores.json", 1)["groups"], load_file(folder / "scores.safetensors")
    assert [len(scores[group["name"]]) for group in groups] == [3, 2, 3]
    price = Timer(model.card, Net, LatencyConfig()).load(folder / "latency.json")
    assert 0 < price.of(price.extreme(min)) < price.of(price.extreme(max)) < 1


@pytest.mark.parametrize("family", ["operations", "slimmable", "video"])
def test_each_familys_model_folder_opens(family):
    model, expected = hyperprune.load(SAMPLES / family), json.loads((SAMPLES / "families.json").read_text())
    inputs = torch.linspace(0, 1, math.prod(model.card.input_shape)).view(1, *model.card.input_shape)
    torch.testing.assert_close(model(inputs), torch.tensor(expected[family]), atol=1e-5, rtol=1e-4)
    if family == "slimmable":
        widths = Widths(model, [0.5])
        widths.load_norms(read_norms(SAMPLES / family))
        found = widths.eval().logits(1, inputs)
        torch.testing.assert_close(found, torch.tensor(expected["width0.5"]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "section"), [("federated", "clients"), ("operations", "architectures"), ("video", "confusion")]
)
def test_a_run_folder_gives_its_summary_and_report_again(tmp_path, family, section):
    """The samples are whole but for their weights and data."""
    shutil.unpack_archive(SAMPLES / "runs.zip", tmp_path)
    run = tmp_path / family
    plan, before = Plan.load(run), json.loads((run / "summary.json").read_text())["rows"]
    results = read_results(run, plan)
    write_summary(run, results, None, {}, "")
    after = json.loads((run / "summary.json").read_text())["rows"]
    assert [{key: new[key] for key in old} for old, new in zip(before, after, strict=True)] == before
    assert f'id="{section}"' in render(plan.config, results, None, draw_plots(results, None, run / "plots"))
    if family == "federated":
        assert [member.client for member in read_members(run / "seed0/dense/pretrain")] == [None, 0, 1, 2]


def test_a_run_folder_with_a_goal_gives_its_recommendation_report_and_estimate_again(tmp_path):
    """The demo's, whole but for its weights, data and plots."""
    shutil.unpack_archive(SAMPLES.with_name("version2") / "run.zip", tmp_path)
    run = tmp_path / "goal"
    plan, before = Plan.load(run), json.loads((run / "summary.json").read_text())
    results = read_results(run, plan)
    write_summary(run, results, choice := choose(results, 1), {}, "")
    after = json.loads((run / "summary.json").read_text())
    assert after["best"] == before["best"]
    for old, new in zip(before["rows"], after["rows"], strict=True):
        assert {key: new[key] for key in old} == old | {"run_id": None}
    assert "Depth     keeps 4 of 7 residual blocks, for 1.34x" in Recommendation.of_run(run).as_text()
    page = render(plan.config, results, choice, draw_plots(results, choice, run / "plots"))
    assert "Where the time goes" in page and "Classes that lost most" in page
    estimate = Estimate(plan, Pace.load(run / "prepare"), 1)
    assert 100 < sum(estimate.of(job).seconds for job in plan.jobs.values()) < 300
    assert len(read_json(run / "prepare/data" / NAMES, 1)["names"]) == 359


@pytest.mark.parametrize(("folder", "version"), [("stored", 1), ("in_place", 2)])
def test_prepared_pictures_open(tmp_path, folder, version):
    """A copy, and the names of files that have moved since. The model sees the pictures as they are."""
    shutil.unpack_archive(SAMPLES.with_name("version2") / "pictures.zip", tmp_path)
    assert read_json(tmp_path / folder / "data.json", 2)["format"] == version
    data = Data(tmp_path / folder, settings={"source": str(tmp_path / "pets")})
    pixels = np.stack([Image.open(path) for path in sorted(tmp_path.glob("pets/test/*/*"))])
    inputs, labels = whole(data, "test")
    assert torch.equal(inputs, as_inputs(pixels)) and labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert next(data.feed(4, 0)).inputs.shape == (4, 3, 6, 6)


def test_prepared_masks_and_boxes_open(tmp_path):
    shutil.unpack_archive(SAMPLES.with_name("version4") / "masks_and_boxes.zip", tmp_path)
    assert read_json(tmp_path / "detection/data/data.json", 4)["format"] == 4
    masks, boxes = (Data(tmp_path / task / "data") for task in ("segmentation", "detection"))
    expected = np.stack([Image.open(path) for path in sorted(tmp_path.glob("masked/test/masks/*"))])
    assert np.array_equal(whole(masks, "test")[1], expected)
    assert whole(boxes, "test")[1].tolist() == [
        [[0, 1, 4, 3, 0, 0], [5, 0, 7, 4, 1, 0]],
        [[2, 1, 6, 3, 1, 0], [0, 0, 0, 0, -1, 0]],
    ]
    assert all(next(data.feed(2, 0)).inputs.shape == (2, 3, 4, 8) for data in (masks, boxes))


def test_a_resume_state_is_taken_up(tmp_path):
    shutil.copy(SAMPLES / "state-0000000004.pt", tmp_path)
    model, engine = convnet(), Engine(0, config=EngineConfig(precision="fp32"), resume=tmp_path)
    engine.fit(Train(model, Classification(), TrainConfig(2, 22).resolved(88), 8), Blobs(), StepRange(8, 4))
    expected = json.loads((SAMPLES / "families.json").read_text())["resumed"]
    torch.testing.assert_close(model.eval()(IMAGES), torch.tensor(expected), atol=1e-3, rtol=1e-3)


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
        "Choice": "options",
        "apply": "folder model weights",
        "load": "folder build",
        "prune": "model loader budget method steps loss batch_loss part example_input "
        "exclude align "
        "latency seed epochs lr optimizer augment val_loader levers fit_config",
        "register_rule": "cls rule channelwise",
        "trace": "model example_input exclude depth width",
    }


def test_the_manual_lists_todays_settings():
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8").endswith(reference()), "run `make docs`"
