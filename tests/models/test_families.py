"""Each family of the libraries, from a file of weights into a model folder and out again."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision

import hyperprune
from commands import unmanaged
from hyperprune.config.data import DataConfig
from hyperprune.config.model import ModelConfig
from hyperprune.data.prepare import prepare_data
from hyperprune.given.model_source import ModelSource
from hyperprune.models.model import Model
from hyperprune.models.zoo import build_network, options_for, pretrained_config
from hyperprune.store.folder import save_model
from toys import Blobs

# A number after @ is the image size, where 64 does not suit.
TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s inception_v3@299 maxvit_t@224
    mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5
    swin_t swin_v2_t vgg11 vit_b_32@96 wide_resnet50_2 mnasnet0_5 googlenet
"""
TIMM = "convnext_atto efficientnet_lite0 levit_128s@224 mobilevit_xxs repvit_m0_9 test_vit@160"
SLOW = [f"torchvision:{name}" for name in TORCHVISION.split()] + [f"timm:{name}" for name in TIMM.split()]
QUICK = ["torchvision:squeezenet1_1", "timm:test_efficientnet"]
WITH_EXTRA_STATE = """
from torch import nn

class Scaled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return self.scale * super().forward(x)

    def get_extra_state(self):
        return {"scale": self.scale, "sides": (8, 8)}

    def set_extra_state(self, state):
        assert state["sides"] == (8, 8)
        self.scale = state["scale"]

def build(num_classes=4):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, Scaled(8, num_classes))
"""


@pytest.fixture
def home(tmp_path):
    data = Blobs(40)
    x, y = (data.images.clamp(0, 1) * 255).byte().permute(0, 2, 3, 1).numpy(), data.labels.numpy()
    np.savez(tmp_path / "blobs.npz", x_train=x[8:], y_train=y[8:], x_test=x[:8], y_test=y[:8])
    return tmp_path


def as_published(name, size):
    """With the arguments that the library's own weights get, and statistics that let a signal through."""
    library, _, member = name.partition(":")
    if library == "timm":
        net = timm.create_model(member, num_classes=4)
    else:
        options = {"image_size": size} if member.startswith("vit") else {}
        if member in ("googlenet", "inception_v3"):
            options = {"transform_input": True, "init_weights": False, "aux_logits": member != "googlenet"}
        net = torchvision.models.get_model(member, num_classes=4, **options)
    for layer in net.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()  # some heads start at zero
        layer.momentum = 1.0
    with torch.no_grad():
        net(torch.randn(4, 3, size, size))
    return net.eval()


@pytest.mark.parametrize("entry", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
@torch.no_grad()
def test_a_familys_weights_give_the_same_logits_from_a_folder_dense_and_cut(home, entry):
    name, _, given = entry.partition("@")
    size, pretrained = int(given or 64), pretrained_config(name)
    torch.manual_seed(0)
    net, images = as_published(name, size), torch.rand(2, 3, size, size)
    torch.save(net.state_dict(), home / "weights.pth")
    data = DataConfig(str(home / "blobs.npz"), image_size=size)
    with torch.enable_grad():
        origin = ModelSource(ModelConfig(name, str(home / "weights.pth")))
        model = origin.fit(prepare_data(data, home / "data", size), data)[0]
    (home / "weights.pth").unlink()
    save_model(model, home / "model")
    expected = net(torchvision.transforms.functional.normalize(images, pretrained.mean, pretrained.std))
    torch.testing.assert_close(hyperprune.load(home / "model")(images), expected, atol=1e-4, rtol=1e-3)

    with torch.enable_grad():
        space = hyperprune.trace(model.net, model.normalise(images))
    half = space.sample(keep=0.5, seed=0)
    cut = Model(space.extract(half), replace(model.card, cuts=[space.cut(half).to_json()])).eval()
    save_model(cut, home / "model")
    torch.testing.assert_close(hyperprune.load(home / "model")(images), cut(images))
    (home / "model/model.safetensors").unlink()


def test_a_transformer_is_built_for_the_size_of_its_weights():
    name = "torchvision:vit_h_14"
    with torch.device("meta"):
        published = torchvision.models.vit_h_14(image_size=518).state_dict()
        assert build_network(name, 1000, options_for(name, published)).image_size == 518
        assert build_network(name, 1000, {}).image_size == pretrained_config(name).size[0]


def test_mnasnet_is_trained_stored_and_loaded(home):
    settings = ["model.name=torchvision:mnasnet0_5", "pretrain.epochs=1", "latency.runtime=pytorch"]
    unmanaged("data.source=blobs.npz", "search.methods=[]", *settings, cwd=home, until="pretrain")
    assert hyperprune.load(home / "results/run/seed0/dense/pretrain")(torch.rand(2, 3, 8, 8)).shape == (2, 4)


def test_extra_state_that_is_no_tensor_comes_through_the_chain_and_through_save(home):
    (home / "net.py").write_text(WITH_EXTRA_STATE)
    build = runpy.run_path(home / "net.py")["build"]
    net, data = build(), Blobs(16)
    net[-1].scale = 3.0
    torch.save(net.state_dict(), home / "weights.pth")
    model = ["model.name=net.py:build", "model.weights=weights.pth", "search.methods=magnitude"]
    epochs = ["pretrain.epochs=1", "retrain.epochs=1"]
    unmanaged("data.source=blobs.npz", *model, *epochs, cwd=home, until="retrain")
    assert hyperprune.load(home / "results/run/seed0/magnitude-macs50/retrain", build).net[-1].scale == 3

    hyperprune.prune(net, [(data.images, data.labels)], method="magnitude").save(home / "saved")
    assert hyperprune.load(home / "saved", build)[-1].scale == 3
