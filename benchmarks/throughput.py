"""Training speed beside a plain PyTorch loop, in one run.

    python benchmarks/throughput.py data/cifar10.npz

Both train ResNet-20 at batch 128 with crop and flip. Each turn is a new process, since hyperprune's settings
are process-wide. The plain loop is tried with and without DataLoader workers, and its best counts.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from hyperprune.config.data import DataConfig
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.data import Data
from hyperprune.data.prepare import prepare_data
from hyperprune.engine.hardware import compute_dtype, tune
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.training import Train
from hyperprune.protocols import Replica

BATCH = 128
OPTIONS = {"channels": 3, "norm": "batch"}
MEAN, STD = [0.49, 0.48, 0.45], [0.25, 0.24, 0.26]


class Pictures(Dataset):
    def __init__(self, path: Path) -> None:
        with np.load(path) as arrays:
            self.images, self.labels = arrays["x_train"], arrays["y_train"]
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def plain(path: Path, workers: int, steps: int) -> float:
    """Images per second over `steps`, after as many to warm up."""
    model = build_network("resnet20", 10, OPTIONS)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    context = "fork" if workers else None
    loader = DataLoader(Pictures(path), BATCH, True, num_workers=workers, multiprocessing_context=context)
    ends = []
    for _, (images, labels) in zip(range(2 * steps), loader, strict=False):
        optimiser.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimiser.step()
        ends.append(time.perf_counter())
    return steps * BATCH / (ends[-1] - ends[steps - 1])


def ours(folder: Path, precision: str, steps: int) -> float:
    tune(torch.get_num_threads())
    card = Card("resnet20", OPTIONS, [], [3, 32, 32], MEAN, STD, {})
    model = Model(build_network("resnet20", 10, OPTIONS), card)
    model.place(torch.device("cpu"))
    reports = []
    engine = Engine(
        0, config=EngineConfig(precision=precision), record=lambda values, _: reports.append(values)
    )
    task = Train(model, Classification(), TrainConfig(batch_size=BATCH).resolved(50_000), 2 * steps)
    engine.fit(task, Data(folder, Replica()), StepRange(2 * steps, period=steps))
    return reports[1]["images_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("npz", type=Path, help="CIFAR-10 as an .npz file")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "data")
        prepare_data(DataConfig(source=str(args.npz), augment=["crop", "flip"]), folder, 32)
        loops: dict[str, Callable[[int], float]] = {
            "plain, no workers": partial(plain, args.npz, 0),
            "plain, 2 workers": partial(plain, args.npz, 2),
            "hyperprune, fp32": partial(ours, folder, "fp32"),
        }
        if compute_dtype("auto", torch.device("cpu")) == torch.bfloat16:
            loops["hyperprune, bf16"] = partial(ours, folder, "bf16")
        else:
            print("This CPU has no bf16.")
        rates: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(args.turns):
            for name, loop in loops.items():
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    rates[name].append(process.submit(loop, args.steps).result())
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best_plain = max(rate for name, rate in medians.items() if name.startswith("plain"))
    for name, rate in medians.items():
        spread = f"{min(rates[name]):.0f} to {max(rates[name]):.0f}"
        print(f"{name:20}{rate:6.0f} images/s ({spread})  {rate / best_plain:.2f}×")


if __name__ == "__main__":
    main()
