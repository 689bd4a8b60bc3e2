"""How far repeated timings of one pair of networks spread, on a machine that is kept busy.

    python benchmarks/clock.py

Each trial times a network with half of its channels beside the dense one, for two seconds as a search does:
by the median of elapsed times, and then by hyperprune's clock.
"""

import argparse
import multiprocessing
import random
import statistics
import time

import numpy as np
import torch
import torchvision

import hyperprune
from hyperprune.config.schema import LatencyConfig
from hyperprune.models.zoo import build_network
from hyperprune.runtimes.clock import Call
from hyperprune.runtimes.measure import interleaved, timed_call

MODELS = {
    "resnet20": (lambda: build_network("resnet20", 10, {"channels": 3, "norm": "batch"}), 32),
    "resnet18": (torchvision.models.resnet18, 160),
}


def rival(seed: int) -> None:
    """Sweeps 32 MB in bursts."""
    draw, memory = random.Random(seed).uniform, np.ones(8_000_000, np.float32)
    while True:
        end = time.perf_counter() + draw(0.05, 1.5)
        while time.perf_counter() < end:
            memory *= 1
        time.sleep(draw(0, 1))


def medians(calls: list[Call], threads: int, seconds: float) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while len(times[0]) < 15 or time.perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            call()
            start = time.perf_counter()
            call()
            taken.append(1000 * (time.perf_counter() - start))
    return [statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rivals", type=int, default=3, help="busy processes to start")
    parser.add_argument("--trials", type=int, default=6)
    args = parser.parse_args()
    for seed in range(args.rivals):
        multiprocessing.Process(target=rival, args=(seed,), daemon=True).start()
    print("| Model | Timed by | Share of dense | Dense ms |")
    for name, (build, side) in MODELS.items():
        dense, example = build().eval(), torch.rand(2, 3, side, side)
        space = hyperprune.trace(dense, example)
        calls = [
            timed_call(net, example, LatencyConfig()) for net in (space.extract(space.sample(0.5)), dense)
        ]
        clocks = {"Median": medians, "The clock": interleaved}
        trials = np.array([[clock(calls, 1, 2) for clock in clocks.values()] for _ in range(args.trials)])
        for label, (cut, whole) in zip(clocks, trials.transpose(1, 2, 0), strict=True):
            shares = f"{100 * min(cut / whole):.1f}–{max(cut / whole):.1%}"
            print(f"| {name} | {label} | {shares} | {min(whole):.2f}–{max(whole):.2f} |", flush=True)


if __name__ == "__main__":
    main()
