from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

import hyperprune
from hyperprune.errors import HyperpruneError
from hyperprune.protocols import Batch
from hyperprune.structure import Structure
from hyperprune.structure.compensation import compensate
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.reconstruction import refit
from toys import Blobs, convnet, seeded


def loader():
    data = Blobs(97)  # the last batch has one example
    return DataLoader(TensorDataset(data.images, data.labels), 16, shuffle=True)


def macs(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        model.eval()(*inputs)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("method", ["hypernet", "logits", "magnitude", "uniform"])
def test_each_method_meets_the_budget_and_leaves_the_model_alone(method):
    model, x = seeded(convnet, widths=(24, 40)), torch.rand(1, 3, 8, 8)
    before, random_state = deepcopy(model.state_dict()), torch.get_rng_state()
    result = hyperprune.prune(model, loader(), "macs=40%", method, steps=10)
    assert torch.equal(torch.get_rng_state(), random_state) and model.training
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in result.model.parameters())
    assert result.cost.macs == macs(result.model, x)
    assert 0.38 <= result.cost.macs / macs(model, x) <= 0.4
    assert hyperprune.prune(model, loader(), "macs=40%", method, steps=10).structure == result.structure


@pytest.mark.parametrize("method", ["hypernet", "logits"])
def test_the_search_finds_the_channels_that_matter(method):
    """Half of the units decide the label. The others have larger weights, and cancel in pairs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 4, bias=False))
    noise = torch.randn(2, 4)
    model[0].weight.data = torch.cat([0.1 * noise.repeat(2, 1), torch.eye(4)])
    model[2].weight.data = torch.cat([30 * noise.T, -30 * noise.T, 6 * torch.eye(4)], 1)
    x = torch.rand(256, 4)
    batches = list(zip(x.split(64), x.argmax(1).split(64), strict=True))
    assert hyperprune.prune(model, batches, "macs=50%", method, steps=300).structure.kept["0"] == (4, 5, 6, 7)
    assert hyperprune.prune(model, batches, "macs=50%", "magnitude").structure.kept["0"] == (0, 1, 2, 3)


def test_uniform_keeps_one_share_of_every_group():
    result = hyperprune.prune(seeded(convnet, widths=(16, 32, 48)), loader(), "macs=27%", "uniform", align=1)
    shares = [
        len(units) / width for units, width in zip(result.structure.kept.values(), (16, 32, 48), strict=True)
    ]
    assert shares == pytest.approx([0.5] * 3, abs=0.05)


def test_a_segmentation_model_uses_its_own_loss_and_its_result_applies_to_a_fresh_model(tmp_path):
    def build():
        return nn.Sequential(*convnet()[:6], nn.Conv2d(20, 1, 1))

    images = Blobs().images
    batches = iter([(part, part.mean(1, keepdim=True)) for part in images.split(8)])
    result = hyperprune.prune(seeded(build), batches, "params=50%", steps=20, loss=F.mse_loss)
    result.save(tmp_path)
    expected, fresh = result.model.eval()(images), build().eval()
    assert torch.equal(hyperprune.apply(tmp_path, fresh)(images), expected)
    assert torch.equal(hyperprune.load(tmp_path, build=build)(images), expected)
    untrained = hyperprune.apply(tmp_path, fresh, weights=False)
    assert torch.equal(untrained[0].weight, fresh[0].weight[list(result.structure.kept["0"])])
    with pytest.raises(hyperprune.InputError):
        hyperprune.apply(tmp_path, convnet(widths=(5, 7)))


class Detector(nn.Module):
    """Returns its loss in training mode, as torchvision's detectors do."""

    def __init__(self):
        super().__init__()
        self.body = convnet()

    def forward(self, images, boxes=None):
        found = self.body(images)
        return {"box": F.l1_loss(found, boxes)} if self.training and boxes is not None else found


def test_a_model_that_computes_its_own_loss():
    batches = [{"images": part, "boxes": torch.rand(len(part), 4)} for part in Blobs().images.split(8)]
    result = hyperprune.prune(
        seeded(Detector),
        batches,
        steps=5,
        batch_loss=lambda model, batch: model(batch["images"], batch["boxes"])["box"],
        example_input=batches[0]["images"],
    )
    assert isinstance(result.model, Detector) and result.cost.macs <= result.dense_cost.macs / 2


