"""Recall on a rare class: Fashion-MNIST's T-shirts against its shirts, which are thinned to 3% of training.

python benchmarks/rare.py OUTPUT [key=value ...]
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path

import numpy as np

from hyperprune.data.named import fashion_mnist
from hyperprune.data.tones import Tones

T_SHIRT, SHIRT, SHARE = 0, 6, 0.03


def write_arrays(file: Path) -> None:
    arrays = {}
    for split, examples in fashion_mnist(file.parent, file.parent).splits.items():
        common, rare = (np.flatnonzero(examples.labels == label) for label in (T_SHIRT, SHIRT))
        count = round(len(common) * SHARE / (1 - SHARE)) if split == "train" else len(rare)
        rows = np.sort([*common, *rare[:count]])
        arrays[f"x_{split}"] = examples.read(rows, 1, Tones(), 28)
        arrays[f"y_{split}"] = np.where(examples.labels[rows] == SHIRT, "shirt", "t-shirt")
    np.savez(file, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("settings", nargs="*")
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    write_arrays(file := given.output / "shirts.npz")
    words = ["name=rare", f"output={given.output}", f"data.source={file}", "search.budgets=macs=25%"]
    subprocess.run(
        [sys.executable, "-m", "hyperprune", "run", *words, *given.settings, "--cores", "1"], check=True
    )
    for sheet in sorted(given.output.glob("rare/seed*/*/evaluate/predictions.csv")):
        rows = list(csv.DictReader(sheet.read_text().splitlines()))
        hits = {
            k: [row["prediction"] == k for row in rows if row["label"] == k] for k in ("shirt", "t-shirt")
        }
        print(*sheet.parts[-4:-2], *(f"{name} {100 * np.mean(each):.1f}" for name, each in hits.items()))


if __name__ == "__main__":
    main()
