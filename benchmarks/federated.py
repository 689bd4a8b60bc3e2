"""Simulated clients' speed and memory, beside pooled training and Flower's simulation, in one run.

    python benchmarks/federated.py [--flower-python PATH]

All train the built-in convnet on Fashion-MNIST in fp32 with Nesterov SGD, and a client takes 5 steps of 16
examples in a round. Each measurement is a new process, and leaves out its warm-up. Each job is tried in two
ways of using two cores, and its best counts.

Flower pins many packages, so it may have its own environment, with the extra `benchmarks-flower`.
"""

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from multiprocessing import get_context, set_forkserver_preload
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import torch.distributed as dist
from tabulate import tabulate

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig, RoundConfig
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.data import Data
from hyperprune.data.info import DataInfo
from hyperprune.data.prepare import prepare_data
from hyperprune.engine.federation import Federation
from hyperprune.engine.hardware import tune
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.engine.packing import Packed
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.devices import TrainParts
from hyperprune.objectives.training import Train
from hyperprune.protocols import Clients, Replica
from hyperprune.structure import Cut, trace

BATCH, LOCAL_STEPS, SEED = 16, 5, 0
FEW, MANY = 10, 100  # clients
ROUND = FEW * LOCAL_STEPS * BATCH  # examples
WARM_ROUNDS = 2
ALONE, SHARED = ((1, 2), (1, 1)), ((1, 2), (2, 1))  # processes × threads
POOLED, FLOWER = f"pooled, batch {BATCH}", f"Flower, {FEW} clients"


class Job(NamedTuple):
    folder: Path
    batch: int  # global
    cuts: tuple[Cut, ...] = ()  # one for each client, in device mode


class Result(NamedTuple):
    rate: float  # images per second
    loss: float  # over the timed steps
    peak: int = 0  # bytes
    own: int = 0  # bytes that one client needs
    start_up: float = 0.0  # seconds


def task_for(info: DataInfo, batch: int) -> Train:
    """The same first weights and the same steady rate, for every job."""
    torch.manual_seed(SEED)
    options = {"channels": info.shape[0], "norm": "batch"}
    card = Card("convnet", options, info.classes, list(info.shape), info.mean, info.std, info.preprocess)
    model = Model(build_network("convnet", len(info.classes), options), card).place(torch.device("cpu"))
    config = TrainConfig(
        batch_size=batch, optimizer="sgd", lr=0.02, schedule="step", milestones=[], warmup_epochs=0
    )
    return Train(model, Classification(), config.resolved(info.counts["train"]), 1)


def own_bytes(task: Train) -> int:
    """A client's BatchNorm statistics, and in device mode the index of its entries in the shared network."""
    holding = task.holding(0)
    packed = Packed(task if holding is None else holding.task)
    return 4 * (packed.size - packed.weights + (0 if holding is None else packed.size))


def train(job: Job, rounds: int, threads: int, replica: Replica, meeting: Path) -> Result:
    tune(threads)
    if replica.count > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", meeting.as_uri(), timedelta(minutes=2), replica.count, replica.rank)
    data = Data(job.folder, replica)
    task, federation = task_for(data.info, job.batch), None
    if job.cuts:
        task = TrainParts(task, job.cuts)
    if sizes := [client.counts["train"] for client in data.info.clients]:
        federation = Federation(RoundConfig(local_steps=LOCAL_STEPS), Clients(sizes, data.client))
    warm, timed = (
        LOCAL_STEPS * math.ceil(count * ROUND / (LOCAL_STEPS * job.batch)) for count in (WARM_ROUNDS, rounds)
    )
    reports = []
    engine = Engine(
        SEED,
        replica=replica,
        config=EngineConfig(precision="fp32"),
        record=lambda values, _: reports.append(values),
        federation=federation,
    )
    period = max(warm, timed)  # so that one report ends the warm-up, and the next ends the run
    engine.fit(task, data, StepRange(period + timed, period, first=period - warm))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if replica.count > 1:
        dist.destroy_process_group()
    return Result(reports[1]["images_per_second"], reports[1]["train/loss"], peak, own_bytes(task))


def ours(job: Job, rounds: int, processes: int, threads: int) -> Result:
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(processes, get_context("forkserver")) as pool:
        run = partial(train, job, rounds, threads, meeting=Path(scratch, "meeting"))
        first, *_ = pool.map(run, [Replica(rank, processes) for rank in range(processes)])
    return first


def flower(python: str, folder: Path, rounds: int, actors: int, threads: int) -> Result:
    with TemporaryDirectory() as scratch:
        script, output = Path(__file__).with_name("flower_job.py"), Path(scratch, "result.json")
        command = [python, script, folder, output, str(rounds), str(actors), str(threads)]
        started = time.time()
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}\nFlower's job failed.")
        found = json.loads(output.read_text())
    return Result(found["rate"], found["loss"], start_up=found["ready"] - started)


