"""What files, folders of frames and generated clips have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hyperprune.errors import InputError

Size = tuple[int, int]  # height and width


class BrokenVideoError(InputError):
    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"{path}: {cause}. Replace or remove it.")
        self.summary = f"{path}: {cause}"


@dataclass
class VideoSource(ABC):
    """One video. Its fields are saved as JSON."""

    frames: int
    height: int  # as it is shown: upright, and with square pixels
    width: int

    def scaled(self, short: int) -> Size:
        side = min(self.height, self.width)
        return round(self.height * short / side), round(self.width * short / side)

    @abstractmethod
    def digest(self) -> bytes:
        """The same for copies, whatever their names."""

    @abstractmethod
    def read(self, indices: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        """The frames at strictly rising indices, as H×W×C bytes."""
