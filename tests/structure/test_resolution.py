import copy
import json
import pickle

import onnx
import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import nn
from torch.utils.hooks import RemovableHandle
from torchvision.models import VisionTransformer

import hyperprune
from hyperprune.errors import InputError
from hyperprune.models.zoo import build_network
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.store.folder import save_bare
from hyperprune.structure import Cut, count_cost
from hyperprune.structure.calls import Call, tensors_in
from hyperprune.structure.resolution import resizing, smaller_sizes


def strided(halvings, head=None):
    layers = [nn.Conv2d(4 if i else 3, 4, 3, 2, 1) for i in range(halvings)]
    return nn.Sequential(*layers, *(head or [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)])).eval()


def resized(model, example, size):
    return resizing(model, example, size).apply(copy.deepcopy(model))


def shrunk(images, size):
    return F.interpolate(images, size, mode="bilinear")


def vit(name="vit_tiny_patch16_224", size=32, **more):
    settings = {"img_size": size, "patch_size": 4, "embed_dim": 16, "num_heads": 2, "depth": 2}
    return timm.create_model(name, num_classes=3, **settings | more).eval()


class Embeddings(nn.Module):
    """In the manner of transformers: it checks the size, and CLIP's looks its positions up."""

    def __init__(self, looked_up):
        super().__init__()
        self.image_size, self.patch_size, self.num_patches = (32, 32), (4, 4), 64
        self.projection = nn.Conv2d(3, 64, 4, 4)  # as many channels as patches
        self.cls_token = nn.Parameter(torch.randn(1, 1, 64))
        self.positions = nn.Embedding(65, 64) if looked_up else nn.Parameter(torch.randn(1, 65, 64))
        self.register_buffer("ids", torch.arange(65)[None] if looked_up else None, persistent=False)

    def forward(self, pixel_values):
        if pixel_values.shape[2:] != self.image_size:
            raise ValueError("the size does not match the model")
        x = self.projection(pixel_values).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1)
        return x + (self.positions if self.ids is None else self.positions(self.ids))


class HubViT(nn.Module):
    def __init__(self, looked_up=False):
        super().__init__()
        self.embeddings, self.classifier = Embeddings(looked_up), nn.Linear(64, 3)
        self.mlp = nn.Sequential(nn.Linear(64, 8), nn.GELU(), nn.Linear(8, 64))

    def forward(self, pixel_values=None, labels=None):
        x = self.embeddings(pixel_values)
        return {"logits": self.classifier((x + self.mlp(x)).mean(1))}


@pytest.mark.parametrize(
    ("halvings", "picture", "sizes"),
    [
        (2, (32, 32), [(28, 28), (24, 24), (20, 20), (16, 16)]),
        (5, (160, 160), [(128, 128), (112, 112), (96, 96), (80, 80)]),
        (5, (224, 224), [(192, 192), (160, 160), (128, 128)]),
        (5, (320, 240), [(256, 192), (208, 160), (168, 128)]),
    ],
)
def test_sizes_follow_the_stride_and_the_pictures_shape(halvings, picture, sizes):
    assert smaller_sizes(strided(halvings), torch.rand(2, 3, *picture)) == sizes


