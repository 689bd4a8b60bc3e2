"""Whether the dense row scores a Hugging Face classifier as its own pipeline does.

    python benchmarks/huggingface.py PHOTOS OUTPUT [--models resnet50 dinov2] [--only-save]

PHOTOS has train/CLASS/ and test/CLASS/. Each backbone gets a linear head for those classes, in an order that
is not the alphabet's, and is saved to OUTPUT/NAME with its processor.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

MODELS = {"resnet50": "microsoft/resnet-50", "dinov2": "facebook/dinov2-small"}


def pictures(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*.*"))


@torch.no_grad()
def save_classifier(source: str, photos: Path, folder: Path) -> None:
    files = pictures(photos / "train")
    names = sorted({file.parent.name for file in files})
    labels = [*names[1::2], *names[::2]][::-1]
    processor = AutoImageProcessor.from_pretrained(source)
    model = AutoModelForImageClassification.from_pretrained(
        source,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
        ignore_mismatched_sizes=True,
        use_kernels=False,
    ).eval()
    head = [layer for layer in model.classifier.modules() if isinstance(layer, torch.nn.Linear)][-1]
    if not (cache := folder.with_suffix(".features.pt")).exists():
        seen = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            for first in range(0, len(files), 8):
                images = [Image.open(file).convert("RGB") for file in files[first : first + 8]]
                model(**processor(images, return_tensors="pt"))
        torch.save(torch.cat(seen), cache)
    features = torch.load(cache)
    scale = float(features.std(0).mean())
    targets = [labels.index(file.parent.name) for file in files]
    fitted = LogisticRegression(C=0.01, max_iter=1000).fit(features.numpy() / scale, targets)
    head.weight.copy_(torch.tensor(fitted.coef_) / scale)
    head.bias.copy_(torch.tensor(fitted.intercept_))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def compare(photos: Path, folder: Path) -> dict[str, float]:
    files, runs = pictures(photos / "test"), folder.parent / "runs"
    classify = pipeline("image-classification", str(folder), model_kwargs={"use_kernels": False})
    theirs = {file: classify(str(file), top_k=1)[0]["label"] for file in files}
    settings = [f"model.name=hf:{folder}", f"data.source={photos}", f"output={runs}", f"name={folder.name}"]
    command = [sys.executable, "-m", "hyperprune", "run", *settings, "search.methods=[]", "--cores", "1"]
    subprocess.run(command, check=True)
    (dense,) = json.loads((runs / folder.name / "summary.json").read_text())["rows"]
    with (runs / folder.name / "seed0/dense/evaluate/predictions.csv").open() as table:
        ours = {photos / row["picture"]: row["prediction"] for row in csv.DictReader(table)}
    return {
        "photos": len(files),
        "pipeline": 100 * sum(label == file.parent.name for file, label in theirs.items()) / len(files),
        "dense row": dense["score"],
        "same label": sum(ours[file] == label for file, label in theirs.items()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only-save", action="store_true")
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    for name in given.models:
        folder = given.output.resolve() / name
        if not (folder / "preprocessor_config.json").exists():
            save_classifier(MODELS[name], given.photos, folder)
        if not given.only_save:
            print(name, json.dumps(compare(given.photos.resolve(), folder)))


if __name__ == "__main__":
    main()
