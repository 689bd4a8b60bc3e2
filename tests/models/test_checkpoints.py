import logging
import re
from functools import partial

import pytest
import torch
from torch import nn
from torchvision import models

from hyperprune import InputError
from hyperprune.models.fitting import Fitter
from hyperprune.models.weights import match_weights, read_weights, take_weights
from toys import convnet, seeded

PROJECTOR = {"0.weight": torch.ones(7, 20), "2.weight": torch.ones(5, 7)}


def under(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def matched(weights, build=convnet, key=None):
    return match_weights(weights, build(4), lambda: build(5), "w", key)


def same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), atol=0, rtol=0)


@pytest.fixture
def body():
    return {key: tensor for key, tensor in seeded(convnet).state_dict().items() if not key.startswith("9.")}


def moco(query, key, weights, head):
    zeros = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    return under(query, weights | head) | under(key, zeros | head)


LAYOUTS = {
    "moco v1": lambda w: moco("encoder_q.", "encoder_k.", w, {"9.weight": torch.ones(4, 20)}),
    "moco v2": lambda w: (
        moco("encoder_q.", "encoder_k.", w, under("fc.", PROJECTOR)) | {"queue": torch.ones(5, 8)}
    ),
    "moco v3": lambda w: (
        moco("base_encoder.", "momentum_encoder.", w, under("head.", PROJECTOR))
        | under("predictor.", PROJECTOR)
    ),
    "simclr": lambda w: under("backbone.", w | under("9.", PROJECTOR)),
    "headless": lambda w: w,
}


@pytest.mark.parametrize("wrapper", ["", "module."])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_backbone_is_taken(tmp_path, caplog, body, layout, wrapper):
    torch.save({"epoch": 200, "state_dict": under(wrapper, LAYOUTS[layout](body))}, tmp_path / "w.pth.tar")
    with caplog.at_level(logging.INFO, "hyperprune"):
        same(matched(read_weights(tmp_path / "w.pth.tar")), body)
    assert "new: 9.weight, 9.bias" in caplog.text
    assert ("dropped" in caplog.text) == (layout != "headless")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_backbone_tensor_must_fit(body, layout):
    del body["0.bias"]
    with pytest.raises(InputError) as error:
        matched(LAYOUTS[layout](body | {"1.weight": torch.ones(3), "stray": torch.ones(1)}))
    for line in ("0.bias: missing", "1.weight: [3] given, [12] needed", "stray: not in the model"):
        assert line in str(error.value)
    assert "9.weight" not in str(error.value)


def test_a_checkpoint_that_matches_nothing_is_an_error(body):
    with pytest.raises(InputError, match=r"matches no backbone key. It holds\n  layer0\.weight"):
        matched(under("layer", body))


def named(classes, **more):
    layers = {"conv1": nn.Conv2d(3, 8, 1), "act": nn.ReLU(), "conv2": nn.Conv2d(8, 8, 1)}
    return nn.ModuleDict(layers | more | {"fc": nn.Linear(8, classes)})


@pytest.mark.parametrize("prefix", ["", "backbone.", "a.module.b._orig_mod.", "ema_", "net/"])
def test_any_prefix_is_found_and_what_served_training_is_passed_over(prefix):
    weights = named(4).state_dict()
    others = {"criterion.weight": torch.ones(4), "loss_fn.vgg.0.weight": torch.ones(8, 3, 1, 1)}
    others |= {"step": torch.tensor(3), f"{prefix}conv1.total_ops": torch.ones(1)}
    same(matched(others | under(prefix, weights), named), weights)


def test_the_network_may_be_the_one_that_is_wrapped():
    weights = named(4).state_dict()
    same(matched(weights, lambda n: nn.ModuleDict({"inner": named(n)})), under("inner.", weights))


def test_a_head_next_to_its_backbone_is_kept():
    weights = named(4).state_dict()
    saved = {f"model.{'' if key[:2] == 'fc' else 'trunk.'}{key}": t for key, t in weights.items()}
    same(matched(saved, named), weights)


@pytest.mark.parametrize(("first", "second"), [("", "ema"), ("student", "teacher.module"), ("sd", "sd_ema")])
def test_of_several_sets_that_fit_one_must_be_named(first, second):
    a, b, prefix = named(4).state_dict(), named(4).state_dict(), first and f"{first}."
    saved = under(prefix, a) | under(f"{second}.", b)
    with pytest.raises(InputError, match=f"several sets(?s:.*)model.weights_key={second}"):
        matched(saved, named)
    same(matched(saved, named, first or "."), a)
    same(matched(saved, named, second.partition(".")[0]), b)
    with pytest.raises(InputError, match=r"model\.weights_key: w has no set 'best'"):
        matched(saved, named, "best")
    same(matched(under(prefix, a) | under(f"{second}.", a), named), a)


@pytest.mark.parametrize("other", [lambda: named(4, conv3=nn.Conv2d(8, 8, 1)), lambda: named(9), convnet])
def test_the_only_set_that_fits_is_taken(other):
    weights = named(4).state_dict()
    same(matched(under("teacher.", other().state_dict()) | under("student.", weights), named), weights)


@pytest.mark.parametrize("layer", [{"conv3": nn.Conv2d(8, 8, 1)}, {"act": nn.PReLU()}])
def test_a_deeper_network_is_never_taken_for_this_one(layer):
    with pytest.raises(InputError, match=r"(conv3|act)\.weight: not in the model"):
        matched(under("net.", named(4, **layer).state_dict()), named, "net")


