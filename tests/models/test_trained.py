"""Trained weights through the chain: their normalisation, their classes, and the rate that they get."""

import json
import runpy
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import hyperprune
from commands import unmanaged
from hyperprune.models.heads import class_axes, with_rows
from hyperprune.models.trained import loaded_by, redraw
from hyperprune.objectives.teacher import Teacher
from hyperprune.plan.jobs import EVENTS
from hyperprune.runtimes.onnx_file import _by_export, to_onnx
from hyperprune.store.folder import save_model
from toys import convnet

NAMES = [str(number) for number in range(12)]
NET = """
import torch
from torch import nn

def build(num_classes):
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes))

def whole(num_classes):
    net = build(12)
    net.load_state_dict(torch.load("plain.pt"))
    return net

def backbone(num_classes):
    torch.manual_seed(0)
    net = whole(12)
    net[-1] = nn.Linear(16, num_classes)
    return net
"""
FEEDINGS = {
    "plain": lambda x: x,
    "bytes": lambda x: 255 * x,
    "bgr": lambda x: (2 * x - 1).flip(1),
    "odd": lambda x: 3 - 40 * x,
}
PLAIN = ["data.mean=0", "data.std=1"]
ONLY_DENSE = ["pretrain.epochs=0", "search.methods=[]", "latency.runtime=pytorch"]
DRAWS = torch.Generator().manual_seed(0)
LABELS = torch.arange(600) % 12
COLOURS = 0.1 + 0.5 * torch.rand(12, 3, 1, 1, generator=DRAWS)
IMAGES = (COLOURS[LABELS] + 0.05 * torch.randn(600, 3, 6, 6, generator=DRAWS)).clamp(0, 1)