def prepare_jobs(scratch: Path) -> dict[str, Job]:
    config = DataConfig(source="fashion_mnist")
    info = prepare_data(config, scratch / "pooled", 32)
    model = task_for(info, BATCH).module
    space = trace(model.net, model.example())
    cuts = tuple(space.cut(space.sample(0.5, seed)) for seed in range(MANY))
    jobs = {f"pooled, batch {batch}": Job(scratch / "pooled", batch) for batch in (BATCH, FEW * BATCH)}
    for count in (FEW, MANY):
        folder = scratch / str(count)
        prepare_data(config, folder, 32, partition=PartitionConfig(count, "dirichlet"))
        jobs[f"{count} clients, dense"] = Job(folder, count * BATCH)
        jobs[f"{count} clients, device"] = Job(folder, count * BATCH, cuts[:count])
    return jobs


Key = tuple[str, tuple[int, int]]  # a job's name, and its processes × threads


def take_turns(loops: dict[Key, Callable[[], Result]], turns: int, end: float) -> dict[Key, list[Result]]:
    results: dict[Key, list[Result]] = {key: [] for key in loops}
    for turn in range(1, turns + 1):
        start = time.monotonic()
        for key, loop in loops.items():
            results[key].append(loop())
        seconds = time.monotonic() - start
        print(f"Turn {turn} of {turns} took {seconds:.0f} s.", file=sys.stderr)
        if turn < turns and time.monotonic() + seconds > end:
            print("Another would not fit in --seconds.", file=sys.stderr)
            break
    return results


def median(results: list[Result], name: str) -> float:
    return statistics.median(getattr(result, name) for result in results)


def show(headers: list[str], rows: list[list[str]]) -> None:
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")


def report(results: dict[Key, list[Result]]) -> None:
    rates = {key: median(each, "rate") for key, each in results.items()}
    best = {name: max(rate for key, rate in rates.items() if key[0] == name) for name, _ in rates}
    rows = []
    for (name, way), each in results.items():
        rate, spread = rates[name, way], [result.rate for result in each]
        rows.append(
            [
                name,
                "{} × {}".format(*way),
                f"**{rate:.0f}**" if rate == best[name] else f"{rate:.0f}",
                f"{min(spread):.0f} to {max(spread):.0f}",
                f"{rate / best[POOLED]:.2f}×",
                f"{median(each, 'loss'):.3f}",
                f"{median(each, 'start_up'):.0f} s" if name == FLOWER else "",
            ]
        )
    print(f"Medians of {len(results[POOLED, ALONE[0]])} turns. Each job's best is bold.\n")
    show(["job", "processes × threads", "images/s", "range", "of pooled", "loss", "start-up"], rows)

    few, many = (best[f"{count} clients, dense"] for count in (FEW, MANY))
    rows = [[f"{FEW} clients' speed over {POOLED}", f"{few / best[POOLED]:.2f}×"]]
    if FLOWER in best:
        rows.append([f"{FEW} clients' speed over Flower's", f"{few / best[FLOWER]:.2f}×"])
    rows.append([f"time per example, {MANY} clients over {FEW}", f"{few / many:.2f}×"])
    show(["dense, best against best", "ratio"], rows)

    rows = []
    for mode in ("dense", "device"):
        runs = [results[f"{count} clients, {mode}", SHARED[0]] for count in (FEW, MANY)]
        low, high = (median(each, "peak") for each in runs)
        sizes = (high - low) / (MANY - FEW), median(runs[1], "own")
        rows.append(
            [mode, f"{low / 1e6:.0f} MB", f"{high / 1e6:.0f} MB", *(f"{n / 1e3:.1f} kB" for n in sizes)]
        )
    show(["peak memory, 1 × 2", f"{FEW} clients", f"{MANY} clients", "per added client", "own state"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flower-python", default=sys.executable, help="an interpreter that has Flower")
    parser.add_argument("--rounds", type=int, default=6, help=f"time this many times {ROUND} examples")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=285, help="start no turn that would end later")
    args = parser.parse_args()
    if min(args.rounds, args.turns) < 1:
        parser.error("--rounds and --turns must be at least 1.")
    end = time.monotonic() + args.seconds
    probe = "import sys; from importlib.util import find_spec as f; sys.exit(not (f('flwr') and f('ray')))"
    try:
        has_flower = subprocess.run([args.flower_python, "-c", probe]).returncode == 0
    except OSError as error:
        parser.error(f"--flower-python: {error}")
    if not has_flower:
        print(f"{args.flower_python} has no flwr[simulation], so Flower is left out.", file=sys.stderr)
    # Importing these anew for each measurement would take as long as the measurement.
    set_forkserver_preload(["torch._dynamo", "hyperprune.data.prepare", "hyperprune.objectives.devices"])
    with TemporaryDirectory() as scratch:
        loops: dict[Key, Callable[[], Result]] = {}
        for name, job in prepare_jobs(Path(scratch)).items():
            ways = ALONE if name.startswith("pooled") else SHARED
            for way in ways[:1] if len(job.cuts) == MANY else ways:  # that one is here for its memory
                loops[name, way] = partial(ours, job, args.rounds, *way)
            if has_flower and name == f"{FEW} clients, dense":
                for way in SHARED:
                    loops[FLOWER, way] = partial(flower, args.flower_python, job.folder, args.rounds, *way)
        report(take_turns(loops, args.turns, end))


if __name__ == "__main__":
    main()
