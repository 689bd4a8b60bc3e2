"""What streaming costs the training thread, and how time and memory grow with the number of pictures.

    python benchmarks/scale.py stream
    python benchmarks/scale.py growth 20000 200000

`stream` takes batches of 256 pictures of 256×256 as a job does, up to where the device would get their bytes:
from a stored copy, and from JPEG files of 500×375. Between batches the training thread sleeps until the
readers have caught up, as it would wait for a GPU. Times are processor time, and medians.

`growth` runs the jobs `prepare` and `pretrain` (one epoch, a tiny network) on generated JPEG files of 8×8,
which are decoded while training. Each job is a fresh process with one thread and one reader. `plan` is what
Snakemake does first: it lists the files and reads them for their fingerprint. Linux only.
"""

import argparse
import io
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

BATCH, SIDE, CLASSES = 256, 256, 100
CONFIG = """
data: {source: set, store_mb: 0, cache_mb: 0, workers: 1}
model: {name: "net.py:build"}
pretrain: {epochs: 1, batch_size: 256}
search: {methods: []}
latency: {runtime: pytorch}
engine: {device: cpu, precision: fp32}
"""
NET = """
from torch import nn

def build(num_classes):
    features = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(8, num_classes))
"""
PLAN = """
from hyperprune.cli.run import config_from
from hyperprune.plan import contents
from hyperprune.plan.families import make_plan
from hyperprune.workflow.folder import run_folder

config = config_from(["scale.yaml"])
make_plan(config).save(run_folder(config))
contents.remember(run_folder(config))
"""


def write_photos(root: Path, count: int) -> None:
    """With detail at several scales, so that they take about as many bytes as ImageNet's."""
    random = np.random.default_rng(0)
    layers = (Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)) for n in (8, 64, 384))
    scene = np.mean([layer.resize((500 + count, 375), Image.Resampling.BICUBIC) for layer in layers], 0)
    for number in range(count):
        (folder := root / str(number % 2)).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(scene[:, number : number + 500].astype(np.uint8))
        picture.save(folder / f"{number}.jpg", quality=92)


def stream(scratch: Path, batches: int) -> None:
    import torch

    from hyperprune.config.data import DataConfig
    from hyperprune.data.info import InPlace
    from hyperprune.data.prepare import prepare_data
    from hyperprune.data.rows import RowFile
    from hyperprune.data.stores import Streamed
    from hyperprune.data.whole import Pictures, stretched
    from hyperprune.engine.hardware import tune

    tune(1)
    write_photos(scratch / "set", 64)
    info = prepare_data(DataConfig(str(scratch / "set"), store_mb=0), scratch / "data", 224)
    how: InPlace = info.in_place["source"]
    files = stretched(Pictures.in_place(scratch / "data", "train", how, how.root), (SIDE, SIDE))
    random = np.random.default_rng(0)
    random.integers(0, 256, shape := (4 * BATCH, SIDE, SIDE, 3), np.uint8).tofile(scratch / "copy")
    size = statistics.mean(path.stat().st_size for path in scratch.glob("set/*/*"))
    print("from                     training thread (ms)  at most  readers (ms)  load")
    for name, rows in (
        ("a copy", RowFile(scratch / "copy", shape)),
        (f"JPEGs of {size / 1e3:.0f} kB", files),
    ):
        wanted = (random.integers(0, rows.shape[0], BATCH) for _ in itertools.count())
        feed, own, others = Streamed(rows, torch.device("cpu"), 2).fetch(wanted), [], []
        for _ in range(2 + batches):
            start, whole = time.thread_time(), time.process_time()
            next(feed)
            own.append(1e3 * (time.thread_time() - start))
            _await_readers()
            others.append(1e3 * (time.process_time() - whole - time.thread_time() + start))
        usual, reading = (statistics.median(each[2:]) for each in (own, others))  # two start the readers
        print(f"{name:24} {usual:20.2f} {max(own[2:]):8.2f} {reading:13.0f} {os.getloadavg()[0]:5.1f}")


def _await_readers() -> None:
    busy = 1.0
    while busy > 1e-3:
        start = time.process_time()
        time.sleep(0.3)
        busy = time.process_time() - start


def write_tiny(root: Path, numbers: range) -> None:
    for number in numbers:
        (folder := root / f"n{number % CLASSES:08}").mkdir(parents=True, exist_ok=True)
        pixels, file = np.random.default_rng(number).bytes(8 * 8 * 3), io.BytesIO()
        Image.frombytes("RGB", (8, 8), pixels).save(file, "JPEG")
        (folder / f"{folder.name}_{number}.JPEG").write_bytes(file.getvalue())


def measured(words: list[str], folder: Path) -> str:
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words} failed: {(folder / 'log').read_text()}")
    wall, processor = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    return f"{processor:13.1f} {wall:9.1f} {usage.ru_maxrss / 1024:10.0f} {os.getloadavg()[0]:5.1f}"


def growth(scratch: Path, counts: list[int]) -> None:
    (scratch / "scale.yaml").write_text(CONFIG)
    (scratch / "net.py").write_text(NET)
    print("pictures  job       processor (s)  wall (s)  peak (MB)  load")
    for before, count in itertools.pairwise([0, *sorted(counts)]):
        write_tiny(scratch / "set", range(before, count))
        time.sleep(2)  # younger files would be read anew for each fingerprint
        print(f"{count:8,}  {'plan':9}", measured(["-c", PLAN], scratch), flush=True)
        (run,) = scratch.glob("results/[!.]*")
        for job in ("prepare", "seed0/dense/pretrain"):
            figures = measured(["-m", "hyperprune.stages", job, "1", "log"], run)
            print(f"{count:8,}  {Path(job).name:9}", figures, flush=True)
        kept = sum(path.stat().st_size for path in run.glob("prepare/data/*"))
        print(f"{count:8,}  prepare/data holds {kept / count:.0f} bytes for each picture", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("stream", "growth"))
    parser.add_argument("counts", type=int, nargs="*", default=[20_000, 200_000], help="pictures, for growth")
    parser.add_argument("--batches", type=int, default=7, help="that stream times")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if args.what == "stream":
            stream(Path(scratch), args.batches)
        else:
            growth(Path(scratch), args.counts)


if __name__ == "__main__":
    main()
