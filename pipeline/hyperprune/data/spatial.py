"""Preparing pictures that have masks or boxes: their splits, what is said of them, and their labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.clients import Division, divide
from hyperprune.data.copies import usable
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.info import SPLITS, Client
from hyperprune.data.layers import Layer
from hyperprune.data.reading import WORDS, listed
from hyperprune.data.splits import STREAMS, Labels, Part, limited, lots, make_splits
from hyperprune.data.storing import check_room
from hyperprune.data.threads import in_order
from hyperprune.errors import InputError


@dataclass(frozen=True)
class Spatial:
    layer: Layer
    source: Collection
    config: DataConfig

    @property
    def classes(self) -> list[str]:
        return self.source.classes or []

    @property
    def amounts(self) -> Labels:
        """By the source's split, N×K: how much of each class each picture has."""
        return {name: split.labels for name, split in self.source.splits.items()}

    def divided(self, partition: PartitionConfig | None) -> Division:
        """A picture stands for its rarest class wherever classes are kept in proportion."""
        source, config, amounts = self.source, self.config, self.amounts
        # Two people's labels of one picture differ, so copies are never contradictory.
        given = usable(source, {name: np.zeros(len(own), np.int64) for name, own in amounts.items()}, [""])
        rarest = np.lexsort((self.classes, np.count_nonzero(amounts["train"], axis=0)))
        strata = {
            name: np.where(own.any(1), rarest[(own[:, rarest] > 0).argmax(1)], len(rarest))
            for name, own in amounts.items()
        }
        if partition:
            clients, parts = divide(source, given, strata, len(rarest) + 1, config, partition)
            self._check_clients(clients, parts)
            sizes = (amounts[origin][rows].sum(0, np.int64).tolist() for origin, rows in parts["train"])
            return Division([replace(c, labels=own) for c, own in zip(clients, sizes, strict=True)], parts)
        if len(np.unique(strata["train"])) * 2 > len(given["train"].indices):  # too few to keep one of each
            strata["train"] = np.zeros_like(strata["train"])
        pooled = make_splits(source, given, strata, config)
        for name in ("test", "val"):
            if name not in given and len(pooled[name].indices):
                pooled[name], pooled["train"] = self._with_rare(pooled[name], pooled["train"], name, rarest)
        pooled["train"] = limited(source, pooled["train"], strata, config)
        return Division([], {split: [pooled[split]] for split in SPLITS})

    def _check_clients(self, clients: list[Client], parts: dict[str, list[Part]]) -> None:
        """Without labels, a client would score 0."""
        for split, own in parts.items():
            for client, (origin, rows) in zip(clients, own, strict=True):
                if len(rows) and not self.amounts[origin][rows].any():
                    raise InputError(
                        f"data.source: the {WORDS[split]} pictures of the client {client.name!r}, such as "
                        f"{self.source.splits[origin].where(int(rows[0]))}, have no labelled "
                        f"{self.layer.unit}. Label them, or remove them."
                    )

    def _with_rare(self, held: Part, train: Part, name: str, rarest: np.ndarray) -> tuple[Part, Part]:
        """A held-out split gets a picture of each class that it lacks, as far as training can spare one."""
        split = self.source.splits["train"]
        has, digests = split.labels > 0, split.digests
        taken, left = held.indices, train.indices
        for label in rarest[~has[taken].any(0)[rarest]]:
            if has[taken, label].any() or len(taken) >= 2 * len(held.indices):
                continue
            rows = left[has[left, label]]
            for row in rows[np.argsort(lots(digests[rows], [self.config.split_seed, STREAMS[name]]))]:
                copies = digests[left] == digests[row]
                if (~copies).sum() > len(taken) and has[left[~copies]].any(0)[has[row]].all():
                    taken, left = np.union1d(taken, left[copies]), left[~copies]
                    break
        return Part("train", taken), Part("train", left)

    def lines(self, classes: list[str], amounts: Labels) -> list[str]:
        """What the user is told of each split's `amounts`. Refuses a split that has no labels."""
        unit, totals = self.layer.unit, {split: own.sum(0, np.int64) for split, own in amounts.items()}
        for split, own in amounts.items():
            if len(own) and not own.any():
                raise InputError(
                    f"data.source: the {WORDS[split]} pictures ({len(own):,}) have no labelled {unit}. "
                    "Add some that do."
                )
        shares = totals["train"] / totals["train"].sum()
        named = (f"{name} ({100 * share:.3g}%)" for name, share in zip(classes, shares, strict=True))
        lines = [
            f"Classes ({len(classes):,}), with their shares of the {totals['train'].sum():,} labelled "
            f"{unit} in training: {listed(named)}."
        ]
        for split, own in totals.items():
            if own.any() and (absent := [name for name, n in zip(classes, own, strict=True) if not n]):
                fate = "cannot be learnt" if split == "train" else "that split cannot score"
                lines.append(f"Classes that no {WORDS[split]} picture has, which {fate}: {listed(absent)}.")
        return lines

    def store(
        self, parts: dict[str, list[Part]], order: list[int], size: Sequence[int], folder: Path
    ) -> dict[str, Any]:
        """Write the labels at `size`, with the classes in `order`. Returns fields of `DataInfo`."""
        numbers, sizes = np.argsort(order), np.zeros(len(order), np.int64)

        def fitted(split: Examples, rows: np.ndarray) -> Iterator[np.ndarray]:
            def one(number: int) -> np.ndarray:
                assert split.layer
                row = int(rows[number])
                height, width = split.sizes[row, :2].tolist()
                return self.layer.fitted(split.layer(row), (height, width), (size[0], size[1]), numbers)

            return in_order(one, len(rows))

        def counted(name: str) -> Iterator[np.ndarray]:
            for origin, rows in parts[name]:
                for labels in fitted(self.source.splits[origin], rows):
                    if name == "train":
                        sizes[:] += self.layer.sizes(labels, len(order))
                    yield labels

        count = sum(len(rows) for own in parts.values() for _, rows in own)
        needed = count * size[0] * size[1] * self.layer.depth
        check_room(folder, count, needed, "lower data.image_size or data.limit")
        for name in SPLITS:
            self.layer.write(folder, name, counted(name))
        train = [(self.source.splits[origin], rows) for origin, rows in parts["train"]]
        own = np.concatenate([split.sizes[rows, :2] for split, rows in train])
        most = max(int(split.labels[rows].sum(1).max()) for split, rows in train)
        return {
            "class_sizes": sizes.tolist(),
            "most_objects": 0 if self.layer.depth else most,
            "native_size": np.median(own, axis=0).round().astype(int).tolist(),
        }
