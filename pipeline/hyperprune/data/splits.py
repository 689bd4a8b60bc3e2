"""Fixing which examples are trained on, validated on and tested on, by what they show."""

from typing import NamedTuple

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.data.examples import Collection
from hyperprune.errors import InputError

TEST_SHARE = 0.2
STREAMS = {"test": 0, "val": 1, "limit": 2, "clients": 3}  # of `data.split_seed`

Labels = dict[str, np.ndarray]


class Part(NamedTuple):
    origin: str  # the source's split
    indices: np.ndarray


def make_splits(
    source: Collection, given: dict[str, Part], labels: Labels, config: DataConfig, least: int = 2
) -> dict[str, Part]:
    """The `given` splits, and those that are lacking, each of `least` training images where it can."""
    parts = dict(given)
    for name, share in (("test", TEST_SHARE), ("val", config.validation)):
        if name not in parts:
            train = parts["train"].indices
            later = name == "test" and "val" not in parts and config.validation > 0
            keep = len(np.unique(labels["train"][train])) + later
            parts[name], parts["train"] = hold_out(source, train, labels, name, config, least, keep)
            if share and not len(parts[name].indices):
                fix = "Add images." if name == "test" else "Add images, or set data.validation=0."
                copies = len(np.unique(source.splits["train"].digests)) < len(labels["train"])
                raise InputError(
                    f"data.source: has too few images{' of each class' * (keep > 2)} for a {name} split"
                    f"{', as copies count once' * copies}. {fix}"
                )
    return parts


def hold_out(
    source: Collection,
    train: np.ndarray,
    labels: Labels,
    name: str,
    config: DataConfig,
    least: int,
    keep: int,
) -> tuple[Part, Part]:
    """The split `name`, drawn from these rows of the training split, and the rest of them."""
    digests, values = source.splits["train"].digests[train], labels["train"][train]
    share, seed = TEST_SHARE if name == "test" else config.validation, [config.split_seed, STREAMS[name]]
    if source.fixed:  # nothing will be added, so the shares can be exact
        first = np.sort(np.unique(digests, return_index=True)[1])
        count = max(round(share * len(first)), least) if share else 0
        held = np.isin(digests, digests[first][stratified(values[first], count, seed, spare=True)])
    else:
        held = held_out(digests, values, share, seed, least, keep)
    return Part("train", train[held]), Part("train", train[~held])


def held_out(
    digests: np.ndarray, labels: np.ndarray, share: float, seed: list[int], least: int = 2, keep: int = 1
) -> np.ndarray:
    """A mask of the examples whose own lot falls below `share`, so that no example moves another.

    Small sets need more. A class whose share rounds to one or more gives at least its lowest lot, and every
    class keeps its highest. In all, `least` different examples are taken, if that leaves `keep`.
    """
    distinct, first, copies = np.unique(digests, return_index=True, return_inverse=True)
    lot = lots(distinct, seed)
    rank, size = _ranks(lot, labels[first])
    allowed = rank < np.floor(size * (1 + share) / 2)
    wanted = allowed & ((lot < share) | ((rank == 0) & (size * share >= 0.5)))
    count = min(max(int(wanted.sum()), least if share else 0), int(allowed.sum()), len(distinct) - keep)
    held = np.zeros(len(distinct), bool)
    held[np.lexsort((lot, rank, ~wanted, ~allowed))[: max(count, 0)]] = True
    return held[copies]


def lots(digests: np.ndarray, seed: list[int]) -> np.ndarray:
    """A number from 0 to 1 for each uint64 digest, by multiply-shift hashing."""
    return digests * (np.random.SeedSequence(seed).generate_state(1, np.uint64) | np.uint64(1)) / 2.0**64


def limited(source: Collection, train: Part, labels: Labels, config: DataConfig) -> Part:
    """At most `data.limit` examples, with the classes in proportion, and one of each at least."""
    if config.limit is None or config.limit >= len(train.indices):
        return train
    values, seed = labels["train"][train.indices], [config.split_seed, STREAMS["limit"]]
    check_limit(config.limit, len(np.unique(values)))
    if source.fixed:
        return Part("train", train.indices[stratified(values, config.limit, seed, spare=False)])
    rank, size = _ranks(lots(source.splits["train"].digests[train.indices], seed), values)
    taken = np.argsort(np.where(rank, (rank + 0.5) / size, 0), kind="stable")[: config.limit]
    return Part("train", train.indices[np.sort(taken)])


def check_limit(limit: int | None, classes: int) -> None:
    if limit is not None and limit < classes:
        raise InputError(
            f"data.limit: {limit:,} examples cannot hold all {classes:,} classes. Use {classes:,} or more."
        )


def stratified(labels: np.ndarray, count: int, seed: list[int], spare: bool) -> np.ndarray:
    """A mask of `count` random examples, with the classes in proportion.

    Each class's examples are spread evenly over [0, 1] in random order, and the lowest are taken. One of
    each class is never taken if `spare`, and is taken first otherwise, so that training sees every class.
    """
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    position = (np.arange(len(order)) - np.repeat(starts, sizes) + 0.5) / np.repeat(sizes, sizes)
    if spare:
        position[starts + sizes - 1] = np.inf
        count = min(count, len(labels) - len(sizes))
    else:
        position[starts] = 0
    mask = np.zeros(len(labels), bool)
    mask[order[np.argsort(position, kind="stable")[:count]]] = True
    return mask


def _ranks(lot: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each example's place in its class by lot, and the size of that class."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    places = np.lexsort((lot, classes)).argsort()
    return places - (np.cumsum(sizes) - sizes)[classes], sizes[classes]
