"""Dealing pooled examples to simulated clients. Each rule returns the client of every example."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from hyperprune.config.federated import PartitionConfig
from hyperprune.errors import InputError

DIRICHLET_LEAST = 10  # examples for each client
_MOST_DRAWS, _MOST_WORK = 1000, 20_000_000


def iid(labels: np.ndarray, clients: int, config: PartitionConfig, random: Generator) -> np.ndarray:
    return random.permutation(len(labels)) % clients


def dirichlet(labels: np.ndarray, clients: int, config: PartitionConfig, random: Generator) -> np.ndarray:
    if len(labels) < DIRICHLET_LEAST * clients:
        most = len(labels) // DIRICHLET_LEAST
        raise InputError(
            f"federated.clients: a dirichlet partition gives each client {DIRICHLET_LEAST} examples or more, "
            f"and there are {len(labels):,} for {clients:,} clients. "
            f"{f'Use well under {most + 1:,} clients' if most else 'Add images'}, or federated.partition=iid."
        )
    classes = list(grouped(labels).values())
    # A class takes about as long to draw as 500 more clients do.
    draws = int(np.clip(_MOST_WORK // (len(classes) * (clients + 500)), 3, _MOST_DRAWS))
    owners = np.empty(len(labels), np.int64)
    for _ in range(draws):
        held = np.zeros(clients, np.int64)
        for rows in classes:
            # Drawing among the clients with room equals zeroing the others' shares, and never leaves 0/0.
            room = np.flatnonzero(held < len(labels) / clients)
            counts = apportion(len(rows), random.dirichlet(np.full(len(room), config.alpha)), random)
            owners[rows] = np.repeat(room, counts)
            held[room] += counts
        if held.min() >= DIRICHLET_LEAST:
            for rows in classes:
                owners[rows] = random.permutation(owners[rows])
            return owners
    raise InputError(
        f"federated.alpha: in {draws:,} draws at alpha={config.alpha:g}, one of the {clients:,} clients "
        f"always got fewer than {DIRICHLET_LEAST} of the {len(labels):,} examples. "
        "Raise federated.alpha, lower federated.clients, or use federated.partition=shards."
    )


def shards(labels: np.ndarray, clients: int, config: PartitionConfig, random: Generator) -> np.ndarray:
    pieces = clients * config.shards
    if pieces > len(labels):
        raise InputError(
            f"federated.shards: {len(labels):,} examples cannot be cut into {config.shards:,} pieces for "
            f"each of {clients:,} clients. Use {len(labels) // clients:,} or fewer, or fewer clients."
        )
    owners = np.empty(len(labels), np.int64)
    dealt = random.permutation(pieces) % clients
    owners[by_label(labels, random)] = dealt[np.arange(len(labels)) * pieces // len(labels)]
    return owners


RULES: dict[str, Callable[[np.ndarray, int, PartitionConfig, Generator], np.ndarray]] = {
    "iid": iid,
    "dirichlet": dirichlet,
    "shards": shards,
}


def following(labels: np.ndarray, mix: np.ndarray, random: Generator) -> np.ndarray:
    """Split each class in the shares of its column of `mix`, the clients' training counts by class."""
    owners = np.empty(len(labels), np.int64)
    for label, rows in grouped(labels).items():
        shares = mix[:, label] if mix[:, label].any() else mix.sum(1)
        owners[random.permutation(rows)] = np.repeat(
            np.arange(len(mix)), apportion(len(rows), shares, random)
        )
    return topped_up(owners, labels, mix, 1)


def topped_up(owners: np.ndarray, labels: np.ndarray, mix: np.ndarray, least: int) -> np.ndarray:
    """Bring each client up to `least` examples, from the richest holders of its commonest classes."""
    owners, classes = owners.copy(), grouped(labels)
    held = np.bincount(owners, minlength=len(mix))
    for client in np.repeat(np.arange(len(mix)), (least - held).clip(min=0)):
        for label in np.argsort(-mix[client], kind="stable").tolist():
            if label in classes and (wealth := held[owners[classes[label]]]).max() > least:
                row = classes[label][wealth.argmax()]
                held[owners[row]] -= 1
                held[client] += 1
                owners[row] = client
                break
    return owners


def apportion(total: int, weights: np.ndarray, random: Generator) -> np.ndarray:
    """Whole numbers that add up to `total`, each its share rounded up or down without bias."""
    running = np.cumsum(weights)
    edges = np.floor(running / running[-1] * total + random.random()).astype(np.int64)
    return np.diff(edges.clip(max=total), prepend=0)


def by_label(labels: np.ndarray, random: Generator) -> np.ndarray:
    """Positions in order of label, and in random order within a label."""
    order = random.permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]


def grouped(keys: np.ndarray) -> dict[int, np.ndarray]:
    """The positions of each value."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:]), strict=False))
