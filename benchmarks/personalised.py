"""Dense, shared and device-wise networks, personalised alike, on three skewed partitions and an IID one.

    python benchmarks/personalised.py

A seed does not change the partition, so each has a run of its own. `--table` only reads finished runs.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

SKEWED = {f"fed{n}": [f"data.split_seed={n}", f"seeds={n}"] for n in range(3)}
IID = {"fediid": ["federated.partition=iid"]}
VARIANTS = ("dense", "control", "shared-macs50", "hypernet-macs50")
FIGURES = ("mean_unpersonalised_top1", "mean_client_top1", "worst_client_top1", "mean_whole_top1")


def row_of(run: Path, variant: str) -> dict[str, float]:
    (file,) = run.glob(f"seed*/{variant}/evaluate/metrics.json")
    return json.loads(file.read_text())["rows"][0]


def cell(values: list[float]) -> str:
    return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if values[1:] else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--output", type=Path, default=Path("results"))
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    for name, own in () if args.table else (SKEWED | IID).items():
        words = ["fashion_mnist_federated", f"name={name}", f"output={args.output}", *own, *args.settings]
        subprocess.run([sys.executable, "-m", "hyperprune", "run", *words], check=True)
    for names in (SKEWED, IID):
        print(", ".join(names), *FIGURES, "mean client of each run", sep=" | ")
        for variant in VARIANTS:
            rows = [row_of(args.output / name, variant) for name in names]
            each = ", ".join(f"{row['mean_client_top1']:.2f}" for row in rows)
            print(variant, *(cell([row[figure] for row in rows]) for figure in FIGURES), each, sep=" | ")


if __name__ == "__main__":
    main()