def test_the_backbone_of_a_torchvision_detector_is_pruned_under_the_detectors_loss(tmp_path):
    def build():
        backbone = convnet(widths=(16, 24, 8))[:9]
        backbone.out_channels = 8
        anchors = AnchorGenerator(((4, 8),), ((1.0,),))
        return RetinaNet(backbone, 2, min_size=8, max_size=8, anchor_generator=anchors, size_divisible=8)

    targets = [{"boxes": torch.tensor([[1.0, 1, 6, 6]]), "labels": torch.tensor([1])}] * 4
    batches = [(list(part), targets) for part in Blobs(8).images.split(4)]
    result = hyperprune.prune(
        seeded(build),
        batches,
        steps=5,
        part="backbone",
        batch_loss=lambda net, batch: sum(net(*batch).values()),
    )
    x = torch.rand(1, 3, 8, 8)
    assert macs(result.model.backbone, x) == result.cost.macs <= macs(build().backbone, x) / 2
    result.save(tmp_path)
    again = hyperprune.apply(tmp_path, build()).eval()
    assert torch.equal(again.backbone(x), result.model.backbone(x))
    assert again(list(x))[0].keys() == {"boxes", "scores", "labels"}
    assert result.dense_model_cost.macs == macs(build(), list(x))
    assert result.model_cost.macs == macs(again, list(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "hypernt"}, "hypernet"),
        ({"budget": "macs=0.01%"}, "out of reach"),
        ({"budget": "macs=0.5"}, "macs=50%"),
        ({"part": "backbone"}, "no module"),
        ({"part": []}, "part: expected the path of a submodule"),
        ({"part": ["0", ""]}, "part: '0' is within"),
        ({"part": ["0", "3"], "example_input": torch.rand(2, 3, 8, 8)}, "example_input: each"),
        ({"epochs": -1}, "epochs"),
        ({"lr": "high"}, "lr: expected"),
        ({"val_loader": []}, "val_loader: yields no batch"),
        ({"val_loader": torch.rand(4, 3, 8, 8)}, "val_loader: expected batches"),
        ({"val_loader": [(torch.rand(4, 5), torch.arange(4))]}, "val_loader: the model fails"),
        ({"loader": [torch.rand(4, 3, 8, 8)], "loss": F.mse_loss}, "loss: the batches have no targets"),
        ({"loader": [torch.full((4, 3, 8, 8), torch.nan)]}, "loader: a batch holds NaN"),
        ({"part": nn.ReLU()}, "part: expected"),
        ({"model": convnet}, "Expected an nn.Module"),
        ({"method": ["logits"]}, "method: expected"),
        ({"budget": 0.5}, "not a budget"),
        ({"steps": 2.5}, "steps: expected a whole number"),
        ({"seed": None}, "seed: expected"),
        ({"align": "8"}, "align: expected"),
        ({"exclude": 3}, "exclude: expected"),
        ({"latency": "onnxruntime"}, "latency: expected"),
        ({"example_input": "images"}, "holds no data"),
        ({"loss": float}, "loss: expected a function"),
        ({"loss": lambda outputs, _: outputs}, "loss: returns shape"),
        ({"batch_loss": lambda batch: batch}, "The loss fails.*TypeError"),
        ({"loader": None}, "loader: expected batches"),
        ({"loader": torch.rand(4, 3, 8, 8)}, "loader: expected batches"),
        ({"loader": [(torch.full((4, 3, 8, 8), torch.nan), torch.arange(4))]}, "loader: a batch holds NaN"),
        ({"steps": 0}, "steps"),
        ({"loader": []}, "no batch"),
        ({"loader": [{"pictures": torch.rand(4, 3, 8, 8)}]}, "batch_loss"),
        ({"loader": [(torch.rand(4, 3, 8, 8), torch.rand(4, 9))]}, "Give `loss`"),
    ],
)
def test_bad_arguments_say_what_to_change(arguments, message):
    with pytest.raises(hyperprune.InputError, match=message):
        hyperprune.prune(**{"model": convnet(), "loader": loader()} | arguments)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("3.weight", torch.nan, "weights.*\n  3.weight holds NaN"),
        ("0.bias", -torch.inf, "0.bias holds NaN or infinity"),
        ("4.running_var", -1, "4.running_var holds a negative variance"),
    ],
)
def test_unsound_weights_are_named(name, value, message):
    model = convnet()
    model.state_dict()[name][0] = value
    with pytest.raises(hyperprune.InputError, match=message):
        hyperprune.trace(model, torch.rand(2, 3, 8, 8))
    with pytest.raises(hyperprune.InputError, match=message):
        hyperprune.prune(model, loader(), method="magnitude")


