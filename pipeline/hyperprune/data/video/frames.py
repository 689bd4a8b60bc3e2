"""Videos kept as folders of numbered images: colour frames, or fields of optical flow."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperprune.config.fields import SettingError
from hyperprune.data.decoding import decoded
from hyperprune.data.images import BrokenImageError, fitted, opened
from hyperprune.data.looks import Look, look
from hyperprune.data.tones import Tones
from hyperprune.data.video.video_source import BrokenVideoError, Size, VideoSource
from hyperprune.datasets.folders import contents, is_image
from hyperprune.errors import InputError, some

_NUMBER = re.compile(r"[0-9]+")
_TIME = re.compile(r"(?<![0-9])[0-9]+((?:[-:.][0-9]{2}){2}(?:[._-][0-9]+)?|\.[0-9]+)(?![0-9])")
_X = re.compile(r"(?<![a-zA-Z])x(?=[^a-zA-Z]*$)|(?<=flow)x")
_SAMPLED = 5  # frames by which copies are known
_MARK = 987654321


class _Frame(NamedTuple):
    number: int
    digits: str  # as the number is written
    suffix: str


Series = dict[str, list[_Frame]]  # by what comes before a frame's number


class SeveralSeriesError(InputError):
    """A folder's images can be put in order in more than one way."""


