"""Videos kept as folders of numbered images: colour frames, or fields of optical flow."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hyperprune.config.fields import SettingError
from hyperprune.config.listing import contents, is_image
from hyperprune.data.images import BrokenImageError, fitted, opened
from hyperprune.data.video.footage import BrokenVideoError, Footage, Size

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*\.\w+)", re.DOTALL)
_X = re.compile(r"(?<![a-zA-Z])x(?=[^a-zA-Z]*$)|(?<=flow)x")

Series = tuple[str, str]  # what comes before a frame's number, and after it


@dataclass
class FrameFolder(Footage):
    stems: list[str]  # the path up to the number: one, or those of x and y
    digits: int
    suffix: str
    first: int
    channels: int  # 2 for flow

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
        found = _series(folder)
        prefix, suffix = chosen = _choose(folder, found, flow, template)
        numbers = sorted(found[chosen], key=int) if chosen in found else []
        if not numbers:
            raise BrokenVideoError(folder, f"has no frames named as video.template ({template})")
        if listed is None:
            first, count = int(numbers[0]), int(numbers[-1]) - int(numbers[0]) + 1
        else:
            first, count = min(int(numbers[0]), 1), max(listed - flow, 1)
        parts = [(folder, prefix, found)]
        if flow and twin:
            parts.append((twin, prefix, _series(twin) if twin.is_dir() else {}))
        elif flow and _X.search(prefix):
            parts.append((folder, _X.sub("y", prefix), found))
        digits = len(numbers[0])
        for place, start, series in parts:
            present = series.get((start, suffix), set())
            for number in range(first, first + count):
                if (text := str(number).zfill(digits)) not in present:
                    raise BrokenVideoError(place / f"{start}{text}{suffix}", f"is missing, of {count} frames")
        stems = [f"{place.absolute()}/{start}" for place, start, _ in parts]
        try:
            with opened(f"{stems[0]}{numbers[0]}{suffix}") as image:
                height, width, grey = image.height, image.width, image.mode == "L"
        except BrokenImageError as error:
            raise BrokenVideoError(folder, error.summary) from None
        if flow and len(stems) == 1 and grey:
            raise BrokenVideoError(folder, "has grey images of one direction, and flow needs both x and y")
        return cls(count, height, width, stems, digits, suffix, first, 2 if flow else 3)

    def other_kind(self) -> "FrameFolder | None":
        """The flow that lies beside these frames, or the frames beside this flow."""
        other = self.probe(Path(self.stems[0].rpartition("/")[0]), flow=self.channels == 3)
        return None if other.stems[0] == self.stems[0] else other

    def read(self, indices: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        depth = 3 if len(self.stems) == 1 else 1
        for index in indices:
            ending = str(self.first + index).zfill(self.digits) + self.suffix
            planes = [_pixels(stem + ending, size, depth) for stem in self.stems]
            yield np.concatenate(planes, axis=2)[..., : self.channels]


def _pixels(path: str, size: Size, depth: int) -> np.ndarray:
    with opened(path) as image:
        return fitted(image, (*size, depth))


def _series(folder: Path) -> dict[Series, set[str]]:
    """The numbers, as written, of each run of images."""
    found: dict[Series, set[str]] = {}
    for path in contents(folder)[1]:
        if is_image(path) and (parts := _NUMBERED.fullmatch(path.rpartition("/")[2])):
            found.setdefault((parts[1], parts[3]), set()).add(parts[2])
    return found


def _choose(folder: Path, found: dict[Series, set[str]], flow: bool, template: str | None) -> Series:
    """Frames and flow often share a folder."""
    if template:
        return _of_template(template, folder)
    across = [series for series in found if _X.search(series[0])]
    pairs = [series for series in across if (_X.sub("y", series[0]), series[1]) in found]
    named = [series for series in found if "flow" in series[0].lower() and "flower" not in series[0].lower()]
    if flow:
        choices = across or named or list(found)
    else:
        fields = {*pairs, *((_X.sub("y", prefix), suffix) for prefix, suffix in pairs)}
        choices = [series for series in found if series not in fields]
        choices = [series for series in choices if series not in named] or choices
    if not choices:
        cause = "holds only flow, which needs video.input=flow" if found else "has no numbered images"
        raise BrokenVideoError(folder, cause)
    return max(choices, key=lambda series: len(found[series]))


def _of_template(template: str, folder: Path) -> Series:
    """TSM's templates for flow have a field for the direction, and may begin with the video's number."""
    number = int(folder.name) if folder.name.isdecimal() else 0
    try:
        name = template.format(*(number, "x", 1)[-max(template.count("{"), 1) :])
    except (ValueError, LookupError, AttributeError, TypeError):
        name = ""
    if "{" not in template or not (parts := _NUMBERED.fullmatch(name)):
        raise SettingError("video.template", f"{template!r} names no frames. Write it as img_{{:05d}}.jpg.")
    return parts[1], parts[3]
