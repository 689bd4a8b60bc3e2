"""Small federated jobs. Run as a script, alone or under torchrun, it saves what each of them learns."""

import sys

import torch
from torch import nn

import hyperprune
from hyperprune.config.budget import Budget
from hyperprune.config.search import CotrainConfig, FrozenConfig
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.engine.hardware import join
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.models.model import Card, Model
from hyperprune.objectives.classification import supervised
from hyperprune.objectives.devices import TrainParts
from hyperprune.search.adaptive import Adapt
from hyperprune.search.learnt import Gates
from hyperprune.search.methods import Problem, rank
from hyperprune.search.targets import target_for
from toys import Blobs, classify, convnet, federation, seeded

SIZES = [12, 30, 21]
IMAGES = Blobs().images[:2]


def classifier(net):
    return Model(net, Card("toy", {}, list("abcd"), [3, 8, 8], [0] * 3, [1] * 3, {})).place("cpu")


def engine(seconds=60, sizes=SIZES, rounds=None, **more):
    config = EngineConfig(precision="fp32", checkpoint_seconds=seconds)
    return Engine(
        0, config=config, federation=federation(sizes, **{"local_steps": 2} | (rounds or {})), **more
    )


def training(**settings):
    return TrainConfig(**{"epochs": 2, "batch_size": 13, "lr": 0.05} | settings).resolved(sum(SIZES))


def targets(space, *shares):
    return [target_for(space, Budget.parse(f"macs={share}%"), "toy", 1) for share in shares]


def loss(net, batch, smoothing=0.0):
    return supervised(net(batch.inputs), batch.labels, smoothing)


def dense(engine):
    model = seeded(convnet, dropout=0.2)
    engine.fit(classify(model, training(), 10), None, StepRange(10, 5, validate=7, keep_best=True))
    return model.state_dict()


def devices(engine):
    model = classifier(seeded(convnet))
    space = hyperprune.trace(model.net, IMAGES)
    task = classify(model, training(optimizer="adamw", lr=0.01), 10)
    cuts = [space.cut(space.sample(0.5, seed)) for seed in range(3)]
    engine.fit(TrainParts(task, cuts), None, StepRange(10, 5, validate=7))
    return model.state_dict()


def cotrain(engine):
    space = hyperprune.trace(seeded(convnet), IMAGES)
    shared, *own = targets(space, 80, 50, 30, 50)
    problem = Problem(space, shared, None, sum(SIZES), loss, engine, training(), devices=own)
    ranking = rank("cotrain", problem, CotrainConfig(steps=4, start_epoch=0, lr=0.01))
    return {**space.model.state_dict(), "logits": torch.cat(ranking.scores + ranking.devices[1].scores)}


def adaptive(engine):
    space = hyperprune.trace(seeded(convnet), IMAGES)
    shared, own = space.sample(0.8), targets(space, 50, 30, 50)
    inner = hyperprune.trace(space.extract(shared), IMAGES)
    weights = classify(classifier(inner.model), training(), 10)
    task = Adapt(weights, seeded(Gates, space, "hypernet", FrozenConfig(), own[0], own), shared, inner)
    engine.fit(task, None, StepRange(10, 5))
    return nn.ModuleList([inner.model, task.generator]).state_dict()


JOBS = {job.__name__: job for job in (dense, devices, cotrain, adaptive)}


def run_all(replica):
    results = {}
    for name, job in JOBS.items():
        for participation in (1, 0.3):  # a process then often has no participant
            each = engine(rounds={"participation": participation}, replica=replica)
            results[name, participation] = job(each) | {"bytes": torch.tensor(each.federation.traffic.bytes)}
    return results


if __name__ == "__main__":
    replica = join("cpu")
    results = run_all(replica)
    if replica.rank == 0:
        torch.save(results, sys.argv[1])
