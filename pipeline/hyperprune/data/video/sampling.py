"""Which frames make a clip."""

import numpy as np

from hyperprune.config.video import ClipConfig

_WINDOW = 64


def training_frames(count: int, clip: ClipConfig, draws: np.ndarray) -> np.ndarray:
    """Of a video of `count` frames, given a uniform number for each segment."""
    if clip.sampling == "dense":
        return _dense(count, clip, int(float(draws[0]) * (_play(count, clip) + 1)))
    return _segments(count, clip, draws)


def evaluation_frames(count: int, clip: ClipConfig, clips: int = 1) -> list[np.ndarray]:
    """The frames of each clip. Segments give at most two."""
    if clip.sampling != "dense":
        return [_segments(count, clip, phase) for phase in (0.5, 0.0)[:clips]]
    play = _play(count, clip)
    offsets = [play // 2] if clips == 1 else [number * play // (clips - 1) for number in range(clips)]
    return [_dense(count, clip, offset) for offset in offsets]


def _segments(count: int, clip: ClipConfig, phase: np.ndarray | float) -> np.ndarray:
    starts = (np.arange(clip.segments) + phase) * max(1, count - clip.snippet + 1) // clip.segments
    return _snippets(starts.astype(np.int64), count, clip)


def _play(count: int, clip: ClipConfig) -> int:
    """The last frame at which a dense window can begin."""
    return max(0, count - (_WINDOW if clip.snippet == 1 else clip.snippet * clip.segments))


def _dense(count: int, clip: ClipConfig, offset: int) -> np.ndarray:
    stride = max(1, _WINDOW // clip.segments) if clip.snippet == 1 else clip.snippet
    return _snippets((offset + stride * np.arange(clip.segments)) % count, count, clip)


def _snippets(starts: np.ndarray, count: int, clip: ClipConfig) -> np.ndarray:
    return np.minimum(starts[:, None] + np.arange(clip.snippet), count - 1).ravel()
