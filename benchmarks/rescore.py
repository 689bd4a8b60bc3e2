"""Score a segmentation or detection run again, from its ONNX files and the data's own, without hyperprune.

    python benchmarks/rescore.py RUN DATA

DATA has test/images/ and test/masks/, or is Pascal VOC with ImageSets/Main/test.txt.
"""

import argparse
import io
import json
import os
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image


def answer(runtime: Any, picture: Image.Image, card: dict[str, Any]) -> list[np.ndarray]:
    resized = picture.convert("RGB").resize(card["input_shape"][:0:-1], Image.Resampling.BILINEAR)
    return runtime.run(None, {"input": np.asarray(resized, np.float32).transpose(2, 0, 1)[None] / 255})


def miou(runtime: Any, card: dict[str, Any], data: Path) -> float:
    classes = len(card["classes"])
    confusion = np.zeros((classes, classes))
    for path in (data / "test/images").iterdir():
        guess = answer(runtime, Image.open(path), card)[0][0].argmax(0)
        mask = np.asarray(Image.open(data / "test/masks" / f"{path.stem}.png"))
        np.add.at(confusion, (mask[mask != 255], guess[mask != 255]), 1)
    hits = confusion.diagonal()
    return 100 * float(np.mean(hits / (confusion.sum(0) + confusion.sum(1) - hits)))


def coco_map(runtime: Any, card: dict[str, Any], data: Path) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    stems, true, found = (data / "ImageSets/Main/test.txt").read_text().split(), [], []

    def entry(image: int, label: int, x1: float, y1: float, x2: float, y2: float) -> dict[str, Any]:
        area = (x2 - x1) * (y2 - y1)
        return {"image_id": image, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": area}

    for image, stem in enumerate(stems):
        for each in ElementTree.parse(data / "Annotations" / f"{stem}.xml").iter("object"):
            corners = [float(each.findtext(f"bndbox/{name}")) for name in ("xmin", "ymin", "xmax", "ymax")]
            box = entry(image, card["classes"].index(each.findtext("name")), *corners)
            true += [box | {"id": len(true) + 1, "iscrowd": 0}] if box["area"] else []
        picture = Image.open(data / "JPEGImages" / f"{stem}.jpg")
        scale = np.tile(np.divide(picture.size, card["input_shape"][:0:-1]), 2)
        for box, score, label in zip(*answer(runtime, picture, card), strict=True):
            found.append(entry(image, int(label), *(box * scale).tolist()) | {"score": float(score)})
    images, categories = ([{"id": i} for i in range(len(each))] for each in (stems, card["classes"]))
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, "images": images, "categories": categories, "annotations": true}
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(found), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return 100 * float(scoring.stats[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "data"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    for row in json.loads((given.run / "summary.json").read_text())["rows"]:
        file = given.run / row["onnx"]
        card = json.loads((file.parent / "model.json").read_text())
        score = {"miou": miou, "map": coco_map}[row["metric"]](
            onnxruntime.InferenceSession(file), card, given.data
        )
        print(f"{row['method']}, {row['speedup']:.2f}x: {row['score']:.2f} in the summary, {score:.2f} here")


if __name__ == "__main__":
    main()
