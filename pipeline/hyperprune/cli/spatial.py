"""`predict` for segmenters and detectors: masks or boxes in each picture's own pixels, and a drawing."""

import io
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from hyperprune.cli.destination import Destination, stems
from hyperprune.data.decoding import decoded, opened
from hyperprune.data.images import scaled_down
from hyperprune.data.looks import look
from hyperprune.data.tones import Tones, fitting_range
from hyperprune.models.model import Card
from hyperprune.report.colours import paletted
from hyperprune.report.drawing import with_boxes, with_mask
from hyperprune.report.table import printable
from hyperprune.store.folder import require_logits

_DRAWN, _CLASSES = "drawn/{}.jpg", "classes.txt"


class _Spatial(ABC):
    """`names` has each picture's path within the folder that it was found in."""

    result: ClassVar[str]  # the file of a picture with this stem

    def __init__(self, card: Card, names: Mapping[Path, Path], output: Path) -> None:
        self._card, self._stems, self._output = card, stems(names), Destination(output)
        files = (form.format(stem) for stem in self._stems.values() for form in (self.result, _DRAWN))
        self._output.require_free(files, names)
        print(f"Writing into {output / Path(self.result).parent} and {output / 'drawn'}.", file=sys.stderr)

    @abstractmethod
    def __call__(self, path: Path, name: Path, outputs: list[Tensor]) -> list[list[str]]:
        """Writes the picture's files, and gives the lines to print."""

    def _write(self, path: Path, result: bytes, drawn: Image.Image) -> Path:
        self._output.write(
            _DRAWN.format(self._stems[path]), _encoded(drawn, "jpeg", quality=92, subsampling=0)
        )
        return self._output.write(self.result.format(self._stems[path]), result)

    def _picture(self, path: Path) -> Image.Image:
        """Upright and at its full size, in the tones that the model saw."""
        with opened(path) as image:
            values = decoded(image)
        tones, (height, width) = Tones.of(self._card.preprocess), values.shape[:2]
        if values.dtype != np.uint8 and not tones.range:
            seen = look(values)
            tones = tones._replace(range=fitting_range(seen.low, seen.high))
        tones = tones._replace(alpha="ignore") if tones.alpha == "channel" else tones
        return Image.fromarray(scaled_down(values, (height, width), 3, tones, min(height, width)))


class Masks(_Spatial):
    result = "masks/{}.png"

    def __init__(self, folder: Path, card: Card, names: Mapping[Path, Path], output: Path) -> None:
        super().__init__(card, names, output)
        self._folder = folder
        listed = "".join(f"{name}\n" for name in card.classes).encode()
        if names and not self._output.holds(_CLASSES, listed):
            self._output.require_free([_CLASSES], ())
            self._output.write(_CLASSES, listed)

    def __call__(self, path: Path, name: Path, outputs: list[Tensor]) -> list[list[str]]:
        require_logits(self._folder, self._card, len(outputs[0]))
        picture, classes = self._picture(path), self._card.classes
        mask = _likeliest(outputs[0], picture.size[::-1])
        file = self._write(path, _encoded(paletted(mask, classes), "png"), with_mask(picture, mask, classes))
        shares = np.bincount(mask.ravel()) / mask.size
        present = (k for k in np.argsort(-shares, kind="stable") if shares[k])
        return [[str(file), *(f"{printable(classes[k])}\t{shares[k]:.4f}" for k in present)]]


class Boxes(_Spatial):
    result = "boxes/{}.json"

    def __init__(
        self, card: Card, names: Mapping[Path, Path], output: Path, threshold: float, top: int | None
    ) -> None:
        super().__init__(card, names, output)
        self._threshold, self._top = threshold, top

    def __call__(self, path: Path, name: Path, outputs: list[Tensor]) -> list[list[str]]:
        (boxes, scores, labels), classes = (each.numpy() for each in outputs), self._card.classes
        picture, order = self._picture(path), np.argsort(-scores, kind="stable")
        sides = np.tile(picture.size, 2)
        corners = (boxes * sides / np.tile(self._card.input_shape[:0:-1], 2)).clip(0, sides)
        kept = order[(scores[order] >= self._threshold) & (labels[order] >= 0)][: self._top]
        rows = np.column_stack([corners.round(2), labels, scores.astype(float).round(4)])[kept]
        found = [
            {"class": classes[int(k)], "label": int(k), "score": score, "box": box}
            for *box, k, score in rows.tolist()
        ]
        content = {"picture": str(path), "width": picture.width, "height": picture.height, "boxes": found}
        self._write(path, f"{json.dumps(content)}\n".encode(), with_boxes(picture, rows, classes))
        lines = [
            [printable(classes[int(k)]), f"{score:.3f}", *(f"{each:.1f}" for each in box)]
            for *box, k, score in rows.tolist()
        ]
        return lines or [[]]


def _likeliest(logits: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """The argmax of the resized logits, a class at a time, as a large picture's would fill the memory."""
    best, mask = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.uint8)
    for k, plane in enumerate(logits.float()):
        resized = interpolate(plane[None, None], size, mode="bilinear")[0, 0]
        mask.masked_fill_(resized > best, k)
        torch.maximum(best, resized, out=best)
    return mask.numpy()


def _encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
