"""A metric as an evaluation describes it, and its wording."""

import math
from dataclasses import dataclass

_BY_COLUMN = ("map", "r2")
# By task: the best constant answer, one class's score, and what a class has so many of.
_SPATIAL = {
    "segmentation": ("giving every pixel the same class", "IoU", "pixels"),
    "detection": ("finding nothing", "AP", "boxes"),
}


@dataclass(frozen=True)
class Metric:
    name: str
    key: str  # in rows and curves
    label: str
    higher_is_better: bool = True
    percent: bool = True
    task: str = ""  # the run's

    @property
    def is_spatial(self) -> bool:
        return self.task in _SPATIAL

    @property
    def of_class(self) -> str:
        return _SPATIAL[self.task][1]

    @property
    def counted(self) -> str:
        return _SPATIAL[self.task][2] if self.is_spatial else "examples"

    @property
    def examples(self) -> str:
        """What a split has so many of."""
        return "pictures" if self.is_spatial else "examples"

    @property
    def noun(self) -> str:
        return "accuracy" if self.name in ("top1", "mean_class") else "score"

    @property
    def guess(self) -> str:
        """The best constant answer."""
        if self.is_spatial:
            return _SPATIAL[self.task][0]
        return "a constant answer" if self.name in _BY_COLUMN else "always guessing the commonest class"

    def kind(self, count: int) -> str:
        """What so many of the data's `classes` are called."""
        by_column = self.name in _BY_COLUMN and not self.is_spatial
        return ("label", "labels")[count > 1] if by_column else ("class", "classes")[count > 1]

    def heading(self, before: str = "") -> str:
        """Of a column."""
        label = self.label if self.is_spatial else self.label.removesuffix(" accuracy")
        return capital(f"{before} {label}{' %' * self.percent}")

    def axis(self, before: str = "") -> str:
        return capital(f"{before} {self.label}{' (%)' * self.percent}")

    def decimals(self, value: float) -> int:
        """What is no percentage may have any size, and gets four digits."""
        return 2 if self.percent or not value else max(0, 3 - math.floor(math.log10(abs(value))))

    def shown(self, value: float | None) -> str:
        return "-" if value is None else f"{value:.{self.decimals(value)}f}{'%' * self.percent}"


def capital(text: str) -> str:
    """A word like mIoU keeps its own case."""
    word = (text := text.strip()).partition(" ")[0]
    return text[0].upper() + text[1:] if word.islower() else text
