"""From `model.name` and `model.weights` to a network that gives a logit for each class and pixel."""

import runpy
from contextlib import nullcontext

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

import hyperprune
from commands import unmanaged
from hyperprune import InputError
from hyperprune.config.training import TrainConfig
from hyperprune.data import Data
from hyperprune.data.info import Client
from hyperprune.engine.optimisers import for_weights
from hyperprune.models.model import Model
from hyperprune.models.offsets import add_to_logits
from hyperprune.models.rates import favour_new
from hyperprune.objectives import priors
from hyperprune.objectives.segmentation import Segmentation
from hyperprune.objectives.teacher import Teacher
from hyperprune.protocols import Batch
from hyperprune.pruning.tryout import Tryout
from hyperprune.store.folder import save_model
from hyperprune.structure.resolution import resizing, smaller_sizes
from segmentation.segmenters import CLASSES, OWN, fitted, masked, trained

TINY, slow = "timm:test_resnet", pytest.mark.slow
FPN = """
import segmentation_models_pytorch as smp

def build():
    return smp.FPN("tu-test_resnet", encoder_weights=None, in_channels=1, decoder_pyramid_channels=32)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return masked(tmp_path_factory.mktemp("masks"))


@pytest.fixture
def own(tmp_path):
    (tmp_path / "net.py").write_text(OWN)
    return runpy.run_path(str(tmp_path / "net.py"))


def stirred(net):
    for tensor in net.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.add_(torch.rand_like(tensor) / 10)
    return net.eval()


def saved(net, folder):
    torch.save(net.state_dict(), folder / "weights.pt")
    return str(folder / "weights.pt")


@pytest.mark.parametrize("outputs", [3, pytest.param(1, marks=slow)])
def test_unet_is_that_of_smp_and_takes_its_checkpoint(tmp_path, outputs):
    import segmentation_models_pytorch as smp

    theirs = stirred(smp.Unet("tu-test_resnet", encoder_weights=None, classes=outputs))
    data = masked(tmp_path / "set", CLASSES[: max(outputs, 2)])
    model, _ = fitted(data, tmp_path, backbone=TINY, weights=saved(theirs, tmp_path), head="keep")
    x = torch.randn(2, 3, 37, 51)
    if outputs == 1:
        torch.testing.assert_close(model.net(x).softmax(1)[:, 1:], theirs(x).sigmoid())
    else:
        torch.testing.assert_close(model.net(x), theirs(x))


@pytest.mark.parametrize(
    "name",
    [
        "test_convnext",
        *(
            pytest.param(name, marks=slow)
            for name in ("test_efficientnet", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224")
        ),
    ],
)
def test_a_classifiers_checkpoint_gives_the_backbone(source, tmp_path, name):
    classifier, side = stirred(timm.create_model(name, num_classes=7)), 224 if "swin" in name else 64
    data = {"image_size": side, "mean": [0.5], "std": [0.5]}
    model, weights = fitted(
        source, tmp_path, data, backbone=f"timm:{name}", weights=saved(classifier, tmp_path)
    )
    x = torch.randn(1, 3, side, side)
    theirs = classifier.forward_intermediates(x, intermediates_only=True)
    torch.testing.assert_close(model.net.encoder(x)[-2], theirs[-2])
    assert all(key.startswith("encoder.") for key in weights)
    favour_new(model, weights, 10)
    core = for_weights(model, TrainConfig(1, 4, "adamw", lr=1).resolved(4), 1).core
    rates = {parameter: group["lr"] for group in core.param_groups for parameter in group["params"]}
    assert all(rates[each] == (1 if key in weights else 10) for key, each in model.net.named_parameters())


@pytest.mark.parametrize("channels", [1, 4])
def test_a_colour_backbone_serves_other_channels(tmp_path, channels):
    classifier = stirred(timm.create_model("test_resnet"))
    data = {"alpha": "channel"} if channels == 4 else {"mean": [0.5], "std": [0.5]}
    folder = masked(tmp_path / "set", channels=channels)
    model, _ = fitted(folder, tmp_path, data, backbone=TINY, weights=saved(classifier, tmp_path))
    assert model(torch.rand(1, channels, 36, 44)).shape == (1, 3, 36, 44)
    stem, share = model.net.encoder.model.conv1[0].weight, 3 / max(channels, 3)
    torch.testing.assert_close(stem[:, :3], share * classifier.conv1[0].weight)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"backbone": "timm:test_vit"}, "model.backbone: timm:test_vit has no pyramid"),
        ({"backbone": "timm:resnet81"}, "model.backbone: timm has no model 'resnet81'"),
        ({"name": "torchvision:squeezenet1_1"}, r"returns \[2, 3\] for 2 pictures, so it is no segmenter"),
        ({"name": "net.py:pooled"}, "is no segmenter"),
        ({"name": "net.py:binary"}, "returns 1 maps for 3 classes"),
    ],
)
def test_what_is_no_segmenter_is_refused(source, tmp_path, own, monkeypatch, model, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        fitted(source, tmp_path, **model)


@slow
def test_a_model_of_smp_gets_a_size_that_it_takes(tmp_path):
    (tmp_path / "fpn.py").write_text(FPN)
    data, name = masked(tmp_path / "set", CLASSES[:2], channels=1), f"{tmp_path}/fpn.py:build"
    assert "1×32×32" in unmanaged(
        "task=segmentation", f"data.source={data}", f"model.name={name}", cwd=tmp_path, until="prepare"
    )
    assert (tmp_path / "results/run/prepare/model.json").exists()


def test_probabilities_are_not_taken_for_logits(tmp_path, own):
    with pytest.raises(InputError, match="returns probabilities"):
        fitted(masked(tmp_path / "set", CLASSES[:2]), tmp_path, name=f"{tmp_path}/net.py:sigmoid")


@pytest.mark.parametrize("function", ["build", "binary"])
def test_one_logit_stands_for_two_classes_in_the_folder_too(tmp_path, own, function):
    net = own["binary"]()
    trained(net, lambda x: net(x)[0], classes=2)
    data, name = masked(tmp_path / "set", CLASSES[:2]), f"{tmp_path}/net.py:{function}"
    model, _ = fitted(data, tmp_path, {"mean": [0.5], "std": [0.5]}, name=name, weights=saved(net, tmp_path))
    x = model.example()
    wanted = F.interpolate(net(2 * x - 1)[0], (36, 44), mode="bilinear")
    torch.testing.assert_close(model(x).softmax(1)[:, 1:], wanted.sigmoid())
    add_to_logits(model, torch.tensor([0.5, -1.0]))
    save_model(model, tmp_path)
    opened = hyperprune.load(tmp_path, build=own[function])
    torch.testing.assert_close(opened(x).softmax(1)[:, 1:], (wanted - 1.5).sigmoid())


def test_given_weights_are_checked_for_normalisation_and_class_order(source, tmp_path, own):
    net = own["build"](3)
    trained(net, lambda x: net(x)["out"], mean=0, std=1 / 255, order=[1, 2, 0])
    model = {"name": f"{tmp_path}/net.py:build", "weights": saved(net, tmp_path)}
    with pytest.raises(InputError, match=r"plain 0 to 255.*\n.* model.classes=\[red,blue,ground\]"):
        fitted(source, tmp_path, **model)
    data = {"mean": [0], "std": [1 / 255]}
    network, _ = fitted(source, tmp_path, data, classes=["red", "blue", "ground"], **model)
    torch.testing.assert_close(network.net.head.weight, net.head.weight[[2, 0, 1]])


def test_a_folder_keeps_its_lower_resolution_as_weights_and_as_a_teacher(source, tmp_path, own):
    name, folder = f"{tmp_path}/net.py:build", tmp_path / "model"
    dense, _ = fitted(source, tmp_path, name=name)
    cut, x = resizing(stirred(dense.net), dense.example(), (24, 30)), dense.example()
    small = F.interpolate(dense.normalise(x), (24, 30), mode="bilinear")
    wanted = F.interpolate(dense.net.forward(small)["out"], (36, 44), mode="bilinear")
    dense.card.cuts.append(cut.to_json())
    folder.mkdir()
    save_model(dense, folder)
    applied = Model(hyperprune.apply(folder, own["build"](3)), dense.card).eval()
    again, _ = fitted(source, tmp_path, name=name, weights=str(folder))
    for model in (hyperprune.load(folder, own["build"]), applied, again):
        torch.testing.assert_close(model(x), wanted, atol=1e-4, rtol=0)


def test_a_teacher_answers_at_the_students_size_for_its_classes(source, tmp_path):
    model, _ = fitted(source, tmp_path, backbone=TINY)
    save_model(stirred(model), tmp_path)
    teacher = Teacher(tmp_path, ["blue", "ground"], torch.device("cpu"), task="segmentation")
    torch.testing.assert_close(teacher(model.example()), model(model.example())[:, [2, 0]])
    assert teacher(torch.rand(1, 3, 50, 30)).shape == (1, 2, 50, 30)
    again, weights = fitted(masked(tmp_path / "set", ["ground", "cat"]), tmp_path, weights=str(tmp_path))
    assert {key.partition(".")[0] for key in again.net.state_dict().keys() - weights} == {"segmentation_head"}


def test_the_prior_is_judged_on_labelled_pixels():
    logits, masks = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    masks[0, :2], ratios = 255, torch.tensor([1.0, 0, -1])
    sums = priors.losses(lambda x: x, [Batch.of(logits, masks)], ratios)
    wanted = F.cross_entropy(logits + ratios.view(3, 1, 1), masks, ignore_index=255, reduction="sum")
    assert sums[-1, sums.shape[1] // 2] == pytest.approx(float(wanted))


@pytest.fixture
def offline(monkeypatch):
    """What torchvision would download, by the name of its entry."""
    files = {}
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda self, **_: files[type(self).__name__]
    )
    return files


@slow
def test_a_published_head_is_kept_by_class_name_without_the_auxiliary_one(tmp_path, offline):
    name = "deeplabv3_mobilenet_v3_large"
    theirs = stirred(torchvision.models.get_model(name, weights_backbone=None, aux_loss=True))
    offline["DeepLabV3_MobileNet_V3_Large_Weights"] = theirs.state_dict()
    data = masked(tmp_path / "set", ["Background", "person", "cat"])
    model, _ = fitted(data, tmp_path, name=f"torchvision:{name}", weights="pretrained")
    x = torch.randn(2, 3, 36, 44)
    torch.testing.assert_close(model.net(x), theirs(x)["out"][:, [0, 15, 8]])
    assert model.net.aux_classifier is None and model.card.mean == [0.485, 0.456, 0.406]


@slow
def test_torchvision_takes_a_classifiers_checkpoint_and_downloads_nothing(source, tmp_path, offline):
    classifier = stirred(torchvision.models.mobilenet_v3_large())
    given = {"name": "torchvision:lraspp_mobilenet_v3_large", "weights": saved(classifier, tmp_path)}
    model, weights = fitted(source, tmp_path, {"mean": [0.5], "std": [0.5]}, **given)
    assert torch.equal(model.net.backbone["16"][0].weight, classifier.features[16][0].weight)
    assert all(key.startswith("backbone.") for key in weights)


@slow
@pytest.mark.parametrize(
    "given",
    [
        {"backbone": "timm:test_convnext"},
        {"backbone": "timm:test_efficientnet"},
        {"name": "torchvision:lraspp_mobilenet_v3_large"},
    ],
    ids=["convnext", "efficientnet", "lraspp"],
)
def test_width_depth_and_resolution_keep_the_size_of_the_logits(source, tmp_path, given):
    model, _ = fitted(source, tmp_path, {"image_size": [90, 120]}, **given)
    x = model.example()
    space = hyperprune.trace(stirred(model.net), x, depth=True)
    structure = space.sample(keep=0.5, blocks=0.5, seed=0)
    small = space.extract(structure)
    torch.testing.assert_close(small(x), space.masked(structure)(x), atol=1e-4, rtol=1e-3)
    assert space.cost(structure).params < 0.6 * sum(each.numel() for each in model.parameters())
    resizing(model.net, x, smaller_sizes(model.net, x)[0]).apply(small)
    assert small(x).shape == (2, 3, 90, 120)


LOSSES = """
import torch.nn.functional as F

