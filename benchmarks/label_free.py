"""Prune a classifier on photos without their labels, and with them. Score both on unseen photos.

    python benchmarks/label_free.py PHOTOS MODEL OUTPUT [key=value ...]

PHOTOS has train/CLASS/ and test/CLASS/, and MODEL is a transformers folder, as huggingface.py saves.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from hyperprune.data.images import images_in, load_input
from hyperprune.runtimes.onnx_file import session


def answers(folder: Path, photos: list[Path]) -> np.ndarray:
    card = json.loads((folder / "model.json").read_text())
    runtime = session(folder / "model.onnx")
    inputs = (load_input(path, card["preprocess"], tuple(card["input_shape"]))[None] for path in photos)
    best = [runtime.run(None, {"input": x.contiguous().numpy()})[0].argmax() for x in inputs]
    return np.array(card["classes"])[best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "model", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("settings", nargs="*")
    given = parser.parse_args()
    plain, test = given.output / "pictures", images_in(given.photos / "test")
    plain.mkdir(parents=True, exist_ok=True)
    for path in images_in(given.photos / "train"):
        (plain / path.name).write_bytes(path.read_bytes())
    truth = np.array([path.parent.name for path in test])
    for name, source in (("unlabelled", plain), ("labelled", given.photos / "train")):
        words = [f"name={name}", f"output={given.output}", f"model.name=hf:{given.model}", *given.settings]
        command = [sys.executable, "-m", "hyperprune", "run", f"data.source={source}", *words, "--cores", "1"]
        subprocess.run(command, check=True)
        rows = json.loads((given.output / name / "summary.json").read_text())["rows"]
        found = [answers(given.output / name / row["model"], test) for row in rows]
        for row, own in zip(rows, found, strict=True):
            figures = (
                f"top-1 {100 * (own == truth).mean():.1f}, agreement {100 * (own == found[0]).mean():.1f}"
            )
            print(f"{name} {row['method']}: its own {row['metric']} {row['score']:.1f}; unseen {figures}")


if __name__ == "__main__":
    main()
