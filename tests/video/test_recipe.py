"""Imitation, recovery and feature distillation act on every kind of video network."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.video.resnet import BasicBlock, Conv3DSimple

import hyperprune
from hyperprune.models.model import Model
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.feature_distillation import feature_maps
from hyperprune.protocols import Batch
from hyperprune.pruning.search import _gated_loss, imitating
from hyperprune.stages.channels.retrain import maps_of
from hyperprune.structure import Cut, Structure
from hyperprune.structure.compensation import compensate
from hyperprune.structure.copying import duplicate
from hyperprune.structure.parts import Parts
from hyperprune.structure.reconstruction import _patches, refit
from video.test_models import calibrated, video


def volumes(num_classes=5):
    blocks = [BasicBlock(8, 8, Conv3DSimple) for _ in range(3)]
    end = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, num_classes)
    return nn.Sequential(nn.Conv3d(3, 8, 3, (1, 2, 2), 1), nn.BatchNorm3d(8), nn.ReLU(), *blocks, *end)


NETWORKS = [
    {"model": "tsn", "input": "difference"},
    {"input": "flow", "partial_bn": True},
    {"model": "busy_quiet"},
    {"name": volumes, "model": "3d"},
    *(
        pytest.param(settings, marks=pytest.mark.slow)
        for settings in (
            {"input": "tvl1"},
            {"model": "busy"},
            {"model": "busy_quiet", "laterals": "both", "partial_bn": True},
            {"name": "resnet20", "model": "busy_quiet"},
            {"name": "torchvision:mobilenet_v2", "model": "busy_quiet", "side": 48},
            {"name": "torchvision:r2plus1d_18", "model": "3d", "side": 32},
            {"name": "torchvision:s3d", "model": "3d", "side": 64, "segments": 8},
        )
    ),
]


@pytest.fixture(
    params=NETWORKS,
    ids=lambda each: "-".join(getattr(v, "__name__", str(v)) for v in each.values()),
    scope="module",
)
def traced(request):
    dense = calibrated(video(**request.param))
    return dense, hyperprune.trace(dense.net, dense.normalise(dense.example()))


def cut_of(dense, space, structure):
    card = replace(dense.card, cuts=[space.cut(structure).to_json()])
    return Model(space.extract(structure), card).eval()


def test_the_search_imitates_the_map_that_the_head_reads_in_each_pathway(traced):
    dense, space = traced
    model = Model(space.model, dense.card)
    teacher = duplicate(dense)
    maps = feature_maps(model, teacher, Cut({}, {}), lambda each: each(dense.example()))
    assert maps.final and [path.split(".")[1] for path in maps.ours] == list(dense.net.PATHWAYS)

    loss = _gated_loss(model, Parts("net"), imitating(Classification(), teacher, maps))
    batch = Batch(dense.example(), torch.zeros(2, dtype=torch.long), 2)
    assert loss(space.gated([torch.ones(g.units) for g in space.groups]), batch)["feature_error"] < 1e-8
    gates = [torch.full([group.units], 0.9, requires_grad=True) for group in space.groups]
    gradients = torch.autograd.grad(loss(space.gated(gates), batch)["feature_error"], gates)
    assert all(each.any() for each in gradients)


def test_the_feature_error_is_that_of_the_maps_which_are_pooled_for_the_head():
    dense = calibrated(video(model="busy_quiet"))
    space = hyperprune.trace(dense.net, dense.example())
    structure = space.sample(0.5)
    student, clips, pooled = cut_of(dense, space, structure).train(), dense.example(), []
    maps = maps_of(student, dense)
    for pathway in (*student.net.pathways().values(), *dense.net.pathways().values()):
        pathway[4].register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0]))
    with maps.recording() as found:
        student(clips), dense(clips)
    kept = list(space.cut(structure).tensors["head.weight"].kept[1])
    errors = [
        (ours - theirs[:, kept]).square().sum((1, 2, 3)) / theirs[:, kept].square().sum((1, 2, 3))
        for ours, theirs in zip(pooled[:2], pooled[2:], strict=True)
    ]
    assert [len(each) for each in errors] == [6, 6]  # frames
    torch.testing.assert_close(maps.error(found), torch.cat(errors).mean())


@torch.no_grad()
def test_reconstruction_reaches_each_pathway_and_the_head(traced):
    dense, space = traced
    clips, others = dense.normalise(dense.example(40)).split(32)
    structure = space.sample(0.75)
    plain, small = (cut_of(dense, space, structure) for _ in range(2))
    refit(dense.net, small.net, space.cut(structure), partial(dense.net, clips), partial(small.net, clips))
    before = plain.net.state_dict()
    kernels = [k for k, t in small.net.named_parameters() if t.ndim > 1 and not t.equal(before[k])]
    assert {key.partition(".")[0] for key in kernels} >= {"head", *dense.net.PATHWAYS}

    def error(student):
        maps = maps_of(student, dense)
        with maps.recording() as found:
            student.net(others), dense.net(others)
        return maps.error(found)

    assert error(small) < 0.95 * error(plain)  # untrained channels say little of one another


@torch.no_grad()
def test_compensation_reaches_torchvisions_3d_convolutions():
    """Where a channel has a twin, that can stand in for it."""
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Conv3d(3, 4, 1), nn.ReLU(), Conv3DSimple(4, 2))
    dense[0].weight[3], dense[0].bias[3] = dense[0].weight[0], dense[0].bias[0]
    x = torch.randn(4, 3, 3, 5, 5)
    space = hyperprune.trace(dense, x)
    structure = Structure({space.groups[0].name: (0, 1, 2)})
    small = space.extract(structure)
    lost = (small(x) - dense(x)).norm()
    compensate(dense, small, space.cut(structure), [x], dense)
    assert (small(x) - dense(x)).norm() < lost / 20


@torch.no_grad()
def test_a_3d_branch_supplies_what_a_removed_one_added():
    dense = calibrated(video(volumes, "3d")).net
    dense.backbone[4].conv2[1].weight *= 0.3
    clips, others = torch.randn(40, 3, 3, 16, 16).split(32)
    space = hyperprune.trace(dense, others, depth=True)
    structure = Structure({**space.full().kept, [g.name for g in space.groups if g.branch][1]: ()})
    plain, small = space.extract(structure), space.extract(structure)
    refit(dense, small, space.cut(structure), partial(dense, clips), partial(small, clips))
    x = others.transpose(1, 2)
    wanted = dense.backbone[:5](x)
    assert F.mse_loss(small.backbone[:5](x), wanted) < 0.8 * F.mse_loss(plain.backbone[:5](x), wanted)


def test_a_3d_kernels_patches_give_its_convolution():
    layer = nn.Conv3d(2, 4, (2, 3, 1), (2, 1, 3), (1, 2, 0), (1, 2, 1), bias=False)
    x = torch.randn(2, 2, 5, 6, 7)
    found = _patches(layer, x).flatten(4) @ layer.weight.flatten(1).T
    torch.testing.assert_close(found.movedim(-1, 1), layer(x))
