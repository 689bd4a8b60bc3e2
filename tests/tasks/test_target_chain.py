"""Multilabel and regression through the chain, with scikit-learn's scores of the shipped files."""

import csv
import json
import runpy

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, r2_score

import hyperprune
from commands import command, quick, rows_of, unmanaged
from hyperprune.cli.run import config_from
from hyperprune.errors import InputError

MODELS = """
import numpy as np
import torch
from torch import nn

def unit(a, b, stride=1):
    return nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())

def net(num_classes):
    body = [unit(1, 16), unit(16, 32, 2), unit(32, 32, 2), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(32 * 9, num_classes))

def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 24), nn.Linear(24, num_classes))

class Squeezed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net(1)

    def forward(self, x):
        return self.net(x).squeeze()

def data():
    arrays = np.load("numbers.npz")
    pairs = zip(arrays["x_train"], arrays["y_train"][:, 0])
    return {"train": list(pairs), "test": (arrays["x_test"], arrays["y_test"][:, 0])}
"""
TRAIN, TAGS = 500, ["across", "down", "spot"]
QUICK = ["pretrain.epochs=6", "retrain.epochs=3", "search.steps=10", "search.recalibrate=4"]
QUICK += ["model.name=mine.py:net"]


def _pictures():
    """Noisy ones with any of three marks, and others with one spot whose place and brightness are wanted."""
    random, (rows, columns) = np.random.default_rng(0), np.mgrid[:12, :12]
    y, x, brightness = random.uniform((2, 2, 0.4), (9, 9, 0.9), (700, 3)).T[..., None, None]
    spot = np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 4)
    tags = random.random((700, 3)) < (0.4, 0.25, 0.15)
    marks = np.stack(
        [(rows == y.round()) & (columns >= 0), (columns == x.round()) & (rows >= 0), spot[::-1]], 1
    )
    marked = (0.55 * marks * tags[..., None, None]).sum(1) + 0.45 * random.random(spot.shape)
    measured = brightness * spot + 0.1 * random.random(spot.shape)
    # A price, a depth, and a large number that hardly varies.
    numbers = np.concatenate([1e6 + 1e5 * x, 1e-4 * y, 50_000 + 3 * brightness], 1)[..., 0]
    return *((255 * each.clip(0, 1)).astype(np.uint8) for each in (marked, measured)), tags, numbers


MARKED, MEASURED, FLAGS, NUMBERS = _pictures()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "mine.py").write_text(MODELS)
    (home / "pictures").mkdir()
    lines = ["path,tags,split"]
    for index, (pixels, flags) in enumerate(zip(MARKED, FLAGS, strict=True)):
        Image.fromarray(pixels).save(home / "pictures" / f"{index}.png")
        tags = ";".join(np.array(TAGS)[flags])
        lines.append(f"pictures/{index}.png,{tags},{'train' if index < TRAIN else 'test'}")
    (home / "tags.csv").write_text("\n".join(lines))
    for name, x, y in (("numbers", MEASURED, NUMBERS), ("flags", MARKED, FLAGS)):
        np.savez(home / name, x_train=x[:TRAIN], y_train=y[:TRAIN], x_test=x[TRAIN:], y_test=y[TRAIN:])
    return home


def _inputs(pixels):
    return pixels[:, None].astype(np.float32) / 255


def _answers(file, pixels):
    return onnxruntime.InferenceSession(file).run(None, {"input": _inputs(pixels[TRAIN:])})[0].astype(float)


def _agreeing(run, metric):
    """The summary's rows, each of which has scikit-learn's score of its file."""
    score, pixels, labels = {
        "map": (average_precision_score, MARKED, FLAGS),
        "r2": (r2_score, MEASURED, NUMBERS),
    }[metric]
    rows = rows_of(run)
    for row in rows.values():
        answers = _answers(run / row["onnx"], pixels)
        found = 100 * score(labels[TRAIN:, : answers.shape[1]], answers)
        print(row["method"], row["precision"], row["score"], found)
        assert (row["metric"], row["examples"]) == (metric, len(answers))
        assert row["score"] == pytest.approx(found, abs=0.01)
        assert row["score_low"] <= row["score"] <= row["score_high"]
    return rows


@pytest.fixture(scope="module")
def tagged(home):
    settings = ["task=multilabel", "data.source=tags.csv", "search.budgets=[macs=50%]"]
    return home / "results/tags", unmanaged("name=tags", *QUICK, *settings, cwd=home)


@pytest.fixture(scope="module")
def measured(home):
    settings = ["task=regression", "data.source=numbers.npz", "search.budgets=[size=14kB]"]
    settings += ["search.levers=[width,int8]"]
    return home / "results/numbers", unmanaged("name=numbers", *QUICK, *settings, cwd=home)


