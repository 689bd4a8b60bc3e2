"""A prepared split: where each video is, and the scaled frames of those that fit in the cache."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from hyperprune.data.info import FORMAT, images_path
from hyperprune.data.video.crops import Framing
from hyperprune.data.video.decoding import VideoFile
from hyperprune.data.video.frames import FrameFolder
from hyperprune.data.video.generated import MovingShapes
from hyperprune.data.video.video_source import VideoSource
from hyperprune.errors import InputError
from hyperprune.files import read_json, write_json

_KINDS: dict[str, type[VideoSource]] = {
    kind.__name__: kind for kind in (VideoFile, FrameFolder, MovingShapes)
}


@dataclass
class Video:
    name: str
    label: int
    source: VideoSource
    offset: int | None = None  # of its frames in the split's cache


def decoded(source: VideoSource, indices: np.ndarray, short: int) -> np.ndarray:
    """The frames at any indices, as F×H×W×C bytes."""
    wanted, places = np.unique(indices, return_inverse=True)
    return np.stack(list(source.read(wanted.tolist(), source.scaled(short))))[places]


def save_videos(folder: Path, split: str, videos: list[Video]) -> None:
    rows = [asdict(video) | {"kind": type(video.source).__name__} for video in videos]
    write_json(folder / f"{split}-videos.json", {"videos": rows}, FORMAT)


class FrameCache:
    def __init__(self, folder: Path, split: str, framing: Framing) -> None:
        self._cache, self._framing = images_path(folder, split), framing
        self.videos = [
            Video(row["name"], row["label"], _KINDS[row["kind"]](**row["source"]), row["offset"])
            for row in read_json(folder / f"{split}-videos.json", FORMAT)["videos"]
        ]
        self.labels = np.array([video.label for video in self.videos], np.int64)
        self.cached = all(video.offset is not None for video in self.videos)

    def frames(self, video: Video, indices: np.ndarray, short: int) -> np.ndarray:
        """As `decoded`, and the same bytes whether they come from the cache or not."""
        if video.offset is None or short != self._framing.short:
            return decoded(video.source, indices, short)
        shape = (*video.source.scaled(short), self._framing.shape[1])
        frames, size = np.empty((len(indices), *shape), np.uint8), math.prod(shape)
        with self._cache.open("rb", buffering=0) as file:
            for frame, index in zip(frames, indices.tolist(), strict=True):
                file.seek(video.offset + index * size)
                if file.readinto(frame.data) != size:
                    raise InputError(f"{self._cache}: is cut short. Delete its folder and run again.")
        return frames
