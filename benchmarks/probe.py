"""A probe of four widths from cached features, beside one that runs the backbone in every epoch.

    python benchmarks/probe.py data/cifar10.npz

Both are the same 30 epochs with validation, without augmentation. The figures are processor time on one
thread, and the cached one includes filling the cache.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from hyperprune.config.data import DataConfig
from hyperprune.config.slimmable import ProbeConfig
from hyperprune.config.training import TrainConfig
from hyperprune.data import Data
from hyperprune.data.prepare import prepare_data
from hyperprune.engine.hardware import tune
from hyperprune.engine.loop import Engine
from hyperprune.models.model import Card, Model
from hyperprune.models.widths import Widths
from hyperprune.models.zoo import build_network
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.features import Backbones, Cached, Encoded
from hyperprune.objectives.probe import Probe
from hyperprune.objectives.training import steps_of
from hyperprune.protocols import Replica


def seconds(data: Data, name: str, cached: bool) -> float:
    info, options = data.info, {"channels": 3, "norm": "batch"}
    card = Card(name, options, info.classes, list(info.shape), info.mean, info.std, {})
    model = Model(build_network(name, len(info.classes), options), card).place(torch.device("cpu"))
    widths = Widths(model, [0.75, 0.5, 0.25])
    backbones = Backbones([widths.extract(number) for number in range(4)])
    train = TrainConfig(30, 256, lr=0.1).resolved(info.counts["train"])
    course = steps_of(train, info.counts)

    start, encoded = time.process_time(), Encoded(data.unaugmented(), backbones)
    source = Cached(encoded, info.counts, Replica(), 128) if cached else encoded
    columns, sample = [*map(widths.columns, range(4))], next(source.feed(256, 0)).inputs
    Engine(0).fit(
        Probe(backbones, widths.widths, columns, sample, train, ProbeConfig(), course, Classification()),
        source,
        course,
    )
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="tinynet")
    parser.add_argument("--examples", type=int, default=2560)
    args = parser.parse_args()
    tune(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports for a second or two
    with TemporaryDirectory() as folder:
        prepare_data(DataConfig(str(args.data), limit=args.examples, validation=0.005), Path(folder), 32)
        cached, again = (seconds(Data(Path(folder)), args.model, each) for each in (True, False))
    print(f"cached {cached:.1f} s, backbone in every epoch {again:.1f} s: {again / cached:.1f}× as fast")


if __name__ == "__main__":
    main()
