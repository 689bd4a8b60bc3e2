"""A supernet's single-path step beside a step of that path alone.

    python benchmarks/paths.py

Both go through the training loop on the same batch of 32×32 images, in turns, for several random paths. The
figures are processor time on one thread.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict

import torch

from hyperprune.config.model import SpaceConfig
from hyperprune.config.nas import PathsConfig
from hyperprune.config.spaces import Choice
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.engine.hardware import tune
from hyperprune.engine.loop import StepRange
from hyperprune.engine.step import Stepper
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.nas.supernet import Supernet, TrainPaths
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.training import Train
from hyperprune.protocols import Batch, Replica, Task

SIZES = {"darts": SpaceConfig(16, 8), "nb201": SpaceConfig(), "mobile": SpaceConfig()}


class Noise:
    def feed(self, batch_size: int, *_: object) -> Iterator[Batch]:
        images = torch.rand(batch_size, 3, 32, 32).contiguous(memory_format=torch.channels_last)
        return itertools.repeat(Batch(images, torch.arange(batch_size) % 10, batch_size))


def network(name: str, **options: object) -> Model:
    options |= {"channels": 3, "space": asdict(SIZES[name])}
    card = Card(name, options, [*"0123456789"], [3, 32, 32], [0.5] * 3, [0.25] * 3, {})
    return Model(build_network(name, 10, options), card).place(torch.device("cpu"))


def stepper(task: Task) -> Stepper:
    return Stepper(task, Noise(), Replica(), EngineConfig(precision="fp32"), seed=0)


def seconds(each: Stepper, index: int) -> float:
    start = time.process_time()
    each.advance(range(index, index + 1), 1000)
    return time.process_time() - start


def compare(name: str, batch: int, paths: int, turns: int) -> tuple[float, float]:
    config = TrainConfig(batch_size=batch, clip=5).resolved(50_000)
    supernet = Supernet(network(name), Classification(), list)
    task = TrainPaths(supernet, config, PathsConfig(), StepRange(1000, 1000), 0, list)
    whole, totals = stepper(task), [0.0, 0.0]
    for index in range(paths):
        choice: Choice = task._choices(index)[0]  # a step's number decides its path
        alone = stepper(
            Train(network(name, genotype=supernet.space.genotype(choice)), Classification(), config, 1000)
        )
        times = [(seconds(whole, index), seconds(alone, index)) for _ in range(1 + turns)][1:]
        totals = [
            total + statistics.median(own)
            for total, own in zip(totals, zip(*times, strict=True), strict=True)
        ]
    return totals[0] / paths, totals[1] / paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--paths", type=int, default=3)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    tune(1)
    print("| Space | In the supernet, ms | Alone, ms | Ratio |\n|---|--:|--:|--:|")
    for name in SIZES:
        inside, alone = compare(name, args.batch, args.paths, args.turns)
        print(f"| `{name}` | {1000 * inside:.0f} | {1000 * alone:.0f} | {inside / alone:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
