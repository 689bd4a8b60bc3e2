"""Batches and test views from a prepared folder, and single clips for prediction."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperprune.config.video import ViewsConfig
from hyperprune.data.info import DataInfo
from hyperprune.data.loading import batch_draws, shuffled, turns
from hyperprune.data.stores import Rows, Streamed, to_device
from hyperprune.data.video.crops import CROP_DRAWS, Framing, cut, evaluation_boxes, training_box
from hyperprune.data.video.decoding import VideoFile
from hyperprune.data.video.frame_cache import FrameCache, Video, decoded
from hyperprune.data.video.frames import FrameFolder, SeveralSeriesError
from hyperprune.data.video.sampling import evaluation_frames, training_frames
from hyperprune.errors import InputError
from hyperprune.protocols import Batch, Replica

_ALONE = Replica()


@dataclass
class _Augmented:
    frame_cache: FrameCache
    framing: Framing

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.frame_cache.videos), *self.framing.shape

    def read(self, requests: np.ndarray, clips: np.ndarray) -> None:
        """Each request is a video's index, the draws for its crop, and those for its segments."""
        framing = self.framing
        for clip, row in zip(clips, requests, strict=True):
            video = self.frame_cache.videos[int(row[0])]
            indices = training_frames(video.source.frames, framing, row[1 + CROP_DRAWS :])
            box = training_box(video.source.scaled(framing.short), framing, row[1:])
            clip[:] = cut(self.frame_cache.frames(video, indices, framing.short), box, framing.size)


@dataclass
class _Viewed:
    frame_cache: FrameCache
    framing: Framing
    views: ViewsConfig

    @property
    def shape(self) -> tuple[int, ...]:
        """A row holds the views of a video, whose number and size do not depend on its aspect."""
        framing = self.framing
        boxes = evaluation_boxes((framing.short, framing.short), framing, self.views)
        views, side = len(evaluation_frames(1, framing, self.views.clips)) * len(boxes), boxes[0].height
        return len(self.frame_cache.videos), views, *framing.shape[:2], side, side

    def read(self, indices: np.ndarray, rows: np.ndarray) -> None:
        for row, index in zip(rows, indices, strict=True):
            for place, view in zip(row, self._views(self.frame_cache.videos[index]), strict=True):
                place[:] = view

    def _views(self, video: Video) -> Iterator[np.ndarray]:
        framing, source = self.framing, video.source
        clips = evaluation_frames(source.frames, framing, self.views.clips)
        boxes = evaluation_boxes(source.scaled(framing.short), framing, self.views)
        for frames in np.split(
            self.frame_cache.frames(video, np.concatenate(clips), framing.short), len(clips)
        ):
            yield from (cut(frames, box, box.height) for box in boxes)