def plain(outputs, masks):
    return F.cross_entropy(outputs, masks)

def binary(outputs, masks):
    return F.binary_cross_entropy_with_logits(outputs[:, 1], masks.float())

def ignoring(outputs, masks):
    return F.cross_entropy(outputs, masks, ignore_index=255) + 0.01 * outputs.square().mean()
"""


@pytest.mark.parametrize(
    ("loss", "augment", "fault"),
    [
        ("plain", None, "(?s)out of bounds.*as ignore_index=255 does"),
        ("binary", None, "learns from the value 255 as if it were a label"),
        ("ignoring", None, None),
        ("plain", [], None),
    ],
)
def test_a_loss_must_leave_out_the_pixels_that_a_crop_brings_in(source, tmp_path, own, loss, augment, fault):
    (tmp_path / "mine.py").write_text(LOSSES)
    model, _ = fitted(source, tmp_path, {"augment": augment}, name=f"{tmp_path}/net.py:build")
    data = Data(tmp_path / "data0")
    batch = next(data.batches("train", 4))
    tryout = Tryout(model, Segmentation(), lambda batch: batch, batch, data.info, (), None)
    with pytest.raises(InputError, match=fault) if fault else nullcontext():
        tryout.run({"retrain.loss": f"{tmp_path}/mine.py:{loss}"})


def test_a_class_that_few_pictures_lack_by_chance_is_not_suppressed():
    def ratios(pictures):
        mixes = [0.9, 0.1, 0], [0.88, 0.1, 0.02]
        clients = [Client("", {"train": pictures}, [round(pictures * 1e4 * x) for x in mix]) for mix in mixes]
        return priors.log_ratios([client.evidence for client in clients], [0.5, 0.5])

    assert not ratios(20).any() and ratios(5000)[0, 2] < -2


def test_a_new_segmenter_learns_at_the_full_rate_in_its_small_batches():
    new, given = (TrainConfig(optimizer="adamw").resolved(99, size, 0, "segmentation") for size in (None, 1))
    assert (new.batch_size, new.lr, given.lr) == (8, 0.002, 0.0025)
