"""An array that stays on disk."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hyperprune.errors import InputError

_BYTES = np.dtype(np.uint8)


@dataclass(frozen=True)
class RowFile:
    """Rows are read, not mapped, so that a process holds only those that it asked for."""

    path: Path
    shape: tuple[int, ...]
    first: int = 0  # the file's row at which this array begins
    dtype: np.dtype = _BYTES

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        self.read(indices, rows)
        return rows

    def read(self, indices: np.ndarray, rows: np.ndarray) -> None:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(rows, indices.tolist(), strict=True):
                file.seek((self.first + index) * size)
                if file.readinto(row.reshape(-1).view(np.uint8).data) != size:
                    raise self._damaged()

    def whole(self) -> np.ndarray:
        offset = self.first * math.prod(self.shape[1:]) * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=offset).reshape(self.shape)

    def part(self, first: int, count: int) -> "RowFile":
        return RowFile(self.path, (count, *self.shape[1:]), self.first + first, self.dtype)

    def check(self, whole: bool = True) -> None:
        """Unless this is the `whole` file, further rows may follow."""
        end = (self.first + len(self)) * math.prod(self.shape[1:]) * self.dtype.itemsize
        if not self.path.is_file() or (size := self.path.stat().st_size) < end or (whole and size > end):
            raise self._damaged()

    def _damaged(self) -> InputError:
        return InputError(f"{self.path}: is missing or cut short. Delete its folder and run again.")
