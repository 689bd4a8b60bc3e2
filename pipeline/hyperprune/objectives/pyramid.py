"""Distilling a feature pyramid: one map at each scale of a segmenter or a detector.

Where a head is shared by the scales, those are the maps that it is given. Otherwise each is what the last
convolution at its scale reads. A cut network's channels are some of its teacher's, so no layer lies between.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.objectives.feature_distillation import Recorded, Run, map_error
from hyperprune.structure import Cut
from hyperprune.structure.copying import in_mode
from hyperprune.structure.hooks import watching
from hyperprune.structure.resize import resizes_in


@dataclass(frozen=True)
class Pyramid:
    ours: Mapping[str, nn.Module]  # by path, the convolutions that read the maps
    theirs: Mapping[str, nn.Module]
    kept: Mapping[str, Tensor]  # the teacher's channels that each still reads, if not all

    @contextmanager
    def recording(self) -> Iterator[Recorded]:
        """Run both networks inside this, and pass what it yields to `error`."""

        def note(maps: dict[str, Any], path: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            maps.setdefault(path, []).append(inputs[0])

        maps: Recorded = {}, {}
        with (
            watching(self.ours, partial(note, maps[0]), before=True),
            watching(self.theirs, partial(note, maps[1]), before=True),
        ):
            yield maps

    def error(self, maps: Recorded) -> Tensor:
        """The mean over scales and examples of ‖ours − theirs‖² / ‖theirs‖²."""
        errors = []
        for path in self.ours:
            for ours, theirs in zip(maps[0][path], maps[1][path], strict=True):
                theirs = theirs[:, self.kept[path]] if path in self.kept else theirs
                if theirs.shape != ours.shape:  # the student shrinks its pictures
                    theirs = F.interpolate(theirs.float(), ours.shape[2:], mode="bilinear")
                errors.append(map_error(ours, theirs))
        return torch.stack(errors).mean()


def pyramid_maps(student: nn.Module, teacher: nn.Module, cut: Cut, run: Run) -> Pyramid | None:
    """Of a `student` that `cut` made from the teacher's architecture. None if it has no map to compare."""
    calls = _convolutions(student, run)
    scales = Counter(path for path, _ in dict.fromkeys(calls))
    shared = [path for path, count in scales.items() if count > 1]
    paths = shared[:1] or list({size: path for path, size in calls if min(size) > 1}.values())
    if not paths:
        return None
    for resize in resizes_in(cut.edits)[-1:]:
        # Padding fills another share of a smaller picture's maps, whose places are then not the teacher's.
        if (calls[0][1], _convolutions(teacher, run)[0][1]) != (resize.shrink.size, resize.shrink.given):
            return None
    ours, theirs = ({path: net.get_submodule(path) for path in paths} for net in (student, teacher))
    device, lost = (
        next(student.parameters()).device,
        {path: cut.tensors.get(f"{path}.weight") for path in paths},
    )
    kept = {
        path: torch.tensor(each.kept[1], device=device)
        for path, each in lost.items()
        if each and 1 in each.kept
    }
    return Pyramid(ours, theirs, kept)


@torch.no_grad()
def _convolutions(model: nn.Module, run: Run) -> list[tuple[str, tuple[int, ...]]]:
    """Each call of one that mixes all its channels, with the size of the map that it reads."""
    calls: list[tuple[str, tuple[int, ...]]] = []
    batches: list[int] = []

    def note(path: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        batches.append(len(inputs[0]))
        if batches[-1] == batches[0]:  # and not a row for each region, which differ between networks
            calls.append((path, tuple(inputs[0].shape[2:])))

    layers = {path: m for path, m in model.named_modules() if isinstance(m, nn.Conv2d) and m.groups == 1}
    with in_mode(model, False), watching(layers, note, before=True):
        run(model)
    return calls
