"""Measuring the pace of a run, in a few passes of its network."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hyperprune.data import Data, DataInfo
from hyperprune.engine.hardware import compute_dtype
from hyperprune.engine.kernels import sound_kernels
from hyperprune.errors import gist
from hyperprune.models.model import Model, energy
from hyperprune.plan.pace import Pace
from hyperprune.plan.settings import Prepare, PrepareNas
from hyperprune.pruning.trials import trial_examples
from hyperprune.runtimes.clock import Stopwatch
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.runtimes.table import TABLE, Table
from hyperprune.structure import count_cost
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
_SOURCE, _IMPORTS = "x = [1, 2.0, 'three']\n" * 1000, 200  # a job's imports take so many compilations of it
_ENOUGH = 0.8  # seconds of a step, beyond which no larger batch is tried
_DECODED = 32  # pictures that are timed


def record_pace(model: Model, folder: Path, settings: Prepare, as_given: bool = False) -> None:
    """`folder` is the result of `prepare`. A network that cannot be trained here only lacks an estimate."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(settings.machine.threads or threads, threads))
    try:
        replace(_measured(duplicate(model), folder, settings), as_given=as_given).save(folder)
    except Exception as error:  # of the user's own code, or of a GPU that others fill
        log.info("the run's time cannot be estimated (%s)", gist(error))
    finally:
        torch.set_num_threads(threads)


def _measured(model: Model, folder: Path, settings: Prepare) -> Pace:
    info, cost = DataInfo.load(folder / "data"), count_cost(model, model.example())
    export = 0.0
    if settings.latency.runtime == "onnxruntime":
        export = _seconds(lambda: to_onnx(model, model.example(), checked=False))
    device = torch.device("cuda" if settings.machine.device != "cpu" and torch.cuda.is_available() else "cpu")
    dtype = compute_dtype(info.precision(settings.precision), device, model.place(device))

    def train(batch: int) -> None:
        with sound_kernels(device):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = energy(model.train()(model.example(batch)))
            loss.backward()
        loss.item()  # waits for the device

    @torch.no_grad()
    def score(batch: int) -> None:
        energy(model.eval()(model.example(batch))).item()

    prunes = not isinstance(settings, PrepareNas)  # whose table is of operations
    table = Table.load(folder / TABLE) if (folder / TABLE).exists() and prunes else None
    counts = {"trial": trial_examples(info.counts["train"]), "inference": info.inference_batch}
    largest = counts["inference"] // (4 if device.type == "cpu" else 1)  # `prepare` is given little memory
    return Pace(
        device.type,
        torch.get_num_threads(),
        _start(),
        *_line(train, largest, _ENOUGH),
        *_line(score, largest, _ENOUGH / 3),
        export,
        {"macs": cost.macs, "params": cost.params, "size": 4 * cost.params},
        table.dense_ms / table.int8.dense_ms if table and table.int8 else 1.0,
        {**info.counts, "unlabelled": info.unlabelled, **counts},
        len(info.clients),
        _decoding(folder / "data") if info.in_place else 0.0,
    )


def _decoding(folder: Path) -> float:
    decode = Data(folder).decoding(_DECODED)
    return min(_seconds(decode) for _ in range(2)) / _DECODED if decode else 0.0


def _start() -> float:
    """This process's own imports are no guide, as they may have been the first since the installation."""
    return _IMPORTS * min(_seconds(partial(compile, _SOURCE, "", "exec")) for _ in range(5))


def _line(run: Callable[[int], None], largest: int, enough: float) -> tuple[float, float]:
    """The seconds of a pass without examples, and of each example, from a small batch and a larger one."""

    def seconds(batch: int) -> float:
        """The first pass at a size builds its kernels, and takes its memory from the system."""
        return min(_seconds(partial(run, batch)) for _ in range(2))

    batch = 2
    short = long = seconds(batch)
    while 4 * batch <= largest and long < enough:
        long = seconds(batch := 4 * batch)
    fixed = min(max(0.0, short - 2 * (long - short) / (batch - 2)), 0.9 * short) if batch > 2 else 0.0
    return fixed, (long - fixed) / batch


def _seconds(call: Callable[[], object]) -> float:
    watch = Stopwatch(call, torch.get_num_threads())
    watch.read()
    return watch.times[0] / 1000
