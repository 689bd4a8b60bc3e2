"""Architecture searches under a latency budget, checked by a clock with none of hyperprune's code.

    python benchmarks/operations.py [key=value ...]

A percentage is of the space's slowest network, so a second run builds that one.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from shipped import milliseconds

BUDGETS = "[latency=60%, latency=80%]"


def run(name: str, *settings: str) -> tuple[Path, list[dict]]:
    words = ["demo_oneshot", f"name={name}", *sys.argv[1:], *settings]
    subprocess.run([sys.executable, "-m", "hyperprune", "run", *words], check=True)
    folder = Path("results", name)
    return folder, json.loads((folder / "summary.json").read_text())["rows"]


def main() -> None:
    searched, rows = run("timed", f"search.budgets={BUDGETS}")
    found = json.loads(next(searched.glob("seed*/*/search/structure.json")).read_text())
    method = {"name": "given", "genotype": found["slowest"]["genotype"]}
    built, (slowest,) = run("slowest", f"search.methods=[{json.dumps(method)}]", "retrain.epochs=1")
    channels, *sides = json.loads((built / slowest["model"] / "model.json").read_text())["input_shape"]
    files = [built / slowest["onnx"], *(searched / row["onnx"] for row in rows)]
    whole, *times = milliseconds(files, np.zeros((*sides, channels), np.uint8), rounds=400)
    print(f"The slowest network takes {whole:.4f} ms.")
    for row, ms in zip(rows, times, strict=True):
        print(f"{row['method']} {row['budget']}: {ms / whole:.1%}, top-1 {row['top1']:.2f}")


if __name__ == "__main__":
    main()
