"""The levers and recovery on networks that share layers among levels, or answer with a map."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from hyperprune.models.assembly import adapted
from hyperprune.models.backbones import backbone_options
from hyperprune.models.zoo import build_network
from hyperprune.protocols import Batch
from hyperprune.structure import Structure
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.reconstruction import refit, refit_head
from hyperprune.structure.resolution import resizing, smaller_sizes
from structure.checks import check_space, counted, randomised


class Levels(nn.Module):
    """Linear throughout. Each level fills other channels, so a fit to one of them fails on the rest."""

    def __init__(self):
        super().__init__()
        self.tower, self.head = nn.Conv2d(6, 12, 1, bias=False), nn.Conv2d(12, 2, 3, padding=1)

    def forward(self, x):
        own = torch.eye(3).repeat_interleave(2, 1)[..., None, None]
        return [self.head(self.tower(x[..., :: 2**i, :: 2**i] * own[i])) for i in range(3)]


class Halving(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Conv2d(3, 3, 3, 2, 1) for _ in range(5)))


class Locating(Halving):
    answers_in_input_pixels = True


def built(name, task):
    options = backbone_options("timm:test_resnet", 3, (36, 48)) | {"task": task}
    return randomised(lambda: adapted(build_network(name, 3, options), 3, options))


@torch.no_grad()
def test_a_layer_that_levels_share_is_refitted_for_all_of_them():
    dense, (x, fresh) = randomised(Levels), torch.randn(2, 32, 6, 12, 12)
    space = hyperprune.trace(dense, x)
    cut = space.cut(space.sample(0.75))
    small = cut.apply(duplicate(dense))

    def errors():
        return torch.stack([(a - b).norm() for a, b in zip(small(fresh), dense(fresh), strict=True)])

    lost = errors()
    refit(dense, small, cut, lambda: dense(x), lambda: small(x))
    assert (errors() < lost / 10).all()


def test_every_call_of_a_norm_counts_alike():
    norm, maps = nn.BatchNorm2d(2), torch.randn(2, 3, 4, 2, 5, 5) + 5 * torch.randn(2, 3, 1, 2, 1, 1)
    recalibrate(norm, map(Batch.of, maps), lambda batch: [norm(level) for level in batch.inputs])
    torch.testing.assert_close(norm.running_mean, maps.mean((0, 1, 2, 4, 5)))
    torch.testing.assert_close(norm.running_var, maps.var((2, 4, 5)).mean((0, 1)))


def test_outputs_may_follow_the_size_where_a_network_answers_in_the_inputs_pixels():
    x = torch.rand(1, 3, 180, 240)
    assert smaller_sizes(Halving(), x) == []
    assert smaller_sizes(Locating(), x) == [(144, 192), (128, 168), (112, 152), (96, 128)]


@torch.no_grad()
def test_the_head_of_a_segmenter_that_shrinks_its_pictures_is_fitted_to_the_full_size():
    def layers():
        return nn.Sequential(nn.Conv2d(3, 16, 3, padding=2, dilation=2), nn.Conv2d(16, 3, 3, padding=1))

    dense = adapted(randomised(layers), 3, {"task": "segmentation"})
    *batches, fresh = (F.interpolate(x, 32, mode="bicubic") for x in torch.randn(3, 8, 3, 6, 6))
    small = resizing(dense, fresh, (16, 16)).apply(duplicate(dense))
    lost = (small(fresh) - dense(fresh)).norm()
    assert refit_head(dense, small, map(Batch.of, batches), lambda net, batch: net(batch.inputs))
    assert (small(fresh) - dense(fresh)).norm() < 0.7 * lost


@pytest.mark.slow
def test_every_lever_reaches_all_of_a_unet():
    net, x = built("unet", "segmentation"), torch.rand(2, 3, 36, 48)
    check_space(hyperprune.trace(net, x), net, x)
    space = hyperprune.trace(net, x, depth=True)
    gone = {group.name: () for group in space.groups if group.branch}
    structure = Structure({**space.sample(0.5).kept, **gone})
    small = space.extract(structure)
    assert gone and space.verify(structure, x) < 1e-4 and space.cost(structure) == counted(small, x)
    convolutions = {path: m for path, m in small.named_modules() if isinstance(m, nn.Conv2d)}
    whole = [
        path for path, m in convolutions.items() if m.out_channels == net.get_submodule(path).out_channels
    ]
    assert whole == ["segmentation_head.0"]
    size = smaller_sizes(net, x)[-1]
    assert resizing(net, x, size).apply(small)(x).shape == (2, 3, 36, 48)
