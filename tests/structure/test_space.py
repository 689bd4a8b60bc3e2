"""The channel space of the built-in models: counts, gates, copies and refusals."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperprune.errors import HyperpruneError, InputError
from hyperprune.models.builtin import BUILT_IN, NORMS
from hyperprune.structure import Cost, Structure, trace
from structure.checks import check_space, counted, randomised

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def built_in(name, norm="batch"):
    return randomised(lambda: BUILT_IN[name](10, 3, NORMS[norm]))


@pytest.fixture
def space():
    return trace(built_in("resnet20"), IMAGES)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("name", "groups"), [("resnet20", 9), ("resnet18", 12), ("mobilenetv2", 26)])
def test_built_in_models(name, groups, norm):
    model, images = built_in(name, norm), IMAGES[..., :8, :8] if name == "mobilenetv2" else IMAGES
    space = trace(model, images)
    assert len(space.groups) == groups
    assert all(group.units == group.width for group in space.groups)
    check_space(space, model, images)


def test_known_counts_of_resnet20(space):
    assert [group.name for group in space.groups] == [
        f"layer{i}.{j}.conv1" for i in (1, 2, 3) for j in range(3)
    ]
    assert space.cost() == space.cost(space.full()) == Cost(40_551_040, 269_722)
    assert space.cost(space.sample(0.5)) == Cost(20_497_024, 135_754)
    assert space.cost(space.smallest()) == Cost(1_936_000, 7_420)
    assert space.whole[0] == ("conv1", 16, "pad in layer2.0 adds a fixed number of channels")


def test_known_counts_of_mobilenet():
    space = trace(built_in("mobilenetv2"), IMAGES)
    expansions = {group.name for group in space.groups if group.name.endswith(".conv1")}
    halved = Structure({g.name: range(g.units // (2 if g.name in expansions else 1)) for g in space.groups})
    assert space.cost() == Cost(304_075_264, 2_297_754)
    assert space.cost(halved) == Cost(168_870_400, 1_393_322)


def test_cost_is_vectorised_and_its_slope_is_the_cost_of_one_channel(space):
    counts = torch.tensor([[4.0] * 9, [5.0] + [4.0] * 8], requires_grad=True)
    macs = space.cost_of(counts).macs
    macs[0].backward()
    assert macs[1] - macs[0] == counts.grad[0, 0] == 2 * 16 * 9 * 32 * 32


def test_layers_describe_the_cut_network():
    space = trace(built_in("mobilenetv2"), IMAGES[..., :8, :8])
    structure = space.sample(0.3)
    smaller = space.extract(structure)
    inputs, outputs = space.layer_widths(torch.tensor([len(kept) for kept in structure.kept.values()]))
    assert sum(layer.macs for layer in space.layers) == space.cost().macs
    for layer, *widths in zip(space.layers[:-1], inputs, outputs, strict=False):
        conv = smaller.get_submodule(layer.path)
        assert widths == [conv.in_channels, conv.out_channels]
        assert (layer.kernel, layer.stride, layer.padding) == (conv.kernel_size, conv.stride, conv.padding)
        assert layer.depthwise == (conv.groups > 1)
    assert (space.layers[-1].kind, space.layers[-1].input_shape) == ("linear", (1, 1280))


def test_soft_gates_equal_scaled_activations(space):
    gates = [torch.rand(group.units, requires_grad=True) for group in space.groups]
    plain = copy.deepcopy(space.model)
    for group, gate in zip(space.groups, gates, strict=True):
        reader = plain.get_submodule(group.name.replace("conv1", "conv2"))
        reader.register_forward_pre_hook(lambda _, args, gate=gate: args[0] * gate[:, None, None])
    ours, theirs = space.gated(gates)(IMAGES), plain(IMAGES)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    found = torch.autograd.grad(ours.sum(), [*gates, *space.model.parameters()])
    expected = torch.autograd.grad(theirs.sum(), [*gates, *plain.parameters()])
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-3)


def test_group_norm_takes_gate_weighted_statistics():
    model = randomised(lambda: nn.Sequential(nn.Conv2d(3, 6, 1), nn.GroupNorm(1, 6), nn.Conv2d(6, 2, 1)))
    gates = torch.rand(6)
    x, a = model[0](IMAGES), gates[:, None, None]
    mean = (a * x.mean((2, 3), keepdim=True)).sum(1, keepdim=True) / a.sum()
    variance = (a * (x - mean).square().mean((2, 3), keepdim=True)).sum(1, keepdim=True) / a.sum()
    normed = (x - mean) / (variance + 1e-5).sqrt() * model[1].weight[:, None, None] + model[1].bias[
        :, None, None
    ]
    torch.testing.assert_close(trace(model, IMAGES).gated([gates])(IMAGES), model[2](a * normed))


@pytest.mark.parametrize("norm", NORMS)
def test_training_in_place_reaches_the_copies(norm):
    space = trace(built_in("resnet20", norm), IMAGES)
    structure = space.sample()
    before = space.extract(structure)
    saved = copy.deepcopy(before.state_dict())
    space.model.to(memory_format=torch.channels_last).train()
    with torch.autocast("cpu", torch.bfloat16):
        F.cross_entropy(space.gated(space.gates(structure))(IMAGES[..., :8, :8]), torch.arange(2)).backward()
    torch.optim.SGD(space.model.parameters(), 0.01).step()

    after = space.extract(structure)
    assert after.training and not before.training
    assert all(not torch.equal(tensor, after.state_dict()[name]) for name, tensor in saved.items())
    torch.testing.assert_close(before.state_dict(), saved)
    assert space.verify(structure, IMAGES) <= 1e-4


def test_a_failed_gated_call_restores_the_weights(space):
    weights = list(space.model.parameters())
    with pytest.raises(RuntimeError):
        space.gated(space.gates(space.smallest()))(IMAGES[:, :2])
    assert all(a is b for a, b in zip(weights, space.model.parameters(), strict=True))


def test_masked_can_be_copied_and_pickled():
    space = trace(built_in("resnet20", "group"), IMAGES)
    masked = space.masked(space.sample())
    assert counted(masked, IMAGES) == space.cost()
    for twin in (copy.deepcopy(masked), pickle.loads(pickle.dumps(masked))):
        torch.testing.assert_close(twin(IMAGES), masked(IMAGES))


def test_magnitudes_are_norms_of_rows_and_columns(space):
    block = space.model.layer2[0]
    expected = [
        torch.cat([block.conv1.weight[c].flatten(), block.conv2.weight[:, c].flatten()]).norm()
        for c in range(32)
    ]
    torch.testing.assert_close(space.magnitudes()[3], torch.stack(expected))


@pytest.mark.parametrize("layer", ["layer1.0.conv1", "layer2.1.bn1", "layer3.2.conv2"])
def test_the_check_fails_on_a_scrambled_layer(space, monkeypatch, layer):
    structure = space.sample()
    assert space.verify(structure, IMAGES) <= 1e-4
    scrambled = space.extract(structure)
    weight = scrambled.get_submodule(layer).weight
    weight.data = weight.data.roll(1, 0)
    monkeypatch.setattr(space, "extract", lambda _: scrambled)
    with pytest.raises(HyperpruneError, match="differ"):
        space.verify(structure, IMAGES)


def test_the_check_fails_on_nan(space):
    with pytest.raises(HyperpruneError, match="not finite"):
        space.verify(space.sample(), IMAGES * torch.nan)


def test_structures_are_values(space):
    structure = space.sample(0.25, seed=3)
    assert structure == space.sample(0.25, seed=3) != space.sample(0.25, seed=4)
    assert {Structure.from_json(structure.to_json()), pickle.loads(pickle.dumps(structure))} == {structure}
    assert list(space.widths(structure).values()) == [4] * 3 + [8] * 3 + [16] * 3
    with pytest.raises(TypeError):
        structure.kept["layer1.0.conv1"] = (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer1.0.conv1": []}, "at least one"),
        ({"layer1.0.conv1": [1, 1]}, "each once"),
        ({"layer1.0.conv1": [-1]}, "from 0"),
        ({"layer1.0.conv1": [0.5]}, "whole numbers"),
        ({"layer1.0.conv1": [16]}, "which has 16"),
        ({"layer1.0.conv": [0]}, "Did you mean 'layer1.0.conv1'"),
    ],
)
def test_invalid_structures_are_refused(space, change, message):
    with pytest.raises(InputError, match=message):
        space.extract(Structure({**space.full().kept, **change}))


def test_invalid_arguments_are_refused(space):
    for call in (
        lambda: space.sample(keep=0),
        lambda: space.sample(keep=50),
        lambda: space.sample(seed=-1),
        lambda: space.cost({}),
        lambda: space.cost(Structure({})),
        lambda: space.cost_of(torch.ones(8)),
        lambda: space.gated([torch.ones(16)]),
        lambda: Structure.from_json({}),
    ):
        with pytest.raises(InputError):
            call()
