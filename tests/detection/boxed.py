"""A small set of pictures with boxes, and the network that `prepare` starts from."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from spatial_models import fitted_for

CLASSES = ["apple", "car", "kite"]  # red, green and blue; COCO has them too
FILE = Path(__file__).with_name("one_stage.py")


def scene(random):
    """A 48×64 picture, and rows of x, y, width, height and class. Each half has an object, mostly."""
    picture, rows = random.integers(0, 70, (48, 64, 3)), []
    for half in (0, 32):
        (width, height), kind = random.integers(12, 24, 2), random.integers(3)
        left, top = half + random.integers(32 - width), random.integers(48 - height)
        if random.random() < 0.85:
            picture[top : top + height, left : left + width, kind] += 180
            rows.append([left, top, width, height, kind])
    return picture.astype(np.uint8), np.array(rows, int).reshape(-1, 5)


def boxed(folder, names=CLASSES, count=32):
    """As COCO JSON."""
    random = np.random.default_rng(0)
    for split, total in {"train": count, "val": 8, "test": 11}.items():
        (folder / split).mkdir(parents=True)
        images, boxes = [], []
        for index in range(total):
            picture, rows = scene(random)
            Image.fromarray(picture).save(folder / split / f"{index}.png")
            images.append({"id": index, "file_name": f"{index}.png", "height": 48, "width": 64})
            boxes += [{"image_id": index, "bbox": box, "category_id": k + 1} for *box, k in rows.tolist()]
        content = {
            "images": images,
            "categories": [{"id": k, "name": name} for k, name in enumerate(names, 1)],
            "annotations": [each | {"id": i, "area": 1, "iscrowd": 0} for i, each in enumerate(boxes, 1)],
        }
        (folder / split / "_annotations.coco.json").write_text(json.dumps(content))
    shutil.copy(FILE, folder.parent / "nets.py")
    return folder


def trained(net, labels, steps=100, lr=0.004):
    """By torchvision's own forward. The data's class k has the label `labels[k]`."""
    random, optimiser = np.random.default_rng(1), torch.optim.Adam(net.train().parameters(), lr)
    for _ in range(steps):
        pictures, rows = zip(*(map(torch.tensor, scene(random)) for _ in range(4)), strict=True)
        boxes = [torch.cat([each[:, :2], each[:, :2] + each[:, 2:4]], 1).float() for each in rows]
        targets = [
            {"boxes": b, "labels": torch.tensor(labels)[r[:, 4]]} for b, r in zip(boxes, rows, strict=True)
        ]
        optimiser.zero_grad()
        sum(net([each.permute(2, 0, 1) / 255 for each in pictures], targets).values()).backward()
        optimiser.step()
    return net.eval()


def fitted(source, into, data=None, trains=False, **model):
    """The checked network, and those of the given weights that it takes."""
    return fitted_for("detection", source, into, data, trains, model)
