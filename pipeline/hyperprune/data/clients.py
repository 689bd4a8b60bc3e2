"""Fixing each client's training, validation and test examples."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import DEFAULT_CLIENTS, PartitionConfig, member_name
from hyperprune.data.copies import unseen
from hyperprune.data.examples import Collection
from hyperprune.data.info import SPLITS, Client
from hyperprune.data.partitions import RULES, apportion, by_label, following, grouped, topped_up
from hyperprune.data.splits import STREAMS, Labels, Part, check_limit, hold_out, make_splits
from hyperprune.errors import InputError, some

LEAST_TRAINING = 2
MAX_MIX = 50_000_000  # clients × classes, since each client's count of each class is saved


class Division(NamedTuple):
    clients: list[Client]
    parts: dict[str, list[Part]]  # by split, one for each client


def divide(
    source: Collection,
    given: dict[str, Part],
    labels: Labels,
    classes: int,
    config: DataConfig,
    partition: PartitionConfig,
) -> Division:
    """Give every example to one client and one split, by the data's own clients if it names them."""
    random = np.random.default_rng([config.split_seed, STREAMS["clients"]])
    owners = {name: split.clients for name, split in source.splits.items() if split.clients is not None}
    kind = "own" if owners else partition.partition or "dirichlet"
    if owners:
        names = sorted(np.unique(np.concatenate(list(owners.values()))).tolist(), key=_natural)
        _check_count(len(names), classes, config)
        parts = _own(source, given, names, owners, labels, config, random)
    else:
        names = [member_name(index) for index in range(partition.clients or DEFAULT_CLIENTS)]
        _check_count(len(names), classes, config)
        lacking = ("test" not in given) + ("val" not in given and config.validation > 0)
        served = min(len(names), len(given["train"].indices) // (LEAST_TRAINING + lacking))
        pooled = make_splits(source, given, labels, config, least=max(served, 2))
        parts = _simulated(
            len(names), pooled, labels, classes, config, replace(partition, partition=kind), random
        )
    mix = _mix(parts["train"], labels, classes)
    clients = [
        Client(name, {split: len(parts[split][index].indices) for split in SPLITS}, mix[index].tolist())
        for index, name in enumerate(names)
    ]
    sizes = mix.sum(1)
    source.reading.append(
        f"Clients: {len(names)} ({kind}), with {sizes.min()} to {sizes.max()} training examples."
    )
    shuffled = {
        split: [Part(origin, random.permutation(indices)) for origin, indices in parts[split]]
        for split in SPLITS
    }
    return Division(clients, shuffled)


def _simulated(
    count: int,
    pooled: dict[str, Part],
    labels: Labels,
    classes: int,
    config: DataConfig,
    rule: PartitionConfig,
    random: Generator,
) -> dict[str, list[Part]]:
    scored = [split for split in ("val", "test") if len(pooled[split].indices)]
    least = {"train": LEAST_TRAINING} | dict.fromkeys(scored, 1)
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

    train = _thinned(dealt, labels, config.limit, random)
    parts, mix = {"train": train, "val": [pooled["val"]] * count}, _mix(train, labels, classes)
    for split in scored:
        origin, indices = pooled[split]
        parts[split] = _dealt(pooled[split], following(labels[origin][indices], mix, random))
    return parts


def _own(
    source: Collection,
    pooled: dict[str, Part],
    names: list[str],
    owners: Labels,
    labels: Labels,
    config: DataConfig,
    random: Generator,
) -> dict[str, list[Part]]:
    """A client that lacks a split holds it out of its own training examples."""
    numbers = {name: index for index, name in enumerate(names)}
    given: list[dict[str, Part]] = [{} for _ in names]
    for split, (_, indices) in pooled.items():
        for index, rows in grouped(
            np.array([numbers[name] for name in owners[split][indices].tolist()])
        ).items():
            given[index][split] = Part(split, indices[rows])
    for own in given:
        if "test" not in own and "val" in own:  # as for pooled data
            own["test"] = own.pop("val")
    wanted = ["test", "val"] if config.validation or any("val" in own for own in given) else ["test"]
    nothing, small = Part("train", np.empty(0, np.int64)), []
    for name, own in zip(names, given, strict=True):
        lacking = [split for split in wanted if split not in own]
        digests = source.splits["train"].digests[own.get("train", nothing).indices]
        has, needs = len(np.unique(digests)), LEAST_TRAINING + len(lacking)
        if has < needs:
            small.append(f"{name!r} has {has}{' different ones' * (has < len(digests))}, and needs {needs}")
            continue
        for split in lacking:
            own[split], own["train"] = _held_by_client(
                source, own["train"], labels, split, config, split != lacking[-1]
            )
    if small:
        raise InputError(
            f"{config.source}: these clients have too few training images:\n{some(small)}\nEach trains on "
            f"{LEAST_TRAINING} or more, after holding out the splits that it lacks. Add images, or remove "
            "these clients."
        )
    parts = unseen(source, {split: [own.get(split, nothing) for own in given] for split in SPLITS})
    if copied := [
        repr(name)
        for index, name in enumerate(names)
        if len(parts["train"][index].indices) < LEAST_TRAINING
        or not all(len(parts[split][index].indices) for split in wanted)
    ]:
        raise InputError(
            f"{config.source}: these clients have too few images that no other client holds out:\n"
            f"{some(copied)}\nAdd images of their own, or remove these clients."
        )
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


def _held_by_client(
    source: Collection, train: Part, labels: Labels, split: str, config: DataConfig, later: bool
) -> tuple[Part, Part]:
    """One example at least, leaving enough to train on, and one for a `later` split."""
    config = replace(config, validation=config.validation or 1e-9)  # other clients bring a validation split
    held, rest = hold_out(source, train.indices, labels, split, config, 1, LEAST_TRAINING + later)
    if not len(held.indices):  # it has one image of each class
        alike = {"train": np.broadcast_to(0, labels["train"].shape)}
        return hold_out(source, train.indices, alike, split, config, 1, LEAST_TRAINING + later)
    return held, rest


def _thinned(train: list[Part], labels: Labels, limit: int | None, random: Generator) -> list[Part]:
    """At most `limit` in all: one of each class, the least for each client, and others in proportion."""
    sizes = np.array([len(part.indices) for part in train])
    if limit is None or limit >= sizes.sum():
        return train
    rows, owners = np.concatenate([part.indices for part in train]), np.repeat(np.arange(len(train)), sizes)
    values, order = labels["train"][rows], random.permutation(len(rows))
    kept = np.zeros(len(rows), bool)
    kept[order[np.unique(values[order], return_index=True)[1]]] = True
    check_limit(limit, int(kept.sum()))
    has = np.bincount(owners[kept], minlength=len(train))
    counts = np.maximum(has, LEAST_TRAINING)
    if limit < counts.sum():
        raise InputError(
            f"data.limit: {limit:,} examples cannot hold every class, and {LEAST_TRAINING} for each client. "
            f"Use {counts.sum():,} or more."
        )
    counts += apportion(limit - counts.sum(), sizes - counts, random)
    for client, own in grouped(owners).items():
        if len(free := own[~kept[own]]):  # even steps through the classes keep them in proportion
            taken = apportion(counts[client] - has[client], np.ones(len(free)), random) > 0
            kept[free[by_label(values[free], random)][taken]] = True
    return _dealt(Part("train", rows[kept]), owners[kept])


def _mix(train: list[Part], labels: Labels, classes: int) -> np.ndarray:
    return np.stack([np.bincount(labels[origin][indices], minlength=classes) for origin, indices in train])


def _natural(name: str) -> tuple[list[tuple[int, str]], str]:
    """A key that puts site2 before site10. Numbers compare by length, then by digits."""
    pieces = re.split(r"([0-9]+)", name.casefold())
    pieces[1::2] = [digits.lstrip("0") for digits in pieces[1::2]]
    return [(len(piece) if place % 2 else 0, piece) for place, piece in enumerate(pieces)], name
