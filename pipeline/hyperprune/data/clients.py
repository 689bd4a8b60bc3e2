"""Fixing each client's training, validation and test examples."""

import logging
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import DEFAULT_CLIENTS, PartitionConfig, member_name
from hyperprune.data.examples import Collection
from hyperprune.data.info import SPLITS, Client
from hyperprune.data.partitions import RULES, apportion, by_label, following, grouped, topped_up
from hyperprune.data.splits import TEST_SHARE, Part, make_splits
from hyperprune.errors import InputError, some

LEAST_TRAINING = 2
MAX_MIX = 50_000_000  # clients × classes, since each client's count of each class is saved
_STREAM = 3  # make_splits draws from 0 to 2
log = logging.getLogger("hyperprune")

Labels = dict[str, np.ndarray]


class Division(NamedTuple):
    clients: list[Client]
    parts: dict[str, list[Part]]  # by split, one for each client


def divide(
    source: Collection, labels: Labels, classes: int, config: DataConfig, partition: PartitionConfig
) -> Division:
    """Give every example to one client and one split, by the data's own clients if it names them."""
    random = np.random.default_rng([config.split_seed, _STREAM])
    owners = {name: split.clients for name, split in source.splits.items() if split.clients is not None}
    kind = "own" if owners else partition.partition or "dirichlet"
    if owners:
        names = sorted(np.unique(np.concatenate(list(owners.values()))).tolist(), key=_natural)
        _check_count(len(names), classes, config)
        parts = _own(names, owners, labels, config, random)
    else:
        names = [member_name(index) for index in range(partition.clients or DEFAULT_CLIENTS)]
        _check_count(len(names), classes, config)
        parts = _simulated(len(names), labels, classes, config, replace(partition, partition=kind), random)
    mix = _mix(parts["train"], labels, classes)
    clients = [
        Client(name, {split: len(parts[split][index].indices) for split in SPLITS}, mix[index].tolist())
        for index, name in enumerate(names)
    ]
    sizes = mix.sum(1)
    log.info("Clients: %d (%s), with %d to %d training examples.", len(names), kind, sizes.min(), sizes.max())
    shuffled = {
        split: [Part(origin, random.permutation(indices)) for origin, indices in parts[split]]
        for split in SPLITS
    }
    return Division(clients, shuffled)


