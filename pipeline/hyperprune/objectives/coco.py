"""COCO's average precision, by pycocotools: Lin et al., Microsoft COCO, ECCV 2014."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np

from hyperprune.errors import InputError

_GROUPS = 20  # of pictures, which the jackknife leaves out in turn
_RECALLS = np.linspace(0, 1, 101)


class Picture(NamedTuple):
    found: np.ndarray  # a row for each box: x1, y1, x2, y2, the class and the score
    true: np.ndarray  # likewise, with 1 for a crowd in the last place


class Precisions(NamedTuple):
    """From 0 to 1, of the classes that have boxes."""

    by_class: dict[int, np.ndarray]  # at each IoU of 0.5, 0.55, ... 0.95
    error: float  # the standard error of their mean, over draws of the pictures


def pycocotools() -> tuple[Any, Any]:
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError:
        raise InputError(
            "task: detection needs pycocotools. Install it with `pip install 'hyperprune[detection]'`."
        ) from None
    return COCO, COCOeval


def average_precisions(pictures: Sequence[Picture]) -> Precisions:
    """With COCO's settings: objects of any area, and a class's best 100 boxes in each picture.

    Equal scores count in the order of the `pictures`.
    """
    classes = sorted({int(row[4]) for each in pictures for row in each.true if not row[5]})
    if not classes:
        return Precisions({}, 0.0)
    with redirect_stdout(io.StringIO()):
        true = _dataset([each.true for each in pictures], classes, "iscrowd")
        found = _dataset([each.found for each in pictures], classes, "score")
        evaluation = pycocotools()[1](true, found, "bbox")
        settings = evaluation.params
        settings.areaRng, settings.areaRngLbl, settings.maxDets = settings.areaRng[:1], ["all"], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precisions = evaluation.eval["precision"][..., 0, 0].mean(1).T
    matches = [[each for each in evaluation.evalImgs if each and each["category_id"] == k] for k in classes]
    return Precisions(dict(zip(classes, precisions, strict=True)), _error(matches, len(pictures)))


def _dataset(pictures: Sequence[np.ndarray], classes: list[int], last: str) -> Any:
    """`last` is COCO's name for the last number of a row."""
    rows = [(picture, *row) for picture, each in enumerate(pictures) for row in each.tolist()]
    dataset = pycocotools()[0]()
    dataset.dataset = {
        "images": [{"id": picture} for picture in range(len(pictures))],
        "categories": [{"id": k} for k in classes],
        "annotations": [
            {
                "id": number,  # 0 would mean that nothing was matched
                "image_id": picture,
                "category_id": int(k),
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                last: value,
            }
            for number, (picture, left, top, right, bottom, k, value) in enumerate(rows, 1)
        ],
    }
    dataset.createIndex()
    return dataset


def _error(matches: list[list[dict[str, Any]]], pictures: int) -> float:
    """The delete-a-group jackknife, from each class's matches in each picture."""
    groups = min(_GROUPS, pictures)
    left_out = np.array([_without_each_group(each, groups) for each in matches])
    return float(np.sqrt((groups - 1) * left_out.mean(0).var()))


def _without_each_group(matches: list[dict[str, Any]], groups: int) -> list[float]:
    """A class's average precision. Where a group holds all its objects, that one stays in."""
    order = np.argsort(-np.concatenate([each["dtScores"] for each in matches]), kind="stable")
    hit, ignored = (
        np.hstack([each[key] for each in matches])[:, order] > 0 for key in ("dtMatches", "dtIgnore")
    )
    own = np.array([each["image_id"] % groups for each in matches])
    group = own.repeat([len(each["dtScores"]) for each in matches])[order]
    objects = np.bincount(own, [np.sum(each["gtIgnore"] == 0) for each in matches], groups)
    values = []
    for number, rest in enumerate(objects.sum() - objects):
        counted = ~ignored & ((group != number) | (rest == 0))
        curves = (_average_precision(*pair, rest or objects.sum()) for pair in zip(hit, counted, strict=True))
        values.append(sum(curves) / len(hit))
    return values


def _average_precision(hit: np.ndarray, counted: np.ndarray, objects: float) -> float:
    hits = hit[counted].cumsum()
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
    return np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(hits / objects, _RECALLS)].mean()