class VideoData:
    """One process's view of the videos. Inputs are N×frames×C×H×W."""

    def __init__(self, folder: Path, replica: Replica = _ALONE) -> None:
        self.folder, self.replica, self.info = folder, replica, DataInfo.load(folder)
        self._framing = Framing.of(self.info.preprocess)
        self._frame_caches: dict[str, FrameCache] = {}

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        """This process's share of endless, full, augmented batches, from batch number `start`."""
        frame_cache, (rank, count, device) = self._frame_cache("train"), self.replica

        def request(number: int, indices: np.ndarray) -> np.ndarray:
            draws = batch_draws(seed, stream, number, (batch_size, CROP_DRAWS + self._framing.segments))
            return np.array_split(np.column_stack([indices, draws]), count)[rank]

        order = shuffled(len(frame_cache.videos), batch_size, seed, stream, start)
        wanted, ahead = itertools.tee(map(request, itertools.count(start), order))
        clips = self._fetch(_Augmented(frame_cache, self._framing), ahead, frame_cache.cached)
        for rows, inputs in zip(wanted, clips, strict=True):
            yield Batch(
                inputs, to_device(frame_cache.labels[rows[:, 0].astype(np.int64)], device), batch_size
            )

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        """One view of each video, once over all processes, which take whole batches in turn."""
        return self.spaced(split, batch_size, 1)

    def spaced(self, split: str, batch_size: int, every: int) -> Iterator[Batch]:
        """One in `every` of this process's batches. The others are not read."""
        frame_cache, device = self._frame_cache(split), self.replica.device
        wanted = turns(self.info.counts[split], batch_size, self.replica)[::every]
        clips = self._fetch(_Viewed(frame_cache, self._framing, ViewsConfig()), wanted, frame_cache.cached)
        for indices, views in zip(wanted, clips, strict=True):
            yield Batch(views.flatten(0, 1), to_device(frame_cache.labels[indices], device), len(indices))

    def unaugmented(self) -> "VideoData":
        """The same data, whose `feed` shuffles and draws the frames, but crops as evaluation does."""
        unchanged = VideoData(self.folder, self.replica)
        unchanged._frame_caches["train"] = self._frame_cache("train")
        unchanged._framing = replace(self._framing, crop=False, flip=False)
        return unchanged

    def names(self, split: str) -> list[str]:
        return [video.name for video in self._frame_cache(split).videos]

    def views(
        self, split: str, preprocess: dict[str, Any], views: ViewsConfig
    ) -> Iterator[tuple[int, int, Tensor]]:
        """This process's videos: the index, label and V×frames×C×S×S views of each, as a model reads them."""
        frame_cache, framing = self._frame_cache(split), Framing.of(preprocess)
        wanted = turns(self.info.counts[split], 1, self.replica)
        cached = frame_cache.cached and framing.short == self._framing.short
        if framing.shape[1] != self._framing.shape[1]:
            frame_cache, cached = self._other_kind(split, framing), False
        clips = self._fetch(_Viewed(frame_cache, framing, views), wanted, cached)
        for (index,), inputs in zip(wanted, clips, strict=True):
            yield int(index), int(frame_cache.labels[index]), inputs[0]

    def _other_kind(self, split: str, framing: Framing) -> FrameCache:
        """Flow where the data was prepared as frames, or the reverse. They must share their folders."""
        frame_cache = FrameCache(self.folder, split, framing)
        for i, video in enumerate(frame_cache.videos):
            other = video.source.other_kind() if isinstance(video.source, FrameFolder) else None
            if other is None:
                raise InputError(
                    f"video.ensemble: mixes stored flow with frames, and {video.name} does not have both. "
                    "Keep img_00001.jpg, flow_x_00001.jpg and flow_y_00001.jpg in each video's folder."
                )
            frame_cache.videos[i] = replace(video, source=replace(other, tones=framing.tones), offset=None)
        return frame_cache

    def _frame_cache(self, split: str) -> FrameCache:
        if split not in self._frame_caches:
            self._frame_caches[split] = FrameCache(self.folder, split, self._framing)
        return self._frame_caches[split]

    def _fetch(self, clips: Rows, requests: Iterable[np.ndarray], cached: bool) -> Iterator[Tensor]:
        """Threads read ahead, unless the frames are cached and the network waits for the same cores."""
        device = self.replica.device
        store = Streamed(clips, device, 0 if cached and device.type == "cpu" else self.info.workers)
        return (pixels.float().div_(255) for pixels in store.fetch(requests))


def _frames_in(folder: Path, flow: bool, framing: Framing) -> FrameFolder:
    try:
        frames = FrameFolder.probe(folder, flow)
    except SeveralSeriesError:
        if framing.template is None:
            raise InputError(f"{folder}: holds several series of frames. Give a folder with one.") from None
        frames = FrameFolder.probe(folder, flow, framing.template)
    return replace(frames, tones=framing.tones)


def load_clip(path: Path, preprocess: dict[str, Any]) -> Tensor:
    """The frames×C×S×S input in [0, 1] that validation makes of a video file or a folder of frames."""
    framing = Framing.of(preprocess)
    flow = framing.input == "flow"
    if flow and not path.is_dir():
        raise InputError(
            f"{path}: this model reads stored flow, so cannot predict from a video file. "
            "Give a folder of flow images, or train with video.input=tvl1."
        )
    source = _frames_in(path, flow, framing) if path.is_dir() else VideoFile.probe(str(path))
    frames = decoded(source, evaluation_frames(source.frames, framing)[0], framing.short)
    box = evaluation_boxes(source.scaled(framing.short), framing, ViewsConfig())[0]
    return torch.from_numpy(cut(frames, box, framing.size)).float().div_(255)
