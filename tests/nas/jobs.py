"""Small searches. Run as a script under torchrun, it saves what each of them learns."""

import sys
from dataclasses import asdict
from itertools import islice

import torch

from hyperprune.config.budget import Budget
from hyperprune.config.model import SpaceConfig
from hyperprune.config.nas import OneShotConfig, PathsConfig
from hyperprune.config.search import DartsConfig, GatesConfig
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.engine.hardware import join
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.nas.costs import Costs
from hyperprune.nas.learnt import Darts, GenerateOperations
from hyperprune.nas.limits import Limit
from hyperprune.nas.methods import Problem, oneshot
from hyperprune.nas.supernet import Supernet, TrainPaths
from hyperprune.objectives.classification import Classification
from hyperprune.structure.recalibration import frozen
from toys import Blobs, seeded

TINY = {
    "darts": {"width": 2, "depth": 3},
    "nb201": {"width": 2, "depth": 1},
    "mobile": {"width": 4, "stage_widths": [4, 6], "stage_depths": [2, 2], "head": 8},
}
COURSE = StepRange(6, 3)


def card(name, size=None, shape=(3, 8, 8), classes=4, **options):
    options |= {"channels": shape[0], "space": asdict(SpaceConfig(**(TINY[name] if size is None else size)))}
    return Card(name, options, [*map(str, range(classes))], [*shape], [0.0] * shape[0], [1.0] * shape[0], {})


def network(card):
    return Model(seeded(build_network, card.name, len(card.classes), card.options), card)


def supernet(name, **options):
    return Supernet(
        network(card(name, **options)), Classification(), lambda: list(islice(Blobs().feed(16, 0), 3))
    )


def limit(name, budget="macs=100%"):
    return Limit.of_budget(Costs(card(name)).prices["macs"], Budget.parse(budget), name)


def engine(**more):
    return Engine(0, config=EngineConfig(precision="fp32", sync_bn=True), **more)


def training():
    return TrainConfig(2, 11, lr=0.02, nesterov=False, warmup_epochs=0).resolved(88)  # 11 does not halve


def darts(unrolled):
    def job(engine):
        mixed = supernet("mobile", mixed=True)
        task = seeded(Darts, mixed, limit("mobile"), training(), DartsConfig(unrolled=unrolled), COURSE)
        # Adam would hide a gradient of the wrong size.
        task.optimisers["search"].core = torch.optim.SGD([task.alpha], 1, 0.5)
        engine.fit(task, Blobs(replica=engine.replica), COURSE)
        return task.module.state_dict()

    return job


def paths(kind, guide_every="step"):
    def job(engine):
        net, data = supernet("mobile"), Blobs(replica=engine.replica)
        config = PathsConfig(paths=kind, guide_every=guide_every, sampler="sng")
        engine.fit(
            TrainPaths(net, training(), config, COURSE, 0, lambda: data.batches("val", 30)), data, COURSE
        )
        return net.net.state_dict()

    return job


def sampled(engine):
    data = Blobs(replica=engine.replica)
    problem = Problem(
        limit("mobile", "macs=70%"), data, engine, lambda: data.batches("val", 30), supernet("mobile")
    )
    found = oneshot(problem, OneShotConfig(queries=10, sampler="sng"))
    return torch.tensor([[*choice, top1] for choice, top1 in found.candidates])


def generated(engine):
    net, config = supernet("mobile"), GatesConfig(batch_size=11)
    task = seeded(GenerateOperations, net, limit("mobile", "macs=50%"), "hypernet", config, COURSE)
    with frozen(net.net, batch_statistics=True):
        engine.fit(task, Blobs(replica=engine.replica), COURSE)
    return task.history.weights


JOBS = {
    **{f"darts {unrolled}": darts(unrolled) for unrolled in ("none", "difference", "exact")},
    **{kind: paths(kind) for kind in ("uniform", "fair", "guided")},
    "guided by epoch": paths("guided", "epoch"),
    "oneshot": sampled,
    "hypernet": generated,
}

if __name__ == "__main__":
    replica = join("cpu")
    torch.set_default_dtype(torch.float64)  # or a finite difference magnifies the rounding
    results = {name: job(engine(replica=replica)) for name, job in JOBS.items()}
    if replica.rank == 0:
        torch.save(results, sys.argv[1])
