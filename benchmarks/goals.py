"""Speed goals on the trained CIFAR-10 ResNet-56, beside Torch-Pruning in INT8 and the ResNet-20 in INT8.

    python benchmarks/goals.py cifar10.npz resnet56.safetensors resnet20.safetensors --goals 4 6

The splits are those of `peers.py`. The peer is cut to the same measured time, and retrained as long and
in the same way. `shipped.py` then scores and times all the files.
"""

import argparse
import subprocess
import sys
from itertools import islice
from pathlib import Path

from peer_pruning import CANDIDATES, Peer
from peers import Row, chain, resplit

from hyperprune.config.budget import Budget
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.search import SearchConfig
from hyperprune.config.training import RetrainConfig
from hyperprune.data import Data
from hyperprune.engine.hardware import tune as tune_threads
from hyperprune.runtimes.measure import bench_for
from hyperprune.runtimes.quantisation import Quantisation, tune
from hyperprune.runtimes.table import Table
from hyperprune.search.targets import Costs, Form
from hyperprune.store.folder import load_classifier, save_model

ALIGNS = 16, 8, 4, 1  # the peer gets the largest with which it reaches the goal
INT8 = Form(int8=Quantisation())


def peer_file(args: argparse.Namespace, run: Path, dense: Row, goal: str) -> Path | None:
    model, data, timing = load_classifier(dense["model"]), Data(run / "prepare/data"), LatencyConfig()
    peer, table = (
        Peer(model, data, RetrainConfig(), SearchConfig().recalibrate),
        Table.load(run / "prepare/latency.json"),
    )
    ranking, bench, fastest = peer.ranking(args.importance, 0), bench_for(model, timing), 0.0
    for align in ALIGNS:
        costs = Costs(peer.space, Budget.parse(goal), align, table, bench)
        fastest = max(fastest, table.dense_ms / costs.least(INT8))
        if structure := costs.settle(ranking, INT8):
            break
    else:
        print(f"Torch-Pruning cannot reach {goal}: its thinnest networks are up to {fastest:.2f}x as fast.")
        return None
    name = f"{run.name}-peer-{Budget.parse(goal).slug}"
    if not (start := args.output / f"{name}-start").exists():
        save_model(peer.cut_to(structure, 0), start)
    settings = {
        "model.weights": str(start),
        "search.methods": [],
        "retrain.control": True,
        "retrain.distill.teacher": str(dense["model"]),
        "retrain.distill.features": peer.features,
    }
    folder = chain(args, name, settings)[-1]["model"]
    feeds = [{"input": batch.inputs.contiguous().numpy()} for batch in islice(data.batches("train", 32), 8)]
    file = args.output / f"{name}.int8.onnx"
    file.write_bytes(tune((folder / "model.onnx").read_bytes(), feeds, timing).file)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("npz", type=Path, help="CIFAR-10 as an .npz file")
    parser.add_argument("weights", type=lambda path: Path(path).resolve())
    parser.add_argument("resnet20", type=lambda path: Path(path).resolve())
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--goals", nargs="+", default=["4", "6"], help="speed-ups")
    parser.add_argument("--importance", choices=CANDIDATES, default="local L1")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--output", type=lambda path: Path(path).resolve(), default="results/goals")
    parser.set_defaults(model="resnet56", projected=False)
    args = parser.parse_intermixed_args()
    tune_threads(args.cores)
    resplit(args.npz, args.output / "cifar10.npz")
    goals, run = [f"speedup={goal}x" for goal in args.goals], args.output / "resnet56"
    dense, *_ = chain(args, run.name, {"search.budgets": goals})
    files = [file for goal in goals if (file := peer_file(args, run, dense, goal))]

    small = {"model.name": "resnet20", "model.weights": str(args.resnet20), "search.budgets": ["speedup=1x"]}
    rows = chain(args, "resnet20", small)
    files += [args.output / "resnet20" / row["onnx"] for row in rows if row["method"] == "int8"]
    checker = Path(__file__).with_name("shipped.py")
    subprocess.run([sys.executable, checker, run, args.output / "cifar10.npz", *files], check=True)


if __name__ == "__main__":
    main()
