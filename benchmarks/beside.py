"""Torch-Pruning, followed by our INT8, at each speed goal of a finished run of a convolutional network.

    python benchmarks/beside.py results/flowers photos/test

The peer cuts the run's dense network to the same measured time, by the importance that validates best after
one epoch. It is retrained as long as ours, and in the same way. `shipped.py` then scores and times all.
"""

import argparse
import json
import subprocess
import sys
from functools import cache
from itertools import islice
from pathlib import Path

from peer_pruning import CANDIDATES, Peer

from hyperprune.config.budget import Budget
from hyperprune.config.fields import restore
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.training import RetrainConfig
from hyperprune.data import Data
from hyperprune.engine.hardware import tune as tune_threads
from hyperprune.models.model import Model
from hyperprune.plan.jobs import Plan
from hyperprune.runtimes.measure import bench_for
from hyperprune.runtimes.quantisation import Quantisation, tune
from hyperprune.runtimes.table import Table
from hyperprune.search.targets import Costs, Form
from hyperprune.store.folder import load_model, save_model

ALIGNS = 16, 8, 4, 1  # the peer gets the largest with which it reaches the goal
INT8 = Form(int8=Quantisation())


def peer_file(run: Path, goal: Budget, importances: list[str], cores: int) -> Path | None:
    config, data = Plan.load(run).config, Data(run / "prepare/data")
    dense, timing = (
        run / f"seed{config['seeds'][0]}/dense/pretrain",
        restore(LatencyConfig, config["latency"]),
    )
    model, table = load_model(dense), Table.load(run / "prepare/latency.json")
    peer = Peer(model, data, restore(RetrainConfig, config["retrain"]), config["search"]["recalibrate"])
    bench = bench_for(model, timing)
    costs = [Costs(peer.space, goal, align, table, bench) for align in ALIGNS]
    if not any(each.least(INT8) <= each.target().ceiling for each in costs):
        fastest = table.dense_ms / min(each.least(INT8) for each in costs)
        print(f"Torch-Pruning cannot reach {goal}: its thinnest networks are up to {fastest:.2f}x as fast.")
        return None

    @cache
    def pruned(importance: str) -> Model:
        ranking = peer.ranking(importance, 0)
        return peer.cut_to(next(filter(None, (each.settle(ranking, INT8) for each in costs))), 0)

    name = f"{run.name}-peer-{goal.slug}"
    if not (start := run.with_name(f"{name}-start")).exists():
        save_model(pruned(peer.screened(pruned, run.with_name(f"{name}.json"), importances)), start)
    # The peer's cut network goes in as a chain's dense one, and comes out as its control.
    (given := run.with_name(f"{name}.yaml")).write_text(json.dumps(config))
    settings = {"name": name, "seeds": config["seeds"][:1], "model.weights": str(start), "pretrain.epochs": 0}
    settings |= {"search.methods": [], "retrain.control": True, "retrain.distill.teacher": str(dense)}
    settings |= {"retrain.distill.features": peer.features, "output": str(run.parent)}
    words = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "hyperprune", "run", given, *words, f"--cores={cores}"], check=True)
    retrained = run.with_name(name) / dense.parts[-3] / "control/retrain/model.onnx"
    batches = islice(data.unaugmented().feed(8, 0), 32)
    feeds = [{"input": batch.inputs.contiguous().numpy()} for batch in batches]
    (file := run.with_name(f"{name}.int8.onnx")).write_bytes(tune(retrained.read_bytes(), feeds, timing).file)
    return file


def compare(run: Path, data: Path, importances: list[str], cores: int, others: list[Path]) -> None:
    tune_threads(cores)
    budgets = map(Budget.parse, Plan.load(run).config["search"]["budgets"])
    files = [peer_file(run, goal, importances, cores) for goal in budgets if goal.resource == "speedup"]
    checker = Path(__file__).with_name("shipped.py")
    subprocess.run([sys.executable, checker, run, data, *filter(None, files), *others], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=lambda path: Path(path).resolve())
    parser.add_argument("data", type=Path, help="the test split, as shipped.py takes it")
    parser.add_argument("--importances", nargs="+", choices=CANDIDATES, default=CANDIDATES)
    parser.add_argument("--cores", type=int, default=2)
    args = parser.parse_args()
    compare(args.run, args.data, args.importances, args.cores, [])


if __name__ == "__main__":
    main()
