"""Video files: counting their frames from the packets, and decoding only around those that are wanted."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.data.video.footage import BrokenVideoError, Footage, Size
from hyperprune.errors import InputError, gist

_KEY_GAP = 8  # keyframes closer than this are not worth a seek
_UNSHOWN = 4  # packets that may give no frame, as the fillers in DivX files do


@dataclass
class VideoFile(Footage):
    path: str
    turns: int  # quarter turns anticlockwise that set it upright
    keys: list[int]  # frames at which decoding can begin, besides the first
    times: list[int]  # their timestamps

    @classmethod
    def probe(cls, path: str) -> "VideoFile":
        """Reads every packet, and decodes only the first frame."""
        with _opened(path) as (container, stream):
            count, keys, times = _index(path, container, stream)
        with _opened(path) as (container, stream):
            if (frame := next(container.decode(stream), None)) is None:
                raise BrokenVideoError(path, "has no frames")
            size = frame.height, round(frame.width * (stream.sample_aspect_ratio or 1))
            turns = round(frame.rotation / 90) % 4
        height, width = size[::-1] if turns % 2 else size
        return cls(count, height, width, path, turns, keys, times)

    def read(self, indices: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        height, width = size[::-1] if self.turns % 2 else size
        scaler, done = _av().video.reformatter.VideoReformatter(), 0
        for seeks in (True, False):
            with _opened(self.path) as (container, stream):
                for frame in self._frames(container, stream, indices[done:], seeks):
                    pixels = scaler.reformat(frame, width, height, "rgb24").to_ndarray()
                    yield np.rot90(pixels, self.turns).copy()
                    done += 1
            if done == len(indices):
                return

    def _frames(self, container: Any, stream: Any, indices: Sequence[int], seeks: bool) -> Iterator[Any]:
        """Stops early if a seek goes astray, as it can in a format without an index."""
        frames, position, frame = container.decode(stream), -1, None
        for index in indices:
            key = bisect_right(self.keys, index) - 1
            if seeks and key >= 0 and self.keys[key] > position + 1:
                frames.close()
                frames, position = _from_key(container, stream, self.times[key]), self.keys[key]
                if (frame := next(frames, None)) is None:
                    return
            while position < index and (following := next(frames, None)) is not None:
                frame, position = following, position + 1
            if frame is None or index - position > _UNSHOWN:
                raise BrokenVideoError(self.path, f"is damaged: frame {index + 1} cannot be decoded")
            yield frame


def _av() -> Any:
    try:
        import av
    except ImportError:
        raise InputError(
            'Video files are decoded by PyAV, which is missing. Run: pip install ".[video]"'
        ) from None
    return av


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    """The container and its picture. A failure to decode in the block names the file."""
    av = _av()
    try:
        # A playlist under a video's name must not reach the network.
        options = {"protocol_whitelist": "file"}
        with av.open(str(Path(path).absolute()), container_options=options, metadata_errors="ignore") as file:
            stream = file.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise BrokenVideoError(path, "has no picture that can be decoded")
            stream.codec_context.thread_count = 1  # videos are read side by side instead
            yield file, stream
    except (av.error.InvalidDataError, EOFError):
        raise BrokenVideoError(path, "is cut short, damaged or not a video") from None
    except (av.error.FFmpegError, OSError) as error:
        raise BrokenVideoError(path, f"cannot be read ({error.strerror or gist(error)})") from None


def _from_key(container: Any, stream: Any, time: int) -> Iterator[Any]:
    """The frames from the keyframe at `time` on, or none if the seek passes it."""
    container.seek(time, stream=stream)
    with closing(container.demux(stream)) as packets:
        rest = dropwhile(lambda packet: packet.pts != time or not packet.is_keyframe, packets)
        frames = (frame for packet in rest for frame in packet.decode())
        yield from dropwhile(lambda frame: not frame.key_frame and frame.pts != time, frames)


def _index(path: str, container: Any, stream: Any) -> tuple[int, list[int], list[int]]:
    """The number of frames, and the keyframes with their timestamps."""
    stamps, keyed, count, packets, end, broken = array("q"), array("q"), 0, 0, 0, False
    for packet in container.demux(stream):
        if not packet.size:
            continue
        packets, broken = packets + 1, packet.is_corrupt
        if packet.is_discard:  # trimmed away by an editor
            continue
        count += 1
        if (time := packet.pts) is not None:
            stamps.append(time)
            end = max(end, time + (packet.duration or 0))
            if packet.is_keyframe:
                keyed.append(time)
    order = np.unique(np.frombuffer(stamps, np.int64))
    if len(order) > 1 and packets != stream.frames:
        span, slack = end - min(order[0], 0), 3 * np.diff(order).max()
        broken |= float((span + slack) * stream.time_base) < _promised_seconds(container, stream)
    if broken:
        raise BrokenVideoError(path, f"is cut short after {count} frames")
    keys, times = [0], [0]
    if len(order) == count:  # otherwise timestamps do not tell frames apart, and decoding starts at the first
        for time in keyed:
            if (index := int(order.searchsorted(time))) >= keys[-1] + _KEY_GAP:
                keys.append(index)
                times.append(time)
    return count, keys[1:], times[1:]


def _promised_seconds(container: Any, stream: Any) -> float:
    """The length that the header gives for the picture, or 0. Sound may run on for longer."""
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    if "matroska" in container.format.name:
        try:
            hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        except (KeyError, ValueError):
            return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
        return 3600 * hours + 60 * minutes + seconds
    return float((stream.duration or 0) * stream.time_base) if stream.frames else 0
