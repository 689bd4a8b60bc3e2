"""Each test example's prediction, and the confusion matrix."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hyperprune.files import inert, write_json, write_text
from hyperprune.plan.jobs import CONFUSION, FORMAT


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