def test_tags_are_learnt_and_scored_as_scikit_learn_does(tagged):
    run, printed = tagged
    assert min(row["score"] for row in _agreeing(run, "map").values()) > 70  # a constant answer has 27
    assert "Labels (3): across, down, spot." in printed and "separated by semicolons" in printed
    assert "top-1" not in (printed + (run / "report.html").read_text()).lower()


def test_numbers_of_any_size_are_learnt_also_in_int8(measured):
    run, _ = measured
    rows = _agreeing(run, "r2")
    assert [row["precision"] for row in rows.values()].count("int8") == 2
    for row in rows.values():
        each = r2_score(NUMBERS[TRAIN:], _answers(run / row["onnx"], MEASURED), multioutput="raw_values")
        assert each.min() > 0.8


def test_load_apply_predict_and_the_sheet_give_the_labels_own_units(measured, home):
    run, build = measured[0], runpy.run_path(home / "mine.py")["net"]
    row = rows_of(run)["dense"]
    folder, inputs = run / row["model"], torch.from_numpy(_inputs(MEASURED[TRAIN:]))
    wanted, model = _answers(run / row["onnx"], MEASURED), hyperprune.load(folder, build=build)
    with (run / "seed0/dense/evaluate/predictions.csv").open() as file:
        sheet = np.array([line[1:] for line in list(csv.reader(file))[1:]], float)
    with torch.no_grad():
        bare = hyperprune.apply(folder, build(3)).eval()(model.normalise(inputs))
        with torch.autocast("cpu", torch.bfloat16):
            rough = model(inputs)
        for found, slack in ((model(inputs), 0.03), (bare, 0.03), (sheet[:, 1::2], 0.03), (rough, 0.1)):
            assert (np.abs(np.asarray(found) - wanted) < slack * NUMBERS.std(0)).all()
    assert (sheet[:, ::2] == NUMBERS[TRAIN:]).all()
    Image.fromarray(MEASURED[TRAIN]).save(home / "one.png")
    cells = quick("predict", folder, "one.png", cwd=home).split()
    assert cells[1::2] == ["0", "1", "2"] and np.allclose(
        np.array(cells[2::2], float), wanted[0], rtol=1e-4, atol=0
    )


def test_predict_names_the_tags_over_a_half(tagged, home):
    logits = _answers(next((tagged[0] / "best").glob("*.onnx")), MARKED)[:20]
    files = [f"pictures/{TRAIN + index}.png" for index in range(20)]
    lines = quick("predict", tagged[0] / "best", *files, cwd=home).splitlines()
    assert [sorted(line.split("\t")[1::2]) for line in lines] == [[*np.array(TAGS)[x > 0]] for x in logits]


def _least_squares(home, pixels, labels):
    """The settings of a model that is fitted to plain pixels, and its answers on the test split."""
    net, inputs = runpy.run_path(home / "mine.py")["linear"](3), torch.from_numpy(_inputs(pixels))
    with torch.no_grad():
        net[1].weight.copy_(torch.linalg.svd(inputs.flatten(1), full_matrices=False).Vh[:24])
        features = torch.cat([net[:2](inputs), torch.ones(700, 1)], 1).double()
        solution = torch.linalg.lstsq(features[:TRAIN], torch.from_numpy(labels[:TRAIN]).double()).solution
        net[2].weight.copy_(solution[:-1].T)
        net[2].bias.copy_(solution[-1])
        torch.save(net.state_dict(), home / "linear.pt")
        given = ["model.name=mine.py:linear", "model.weights=linear.pt", "pretrain.epochs=0"]
        return [*QUICK, *given, "search.budgets=[macs=80%]"], net(inputs[TRAIN:]).double()


@pytest.mark.slow
def test_a_trained_model_is_fed_and_scored_as_it_is(home):
    given, answers = _least_squares(home, MEASURED, NUMBERS)
    given += ["name=given", "task=regression", "data.source=numbers.npz"]
    fixes = unmanaged(*given, cwd=home, until="prepare", status=2).split("\nSet ")[1].split()
    assert fixes == ["data.mean=[0]", "data.std=[1]"]
    unmanaged(*given, *fixes, cwd=home)
    dense, pruned = _agreeing(home / "results/given", "r2").values()
    assert dense["score"] == pytest.approx(100 * r2_score(NUMBERS[TRAIN:], answers), abs=0.05)
    assert pruned["score"] > dense["score"] - 5 > 70


def test_a_head_with_its_labels_in_another_order_is_noticed(home):
    given, _ = _least_squares(home, MARKED, FLAGS[:, [1, 2, 0]])
    given += ["name=order", "task=multilabel", "data.source=tags.csv", "data.mean=0", "data.std=1"]
    fix = unmanaged(*given, cwd=home, until="prepare", status=2).split("\nSet ")[1].strip()
    assert fix == "model.classes=[down,spot,across]"
    unmanaged(*given, fix, cwd=home, until="prepare")