def test_a_model_that_overflows_only_in_eval_mode_is_refused():
    model = seeded(convnet)
    model[1].running_mean.fill_(-3e38)
    model[1].running_var.zero_()
    with pytest.raises(hyperprune.InputError, match="outputs are not finite in eval mode"):
        hyperprune.prune(model, loader(), method="magnitude")


def test_a_cut_whose_outputs_are_not_finite_is_not_returned():
    class Dividing(nn.Sequential):
        def forward(self, x):
            return 1 / super().forward(x)

    model = Dividing(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False))
    model[0].weight.data, model[2].weight.data = torch.tensor([[-9.0, -9], [1, 1]]), torch.ones(2, 2)
    with pytest.raises(HyperpruneError, match="pruned model's outputs are not finite"):
        hyperprune.prune(model, [(torch.ones(2, 2), torch.arange(2))], method="magnitude")


def test_recalibration_takes_the_plain_mean_of_the_batches():
    norm = nn.BatchNorm1d(3).eval()
    norm.running_mean.fill_(100)
    parts = torch.randn(4, 10, 3, generator=torch.Generator().manual_seed(0))
    recalibrate(norm, [Batch(part, part, 10) for part in parts], lambda batch: norm(batch.inputs))
    torch.testing.assert_close(norm.running_mean, parts.mean((0, 1)))
    torch.testing.assert_close(norm.running_var, parts.var(1).mean(0))
    assert (norm.training, norm.momentum, norm.track_running_stats) == (False, 0.1, True)


def test_compensation_restores_channels_that_the_kept_ones_determine():
    torch.manual_seed(0)
    dense, images = convnet(norm=False, widths=(6, 8)).eval(), Blobs().images
    for tensor in (dense[0].weight, dense[0].bias):
        tensor.data[3:] = 2 * tensor.data[:3]
    space = hyperprune.trace(dense, images[:2])
    structure = Structure({"0": [0, 1, 2], "3": range(8)})
    small = space.extract(structure)
    lost = (small(images) - dense(images)).abs().max()
    compensate(dense, small, space.cut(structure), Blobs().batches("train", 30), lambda b: dense(b.inputs))
    assert lost > 0.01 and (small(images) - dense(images)).abs().max() < lost / 50


def test_refitting_restores_a_channel_that_is_another_one_moved_and_keeps_batch_norms_function():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(1, 2, 3, padding=1, bias=False),
        nn.Conv2d(2, 3, 3, 2, 2, dilation=2),
        nn.BatchNorm2d(3),
    )
    dense, images = nn.Sequential(*layers).eval(), F.pad(torch.randn(64, 1, 8, 8), (2, 2, 2, 2))
    dense[0].weight.data.zero_()[:, 0, 1, ::2] = torch.eye(2)  # the left neighbour, and the right
    dense[1].weight.data[:, 1, :, 2] = 0  # so a tap of the first channel can stand in for each of the second
    space = hyperprune.trace(dense, images[:2])
    structure = Structure({"0": [0]})
    small, fresh = space.extract(structure), F.pad(torch.randn(8, 1, 8, 8), (2, 2, 2, 2))
    lost = (small(fresh) - dense(fresh)).abs().max()
    refit(dense, small, space.cut(structure), lambda: dense(images), lambda: small(images))
    assert lost > 0.3 and (small(fresh) - dense(fresh)).abs().max() < lost / 100
    torch.testing.assert_close(small(images), small.train()(images), atol=1e-3, rtol=1e-3)
