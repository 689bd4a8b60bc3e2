"""Whether classes are so far from balanced that each must be made to count the same."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

_RATIO = 10


def is_skewed(counts: Collection[float]) -> bool:
    """Of the classes that have any examples."""
    present = [count for count in counts if count]
    return bool(present) and max(present) >= _RATIO * min(present)


@dataclass(frozen=True)
class Balance:
    wanted: bool | None = None  # None leaves it to the split that is scored
    counts: list[int] = field(default_factory=list)  # if it is wanted, each class's training examples

    @classmethod
    def of(cls, labels: np.ndarray, classes: int, setting: bool | None) -> "Balance":
        """From the training split's classes, and `data.balance`."""
        counts = np.bincount(labels, minlength=classes).tolist()
        return cls(True, counts) if setting or (setting is None and is_skewed(counts)) else cls(setting)

    def lines(self, classes: Sequence[str]) -> list[str]:
        """What the user is told."""
        if not self.wanted:
            return []
        sizes = sorted((count, name) for count, name in zip(self.counts, classes, strict=True) if count)
        (least, rarest), (most, commonest) = sizes[0], sizes[-1]
        return [
            f"Balance: {rarest!r} has {least:,} training examples, and {commonest!r} has {most:,}. So every "
            "class counts the same, and networks are chosen by mean class accuracy (data.balance)."
        ]

    def weights(self) -> list[float]:
        """Of each class's examples in a least-squares fit. Their mean over the examples is 1."""
        mean = sum(self.counts) / max(1, sum(map(bool, self.counts)))
        return [mean / count if count else 0.0 for count in self.counts]

    def offsets(self) -> tuple[float, ...]:
        """What training adds to each logit: its class's log prior, as in Menon et al., ICLR 2021.

        The network's own logits then favour no class. One without examples is pushed down like the commonest.
        """
        most = max(self.counts, default=0)
        return tuple(math.log(count / most) if count else 0.0 for count in self.counts)
