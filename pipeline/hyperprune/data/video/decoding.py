"""Video files: finding the frames that a player shows, and decoding only around those that are wanted."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.data.video.video_source import BrokenVideoError, Size, VideoSource
from hyperprune.errors import InputError, gist

_KEY_GAP = 8  # keyframes closer than this are not worth a seek
_UNSHOWN = 4  # packets that may give no frame, as where two streams were joined
_HEAD = 16  # frames that are decoded to see whether packets stand for frames


@dataclass
class VideoFile(VideoSource):
    path: str
    transposed: bool  # as its display matrix says
    reversed: list[int]  # the axes that are mirrored after that
    skipped: int  # packets ahead of the first keyframe, of which some decoders would make grey frames
    keys: list[int]  # frames at which decoding can begin, besides the first
    times: list[int]  # their timestamps

    @classmethod
    def probe(cls, path: str) -> "VideoFile":
        """Reads every packet. Decodes the first frames, and all only if their times are not the packets'."""
        with _opened(path) as (container, stream):
            stamps, keyed, skipped = _index(path, container, stream)
        with _opened(path) as (container, stream), closing(_from_start(container, stream, skipped)) as frames:
            if (first := next(frames, None)) is None:
                raise BrokenVideoError(path, "has no frames")
            size = first.height, round(first.width * (stream.sample_aspect_ratio or 1))
            transposed, axes = _orientation(first)
            shown = [first.pts, *(frame.pts for frame in islice(frames, _HEAD - 1))]
            stamps = stamps[stamps >= (first.pts or 0)]
            rising = all(a < b for a, b in pairwise(keyed))
            if rising and stamps[:_HEAD].tolist() == shown:
                shown = stamps.tolist()
            else:
                shown += [frame.pts for frame in frames]
        keys, starts = [0], set(keyed if rising else ())
        for index, time in enumerate(shown):
            if time in starts and index >= keys[-1] + _KEY_GAP:
                keys.append(index)
        height, width = size[::-1] if transposed else size
        times = [shown[key] for key in keys[1:]]
        return cls(len(shown), height, width, path, transposed, axes, skipped, keys[1:], times)

    def digest(self) -> bytes:
        total = hashlib.sha256()
        with _opened(self.path) as (container, stream):
            for packet in container.demux(stream):
                if packet.size and not packet.is_discard:
                    total.update(packet)
        return total.digest()

    def read(self, indices: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        height, width = size[::-1] if self.transposed else size
        scaler, done = _av().video.reformatter.VideoReformatter(), 0
        for seeks in (True, False):
            with _opened(self.path) as (container, stream):
                for frame in self._frames(container, stream, indices[done:], seeks):
                    pixels = scaler.reformat(frame, width, height, "rgb24").to_ndarray()
                    yield np.flip(
                        pixels.swapaxes(0, 1) if self.transposed else pixels, tuple(self.reversed)
                    ).copy()
                    done += 1
            if done == len(indices):
                return

    def _frames(self, container: Any, stream: Any, indices: Sequence[int], seeks: bool) -> Iterator[Any]:
        """Stops early if a seek goes astray, as it can in a format without an index."""
        frames, position, frame = _from_start(container, stream, self.skipped), -1, None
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


def _orientation(frame: Any) -> tuple[bool, list[int]]:
    """The display matrix shows the pixel (x, y) at (ax + cy, bx + dy). Any slant in it is ignored."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) + abs(c) > abs(a) + abs(d)
    return transposed, [axis for axis, factor in enumerate((b, c) if transposed else (d, a)) if factor < 0]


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


def _decoded(packets: Iterable[Any]) -> Generator[Any, None, None]:
    """Ahead of the first frame, packets may refer to others that were cut away or skipped."""
    begun = False
    for packet in packets:
        try:
            frames = packet.decode()
        except _av().error.InvalidDataError:
            if begun:
                raise
            continue
        begun |= bool(frames)
        yield from frames


def _from_start(container: Any, stream: Any, skipped: int) -> Generator[Any, None, None]:
    with closing(container.demux(stream)) as packets:
        yield from _decoded(islice(packets, skipped, None))


def _from_key(container: Any, stream: Any, time: int) -> Generator[Any, None, None]:
    """The frames from the keyframe at `time` on, or none if the seek does not lead to it."""
    container.seek(time, stream=stream)
    with closing(container.demux(stream)) as packets:
        frames = _decoded(dropwhile(lambda packet: packet.pts != time or not packet.is_keyframe, packets))
        if key := next((frame for frame in islice(frames, _HEAD) if frame.pts == time), None):
            yield from chain([key], frames)


def _index(path: str, container: Any, stream: Any) -> tuple[np.ndarray, list[int], int]:
    """The timestamps in order, if they tell frames apart; those of keyframes; and the first one's packet."""
    stamps, keyed, count, packets, end, broken = array("q"), [], 0, 0, 0, False
    first = None
    for number, packet in enumerate(container.demux(stream)):
        if not packet.size:
            continue
        if first is None and packet.is_keyframe:
            first = number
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
    return order if len(order) == count else order[:0], keyed, first or 0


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