def _simulated(
    count: int, labels: Labels, classes: int, config: DataConfig, rule: PartitionConfig, random: Generator
) -> dict[str, list[Part]]:
    pooled = make_splits(labels, replace(config, validation=0, limit=None))
    brought = [split for split in ("val", "test") if len(pooled[split].indices)]
    share = 0 if "val" in brought else config.validation
    least = {"train": LEAST_TRAINING + (share > 0)} | dict.fromkeys(brought, 1)
    scarce = min(least, key=lambda split: len(pooled[split].indices) // least[split])
    if count > (most := len(pooled[scarce].indices) // least[scarce]):
        raise InputError(
            f"federated.clients: {count:,} clients are more than the data can serve. Each needs "
            f"{least[scarce]} of the {len(pooled[scarce].indices):,} {scarce} examples. "
            + (f"Use {most:,} or fewer, or add images." if most else "Add images.")
        )
    values = labels["train"][pooled["train"].indices]
    owners = RULES[str(rule.partition)](values, count, rule, random)
    mix = np.bincount(owners * classes + values, minlength=count * classes).reshape(count, classes)
    dealt = _dealt(pooled["train"], topped_up(owners, values, mix, least["train"]))

    pairs = [_take(part, labels, _held(part, share) if share else 0, random) for part in dealt]
    train = _thinned([rest for _, rest in pairs], labels, config.limit, random)
    parts, mix = {"train": train, "val": [held for held, _ in pairs]}, _mix(train, labels, classes)
    for split in brought:
        origin, indices = pooled[split]
        parts[split] = _dealt(pooled[split], following(labels[origin][indices], mix, random))
    return parts


def _own(
    names: list[str], owners: Labels, labels: Labels, config: DataConfig, random: Generator
) -> dict[str, list[Part]]:
    """A client that lacks a split holds it out of its own training examples."""
    numbers = {name: index for index, name in enumerate(names)}
    given: list[dict[str, Part]] = [{} for _ in names]
    for split, written in owners.items():
        for index, rows in grouped(np.array([numbers[name] for name in written.tolist()])).items():
            given[index][split] = Part(split, rows)
    for own in given:
        if "test" not in own and "val" in own:  # as for pooled data
            own["test"] = own.pop("val")
    shares = {"test": TEST_SHARE}
    if config.validation or any("val" in own for own in given):
        shares["val"] = config.validation
    if untested := sum("test" not in own for own in given):
        log.info("%d of %d clients have no test split, so hold one out.", untested, len(names))

    nothing, small = Part("train", np.empty(0, np.int64)), []
    for name, own in zip(names, given, strict=True):
        lacking = [split for split in shares if split not in own]
        has, needs = len(own.get("train", nothing).indices), LEAST_TRAINING + len(lacking)
        if has < needs:
            small.append(f"{name!r} has {has}, and needs {needs}")
            continue
        for split in lacking:
            count = _held(own["train"], shares[split], later=split != lacking[-1])
            own[split], own["train"] = _take(own["train"], labels, count, random)
    if small:
        raise InputError(
            f"{config.source}: these clients have too few training images:\n{some(small)}\nEach trains on "
            f"{LEAST_TRAINING} or more, after holding out the splits that it lacks. Add images, or remove "
            "these clients."
        )
    parts = {split: [own.get(split, nothing) for own in given] for split in SPLITS}
    return parts | {"train": _thinned(parts["train"], labels, config.limit, random)}


def _check_count(clients: int, classes: int, config: DataConfig) -> None:
    if config.limit is not None and config.limit < LEAST_TRAINING * clients:
        raise InputError(
            f"data.limit: {config.limit:,} training examples cannot serve {clients:,} clients, which need "
            f"{LEAST_TRAINING} each. Use {LEAST_TRAINING * clients:,} or more, or lower federated.clients."
        )
    if clients * classes > MAX_MIX:
        raise InputError(
            f"federated.clients: with {classes:,} classes, the limit is {MAX_MIX // classes:,} clients, and "
            f"there are {clients:,}. Use fewer."
        )


def _dealt(part: Part, owners: np.ndarray) -> list[Part]:
    return [Part(part.origin, part.indices[rows]) for rows in grouped(owners).values()]


def _held(train: Part, share: float, later: bool = False) -> int:
    """How many to hold out: one at least, leaving enough to train on, and one for a `later` split."""
    size = len(train.indices)
    return min(max(round(share * size), 1), size - LEAST_TRAINING - later)


def _take(part: Part, labels: Labels, count: int, random: Generator) -> tuple[Part, Part]:
    """`count` examples and the rest. Even steps through the classes keep them in proportion."""
    origin, indices = part
    ordered = indices[by_label(labels[origin][indices], random)]
    taken = apportion(count, np.ones(len(ordered)), random) > 0
    return Part(origin, ordered[taken]), Part(origin, ordered[~taken])


def _thinned(train: list[Part], labels: Labels, limit: int | None, random: Generator) -> list[Part]:
    """At most `limit` examples in all: the least for each client, and the others in proportion."""
    spare = np.array([len(part.indices) for part in train]) - LEAST_TRAINING
    if limit is None or (wanted := limit - LEAST_TRAINING * len(train)) >= spare.sum():
        return train
    counts = LEAST_TRAINING + apportion(wanted, spare, random)
    return [_take(part, labels, count, random)[0] for part, count in zip(train, counts.tolist(), strict=True)]


def _mix(train: list[Part], labels: Labels, classes: int) -> np.ndarray:
    return np.stack([np.bincount(labels[origin][indices], minlength=classes) for origin, indices in train])


def _natural(name: str) -> tuple[list[tuple[int, str]], str]:
    """A key that puts site2 before site10. Numbers compare by length, then by digits."""
    pieces = re.split(r"([0-9]+)", name.casefold())
    pieces[1::2] = [digits.lstrip("0") for digits in pieces[1::2]]
    return [(len(piece) if place % 2 else 0, piece) for place, piece in enumerate(pieces)], name
