"""Each test example's prediction, and the confusion matrix."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperprune.data.info import NAMES, DataInfo, sizes_path
from hyperprune.files import inert, read_json, write_json, write_text
from hyperprune.plan.jobs import CONFUSION, FORMAT


class Listed(NamedTuple):
    """The test split's examples, as their source has them."""

    names: Sequence[str]
    sizes: np.ndarray  # each picture's own height and width
    image_ids: Sequence[Any] = ()  # those of a COCO file, like the next
    category_ids: Sequence[Any] = ()

    @classmethod
    def of(cls, folder: Path, info: DataInfo) -> "Listed":
        """From prepared data."""
        count, sizes = info.counts["test"], sizes_path(folder, "test")
        content = read_json(folder / NAMES, FORMAT) if (folder / NAMES).exists() else {}
        return cls(
            content.get("names") or [f"test[{row}]" for row in range(count)],
            np.load(sizes)[:, :2] if sizes.exists() else np.tile(info.shape[-2:], (count, 1)),
            content.get("image_ids", ()),
            content.get("category_ids", ()),
        )

    @property
    def ids(self) -> Sequence[Any]:
        """A picture without one goes by its name, so that no other file's numbers can be taken for it."""
        return self.image_ids or self.names

    def ranks(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.unique(self.ids, return_inverse=True)[1][list(rows)])


def save_sheet(
    folder: Path, headings: Sequence[str], rows: Iterable[Sequence[Any]], name: str = "predictions.csv"
) -> None:
    sheet = io.StringIO()
    csv.writer(sheet).writerows([*map(inert, row)] for row in (headings, *rows))
    # A file's name need not be valid text.
    write_text(folder / name, sheet.getvalue().encode(errors="backslashreplace").decode())


def save_guesses(
    folder: Path,
    headings: tuple[str, str],
    names: Sequence[str],
    pairs: Sequence[tuple[int, int]],
    classes: Sequence[str],
) -> None:
    """`pairs` are each example's class and the guess. The `headings` are of its name and its class."""
    rows = ((name, classes[label], classes[guess]) for name, (label, guess) in zip(names, pairs, strict=True))
    save_sheet(folder, (*headings, "prediction"), rows)
    cells = [f"{label} {guess} {count}" for (label, guess), count in sorted(Counter(pairs).items())]
    write_json(folder / CONFUSION, {"classes": classes, "cells": cells}, FORMAT)
