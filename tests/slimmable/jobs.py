"""Small contrastive jobs. Run as a script under torchrun, it saves what each of them learns."""

import sys

import torch

from hyperprune.config.slimmable import ContrastiveConfig, MeasuresConfig
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.engine.hardware import join
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.models.model import Card, Model
from hyperprune.models.widths import Widths
from hyperprune.objectives.contrastive import Contrast
from hyperprune.objectives.features import Backbones, Cached, Encoded, solve_heads
from hyperprune.objectives.similarities import OBJECTIVES
from toys import Blobs, convnet, seeded

COURSE = StepRange(6, 3, validate=30)


class Pairs(Blobs):
    def feed(self, *position):
        for batch in super().feed(*position):
            yield batch._replace(inputs=torch.stack([batch.inputs, batch.inputs.flip(2) * 0.8], 1))


def classifier(net=None, classes="abcd", size=8):
    card = Card("toy", {}, [*classes], [3, size, size], [0.0] * 3, [1.0] * 3, {})
    return Model(seeded(convnet) if net is None else net, card).place("cpu")


def contrast(method, narrow=(0.5, 0.25), norm=True, **measures):
    config = ContrastiveConfig(hidden=16, output=8, queue=20).resolved(method, 20, 8, 88)
    train = TrainConfig(2, 11, lr=0.05, warmup_epochs=0).resolved(88)  # 11 does not halve
    widths = Widths(classifier(seeded(convnet, norm=norm)), narrow)
    objective = seeded(OBJECTIVES[method], config)
    return Contrast(
        widths, objective, train, MeasuresConfig(**measures), COURSE, lambda: Blobs().batches("train", 44)
    )


def engine(**more):
    return Engine(0, config=EngineConfig(precision="fp32", sync_bn=True), **more)


def pretrain(method, engine):
    task = contrast(method, norm=method != "mocov2")  # its statistics are not meant to span processes
    engine.fit(task, Pairs(replica=engine.replica), COURSE)
    return task.module.state_dict()


COUNTS = {"train": 88, "val": 88}


def everything(replica):
    results = {method: pretrain(method, engine(replica=replica)) for method in OBJECTIVES}
    backbones, data = Backbones([classifier()]), Blobs(replica=replica)
    solve_heads(backbones, data, 4, replica, 7)
    cached = Cached(Encoded(data, backbones), COUNTS, replica, 7)
    return results | {"solved": backbones.models[0].state_dict(), "cached": cached._splits}


if __name__ == "__main__":
    replica = join("cpu")
    results = everything(replica)
    if replica.rank == 0:
        torch.save(results, sys.argv[1])
