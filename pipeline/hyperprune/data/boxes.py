"""Checking boxes against their pictures, and putting them into the upright pictures' pixels."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL.Image import Transpose

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.decoding import opened, turn_of
from hyperprune.data.examples import Collection, attach_boxes
from hyperprune.data.pictures import read_listing
from hyperprune.data.threads import in_order
from hyperprune.datasets.annotations import Annotations, Picture, Problems
from hyperprune.datasets.boxes import list_boxes
from hyperprune.datasets.entries import Entries, Paths
from hyperprune.datasets.listing import Listing
from hyperprune.errors import InputError, some

TOLERANCE = 1.5  # pixels that a box may reach over the edge, by rounding or by counting from 1
DECIMALS = 2  # of a pixel, to which YOLO's six decimals agree with whole pixels on sides of up to 6,000
_TURNS = {  # whether x and y are exchanged, and then whether each is mirrored
    None: (0, 0, 0),
    Transpose.FLIP_LEFT_RIGHT: (0, 1, 0),
    Transpose.FLIP_TOP_BOTTOM: (0, 0, 1),
    Transpose.ROTATE_180: (0, 1, 1),
    Transpose.TRANSPOSE: (1, 0, 0),
    Transpose.ROTATE_270: (1, 1, 0),
    Transpose.ROTATE_90: (1, 0, 1),
    Transpose.TRANSVERSE: (1, 1, 1),
}
_ASK_FRAME = (
    "Set data.box_frame=upright if the labelling tool showed these pictures turned, as a browser does, or "
    "data.box_frame=stored if it did not."
)
log = logging.getLogger("hyperprune")


def read_boxes(
    config: DataConfig, partition: PartitionConfig | None, survey: Path, output: Path | None
) -> Collection:
    """Detection is not federated, so there is no `partition`."""
    found = list_boxes(Path(config.source), config.columns)
    entries = {
        name: Entries(Paths(picture.path for picture in pictures), [""] * len(pictures))
        for name, pictures in found.splits.items()
    }
    listing = Listing(entries, found.notices, reading=found.reading)
    source = read_listing(listing, config.source, False, survey, output)
    source.classes, source.class_ids = found.classes, found.class_ids
    placing = _Placing(found, config)
    boxes = {name: placing.boxes(found.splits[name], split.sizes) for name, split in source.splits.items()}
    placing.problems.check()
    for name, split in source.splits.items():
        if not any(map(len, boxes[name])):
            raise InputError(f"{config.source}: no box of its {name} split has an area. Check the labels.")
        attach_boxes(split, boxes[name], len(found.classes))
        if found.class_ids:
            split.ids = [picture.id for picture in found.splits[name] if picture.id is not None]
    source.reading += placing.lines([each for own in boxes.values() for each in own])
    return source


class _Placing:
    def __init__(self, found: Annotations, config: DataConfig) -> None:
        self.found, self.clip, self.problems = found, config.clip_boxes, Problems()
        # YOLO states no size, and its own tools see pictures upright.
        self.frame = config.box_frame or ("upright" if found.relative else None)
        self._dropped: list[str] = []
        self._clipped = self._turned = 0

    def boxes(self, pictures: list[Picture], sizes: np.ndarray) -> list[np.ndarray]:
        """Each picture's rows of x1, y1, x2, y2, class and crowd, sorted by those."""
        turns = np.array(list(in_order(lambda row: _turn(pictures[row]), len(pictures))), bool)
        self._turned += int(turns.any(1).sum())
        frames, turns, sound = self._frames(pictures, sizes[:, 1::-1], turns)
        flat = [box for picture in pictures for box in picture.boxes]
        owners = np.repeat(np.arange(len(pictures)), [len(picture.boxes) for picture in pictures])
        limits, corners = np.tile(frames, 2)[owners], np.array([box.corners for box in flat], float)

        def place(row: int) -> str:
            picture = pictures[owners[row]]
            shown = f" ({Path(picture.path).name})" * (picture.id is not None)
            return f"{picture.file}, {self.found.unit} {flat[row].place}{shown}"

        if self.found.relative:
            corners = corners * limits
        elif (np.abs(corners) <= 1).all() and (corners % 1).any():
            raise InputError(f"{place(0)}: this box and all others lie between 0 and 1. Give them in pixels.")
        with np.errstate(over="ignore"):
            corners = corners.round(DECIMALS)
        self._check(corners, limits, sound[owners], place)
        inside = _upright(corners.clip(0, limits), limits, turns[owners]).round(DECIMALS) + 0.0  # not −0
        kept = (inside[:, 2:] > inside[:, :2]).all(1)
        self._clipped += int((kept & ((corners < 0) | (corners > limits)).any(1)).sum())
        self._dropped += map(place, np.flatnonzero(~kept).tolist())
        numbers = {name: index for index, name in enumerate(self.found.classes)}
        rows = np.column_stack([inside, [numbers[box.name] for box in flat], [box.crowd for box in flat]])
        rows, owners = rows[kept], owners[kept]
        edges = np.searchsorted(owners, np.arange(1, len(pictures)))
        return np.split(rows[np.lexsort((*rows.T[::-1], owners))], edges)

    def lines(self, boxes: list[np.ndarray]) -> list[str]:
        said = [f"{sum(map(len, boxes)):,} in {len(boxes):,} pictures"]
        if empty := sum(not len(own) for own in boxes):
            said.append(f"pictures without any: {empty:,}")
        if crowds := int(np.concatenate(boxes)[:, 5].sum()):
            said.append(f"crowds, which are neither learnt nor scored: {crowds:,}")
        if self._clipped:
            said.append(f"clipped to their pictures: {self._clipped:,}")
        lines = [f"Boxes: {'; '.join(said)}."]
        if self._turned:
            lines.append(
                f"Pictures that EXIF turns ({self._turned:,}) are taken to have been labelled "
                f"{'as stored' if self.frame == 'stored' else 'upright'} (data.box_frame)."
            )
        if self._dropped:
            lines.append(
                f"Dropped, as boxes without area ({len(self._dropped):,}):\n{some(self._dropped, 5)}"
            )
        return lines

    def _frames(
        self, pictures: list[Picture], upright: np.ndarray, turns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The width and height that each picture's boxes were drawn on, their turn, and if those are sure."""
        stored = np.where(turns[:, :1], upright[:, ::-1], upright)
        sound = np.ones(len(pictures), bool)
        for row, picture in enumerate(pictures):
            seen, kept = tuple(upright[row].tolist()), tuple(stored[row].tolist())
            place = picture.file + f", image {picture.id}" * (picture.id is not None)
            if picture.size and picture.size not in (seen, kept):
                cause = f"gives {_size(picture.size)}, and {picture.path} has {_size(seen)}"
                fix = "Correct these sizes. If the pictures were resized, scale their boxes too."
            elif picture.boxes and turns[row].any() and not (self.frame or picture.size == seen != kept):
                # A converter may have written the stored size for boxes that were drawn upright.
                cause, fix = f"{picture.path} is turned by its EXIF data", _ASK_FRAME
            else:
                continue
            self.problems.add(place, cause, fix)
            sound[row] = False
        return (stored, turns, sound) if self.frame == "stored" else (upright, np.zeros_like(turns), sound)

    def _check(
        self, corners: np.ndarray, limits: np.ndarray, among: np.ndarray, place: Callable[[int], str]
    ) -> None:
        finite = np.isfinite(corners).all(1)
        inverted = finite & (corners[:, 2:] < corners[:, :2]).any(1)
        outside = finite & ~inverted & ((corners < -TOLERANCE) | (corners > limits + TOLERANCE)).any(1)
        for row in np.flatnonzero(~finite).tolist():
            self.problems.add(place(row), "a coordinate is missing, NaN or no number", "Give four numbers.")
        for row in np.flatnonzero(inverted).tolist():
            cause = f"the box {_span(corners[row])} has its corners inverted"
            self.problems.add(place(row), cause, "Give the top left corner first, and no negative size.")
        for row in np.flatnonzero(outside & among & (not self.clip)).tolist():
            cause = f"the box {_span(corners[row])} reaches outside its picture of {_size(limits[row, :2])}"
            fix = "Correct these boxes or, if they are right, set data.clip_boxes=true."
            self.problems.add(place(row), cause, fix)


def _turn(picture: Picture) -> tuple[int, int, int]:
    with opened(picture.path) as image:
        return _TURNS[turn_of(image)[0]]


def _upright(corners: np.ndarray, limits: np.ndarray, turns: np.ndarray) -> np.ndarray:
    corners, limits = (np.where(turns[:, :1], each[:, [1, 0, 3, 2]], each) for each in (corners, limits))
    return np.where(np.tile(turns[:, 1:], 2), (limits - corners)[:, [2, 3, 0, 1]], corners)


def _span(corners: np.ndarray) -> str:
    return "from ({:g}, {:g}) to ({:g}, {:g})".format(*corners)


def _size(size: tuple[float, ...] | np.ndarray) -> str:
    return "width {:g} and height {:g}".format(*size)
