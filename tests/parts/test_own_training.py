"""Own optimisers and losses, averaged weights and batch augmentation, against plain loops."""

import logging
import random
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperprune.config.training import DistillConfig, EngineConfig, TrainConfig
from hyperprune.data.batchwise import augmented, changed, changes_for
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.engine.optimisers import for_weights
from hyperprune.errors import InputError
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.distillation import distillation
from hyperprune.objectives.user_loss import with_own_loss
from hyperprune.plan.parts import Handed
from hyperprune.plan.watched import used_text
from hyperprune.protocols import Batch
from hyperprune.pruning.finetune import distilled
from hyperprune.pruning.tryout import try_change, try_optimiser
from toys import Blobs, classify, convnet, scores_of, seeded

ENGINE = Engine(0, config=EngineConfig(precision="fp32"))


def config_of(**settings):
    return TrainConfig(**{"epochs": 3, "batch_size": 22, "warmup_epochs": 0} | settings).resolved(88)


def plain_loop(model, optimiser, after=lambda done: None):
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 12)
    for done, batch in enumerate(islice(Blobs().feed(22, 0), 12), 1):
        optimiser.zero_grad()
        F.cross_entropy(model(batch.inputs), batch.labels).backward()
        optimiser.step()
        schedule.step()
        after(done)


def test_the_schedule_scales_the_rate_that_an_own_optimiser_has():
    def make(params):
        return torch.optim.RMSprop([{"params": params[:2], "lr": 0.001}, {"params": params[2:]}], 0.004)

    ours, theirs = seeded(convnet, norm=False), seeded(convnet, norm=False)
    ENGINE.fit(classify(ours, config_of(optimizer=Handed.of(make)), 12), Blobs(), StepRange(12, 4))
    plain_loop(theirs, make(list(theirs.parameters())))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "make, settings, rate, decays",
    [
        (lambda params, lr: torch.optim.SGD(params, lr), {}, 0.001, [0]),
        (lambda params, lr=0.3: torch.optim.SGD(params, lr), {}, 0.3, [0]),
        (lambda params, lr=0.3: torch.optim.SGD(params, lr), {"lr": 0.02}, 0.02, [0]),
        (lambda params, lr, wd: torch.optim.SGD(params, lr, weight_decay=wd), {}, 0.001, [5e-4, 0]),
        (
            lambda params, **kw: torch.optim.Adam(params, **kw),
            {"lr": 0.02, "weight_decay": 0.1},
            0.02,
            [0.1, 0],
        ),
        (lambda model: torch.optim.SGD(model.parameters(), 0.7, weight_decay=0.2), {}, 0.7, [0.2]),
        (torch.optim.Adagrad, {"weight_decay": 0.1, "decay_biases": True}, 0.01, [0.1]),
    ],
)
def test_an_optimiser_gets_what_it_names(make, settings, rate, decays):
    groups = for_weights(convnet(), config_of(optimizer=Handed.of(make), **settings), 12).core.param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(rate, each) for each in decays]


def test_what_would_be_ignored_or_not_resumed_is_said(caplog):
    class Counting(torch.optim.SGD):
        steps = 0

        def step(self):
            self.steps += 1
            self.param_groups[0]["params"][0].data *= 1 - 1 / (1 + self.steps)

    own = np.random.default_rng()
    with caplog.at_level(logging.WARNING, "hyperprune"):
        try_optimiser(convnet(), TrainConfig(optimizer=Handed.of(lambda params: Counting(params)), lr=0.1))
        try_change(
            *changes_for([Handed.of(lambda images: images * own.random())], 4), next(Blobs().feed(4, 0))
        )
    for words in ("pretrain.lr is not used", "state outside its state_dict", "a generator of its own"):
        assert words in caplog.text


def test_an_own_loss_takes_the_labels_share_under_distillation_and_leaves_the_scores():
    student, teacher, batch = seeded(convnet).eval(), convnet().eval(), next(Blobs().feed(22, 0))
    own = with_own_loss(Classification(), TrainConfig(loss=Handed.of(nn.MultiMarginLoss)), lambda same: same)
    found = distilled(own, teacher, DistillConfig(alpha=0.3), None, 0).loss(student, batch)["loss"]
    logits = student(batch.inputs)
    soft = distillation(logits, teacher(batch.inputs), 4)
    torch.testing.assert_close(found, 0.7 * F.multi_margin_loss(logits, batch.labels) + 0.3 * soft)
    torch.testing.assert_close(own.statistics(student, batch), Classification().statistics(student, batch))


