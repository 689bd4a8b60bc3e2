"""A search in NAS-Bench-Macro's space, against that benchmark's table of true accuracies.

    python benchmarks/macro.py RUN TABLE.csv

RUN is a run of `cifar10_oneshot` that has searched; it need not have retrained. The table has a row for each
path, with its `arch`, `accuracy` and `flops` (Su et al., CVPR 2021). Random paths are scored
with the supernet as a search scores them, on the validation split.
"""

import argparse
import csv
import json
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from hyperprune.data import Data
from hyperprune.engine.hardware import tune
from hyperprune.engine.scores import scored
from hyperprune.nas.ranking import kendall
from hyperprune.nas.supernet import Supernet
from hyperprune.objectives.classification import Classification
from hyperprune.store.folder import load_model

FILLED = 0.95  # of the budget


def scores_of(run: Path, paths: list[str], batches: int) -> list[dict[str, float]]:
    data, objective = Data(run / "prepare/data"), Classification()
    model = load_model(run / "seed0/supernet/pretrain").place(torch.device("cpu"))
    calibration = list(islice(data.feed(64, 0), batches))
    supernet = Supernet(model, objective, lambda: calibration)
    choices = map(supernet.space.parse, paths)
    return [scored(objective, [supernet.score(choice, data.batches("val", 32))]) for choice in choices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--paths", type=int, default=100)
    parser.add_argument("--recalibrate", type=int, default=4)
    args = parser.parse_args()
    tune(1)
    rows = list(csv.DictReader(args.table.read_text().splitlines()))
    true, macs = ({row["arch"]: float(row[name]) for row in rows} for name in ("accuracy", "flops"))

    paths = [*np.random.default_rng(0).permutation(list(true))[: args.paths].tolist()]
    scores = scores_of(args.run, paths, args.recalibrate)
    (args.run / "paths.json").write_text(json.dumps(dict(zip(paths, scores, strict=True))))
    rankings = {"The supernet's top-1": [each["top1"] for each in scores], "MACs": [macs[p] for p in paths]}
    for name, values in rankings.items() if paths else ():
        print(f"{name}: τ = {kendall(values, [true[path] for path in paths]):.2f} on {len(paths)} paths")

    ceiling = max(macs.values()) / 2
    within = np.array([true[path] for path in true if macs[path] <= ceiling])
    filling = np.array([true[path] for path in true if FILLED * ceiling <= macs[path] <= ceiling])

    def line(name: str, cost: str, accuracy: float) -> None:
        print(f"| {name} | {cost} | {accuracy:.2f} | {100 * np.mean(within > accuracy):.1f}% |")

    print("| Path | MACs | True top-1 | Paths within the budget that are better |\n|---|--:|--:|--:|")
    for file in sorted(args.run.glob("seed*/*-macs50/search/structure.json")):
        layers = json.loads(file.read_text())["genotype"]["layers"]
        path = "".join(str(["skip", "mb3_k3", "mb6_k5"].index(name)) for name in layers)
        line(f"{file.parents[2].name} {file.parents[1].name}: {path}", f"{macs[path] / 1e6:.1f}M", true[path])
    line(f"Random, of the {len(within)} within the budget", "", within.mean())
    line(
        f"Random, of the {len(filling)} that fill {FILLED:.0%} of it (± {filling.std():.2f})",
        "",
        filling.mean(),
    )
    line("The top tenth starts at", "", np.quantile(within, 0.9))
    line("The best", "", within.max())


if __name__ == "__main__":
    main()
