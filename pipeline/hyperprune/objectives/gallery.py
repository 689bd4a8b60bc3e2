"""Choosing the test pictures that the report shows, in one pass and by their labels alone."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hyperprune.data import DataInfo
from hyperprune.objectives.predictions import Listed

_SHOWN = 6


class Scene(NamedTuple):
    """What is in a picture and what a network finds there, as a `Sample` has them."""

    classes: int  # how many it truly has
    truth: np.ndarray
    prediction: np.ndarray


class Pick(NamedTuple):
    row: int
    pixels: np.ndarray  # H×W×C bytes
    scene: Scene


class Gallery:
    """From each sixth of the test split, the first picture with most classes. None of a client's."""

    def __init__(self, info: DataInfo) -> None:
        self._info = info
        self.picks: dict[int, Pick] = {}

    def offer(self, rows: Sequence[int], inputs: Tensor, scenes: Iterable[Scene]) -> None:
        for place, scene in enumerate(() if self._info.clients else scenes):
            if self._wants(rows[place], scene):
                pixels = (inputs[place] * 255).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()
                self.picks[self._part(rows[place])] = Pick(rows[place], pixels, scene)

    def join(self, others: Iterable[dict[int, Pick]]) -> None:
        """With the picks of other processes."""
        for part, pick in (item for picks in others for item in picks.items()):
            if self._wants(pick.row, pick.scene):
                self.picks[part] = pick

    def save(self, folder: Path, listed: Listed) -> None:
        if not self.picks:
            return
        from PIL import Image  # jobs on arrays start sooner without it

        from hyperprune.store.samples import Sample, save_samples

        picks, samples = [self.picks[part] for part in sorted(self.picks)], []
        for row, pixels, scene in picks:
            picture = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
            samples.append(Sample(listed.names[row], picture, scene.truth, scene.prediction))
        save_samples(folder, samples, listed.sizes[[pick.row for pick in picks]], self._info.classes)

    def _part(self, row: int) -> int:
        return row * _SHOWN // self._info.counts["test"]

    def _wants(self, row: int, scene: Scene) -> bool:
        held = self.picks.get(self._part(row))
        return held is None or (scene.classes, -row) > (held.scene.classes, -held.row)
