import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models

from hyperprune.config.slimmable import InPlaceConfig
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.errors import InputError
from hyperprune.models.widths import Widths
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.widths import ClassifyWidths, widths_loss
from hyperprune.store.folder import load_model, save_model
from hyperprune.store.norms import read_norms, save_norms
from slimmable import jobs
from toys import Blobs, convnet, seeded

IMAGES = Blobs().images[:6]


def test_a_narrow_width_is_the_leading_block_with_norms_of_its_own():
    widths = Widths(jobs.classifier(), [0.55])  # 6 of 12 channels, and 11 of 20
    net = widths.model.net
    x = F.conv2d(IMAGES, net[0].weight[:6], net[0].bias[:6], padding=1)
    x = F.conv2d(
        F.batch_norm(x, None, None, training=True).relu(), net[3].weight[:11, :6], net[3].bias[:11], padding=1
    )
    expected = F.linear(
        F.batch_norm(x, None, None, training=True).relu().mean((2, 3)), net[9].weight[:, :11], net[9].bias
    )
    found = widths.logits(1, IMAGES)
    torch.testing.assert_close(found, expected)

    (wanted,) = torch.autograd.grad(expected.square().sum(), net[3].weight)
    found.square().sum().backward()
    torch.testing.assert_close(net[3].weight.grad, wanted)
    assert net[1].weight.grad is None and not net[1].running_mean.any()
    assert widths.norms()[0.55]["1.running_mean"].any() and "0.weight" not in widths.norms()[0.55]
    blocks = (net[0].weight.grad[:6], wanted[:11, :6], net[9].weight.grad[:, :11])
    assert widths.slimmable.gradient_norm(1) == pytest.approx(
        sum(b.norm().item() for b in blocks) / 3, rel=1e-4
    )


BACKBONES = {
    "resnet": lambda: models.resnet18(num_classes=4),
    "concatenations": lambda: models.DenseNet(8, (2, 2), 16, num_classes=4),
    "attention": lambda: models.VisionTransformer(32, 8, 2, 4, 32, 64, num_classes=4),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_each_extracted_width_gives_the_slimmable_networks_output_with_less_work(tmp_path, name):
    net = seeded(BACKBONES[name])
    nn.init.normal_([layer for layer in net.modules() if isinstance(layer, nn.Linear)][-1].weight, std=0.1)
    widths, images, flops = Widths(jobs.classifier(net, size=32), [0.5, 0.25]), torch.rand(4, 3, 32, 32), []
    for own in widths.norms().values():
        for tensor in own.values():
            tensor += (torch.rand(tensor.shape) / 4).to(tensor.dtype)
    for number in range(3):
        with FlopCounterMode(display=False) as counter:
            expected = widths.eval().logits(number, images)
        flops.append(counter.get_total_flops())
        save_model(widths.extract(number), tmp_path)
        loaded = load_model(tmp_path, lambda num_classes: BACKBONES[name]())
        torch.testing.assert_close(loaded(images), expected, atol=1e-4, rtol=0)
    # The transformer's patch embedding and residual stream stay whole.
    assert flops[2] < flops[1] < (0.85 if name == "attention" else 0.5) * flops[0]


def test_norms_come_back_from_their_file_and_an_untrained_width_is_refused(tmp_path):
    trained = Widths(jobs.classifier(), [0.5, 0.25])
    trained.logits(2, IMAGES)
    save_norms(trained.norms(), tmp_path)
    again = Widths(jobs.classifier(), [0.25])
    again.load_norms(read_norms(tmp_path))
    torch.testing.assert_close(again.eval().logits(1, IMAGES), trained.eval().logits(2, IMAGES))
    with pytest.raises(InputError, match=r"not trained at width 0\.75, only at 1, 0\."):
        Widths(jobs.classifier(), [0.75]).load_norms(read_norms(tmp_path))


def test_a_model_without_a_linear_head_is_refused():
    with pytest.raises(InputError, match="does not end in one linear layer"):
        Widths(jobs.classifier(nn.Sequential(convnet(), nn.Softmax(1))))


@pytest.mark.parametrize("soft", [0, 0.5, 1])
def test_in_place_distillation_follows_its_formula(soft):
    full, narrow, labels = (
        torch.randn(5, 4, requires_grad=True),
        torch.randn(5, 4),
        torch.tensor([0, 1, 2, 3, 0]),
    )
    imitation = -(full.softmax(1) * narrow.log_softmax(1)).sum(1).mean()
    expected = F.cross_entropy(full, labels) + soft * imitation + (1 - soft) * F.cross_entropy(narrow, labels)
    found = widths_loss([1, 0.5], [full, narrow], labels, soft, Classification())["loss"]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, full) for x in (found, F.cross_entropy(full, labels)))
    )


def test_supervised_training_teaches_every_width():
    widths, course, curves = (
        Widths(jobs.classifier(), [0.5]),
        StepRange(40, 20, validate=30, keep_best=True),
        [],
    )
    task = ClassifyWidths(
        widths, TrainConfig(2, 22, lr=0.05).resolved(88), InPlaceConfig(), course, Classification()
    )
    jobs.engine(record=lambda values, _: curves.append(values)).fit(task, Blobs(), course)
    assert min(curves[1]["val/width1/top1"], curves[1]["val/width0.5/top1"]) > 90
    assert curves[1]["gradient_norm/width1"] > curves[1]["gradient_norm/width0.5"] > 0
