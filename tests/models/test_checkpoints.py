import logging
from functools import partial

import pytest
import torch
from torch import nn
from torchvision import models

from hyperprune import InputError
from hyperprune.models.checkpoints import backbone_of
from hyperprune.models.weights import match_weights, read_weights
from toys import convnet, seeded

PROJECTOR = {"0.weight": torch.ones(7, 20), "2.weight": torch.ones(5, 7)}


def under(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def matched(weights, build=convnet):
    return match_weights(weights, build(4), lambda: build(5), "w")


def same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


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


@pytest.mark.parametrize("prefix", ["encoder_q.other.", "encoder_k.", "unheard_of."])
def test_a_checkpoint_that_matches_nothing_is_an_error(body, prefix):
    with pytest.raises(InputError, match=f"matches no backbone key. It holds\n  {prefix}0.weight"):
        matched(under(prefix, body))


def test_half_a_head_is_an_error(body):
    with pytest.raises(InputError, match=r"9\.weight: missing"):
        matched(body | {"9.bias": torch.ones(4)})


def test_a_network_with_its_own_backbone_attribute_keeps_its_head():
    def build(classes):
        return nn.ModuleDict({"backbone": nn.Conv2d(3, 8, 1), "fc": nn.Linear(8, classes)})

    weights = dict(build(4).state_dict())
    assert backbone_of(weights, build(4)) is None
    same(matched(weights, build), weights)


def resnet(name, classes):
    """With the real sizes of the norm layers, and tiny convolutions."""
    with torch.device("meta"):
        net = getattr(models, name)(num_classes=classes)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight = nn.Parameter(torch.empty(1, 1, 1, 1))
    return net.to_empty(device="cpu")


def slimclr(net, widths):
    """Random weights as SlimCLR names them, and each width's under torchvision's names."""
    blocks = [block for stage in (net.layer1, net.layer2, net.layer3, net.layer4) for block in stage]
    theirs = {net.conv1: "conv1", net.bn1: "bn1"}
    for number, block in enumerate(blocks):
        theirs |= {layer: f"features.{number}.{name}" for name, layer in block.named_children()}
        theirs |= {layer: f"features.{number}.shortcut.{i}" for i, layer in enumerate(block.downsample or ())}
    saved, wanted = {"fc.linears.0.weight": torch.ones(9, 9)}, {width: {} for width in widths}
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
    backbone = backbone_of(under(prefix, saved), resnet(name, 4))
    same({1: backbone.weights} | backbone.narrow, wanted)


def test_a_slimclr_checkpoint_must_be_whole_and_of_this_depth():
    saved, _ = slimclr(resnet("resnet34", 4), (1, 0.5))
    with pytest.raises(InputError, match="does not fit"):
        matched(saved, partial(resnet, "resnet18"))
    del saved["features.3.shortcut.1.bn.1.running_var"]
    with pytest.raises(InputError, match=r"layer2\.0\.downsample\.1\.running_var at width 0\.5: missing"):
        matched(saved, partial(resnet, "resnet34"))
