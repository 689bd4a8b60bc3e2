"""Training speed on one GPU, beside a plain PyTorch loop with the same layout, precision and optimiser.

hyperprune also shuffles, crops and flips. The plain loop is spared that: it is fed one batch again and again.
"""

import time
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hyperprune.config.data import DataConfig
from hyperprune.config.training import TrainConfig
from hyperprune.data import Data
from hyperprune.data.prepare import prepare_data
from hyperprune.engine.hardware import PRECISIONS, compute_dtype, name_of, tune
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.training import Train
from hyperprune.protocols import Replica

_GPU, _CLASSES, _OPTIONS = torch.device("cuda", 0), 4, {"channels": 3, "norm": "batch"}


class Case(NamedTuple):
    model: str
    side: int
    batch: int
    steps: int  # that are timed, after as many to warm up


class Speed(NamedTuple):
    images: int
    seconds: float
    device: str


CASES = [Case("resnet20", 32, 128, 200), Case("resnet50", 224, 64, 40)]  # bound by the host, and by the GPU


def measure(case, folder):
    tune(1)
    return _ours(case, folder), _plain(case)


def described(case, ours, plain):
    rate, plain_rate = (each.images / each.seconds for each in (ours, plain))
    return (
        f"{case.model} at {case.side}×{case.side}, batch {case.batch}, on {ours.device} with torch "
        f"{torch.__version__} in {PRECISIONS[compute_dtype('auto', _GPU)]}: hyperprune {rate:,.0f} images/s, "
        f"a plain loop {plain_rate:,.0f} ({rate / plain_rate:.2f}×)"
    )


def _ours(case, folder):
    count, random = 16 * case.batch, np.random.default_rng(0)
    folder.mkdir()
    images = random.integers(0, 256, (count, case.side, case.side, 3), np.uint8)
    labels = np.arange(count) % _CLASSES
    np.savez(
        folder / "noise.npz", x_train=images[8:], y_train=labels[8:], x_test=images[:8], y_test=labels[:8]
    )
    prepare_data(
        DataConfig(source=str(folder / "noise.npz"), augment=["crop", "flip"]), folder / "data", case.side
    )
    card = Card(case.model, _OPTIONS, [], [3, case.side, case.side], [0.5] * 3, [0.25] * 3, {})
    model = Model(build_network(case.model, _CLASSES, _OPTIONS), card).place(_GPU)
    config, replica = TrainConfig(batch_size=case.batch, lr=0.01).resolved(50_000), Replica(device=_GPU)
    sizes, reports = [], []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    engine = Engine(0, replica=replica, record=lambda values, _: reports.append(values))
    task = Train(model, Classification(), config, 2 * case.steps)
    engine.fit(task, Data(folder / "data", replica), StepRange(2 * case.steps, period=case.steps))
    timed = sum(sizes[case.steps :])
    return Speed(timed, timed / reports[1]["images_per_second"], name_of(model.mean.device))


def _plain(case):
    model = build_network(case.model, _CLASSES, _OPTIONS).to(_GPU, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
    images = torch.randn(case.batch, case.side, case.side, 3, device=_GPU).permute(0, 3, 1, 2)
    labels, dtype = torch.arange(case.batch, device=_GPU) % _CLASSES, compute_dtype("auto", _GPU)
    scaler = torch.GradScaler("cuda", enabled=dtype == torch.float16)

    def train():
        start = time.perf_counter()
        for _ in range(case.steps):
            optimiser.zero_grad()
            with torch.autocast("cuda", dtype):
                loss = F.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    train()
    return Speed(case.steps * len(images), train(), name_of(images.device))