@pytest.mark.slow
def test_a_model_folder_keeps_its_units_or_for_another_task_loses_its_head(measured, home):
    row = rows_of(measured[0])["dense"]
    given = [*QUICK, f"model.weights={measured[0] / row['model']}", "pretrain.epochs=0", "search.methods=[]"]
    unmanaged("name=again", *given, "task=regression", "data.source=numbers.npz", "data.limit=50", cwd=home)
    assert rows_of(home / "results/again")["dense"]["score"] == pytest.approx(row["score"], abs=1e-3)
    other = ["name=other", "task=multilabel", "data.source=flags.npz"]
    printed = unmanaged(*given, *other, cwd=home, until="prepare", status=2)
    assert "head is for regression" in printed and "pretrain.epochs: is 0" in printed
    teacher = f"retrain.distill.teacher={measured[0] / row['model']}"
    assert "is for regression" in unmanaged(*QUICK, *other, teacher, cwd=home, until="prepare", status=2)


@pytest.mark.slow
def test_a_model_folder_loses_its_head_to_targets_in_other_units(measured, home):
    x, y = MEASURED, NUMBERS / (1, 1, 1000)
    np.savez(home / "thousands", x_train=x[:TRAIN], y_train=y[:TRAIN], x_test=x[TRAIN:], y_test=y[TRAIN:])
    given = [*QUICK, f"model.weights={measured[0] / 'seed0/dense/pretrain'}", "search.methods=[]"]
    for name, mean in (("numbers", 50_002), ("thousands", 50.002)):
        words = [*given, f"name=units_{name}", f"data.source={name}.npz"]
        printed = unmanaged(*words, "task=regression", cwd=home, until="prepare")
        assert ("'2' in other units" in printed) == (name == "thousands")
        card = json.loads((home / f"results/units_{name}/prepare/model.json").read_text())
        assert card["units"]["mean"][2] == pytest.approx(mean, rel=1e-4)
    refusal = unmanaged(*words, "data.labelled=false", cwd=home, until="prepare", status=2)
    assert "set task=imitation" in refusal


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["federated.clients=2"], "a federated run"),
        (["slimmable.widths=[1.0,0.5]"], "slimmable"),
        (["retrain.mode=probe"], "probe"),
        (["data.source=digits"], "one class"),
        (["retrain.label_smoothing=0.1"], "does not apply"),
    ],
)
def test_what_needs_classes_is_refused_by_name(home, settings, message):
    with pytest.raises(InputError, match=message):
        config_from(["task=regression", f"data.source={home / 'numbers.npz'}", *settings])


@pytest.mark.slow
def test_a_function_and_a_squeezed_output_in_bf16(home):
    settings = ["task=regression", "data.source=mine.py:data", "model.name=mine.py:Squeezed"]
    unmanaged("name=one", *QUICK, *settings, "engine.precision=bf16", "search.budgets=[macs=50%]", cwd=home)
    assert min(row["score"] for row in _agreeing(home / "results/one", "r2").values()) > 90


@pytest.mark.slow
def test_mlflows_signature_names_the_values(measured, tmp_path):
    import mlflow.pyfunc

    from hyperprune.tracking.artifacts import save_model

    save_model(file := measured[0] / rows_of(measured[0])["int8"]["onnx"], tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    assert model.metadata.signature.outputs.input_names() == ["values"]
    assert (model.predict({"input": _inputs(MEASURED[TRAIN:])})["values"] == _answers(file, MEASURED)).all()


@pytest.mark.slow
def test_a_transformers_model_is_handed_back_in_the_labels_units(home):
    import transformers

    from huggingface import saved

    for part in (saved.resnet(), saved.processor()):
        part.save_pretrained(home / "theirs")
    settings = ["task=regression", "data.source=numbers.npz", "pretrain.epochs=2", "search.methods=[]"]
    unmanaged("name=hf", *settings, "model.name=hf:theirs", cwd=home)
    row = rows_of(home / "results/hf")["dense"]
    ours = hyperprune.load(folder := home / "results/hf" / row["model"])
    theirs = transformers.AutoModelForImageClassification.from_pretrained(folder / "huggingface")
    assert theirs.config.problem_type == "regression"
    with torch.no_grad():
        gap = theirs(ours.normalise(ours.example())).logits - ours(ours.example())
    assert (gap.abs().numpy() < 0.03 * NUMBERS.std(0)).all()


@pytest.mark.slow
def test_two_processes_count_each_example_once(home):
    settings = ["task=multilabel", "data.source=flags.npz", "search.budgets=[macs=50%]", "launch.processes=2"]
    command("hyperprune", "run", "name=two", *QUICK, *settings, "--cores", 2, cwd=home)
    run = home / "results/two"
    assert min(row["score"] for row in _agreeing(run, "map").values()) > 70
    assert json.loads((run / "best/model.json").read_text())["task"] == "multilabel"
