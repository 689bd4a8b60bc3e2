"""Channel ids, and what is known about them: which must go together, and which must stay."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# One id for each position along an axis. An axis that can never be cut has None instead.
Ids: TypeAlias = NDArray[np.int64]
FIXED = 0  # the id of such positions within an axis that has others


class Ties:
    def __init__(self) -> None:
        self.count = FIXED + 1
        self.pins: list[tuple[Ids, str]] = []
        self._left: list[Ids] = [np.zeros(0, np.int64)]
        self._right: list[Ids] = [np.zeros(0, np.int64)]

    def fresh(self, length: int) -> Ids | None:
        if length < 2:
            return None
        self.count += length
        return np.arange(self.count - length, self.count)

    def pin(self, ids: Ids | None, reason: str) -> None:
        if ids is not None:
            self.pins.append((ids, reason))

    def join(self, axes: list[Ids | None], reason: str) -> Ids | None:
        """Tie equally long axes position by position. If one is fixed, the others are pinned for `reason`."""
        known = [ids for ids in axes if ids is not None]
        for ids in known[1:]:
            if len(ids) != len(known[0]):
                raise ValueError("axes of different lengths cannot be tied")
            if ids is not known[0]:
                self._left.append(known[0])
                self._right.append(ids)
        if known and len(known) == len(axes):
            return known[0]
        self.pin(known[0] if known else None, reason)
        return None

    def tie_across(self, ids: Ids | None, shape: tuple[int, ...], axis: int) -> Ids | None:
        """See `ids` as an array of `shape` that may shrink along `axis` only, and return that axis's ids."""
        if ids is None:
            return None
        rows = np.moveaxis(ids.reshape(shape), axis, 0)
        rows = rows.reshape(len(rows), -1)
        self._left.append(np.repeat(rows[:, 0], rows.shape[1]))
        self._right.append(rows.ravel())
        return rows[:, 0]

    def roots(self) -> Ids:
        """For each id, the lowest one that it is tied to."""
        root = np.arange(self.count)
        left, right = np.concatenate(self._left), np.concatenate(self._right)
        while (apart := left != right).any():
            left, right = left[apart], right[apart]
            np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
            while ((above := root[root]) != root).any():
                root = above
            left, right = root[left], root[right]
        return root
