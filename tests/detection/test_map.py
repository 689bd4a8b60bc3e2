"""mAP against values that are worked out by hand, and against pycocotools as people call it."""

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hyperprune.engine.scores import measure, scored
from hyperprune.models.detection.raw import Detections
from hyperprune.objectives.detection import BOX_MAP, Detection
from hyperprune.objectives.predictions import Listed
from hyperprune.protocols import RANKS, Batch

NONE = [0, 0, 0, 0, -1, 0]


def batch_of(found, true):
    """Rows of a box, its class, and its score or crowd."""
    found, true = torch.as_tensor(found).float(), torch.as_tensor(true).float()
    return Batch.of(Detections(found[..., :4], found[..., 5], found[..., 4].long()), true)


def scores_of(*processes):
    return scored(Detection(), [measure(Detection(), lambda x: x, batches) for batches in processes])


def drawn(pictures, seed):
    """Scores have ties. Class 3 is never there, and class 4 only as a crowd."""
    random = np.random.default_rng(seed)
    corner, sides = random.uniform(0, 80, (pictures, 4, 2)), random.uniform(8, 40, (pictures, 4, 2))
    boxes, classes = (
        np.concatenate([corner, corner + sides], 2),
        random.choice([-1, 0, 1, 2, 4], (pictures, 4, 1)),
    )
    true = np.concatenate([boxes, classes, (random.random(classes.shape) < 0.1) | (classes == 4)], 2)
    guesses = np.where(random.random(classes.shape) < 0.8, classes, random.integers(-1, 4, classes.shape))
    found = [boxes + random.normal(0, 1.5, boxes.shape), guesses, random.random(classes.shape).round(1)]
    return np.concatenate(found, 2).astype("f4"), true.astype("f4")


def test_by_hand(capsys):
    true = [[[0, 0, 10, 10, 0, 0], [20, 20, 30, 30, 2, 0]], [NONE, NONE], [[0, 0, 50, 50, 0, 1], NONE]]
    found = [
        [[0, 0, 10, 7.2, 0, 0.8], NONE],  # a hit at the five IoUs up to 0.7
        [[0, 0, 10, 10, 0, 0.9], [0, 0, 10, 10, 1, 0.9]],  # a better false one, and one of an absent class
        [[5, 5, 15, 15, 0, 0.95], NONE],  # in the crowd
    ]
    scores = scores_of([batch_of(found, true)])
    expected = {"class_score/0": 25, "class_score/2": 0, "class_examples/0": 1, "class_examples/2": 1}
    assert {k: v for k, v in scores.items() if "/" in k} == pytest.approx(expected)
    assert [scores[k] for k in ("map", "ap50", "ap75", "examples")] == pytest.approx([12.5, 25, 0, 3])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("true", [[0, 0, 9, 9, 0, 0], NONE])
def test_without_any_detection(true):
    scores = scores_of([batch_of(np.zeros((2, 0, 6)), [[true], [NONE]])])
    assert (scores["map"], scores["ap50"], BOX_MAP.interval(scores)) == (0, 0, (0, 0))
    assert BOX_MAP.is_finite(scores) and not BOX_MAP.beats_guessing(scores)


def test_as_pycocotools_is_called():
    """It takes equal scores in the order of the pictures' ids."""
    found, true = drawn(30, 0)
    ids = (3 * np.random.default_rng(0).permutation(30)).tolist()

    def entries(rows, last):
        return [
            {"image_id": i, "category_id": int(k), "bbox": [a, b, c - a, d - b], "area": 1, last: value}
            for i, picture in zip(ids, rows.tolist(), strict=True)
            for a, b, c, d, k, value in picture
            if k >= 0
        ]

    truth = COCO()
    truth.dataset = {
        "images": [{"id": i} for i in ids],
        "categories": [{"id": k} for k in range(5)],
        "annotations": [each | {"id": i + 1} for i, each in enumerate(entries(true, "iscrowd"))],
    }
    truth.createIndex()
    coco = COCOeval(truth, truth.loadRes(entries(found, "score")), "bbox")
    coco.evaluate(), coco.accumulate(), coco.summarize()
    listed = Listed(list(map(str, range(30))), np.zeros((30, 2)), ids)
    shares = (
        measure(Detection(), lambda x: x, [batch_of(found[rows], true[rows])]) | {RANKS: listed.ranks(rows)}
        for rows in (range(0, 30, 2), range(1, 30, 2))
    )
    scores = scored(Detection(), [*shares, {RANKS: listed.ranks([])}])
    assert [scores[name] for name in ("map", "ap50", "ap75")] == pytest.approx(100 * coco.stats[:3])


def test_any_number_of_processes_gives_the_same_scores():
    found, true = drawn(30, 1)
    shares = [batch_of(found[rank::3], true[rank::3]).split(rank + 1) for rank in range(3)]
    assert scores_of(*shares, []) == scores_of([batch_of(found, true)])


def test_the_standard_error_is_the_spread_over_sets():
    sets = [scores_of([batch_of(*drawn(40, seed))]) for seed in range(16)]
    spread, error = np.std([each["map"] for each in sets]), np.mean([each["standard_error"] for each in sets])
    assert 0.6 < error / spread < 1.6


def test_a_young_detector_does_not_collapse_and_a_grown_one_does():
    def at(value, **more):
        return {"map": value, "standard_error": value / 20, **more}

    assert not BOX_MAP.collapsed(at(0), at(0.4)) and not BOX_MAP.collapsed(at(38), at(41))
    assert BOX_MAP.collapsed(at(3), at(41)) and BOX_MAP.collapsed(at(0.4, nonfinite=5), at(0.4))