def test_the_average_is_validated_and_handed_on_with_its_own_statistics():
    ours, theirs, curves = seeded(convnet), seeded(convnet), []
    config = config_of(lr=0.05, weight_decay=0, nesterov=False, ema=0.4)
    engine = replace(ENGINE, record=lambda values, step: curves.append(values))
    engine.fit(classify(ours, config, 12), Blobs(), StepRange(12, 4, validate=22))

    mean = deepcopy(theirs)

    def average(done):
        decay = min(0.4, done / (done + 9))
        for old, new in zip(mean.parameters(), theirs.parameters(), strict=True):
            old.data = decay * old.data + (1 - decay) * new.data

    plain_loop(theirs, torch.optim.SGD(theirs.parameters(), 0.05, 0.9), average)
    torch.optim.swa_utils.update_bn(islice(Blobs().feed(22, 0, "calibration"), 16), mean)
    for name, value in mean.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(ours.state_dict()[name], value, atol=1e-4, rtol=1e-3)
    scores = scores_of(mean.eval(), Blobs().batches("val", 22))
    assert curves[-1]["val/loss"] == pytest.approx(scores["loss"], rel=1e-3)


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
@pytest.mark.parametrize("shape", [(3, 8, 8), (2, 3, 8, 8)])
def test_labels_are_mixed_as_the_pixels_are(name, shape):
    classes, values = torch.arange(4), torch.tensor([0.0, 0.2, 0.5, 1.0])
    images, mixed = values.view(4, *[1] * len(shape)).expand(4, *shape), 0
    for seed in range(6):
        inputs, rows, _ = changed(changes_for([name], 4), Batch.of(images, classes), seed)
        torch.testing.assert_close(inputs.flatten(1).mean(1), rows @ values)
        numbers = changed(changes_for([name], 1), Batch.of(images, values[:, None].double()), seed).labels
        torch.testing.assert_close(numbers[:, 0].float(), rows @ values)
        mixed += bool(rows.max() < 0.99)
    assert mixed


def test_vertical_flips_turn_some_examples_and_are_refused_for_signals():
    images = torch.rand(64, 1, 4, 4)
    turned = changed(changes_for(["vflip"], 2), Batch.of(images), 0).inputs
    same, flipped = ((turned == each).flatten(1).all(1) for each in (images, images.flip(2)))
    assert (same ^ flipped).all() and 16 < flipped.sum() < 48
    with pytest.raises(InputError, match="vflip needs a height and a width"):
        changed(changes_for(["vflip"], 2), Batch.of(images[:, 0]), 0)


def test_only_the_training_stream_is_changed_and_by_its_position_alone():
    def noise(images):
        return images.numpy() + np.random.rand() + random.random() + float(torch.rand(()))

    source = partial(augmented, changes_for([Handed.of(noise), "mixup"], 4), source=Blobs())
    before = random.getstate()
    first, second = islice(source(0).feed(8, 0), 2)
    assert random.getstate() == before and first.labels.shape == (8, 4)
    torch.testing.assert_close(next(source(0).feed(8, 0, start=1)), second, atol=0, rtol=0)
    assert not torch.equal(next(source(1).feed(8, 0)).inputs, first.inputs)
    for stream in ("search", "sample", "calibration"):
        torch.testing.assert_close(next(source(0).feed(8, 0, stream)), next(Blobs().feed(8, 0, stream)))


def test_a_part_depends_on_what_it_can_reach_in_its_file():
    text = "A = 1\ndef helper(): return 2\ndef part(): return helper()\ndef other(): return 3\n"
    for old, matters in (("1", True), ("2", True), ("3", False)):
        assert (used_text(text.replace(old, "9"), "part") != used_text(text, "part")) == matters
    for reaching in ("TABLE = [other]\n", "globals()\n"):
        assert "return 3" in used_text(text + reaching, "part")
