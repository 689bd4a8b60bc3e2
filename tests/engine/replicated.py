"""Trains the toy network under torchrun or alone, and saves its weights and curves."""

import sys

import torch
from torch import nn

from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.engine.hardware import join
from hyperprune.engine.loop import Engine, StepRange
from toys import Blobs, classify, convnet, seeded


def train(replica, norm, accumulate):
    """Batches of 11 do not divide evenly, nor do the 88 examples in validation batches of 7."""
    model, curves = seeded(convnet, norm=norm), []
    config = TrainConfig(2, 11, lr=0.05, accumulate=accumulate, clip=0.5).resolved(88)
    numerics = EngineConfig(precision="fp32", sync_bn=True)
    engine = Engine(0, "", replica, numerics, record=lambda values, step: curves.append(values))
    engine.fit(classify(model, config, 16), Blobs(replica=replica), StepRange(16, 8, validate=7))
    return {"weights": model.state_dict(), "curves": curves}


def train_on_single_examples(replica):
    """Of two processes, one has a single example for its BatchNorm."""
    model, curves = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192), seeded(nn.Linear, 192, 4)), []
    config = TrainConfig(1, 3, lr=0.01).resolved(88)
    engine = Engine(0, "", replica, EngineConfig(precision="fp32"), record=lambda v, _: curves.append(v))
    engine.fit(classify(model, config, 8), Blobs(replica=replica), StepRange(8, 4, validate=7))
    return {"weights": model.state_dict(), "curves": curves}


if __name__ == "__main__":
    replica = join("cpu")
    results = [train(replica, norm=True, accumulate=1), train(replica, norm=False, accumulate=2)]
    results.append(train_on_single_examples(replica))
    if replica.rank == 0:
        torch.save(results, sys.argv[1])