def test_a_layer_that_the_model_lacks_is_left_out_only_if_asked():
    weights = named(4, norm=nn.BatchNorm2d(8)).state_dict()
    with pytest.raises(InputError, match=r"model\.weights_key=\.  \(leaves out norm"):
        matched(weights, named)
    assert matched(weights, named, ".").keys() == named(4).state_dict().keys()
    renamed = {key.replace("fc.", "classifier."): t for key, t in named(4).state_dict().items()}
    with pytest.raises(InputError, match="leaves out classifier"):
        matched(renamed, named)


@pytest.mark.parametrize(
    ("build", "new", "old"),
    [
        (partial(models.DenseNet, 4, (1, 1), 8), r"(layer\d\.(?:norm|conv))(\d)", r"\1.\2"),
        (
            partial(models.VisionTransformer, 8, 4, 1, 1, 8, 8),
            r"mlp\.([03])",
            lambda found: f"mlp.linear_{1 + int(found[1]) // 3}",
        ),
    ],
)
def test_the_keys_of_torchvisions_published_files_are_read(build, new, old):
    weights = build(num_classes=4).state_dict()
    saved = {re.sub(new, old, key): tensor for key, tensor in weights.items()}
    assert saved.keys() != weights.keys()
    same(matched(saved, lambda classes: build(num_classes=classes)), weights)


def test_a_network_that_asks_for_its_version_loads_the_result():
    net, saved = models.mnasnet0_5(num_classes=4), dict(models.mnasnet0_5(num_classes=4).state_dict())
    net.load_state_dict(match_weights(saved, net, lambda: net, "w"))
    same(net.state_dict(), saved)


def test_half_a_head_is_an_error(body):
    with pytest.raises(InputError, match=r"9\.weight: missing"):
        matched(body | {"9.bias": torch.ones(4)})


def test_a_network_with_its_own_backbone_attribute_keeps_its_head():
    def build(classes):
        return nn.ModuleDict({"backbone": nn.Conv2d(3, 8, 1), "fc": nn.Linear(8, classes)})

    weights = dict(build(4).state_dict())
    same(matched(weights, build), weights)


def resnet(name, classes):
    """With the real sizes of the norm layers, and tiny convolutions."""
    with torch.device("meta"):
        net = getattr(models, name)(num_classes=classes)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight = nn.Parameter(torch.empty(1, 1, 1, 1))
    return net.to_empty(device="cpu")


def slimclr(net, widths, classes=9):
    """Random weights as SlimCLR names them, and each width's under torchvision's names."""
    blocks = [block for stage in (net.layer1, net.layer2, net.layer3, net.layer4) for block in stage]
    theirs = {net.conv1: "conv1", net.bn1: "bn1"}
    for number, block in enumerate(blocks):
        theirs |= {layer: f"features.{number}.{name}" for name, layer in block.named_children()}
        theirs |= {layer: f"features.{number}.shortcut.{i}" for i, layer in enumerate(block.downsample or ())}
    saved, wanted = {}, {width: {} for width in widths}
    for index, width in enumerate(widths):
        for key, tensor in nn.Linear(int(width * net.fc.in_features), classes).state_dict().items():
            saved[f"fc.linears.{index}.{key}"] = tensor
            wanted[width] |= {f"fc.{key}": tensor} if classes == 4 else {}
    for name, layer in net.named_modules():
        if isinstance(layer, nn.Conv2d):
            saved[f"{theirs[layer]}.weight"] = wanted[1][f"{name}.weight"] = torch.rand(1, 1, 1, 1)
        for index, width in enumerate(widths if isinstance(layer, nn.BatchNorm2d) else ()):
            for key, tensor in nn.BatchNorm2d(int(width * layer.num_features)).state_dict().items():
                saved[f"{theirs[layer]}.bn.{index}.{key}"] = wanted[width][f"{name}.{key}"] = tensor.random_(
                    999
                )
    return saved, wanted


@pytest.mark.parametrize(
    ("name", "prefix", "widths"),
    [
        ("resnet50", "module.encoder_q.", (1, 0.75, 0.5, 0.25)),
        ("resnet34", "base_encoder.", (1, 0.3, 0.0625)),
        ("resnet18", "module.", (1, 0.5)),
    ],
)
def test_slimclrs_names_and_widths_are_read(name, prefix, widths):
    saved, wanted = slimclr(resnet(name, 4), widths)
    same(matched(under(prefix, saved), partial(resnet, name)), wanted[1])
    full, narrow = take_weights(under(prefix, saved), Fitter(resnet(name, 4), partial(resnet, name, 5)), "w")
    same({1: dict(full)} | narrow, wanted)


def test_each_width_of_a_slimclr_probe_has_its_head():
    saved, wanted = slimclr(resnet("resnet18", 4), (1, 0.5, 0.3), classes=4)
    fitter = Fitter(resnet("resnet18", 4), partial(resnet, "resnet18", 5))
    full, narrow = take_weights(under("module.", saved), fitter, "w")
    same({1: dict(full)} | narrow, wanted)
    with pytest.raises(InputError, match=r"fc\.weight at width 0\.5: missing"):
        take_weights(
            {key: t for key, t in saved.items() if not re.match(r"fc\.linears\.[12]", key)}, fitter, "w"
        )


def test_a_slimclr_checkpoint_must_be_whole_and_of_this_depth():
    saved, _ = slimclr(resnet("resnet34", 4), (1, 0.5))
    with pytest.raises(InputError, match="does not fit"):
        matched(saved, partial(resnet, "resnet18"))
    del saved["features.3.shortcut.1.bn.1.running_var"]
    with pytest.raises(InputError, match=r"layer2\.0\.downsample\.1\.running_var at width 0\.5: missing"):
        matched(saved, partial(resnet, "resnet34"))
