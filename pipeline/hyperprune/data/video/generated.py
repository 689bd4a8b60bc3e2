"""`moving_shapes`: generated clips whose class is the direction in which everything moves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hyperprune.data.images import fitted
from hyperprune.data.video.video_source import Size, VideoSource

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
_SIDE, _FRAMES, _SHAPES = 32, 12, 5
_SEEDS = {"train": range(1000), "test": range(1000, 1200)}


@dataclass
class MovingShapes(VideoSource):
    """The scene ignores the direction, lies anywhere and wraps round, so no one frame tells the class."""

    seed: int
    direction: str

    def digest(self) -> bytes:
        return self.seed.to_bytes(8)

    def read(self, indices: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        scene, (down, right) = self._scene(), DIRECTIONS[self.direction]
        for index in indices:
            frame = np.roll(scene, (down * index, right * index), (0, 1))
            yield frame if size == frame.shape[:2] else fitted(Image.fromarray(frame), (*size, 3))

    def _scene(self) -> np.ndarray:
        random = np.random.default_rng(self.seed)
        scene = np.full((_SIDE, _SIDE, 3), random.integers(0, 40, 3), np.uint8)
        for _ in range(_SHAPES):
            y, x = abs((np.arange(_SIDE) - random.integers(_SIDE, size=(2, 1))) % _SIDE - _SIDE // 2)
            y = y[:, None]
            distance = (np.maximum(x, y), np.hypot(x, y), x + y)[random.integers(3)]  # square, disc, diamond
            scene[distance <= random.integers(3, 6)] = random.integers(120, 256, 3)
        return scene


def moving_shapes() -> dict[str, list[MovingShapes]]:
    names = list(DIRECTIONS)
    return {
        split: [MovingShapes(_FRAMES, _SIDE, _SIDE, seed, names[seed % len(names)]) for seed in seeds]
        for split, seeds in _SEEDS.items()
    }
