"""The loss and the scores of segmentation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hyperprune.engine.scores import measure, scored
from hyperprune.objectives.segmentation import MIOU, Segmentation, pixel_distillation
from hyperprune.protocols import Batch


def pictures(count=7, seed=0):
    """Of four classes, of which the masks lack the last. Some pictures are much easier than others."""
    generator = torch.Generator().manual_seed(seed)
    masks = torch.randint(3, (count, 5, 6), generator=generator)
    ease = 4 * torch.rand(count, 1, 1, 1, generator=generator)
    logits = torch.randn(count, 4, 5, 6, generator=generator) + ease * F.one_hot(masks, 4).movedim(3, 1)
    masks[:, 0] = 255
    return logits, masks


def scores_of(logits, masks, parts=1):
    objective, batches = Segmentation(), Batch.of(logits, masks).split(parts)
    return scored(objective, [measure(objective, lambda x: x, [batch]) for batch in batches])


def ious_of(logits, masks):
    true, guess = (x[masks != 255].numpy() for x in (masks, logits.argmax(1)))
    return [100 * np.sum((true == k) & (guess == k)) / np.sum((true == k) | (guess == k)) for k in range(3)]


@pytest.mark.parametrize("parts", [1, 3])
def test_scores_are_those_of_the_whole_set_however_it_is_shared(parts):
    logits, masks = pictures()
    scores, ious = scores_of(logits, masks, parts), ious_of(logits, masks)
    assert [scores.get(f"class_score/{k}") for k in range(4)] == pytest.approx([*ious, None])
    assert scores["miou"] == pytest.approx(np.mean(ious))
    assert scores["pixel_accuracy"] == pytest.approx(100 * (logits.argmax(1) == masks)[:, 1:].numpy().mean())
    assert scores["class_examples/1"] == (masks == 1).sum()


def test_a_guess_is_the_best_constant_mask():
    logits, masks = pictures()
    constants = [torch.eye(4)[k].view(1, 4, 1, 1).expand_as(logits) for k in range(4)]
    best = max(np.mean(ious_of(each, masks)) for each in constants)
    assert MIOU.guess(scores_of(logits, masks)) == pytest.approx(best)


def test_the_standard_error_is_the_bootstraps():
    logits, masks = pictures(60)
    draws = np.random.default_rng(0).integers(60, size=(400, 60))
    spread = np.std([np.mean(ious_of(logits[rows], masks[rows])) for rows in draws])
    assert scores_of(logits, masks)["standard_error"] == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_loss_is_cross_entropy_and_dice_over_labelled_pixels(smoothing):
    logits, masks = pictures()
    shares, true = logits.softmax(1).movedim(1, 3)[masks != 255], masks[masks != 255]
    dice = [2 * shares[true == k, k].sum() / (shares[:, k].sum() + (true == k).sum()) for k in range(3)]
    each = F.cross_entropy(logits, masks, ignore_index=255, label_smoothing=smoothing, reduction="none")
    weights = true.bincount()[true] ** -0.5
    entropy = (each[masks != 255] * weights).sum() / weights.sum()
    found = Segmentation(smoothing).loss(lambda x: x, Batch.of(logits, masks))["loss"]
    torch.testing.assert_close(found, entropy + 1 - sum(dice) / 3)


def test_pictures_without_a_label_teach_nothing_and_score_nothing():
    logits, masks = pictures()[0].requires_grad_(), torch.full((7, 5, 6), 255)
    loss = Segmentation().loss(lambda x: x, Batch.of(logits, masks))["loss"]
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()
    assert scores_of(logits, masks)["miou"] == 0


def test_outputs_that_are_not_finite_have_no_score():
    logits, masks = pictures()
    logits[3, 0, 0, 0] = torch.nan
    assert not MIOU.is_finite(scores_of(logits, masks))


def test_distillation_is_the_mean_divergence_of_a_pixel():
    ours, theirs = pictures()[0], pictures(seed=1)[0]
    p, q = (theirs / 2).softmax(1), (ours / 2).softmax(1)
    torch.testing.assert_close(pixel_distillation(ours, theirs, 2), 4 * (p * (p / q).log()).sum(1).mean())
