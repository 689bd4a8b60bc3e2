"""The hypernetwork beside Torch-Pruning and a control, on a trained CIFAR-10 ResNet.

    python benchmarks/peers.py cifar10.npz cifar10_resnet20.safetensors --seeds 0 1 2

The weights saw every training image, so the first 2,000 test images validate and the other 8,000 test. The
same command goes on where it stopped. Settings such as `retrain.lr=0.01` apply to all three.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import projected
from peer_pruning import CANDIDATES, Peer, top1
from tabulate import tabulate

from hyperprune.config.fields import restore
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.training import RetrainConfig
from hyperprune.data import Data
from hyperprune.engine.hardware import tune
from hyperprune.files import replacing
from hyperprune.models.model import Model
from hyperprune.plan.jobs import EVENTS, Plan
from hyperprune.runtimes.measure import interleaved, timed_call
from hyperprune.store.folder import load_model
from hyperprune.tracking.events import read_events

VALIDATION = 2000
Row = dict[str, Any]


def resplit(source: Path, target: Path) -> None:
    if target.exists():
        return
    with np.load(source) as file, replacing(target) as scratch, scratch.open("wb") as written:
        arrays = {name: file[name] for name in ("x_train", "y_train")}
        for axis in "xy":
            arrays[f"{axis}_val"], arrays[f"{axis}_test"] = np.split(file[f"{axis}_test"], [VALIDATION])
        np.savez(written, **arrays)


def chain(args: argparse.Namespace, name: str, settings: dict[str, Any]) -> list[Row]:
    """The rows of a `hyperprune run`, with the folders of their variants."""
    common = {
        "output": str(args.output),
        "name": name,
        "data.source": str(args.output / "cifar10.npz"),
        "data.augment": ["crop", "flip"],
        "model.name": f"{projected.__file__}:{args.model}" if args.projected else args.model,
        "model.weights": str(args.weights),
        "retrain.epochs": args.epochs,
        "retrain.keep": "best",
    }
    words = [f"{key}={json.dumps(value)}" for key, value in (common | settings).items()]
    command = [sys.executable, "-m", "hyperprune", "run", "cifar10_trained", *args.settings, *words]
    subprocess.run([*command, "--cores", str(args.cores)], check=True)
    rows = json.loads((args.output / name / "summary.json").read_text())["rows"]
    return [row | {"model": args.output / name / row["model"]} for row in rows]


def load(args: argparse.Namespace, folder: Path) -> Model:
    return load_model(folder, getattr(projected, args.model) if args.projected else None)


def label(args: argparse.Namespace) -> str:
    return f"{args.model}-projected" if args.projected else args.model


def seconds(row: Row, *stages: str) -> float:
    events = [read_events(row["model"].parent / stage / EVENTS) for stage in stages]
    return sum(each[-1]["time"] - each[0]["time"] for each in events) / 1000


def peer_row(args: argparse.Namespace, peer: Peer, ours: Row, dense: Row) -> Row:
    """At our MACs, with the time of our search and export as further epochs."""
    name = f"{label(args)}-peer-{ours['budget'].strip('macs=%')}"
    winner = peer.screened(
        lambda each: peer.pruned(each, ours["macs"], 0), args.output / f"{name}.json", CANDIDATES
    )
    start = args.output / f"{name}-seed{ours['seed']}-start"
    if not start.exists():
        extra = math.ceil(args.epochs * seconds(ours, "search", "export") / seconds(ours, "retrain"))
        peer.save(winner, ours["macs"], ours["seed"], start, {"epochs": args.epochs + extra})
    epochs = json.loads((start / "peer.json").read_text())["epochs"]
    # The peer's cut network goes in as a chain's dense one, and comes out as its control.
    settings = {
        "seeds": [ours["seed"]],
        "model.weights": str(start),
        "search.methods": [],
        "retrain.control": True,
        "retrain.epochs": epochs,
        "retrain.distill.teacher": str(dense["model"]),
        "retrain.distill.features": peer.features,
    }
    *_, row = chain(args, f"{name}-seed{ours['seed']}", settings)
    assert abs(row["macs"] / ours["macs"] - 1) <= 0.01, "the peer's MACs are not within 1% of ours"
    hinted = "feature_error" in (row["model"].parent / "retrain" / EVENTS).read_text()
    assert hinted == bool(peer.features), "the peer's distillation is not ours"
    method = f"Torch-Pruning, {winner}, {epochs} epochs"
    return row | {"method": method, "budget": ours["budget"], "start": start, "s": seconds(row, "retrain")}


def table(args: argparse.Namespace, rows: list[Row], data: Data) -> str:
    config, models = LatencyConfig(), [load(args, row["model"]) for row in rows]
    times = interleaved([timed_call(model, model.example(), config) for model in models], config.threads)
    variants = defaultdict(list)
    for row, ms in zip(rows, times, strict=True):
        before = top1(load(args, row["start"]), data, "test") if "start" in row else math.nan
        variants[row["method"], row["budget"]].append(
            [row["macs"] / 1e6, before, row["top1"], row.get("s", math.nan) / 60, ms]
        )
    lines = [
        [*variant, *map(statistics.fmean, zip(*seeds, strict=True)), " ".join(f"{s[2]:.2f}" for s in seeds)]
        for variant, seeds in variants.items()
    ]
    head = ["Variant", "Budget", "M MACs", "After the cut", "Retrained", "Minutes", "ms", "By seed"]
    return tabulate(lines, head, "pipe", floatfmt=".2f").replace("nan", "   ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("npz", type=Path, help="CIFAR-10 as an .npz file")
    parser.add_argument("weights", type=lambda path: Path(path).resolve())
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--model", default="resnet20")
    parser.add_argument("--projected", action="store_true", help="with 1×1 convolutions as shortcuts")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--budgets", type=int, nargs="+", default=[50, 25], help="percent of the MACs")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--no-control", action="store_true")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--output", type=lambda path: Path(path).resolve(), default="results/peers")
    args = parser.parse_intermixed_args()
    tune(args.cores)
    resplit(args.npz, args.output / "cifar10.npz")
    if args.projected:
        original, args.weights = args.weights, args.output / f"{label(args)}.safetensors"
        projected.convert(args.model, original, args.weights)
    budgets = [f"macs={budget}%" for budget in args.budgets]
    settings = {"seeds": args.seeds, "search.budgets": budgets, "retrain.control": not args.no_control}
    rows = chain(args, label(args), settings)
    run, dense = args.output / label(args), rows[0]
    config, data = Plan.load(run).config, Data(run / "prepare/data")
    retrain = restore(RetrainConfig, config["retrain"])
    peer = Peer(load(args, dense["model"]), data, retrain, config["search"]["recalibrate"])
    for row in list(rows):
        if row["method"] == "control":
            row["s"] = seconds(row, "retrain")
        elif row["budget"]:
            row |= {"start": row["model"].parent / "export", "s": seconds(row, "search", "export", "retrain")}
            rows += [] if args.no_peer else [peer_row(args, peer, row, dense)]
    print(table(args, rows, data))


if __name__ == "__main__":
    main()