def write_data(path, names, among=range(12)):
    chosen = torch.isin(LABELS, torch.tensor(among))
    pixels = (IMAGES[chosen] * 255).round().byte().permute(0, 2, 3, 1).numpy()
    labels = np.array(names)[LABELS[chosen]]
    np.savez(path, x_train=pixels[48:], y_train=labels[48:], x_test=pixels[:48], y_test=labels[:48])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Twelve colours, a network trained on them for each feeding, and one with its classes reordered."""
    home = tmp_path_factory.mktemp("trained")
    (home / "net.py").write_text(NET)
    write_data(home / "colours.npz", range(12))
    build = runpy.run_path(home / "net.py")["build"]
    for name, feed in FEEDINGS.items():
        torch.manual_seed(0)
        net = build(12)
        optimiser = torch.optim.Adam(net.parameters(), 0.03)
        for step in range(90):
            optimiser.zero_grad()
            F.cross_entropy(net(feed(IMAGES[step % 5 :: 5])), LABELS[step % 5 :: 5]).backward()
            optimiser.step()
        torch.save(net.state_dict(), home / f"{name}.pt")
    plain = torch.load(home / "plain.pt")
    orders = {"text": [*map(int, sorted(NAMES))], "rolled": [*range(3, 12), 0, 1, 2]}
    for name, order in orders.items():
        torch.save(plain | {key: plain[key][order] for key in ("7.weight", "7.bias")}, home / f"{name}.pt")
    return home


def run(home, name, *settings, until="pretrain", status=0):
    usual = ["data.source=colours.npz", "model.name=net.py:build", *ONLY_DENSE, f"name={name}"]
    return unmanaged(*usual, *settings, cwd=home, until=until, status=status)


def dense(home, name):
    build = runpy.run_path(home / "net.py")["build"]
    return hyperprune.load(home / "results" / name / "seed0/dense/pretrain", build=build)


def top1(model, names=NAMES, among=range(12)):
    pairs = zip(model(IMAGES).argmax(1), LABELS.tolist(), strict=True)
    return 100 * np.mean(
        [model.card.classes[guess] == names[label] for guess, label in pairs if label in among]
    )


@pytest.mark.parametrize(
    ("file", "feeding", "given"),
    [
        *((name, name, []) for name in ("plain", "bytes", "bgr")),
        ("text", "plain", PLAIN),
        ("rolled", "plain", []),
    ],
)
def test_the_setting_that_prepare_stops_with_gives_the_network_as_it_was_trained(home, file, feeding, given):
    advice = run(home, file, f"model.weights={file}.pt", *given, status=2).rpartition("\nSet ")[2]
    assert "Normalisation: " in run(home, file, f"model.weights={file}.pt", *given, *shlex.split(advice))
    net = runpy.run_path(home / "net.py")["build"](12).eval()
    net.load_state_dict(torch.load(home / f"{feeding}.pt"))
    expected = net(FEEDINGS[feeding](IMAGES))
    torch.testing.assert_close(dense(home, file)(IMAGES), expected, atol=1e-3, rtol=1e-3)


def test_a_head_near_chance_stops_the_run_until_it_is_replaced(home):
    printed = run(home, "odd", "model.weights=odd.pt", status=2)
    assert "near chance" in printed and "model.head=new" in printed
    run(home, "odd", "model.weights=plain.pt", "model.head=new", *PLAIN)
    model = dense(home, "odd")
    assert top1(model) > 80 and not model.net[7].weight.equal(torch.load(home / "plain.pt")["7.weight"])


@pytest.mark.slow
def test_a_backbone_is_refused_only_if_another_normalisation_gives_better_features(home):
    for name in ("plain", "bytes"):
        weights = torch.load(home / f"{name}.pt")
        torch.save(
            {key: x for key, x in weights.items() if not key.startswith("7.")}, home / f"{name}-body.pt"
        )
    run(home, "body", "model.weights=plain-body.pt")
    assert top1(dense(home, "body")) > 80
    assert "data.std=[0.00392157," in run(home, "body2", "model.weights=bytes-body.pt", status=2)


def test_weights_that_were_never_trained_are_taken(home):
    torch.save(weights := runpy.run_path(home / "net.py")["build"](12).state_dict(), home / "drawn.pt")
    run(home, "drawn", "model.weights=drawn.pt")
    assert dense(home, "drawn").net[7].weight.equal(weights["7.weight"])


def test_outputs_that_overflow_stop_prepare(home):
    weights = torch.load(home / "plain.pt")
    torch.save(weights | {key: weights[key] * 1e30 for key in ("0.weight", "3.weight")}, home / "huge.pt")
    assert "not finite" in run(home, "huge", "model.weights=huge.pt", *PLAIN, status=2)


def test_a_new_head_that_nothing_would_train_is_refused(home):
    new = ["model.weights=plain.pt", "model.head=new", *PLAIN, "federated.clients=2"]
    assert "pretrain.epochs: is 0" in run(home, "guessing", *new, status=2)


def test_pretraining_that_collapses_hands_on_the_given_weights(home):
    ruinous = ["pretrain.epochs=1", "pretrain.optimizer=sgd", "pretrain.lr=30", "engine.precision=fp32"]
    run(home, "ruined", "model.weights=plain.pt", *PLAIN, *ruinous)
    assert top1(dense(home, "ruined")) > 90


def test_a_new_head_is_not_handed_on_untrained_when_pretraining_gains_nothing(home):
    idle = ["model.head=new", "pretrain.epochs=1", "pretrain.lr=1e-9"]
    run(home, "idle", "model.weights=plain.pt", *PLAIN, *idle)
    given = torch.load(home / "plain.pt")["1.num_batches_tracked"]
    assert dense(home, "idle").net[1].num_batches_tracked > given


def resolved_rate(folder):
    events = map(json.loads, (folder / EVENTS).read_text().splitlines())
    return next(rate for event in events if (rate := event.get("values", {}).get("resolved.lr")))


@pytest.mark.parametrize("function", ["whole", "backbone"])
def test_a_function_that_loads_weights_is_trained_as_given_weights_are(home, function):
    both = [*PLAIN, "pretrain.epochs=1", "pretrain.optimizer=sgd", "pretrain.batch_size=128"]
    scratch = ["retrain.control=true", "retrain.mode=scratch", "retrain.epochs=1", "retrain.lr=1e-9"]
    run(home, function, f"model.name=net.py:{function}", *both, *scratch, until="retrain")
    seed = home / "results" / function / "seed0"
    assert resolved_rate(seed / "dense/pretrain") == 0.02
    given = torch.load(home / "plain.pt")
    for stage, kept in (("dense/pretrain", True), ("control/retrain", False)):
        weights = load_file(seed / stage / "model.safetensors")
        for key in ("0.weight", "3.weight"):
            assert (F.cosine_similarity(weights[key].flatten(), given[key].flatten(), 0) > 0.5) == kept


def test_a_function_that_loads_weights_gets_their_normalisation(home):
    assert "data.mean=[0,0,0] data.std=[1,1,1]" in run(home, "own", "model.name=net.py:whole", status=2)


def seeding():
    torch.manual_seed(0)
    return convnet()


def own_generator():
    net, generator = convnet(norm=False), torch.Generator().manual_seed(0)
    for parameter in net.parameters():
        nn.init.normal_(parameter, generator=generator)
    return net


def by_numpy():
    net, random = convnet(), np.random.default_rng(0)
    for parameter in net.parameters():
        if parameter.ndim > 1:
            parameter.data = torch.tensor(random.normal(size=parameter.shape)).float()
    return net


def constant():
    net = convnet()
    nn.init.dirac_(net[0].weight), nn.init.constant_(net[3].weight, 0.1), nn.init.eye_(net[-1].weight)
    return net


def filter_bank():
    net = convnet(norm=False)
    net[0].weight.data = torch.linspace(0, 50, 324).sin().view(12, 3, 3, 3)
    return net


@pytest.mark.parametrize("build", [seeding, own_generator, by_numpy, constant, filter_bank])
def test_weights_that_are_only_made_alike_each_time_do_not_count_as_trained(build):
    assert loaded_by(build) == {}


def test_redrawing_reaches_frozen_layers_and_bare_parameters():
    net = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2), "frozen": nn.Linear(8, 8)})
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    net["frozen"].requires_grad_(False)
    before = {key: value.clone() for key, value in net.state_dict().items()}
    for key, parameter in redraw(net, before).named_parameters():
        assert parameter.requires_grad and not (parameter == before[key]).any(), key


@pytest.fixture(scope="module")
def pruned(home):
    """A pruned folder whose classes are letters."""
    write_data(home / "letters.npz", [*"abcdefghijkl"])
    search = ["search.methods=magnitude", "search.budgets=macs=90%", "retrain.epochs=0"]
    given = ["data.source=letters.npz", "model.weights=plain.pt", *PLAIN]
    run(home, "letters", *given, *search, until="retrain")
    folder = home / "results/letters/seed0/magnitude-macs90/retrain"
    card = json.loads((folder / "model.json").read_text())
    # The same network, as if its data had listed the classes backwards
    weights = load_file(folder / "model.safetensors")
    backwards = home / "backwards"
    model = hyperprune.load(folder, build=runpy.run_path(home / "net.py")["build"])
    model.net[7].weight.data, model.net[7].bias.data = weights["7.weight"].flip(0), weights["7.bias"].flip(0)
    model.card = replace(model.card, classes=card["classes"][::-1])
    save_model(model, backwards)
    (backwards / "model.onnx").write_bytes(to_onnx(model, model.example()))
    return folder


@pytest.mark.parametrize("among", [range(12), range(2, 9)])
def test_a_folders_classes_are_matched_by_name(home, pruned, among):
    name, letters = f"named{len(among)}", [*"abcdefghijkl"]
    write_data(home / f"{name}.npz", letters, among)
    run(home, name, f"data.source={name}.npz", "model.weights=backwards")
    expected = hyperprune.load(pruned, build=runpy.run_path(home / "net.py")["build"])(IMAGES)[:, among]
    torch.testing.assert_close(dense(home, name)(IMAGES), expected)
    teacher = Teacher(home / "backwards", [letters[i] for i in among], torch.device("cpu"))
    torch.testing.assert_close(teacher(IMAGES), expected, atol=1e-3, rtol=1e-3)


def test_a_head_that_has_two_names_or_two_layers_is_reordered_whole():
    def build(classes):
        net = nn.Sequential(nn.Linear(5, classes), nn.ReLU(), nn.Linear(classes, classes))
        return nn.ModuleDict({"net": net, "head": net[2]})

    given, turned, inputs = build(3), build(3), torch.randn(4, 5)
    turned.load_state_dict(with_rows(given.state_dict(), class_axes(build, 3), [2, 0, 1]))
    torch.testing.assert_close(turned["net"](inputs), given["net"](inputs)[:, [2, 0, 1]])


def test_a_folders_head_for_other_classes_is_not_read_by_position(home, pruned):
    assert "model.head=keep" in run(home, "renamed", "model.weights=backwards")
    assert top1(dense(home, "renamed")) > 80


def test_a_model_folder_holds_no_path(home, pruned):
    for name in ("model.json", "model.onnx", "model.safetensors"):
        content = (pruned / name).read_bytes()
        assert str(home).encode() not in content and b"site-packages" not in content


@pytest.mark.slow
def test_the_second_onnx_exporter_writes_no_path_either(home, pruned):
    content = _by_export(dense(home, "letters"), IMAGES[:2])
    assert str(home).encode() not in content and b"site-packages" not in content