@dataclass
class FrameFolder(VideoSource):
    stems: list[str]  # the path up to the number: one, or those of x and y
    digits: int
    suffix: str
    first: int
    step: int
    endings: list[str]  # what follows the stem for each frame, where the fields above cannot tell
    channels: int  # 2 for flow
    tones: dict[str, Any] = field(default_factory=dict)  # the set's `Tones`, as saved

    @classmethod
    def probe(
        cls,
        folder: Path,
        flow: bool = False,
        template: str | None = None,
        listed: int | None = None,
        twin: Path | None = None,
    ) -> "FrameFolder":
        """Checks that every frame is there. `twin` holds y, where `folder` holds x alone."""
        names = _images(folder)
        prefix, frames = _of_template(template, folder, names) if template else _choose(folder, names, flow)
        count = len(frames) if listed is None else max(listed - flow, 1)
        frames = frames[:count]
        step, missing = _step(frames, count)
        first, digits, suffix = frames[0].number, len(frames[0].digits), frames[0].suffix
        if missing is not None:
            raise BrokenVideoError(folder / f"{prefix}{missing:0{digits}}{suffix}", "is missing")
        endings = [frame.digits + frame.suffix for frame in frames]
        stems = [f"{folder.absolute()}/{prefix}"]
        if flow and (twin or _X.search(prefix)):
            place, start = (twin, prefix) if twin else (folder, _X.sub("y", prefix))
            present = set(_images(place) if place.is_dir() else ())
            if absent := [start + ending for ending in endings if start + ending not in present]:
                raise BrokenVideoError(place / absent[0], "is missing")
            stems.append(f"{place.absolute()}/{start}")
        try:
            with opened(stems[0] + endings[0]) as image:
                height, width, bands = decoded(image).shape
        except BrokenImageError as error:
            raise BrokenVideoError(folder, error.summary) from None
        if flow and len(stems) == 1 and bands == 1:
            raise BrokenVideoError(folder, "has grey images of one direction, and flow needs both x and y")
        video = cls(count, height, width, stems, digits, suffix, first, step, [], 2 if flow else 3)
        if endings != [video._ending(index) for index in range(count)]:
            video.endings = endings
        return video

    def other_kind(self) -> "FrameFolder | None":
        """The flow that lies beside these frames, or the frames beside this flow."""
        other = self.probe(Path(self.stems[0].rpartition("/")[0]), flow=self.channels == 3)
        return None if other.stems[0] == self.stems[0] else other

    def digest(self) -> bytes:
        total = hashlib.sha256(str(self.frames).encode())
        for index in np.linspace(0, self.frames - 1, _SAMPLED, dtype=int).tolist():
            for path in (Path(stem + self._ending(index)) for stem in self.stems):
                try:
                    total.update(path.read_bytes())
                except OSError as error:
                    raise BrokenVideoError(path, f"cannot be read ({error.strerror})") from None
        return total.digest()

    def looks(self) -> list[Look]:
        """Of the middle frame or, if they are not of 8 bits and so need a range, of all."""

        def seen(index: int) -> Look:
            with opened(self.stems[0] + self._ending(index)) as image:
                return look(decoded(image))

        middle = seen(self.frames // 2)
        return [seen(index) for index in range(self.frames)] if middle.deep else [middle]

    def read(self, indices: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        depth = 3 if len(self.stems) == 1 else 1
        for index in indices:
            planes = [
                _pixels(stem + self._ending(index), size, depth, Tones.of(self.tones)) for stem in self.stems
            ]
            yield np.concatenate(planes, axis=2)[..., : self.channels]

    def _ending(self, index: int) -> str:
        if self.endings:
            return self.endings[index]
        return f"{self.first + index * self.step:0{self.digits}}{self.suffix}"


def _pixels(path: str, size: Size, depth: int, tones: Tones) -> np.ndarray:
    with opened(path) as image:
        return fitted(image, (*size, depth), tones)


def _images(folder: Path) -> list[str]:
    return [path.rpartition("/")[2] for path in contents(folder)[1] if is_image(path)]


def _step(frames: list[_Frame], count: int) -> tuple[int, int | None]:
    """How far apart frames are numbered, and one that is missing. Times need not be evenly spaced."""
    numbers = [frame.number for frame in frames]
    gaps = [b - a for a, b in pairwise(numbers)]
    step, counted = min(gaps, default=1), frames[0].digits.isdecimal() and numbers[0] < 10**9
    if counted and 2 * gaps.count(step) > len(gaps) and not any(gap % step for gap in gaps):
        for number, gap in zip(numbers, gaps, strict=False):
            if gap > step and ((number + step) % 100, (number + gap) % 100) != (60, 0):  # a clock's minute
                return step, number + step
    if len(numbers) < count:
        return step, 1 if step == 1 and numbers[0] == 2 else numbers[-1] + step
    return step, None


def _series(names: list[str]) -> Series:
    """Of the numbers in a name, the frame's is the one that takes most values after the same beginning."""
    readings: dict[tuple[str, int], dict[str, _Frame]] = {}
    for name in names:
        stem = name.rpartition(".")[0]
        for found in (*_NUMBER.finditer(stem), *_TIME.finditer(stem)):
            frame = _Frame(int(re.sub(r"\D", "", found[0])), found[0], name[found.end() :])
            fraction = len(found[1]) if found.lastindex else 0
            readings.setdefault((name[: found.start()], fraction), {})[name] = frame

    def rank(reading: tuple[str, int]) -> tuple[int, int, int]:
        return len({frame.number for frame in readings[reading].values()}), -reading[1], len(reading[0])

    series: Series = {}
    left = set(names)
    for reading in sorted(readings, key=rank, reverse=True):
        if frames := [frame for name, frame in readings[reading].items() if name in left]:
            series.setdefault(reading[0], sorted(frames))
            left.difference_update(readings[reading])
    return series


def _choose(folder: Path, names: list[str], flow: bool) -> tuple[str, list[_Frame]]:
    """Frames and flow often share a folder. A lone image beside a series is a thumbnail."""
    found = _series(names)
    across = [prefix for prefix in found if _X.search(prefix)]
    named = [prefix for prefix in found if "flow" in prefix.lower() and "flower" not in prefix.lower()]
    if flow:
        choices = across or named or list(found)
    else:
        fields = {each for x in across if (y := _X.sub("y", x)) in found for each in (x, y)}
        choices = [prefix for prefix in found if prefix not in fields]
        choices = [prefix for prefix in choices if prefix not in named] or choices
    if not choices:
        cause = "holds only flow, which needs video.input=flow" if found else "has no numbered images"
        raise BrokenVideoError(folder, cause)
    choices = [prefix for prefix in choices if len(found[prefix]) > 1] or choices
    starts = [(p, frame) for p in choices for frame in found[p] if frame.number == found[p][0].number]
    frames = found[choices[0]]
    starts += [(choices[0], b) for a, b in pairwise(frames) if a.number == b.number != frames[0].number][:1]
    if len(starts) > 1:
        prefix, frame = starts[0]
        raise SeveralSeriesError(
            f"video.template: {folder} holds several series of frames:\n"
            f"{some((p + each.digits + each.suffix for p, each in starts), 4)}\n"
            f"Name the one to take, as in video.template='{prefix}{{:0{len(frame.digits)}d}}{frame.suffix}'."
        )
    return choices[0], frames


def _of_template(template: str, folder: Path, names: list[str]) -> tuple[str, list[_Frame]]:
    """TSM's templates for flow have a field for the direction, and may begin with the video's number."""
    number = int(folder.name) if folder.name.isdecimal() else 0
    try:
        name = template.format(*(number, "x", _MARK)[-max(template.count("{"), 1) :])
    except (ValueError, LookupError, AttributeError, TypeError):
        name = ""
    if not (parts := re.fullmatch(f"(.*?)0*{_MARK}(.*)", name)):
        raise SettingError("video.template", f"{template!r} names no frames. Write it as img_{{:05d}}.jpg.")
    pattern = re.compile(f"{re.escape(parts[1])}([0-9]+){re.escape(parts[2])}")
    frames = {int(found[1]): found[1] for found in map(pattern.fullmatch, names) if found}
    if not frames:
        raise BrokenVideoError(folder, f"has no frames named as video.template ({template})")
    return parts[1], [_Frame(*frame, parts[2]) for frame in sorted(frames.items())]
