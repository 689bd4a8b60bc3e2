"""What an evaluation keeps of a segmenter's and of a detector's test split."""

import csv
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from hyperprune.models.detection.raw import Detections
from hyperprune.objectives.boxes_kept import KeepsBoxes
from hyperprune.objectives.gallery import Gallery
from hyperprune.objectives.masks_kept import KeepsMasks
from hyperprune.objectives.predictions import Listed
from hyperprune.store.samples import read_samples


def _info(count, clients=()):
    return SimpleNamespace(
        classes=["a", "b", "c"], shape=(3, 20, 40), counts={"test": count}, clients=clients
    )


def _logits(masks):
    return one_hot(masks, 3).permute(0, 3, 1, 2).float()


def _sheet(folder):
    with (folder / "predictions.csv").open(encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def test_each_mask_is_scored_on_its_labelled_pixels(tmp_path):
    truth = torch.tensor([[[0, 0, 0, 1, 1, 255]], [[255] * 6]])
    found = torch.tensor([[[0, 0, 1, 1, 2, 0]], [[1] * 6]])
    task = KeepsMasks()
    task.save(tmp_path, Listed(["=a.png", "b.png"], None), task.predictions(_logits(found), truth))
    assert _sheet(tmp_path) == [["'=a.png", "50.0", "60.0", "5"], ["b.png", "", "", "0"]]  # 2/3 and 1/3


def _gallery(rows, masks, clients=()):
    gallery = Gallery(_info(len(masks), clients))
    for part in torch.tensor(rows).split(7):
        pictures = (part / 255).view(-1, 1, 1, 1).expand(-1, 3, 20, 40)
        gallery.offer(part.tolist(), pictures, KeepsMasks().scenes(_logits(2 - masks[part]), masks[part]))
    return gallery


def test_any_number_of_processes_keeps_the_same_few_pictures(tmp_path):
    masks = torch.zeros(120, 20, 40, dtype=torch.int64)
    masks[[33, 36, 119], :, 20:] = 2
    one, two = _gallery(range(120), masks), _gallery(range(1, 120, 2), masks)
    assert len(pickle.dumps(one.picks)) < 7 * 5 * 20 * 40
    two.join([_gallery(range(0, 120, 2), masks).picks])
    for gallery in (one, two):
        gallery.save(tmp_path, Listed([*map(str, range(120))], np.tile([300, 300], (120, 1))))
        samples, classes = read_samples(tmp_path)
        assert [each.name for each in samples] == ["0", "33", "40", "60", "80", "119"] and len(classes) == 3
        assert samples[1].picture.size == (40, 40) and samples[1].picture.getpixel((9, 9)) == (33, 33, 33)
        assert samples[1].truth[0, [0, 39]].tolist() == [0, 2] == samples[1].prediction[0, [39, 0]].tolist()
    assert not _gallery(range(120), masks, clients=["hospital"]).picks


@pytest.mark.parametrize("ids", [(), ([17, 4], [1, 5, 9])])
def test_detections_are_in_each_pictures_own_pixels_and_pycocotools_reads_them(tmp_path, ids):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    padding = [0, 0, 0, 0, -1, 0]
    labels = torch.tensor(
        [[[4, 2, 12, 10, 1, 0], [20, 0, 40, 20, 2, 1], [0, 12, 8, 20, 0, 0]], [padding] * 3]
    )
    boxes = torch.tensor([[[4, 2, 12, 10], [4, 2, 12, 9], [22, 2, 26, 6], [0, 12, 8, 20]], [[0] * 4] * 4])
    scores, classes = torch.tensor([[0.9, 0.8, 0.7, 0.1], [0] * 4]), torch.tensor([[1, 1, 2, 0], [-1] * 4])
    task = KeepsBoxes()
    task.info = _info(2)
    listed = Listed(["x/1.jpg", "y/1.jpg"], np.array([[200, 80], [30, 30]]), *ids)
    task.save(tmp_path, listed, task.predictions(Detections(boxes, scores, classes), labels.float()))

    assert _sheet(tmp_path) == [["x/1.jpg", "50.0", "2", "1", "1", "1"], ["y/1.jpg", "", "0", "0", "0", "0"]]
    first, *others = json.loads((tmp_path / "detections.json").read_text())
    named = {"image_id": 17, "category_id": 5} if ids else {"image_id": "x/1.jpg", "category_id": 1}
    assert first == named | {"bbox": [8, 20, 16, 80], "score": 0.9} and len(others) == 3
    truth = COCO(tmp_path / "annotations.json")
    judge = COCOeval(truth, truth.loadRes(str(tmp_path / "detections.json")), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    assert judge.stats[0] == pytest.approx(1)