class OnlyLoss(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean()


class Windows(nn.Module):
    """Swin's masks, one for each window, lie on a grid and are added. They cannot be interpolated."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 9, 4, 4)
        self.register_buffer("masks", torch.randn(16, 3, 3))

    def forward(self, x):
        scores = self.embed(x).flatten(2).mT.reshape(len(x), -1, 1, 3, 3)
        return (scores + self.masks[None, :, None]).mean((1, 2, 3))


class OneSizeInTraining(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(-1, 3, 16, 16) if self.training else x)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (strided(2, [nn.Flatten(), nn.Linear(64, 3)]), (3, 16, 16)),
        (strided(2, [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64, 3)]), (3, 16, 16)),
        (Windows(), (3, 16, 16)),
        (strided(2, [nn.Conv2d(4, 3, 1)]), (3, 16, 16)),
        (OnlyLoss(nn.Conv2d(3, 3, 1)), (3, 16, 16)),
        (OneSizeInTraining(*strided(2)), (3, 16, 16)),
        (nn.Sequential(nn.AdaptiveAvgPool2d(8), *strided(1)), (3, 16, 16)),
        (nn.Sequential(nn.Conv2d(64, 3, 1), *strided(1)), (64, 16, 16)),
        (nn.Linear(16, 3), (16,)),
    ],
    ids=[
        "flattens",
        "stretches",
        "windows",
        "segments",
        "loss",
        "training",
        "resizes itself",
        "feature map",
        "table",
    ],
)
def test_a_model_that_cannot_gain_keeps_its_size(model, shape):
    assert smaller_sizes(model, torch.rand(2, *shape)) == []
    with pytest.raises(InputError, match="cannot work on smaller pictures of 12×12"):
        resizing(model, torch.rand(2, *shape), (12, 12))


def test_callers_give_the_same_inputs_and_other_sizes_shrink_in_proportion():
    model, x, wide = strided(2), torch.rand(2, 3, 40, 40), torch.rand(1, 3, 20, 80)
    small = resized(model, Call((), {"input": x}), (28, 28))
    assert type(small) is nn.Sequential and small.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(small(x), model(shrunk(x, 28)))
    torch.testing.assert_close(small(input=wide), model(shrunk(wide, (14, 56))))


def test_a_second_resize_takes_the_place_of_the_first():
    model, x = vit(), torch.rand(2, 3, 32, 32)
    first = resizing(model, x, (24, 24))
    small = first.apply(copy.deepcopy(model))
    assert smaller_sizes(small, x) == [(20, 20), (16, 16), (12, 12)]
    twice = first.then(resizing(small, x, (16, 16))).apply(copy.deepcopy(model))
    built = vit(size=16)
    built.load_state_dict(twice.state_dict())
    torch.testing.assert_close(twice(x), built(shrunk(x, 16)))


def test_an_unpickled_model_keeps_its_resize_beside_new_hooks(monkeypatch):
    model, x = strided(2), torch.rand(2, 3, 32, 32)
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    small = pickle.loads(pickle.dumps(resized(model, x, (24, 24))))
    monkeypatch.setattr(RemovableHandle, "next_id", 0)  # as in a new process
    for _ in range(200):
        small.register_forward_pre_hook(lambda *_: None).remove()
    torch.testing.assert_close(small(x), model(shrunk(x, 24)))


@pytest.mark.parametrize(
    ("name", "more", "extra"),
    [
        ("vit_tiny_patch16_224", {}, 1),
        ("deit_tiny_distilled_patch16_224", {}, 2),
        ("vit_tiny_patch16_224", {"no_embed_class": True, "reg_tokens": 4}, 0),
        ("vit_tiny_patch16_224", {"dynamic_img_size": True}, 1),
    ],
)
def test_a_transformer_is_the_one_that_timm_builds_for_that_size(name, more, extra):
    model, x = vit(name, (32, 48), **more), torch.rand(2, 3, 32, 48)
    small, built = resized(model, x, (16, 24)), vit(name, (16, 24), **more)
    positions = resample_abs_pos_embed(model.pos_embed, [4, 6], [8, 12], extra)
    built.load_state_dict(model.state_dict() | {"pos_embed": positions})
    torch.testing.assert_close(small.state_dict(), built.state_dict())
    torch.testing.assert_close(small(x), built(shrunk(x, (16, 24))))
    for attribute in ("img_size", "grid_size", "num_patches", "patch_size"):
        assert getattr(small.patch_embed, attribute) == getattr(built.patch_embed, attribute)


@pytest.mark.parametrize(
    "build",
    [vit, lambda: VisionTransformer(32, 4, 2, 2, 16, 32, num_classes=3), HubViT, lambda: HubViT(True)],
    ids=["timm", "torchvision", "hub", "hub with indices"],
)
def test_a_cut_and_resized_transformer_trains_loads_and_is_pruned_again(build, tmp_path):
    model, x = build().eval(), torch.rand(2, 3, 32, 32)
    assert smaller_sizes(model, x) == [(28, 28), (24, 24), (20, 20), (16, 16)]
    space = hyperprune.trace(model, x, depth=True)
    cut = space.cut(structure := space.sample(0.5, blocks=0.6)).then(resizing(model, x, (24, 24)))
    small = cut.apply(copy.deepcopy(model))
    assert count_cost(small, x).macs < 0.6 * space.cost(structure).macs
    next(tensors_in(small(x))).sum().backward()
    assert [each.grad is not None for each in small.parameters() if 37 in each.shape] == [True]

    save_bare(small, cut, tmp_path)
    torch.testing.assert_close(hyperprune.load(tmp_path, build)(x), small(x))
    again = hyperprune.trace(small, x)
    assert again.cost() == count_cost(small, x) and again.verify(again.sample(), x) < 1e-4


def test_the_file_takes_the_full_size_and_has_one_resize():
    model, x = build_network("tinynet", 3, {"channels": 3, "norm": "batch"}), torch.rand(2, 3, 40, 50)
    file = onnx.shape_inference.infer_shapes(onnx.load_from_string(to_onnx(resized(model, x, (28, 35)), x)))
    first, second, *_ = (node for node in file.graph.node if node.op_type not in ("Constant", "Identity"))
    shape = next(each.type.tensor_type.shape for each in file.graph.value_info if each.name in first.output)
    assert (first.op_type, second.op_type) == ("Resize", "Conv")
    assert [axis.dim_value for axis in shape.dim[1:]] == [3, 28, 35]


def test_a_stored_resize_is_checked():
    cut = resizing(vit(), torch.rand(2, 3, 32, 32), (24, 24))
    content = json.loads(json.dumps(cut.to_json()))
    assert content == cut.to_json() and content["format"] == 2 and Cut.from_json(content) == cut
    for size in (16, 48):
        with pytest.raises(InputError, match="pos_embed: does not hold the positions of a 8×8 grid"):
            cut.apply(vit(size=size))
    for damage in ({"size": [24, 0]}, {"size": [24]}, {"size": [64, 64]}, {"positions": [{}]}, {"sizes": 1}):
        with pytest.raises(InputError, match="damaged"):
            Cut.from_json(content | {"edits": [content["edits"][0] | damage]})
