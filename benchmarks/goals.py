"""Speed goals on the trained CIFAR-10 ResNet-56, beside Torch-Pruning in INT8 and the ResNet-20 in INT8.

    python benchmarks/goals.py cifar10.npz resnet56.safetensors resnet20.safetensors --goals 4 6

The splits are those of `peers.py`. `beside.py` runs the peer, and then scores and times all the files.
"""

import argparse
from pathlib import Path

from beside import compare
from peer_pruning import CANDIDATES
from peers import chain, resplit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("npz", type=Path, help="CIFAR-10 as an .npz file")
    parser.add_argument("weights", type=lambda path: Path(path).resolve())
    parser.add_argument("resnet20", type=lambda path: Path(path).resolve())
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--goals", nargs="+", default=["4", "6"], help="speed-ups")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--output", type=lambda path: Path(path).resolve(), default="results/goals")
    parser.set_defaults(model="resnet56", projected=False)
    args = parser.parse_intermixed_args()
    resplit(args.npz, args.output / "cifar10.npz")
    goals, run = [f"speedup={goal}x" for goal in args.goals], args.output / "resnet56"
    chain(args, run.name, {"search.budgets": goals})

    small = {"model.name": "resnet20", "model.weights": str(args.resnet20), "search.budgets": ["speedup=1x"]}
    rows = chain(args, "resnet20", small)
    files = [args.output / "resnet20" / row["onnx"] for row in rows if row["method"] == "int8"]
    compare(run, args.output / "cifar10.npz", CANDIDATES, args.cores, files)


if __name__ == "__main__":
    main()
