"""Small stand-ins that several test files share."""

import itertools

import torch
from torch import nn

from hyperprune.config.federated import RoundConfig
from hyperprune.engine.federation import Federation
from hyperprune.engine.scores import measure, scored
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.training import Train
from hyperprune.protocols import Batch, Clients, Replica


def convnet(classes=4, norm=True, dropout=0.0, widths=(12, 20)):
    layers, inputs = [], 3
    for width in widths:
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width) if norm else nn.Identity()]
        layers.append(nn.ReLU())
        inputs = width
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, *pool, nn.Linear(inputs, classes))


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs)


def classify(model, config, steps, task=Train):
    return task(model, Classification(config.label_smoothing), config, steps)


def statistics_of(logits, labels):
    return measure(Classification(), lambda given: given, [Batch.of(logits, labels)] if len(labels) else [])


def scores_of(model, batches):
    return scored(Classification(), [measure(Classification(), model, batches)])


class Blobs:
    """A `Source` of 8×8 images whose mean colour tells one of four classes."""

    def __init__(self, count=88, replica=None):
        generator = torch.Generator().manual_seed(0)
        self.labels = torch.arange(count) % 4
        colours = torch.rand(4, 3, 1, 1, generator=generator)
        self.images = colours[self.labels] + torch.randn(count, 3, 8, 8, generator=generator) / 4
        self.replica = replica or Replica()

    def feed(self, batch_size, seed, stream="train", start=0):
        for number in itertools.count(start):
            chosen = (torch.arange(batch_size) + number * batch_size) % len(self.labels)
            own = chosen.tensor_split(self.replica.count)[self.replica.rank]
            yield Batch(self.images[own], self.labels[own], batch_size)

    def batches(self, split, batch_size):
        for own in torch.arange(len(self.labels)).split(batch_size)[self.replica.rank :: self.replica.count]:
            yield Batch(self.images[own], self.labels[own], len(own))


def federation(sizes, **settings):
    """Clients that each have a stretch of one `Blobs`."""
    whole, sources = Blobs(sum(sizes)), [Blobs() for _ in sizes]
    for source, images, labels in zip(
        sources, whole.images.split(sizes), whole.labels.split(sizes), strict=True
    ):
        source.images, source.labels = images, labels
    return Federation(RoundConfig(**settings), Clients(sizes, sources.__getitem__))
