"""Decoding pictures from the user's own files, each proved to be the file that `prepare` looked at."""

import hashlib
import os
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.data.decoding import BrokenImageError, opened
from hyperprune.data.images import drafted, scaled_down
from hyperprune.data.info import InPlace
from hyperprune.data.tones import Tones
from hyperprune.errors import InputError

_WAYS_ON = (
    "Restore it, and run the same command again to go on. If the set has moved, give its new place. "
    "If it is meant to differ, the same command starts anew."
)


def checksum(file: "BufferedReader[Any]") -> int:
    """Of what the file holds now, past its buffer. Nothing can be decoded from it afterwards."""
    file.raw.seek(0)
    return int.from_bytes(hashlib.file_digest(file.raw, "sha256").digest()[:8], "big")


def verified_picture(path: str, expected: int, depth: int, tones: Tones, side: int) -> np.ndarray:
    """The bytes that are, or would be, stored of the file whose checksum is `expected`."""
    try:
        with Path(path).open("rb") as file:
            try:
                with opened(path, file) as image:
                    return scaled_down(*drafted(image, side), depth, tones, side)
            finally:  # afterwards, so that a change while it was decoded shows too
                if checksum(file) != expected:
                    raise InputError(f"{path}: has changed since `prepare` read it. {_WAYS_ON}") from None
    except OSError as error:
        raise InputError(f"{path}: can no longer be read ({error.strerror}). {_WAYS_ON}") from None
    except BrokenImageError as error:
        raise InputError(
            f"{error.summary}, though it is as `prepare` read it. Run the same command again, and check that "
            "all machines have one version of Pillow."
        ) from None


def save_files(path: Path, root: str, names: Callable[[], Iterator[str]], checksums: np.ndarray) -> None:
    """Names inside `root` are relative to it, so that the set can be moved."""

    def relative() -> Iterator[bytes]:
        start = f"{root.rstrip(os.sep)}{os.sep}"
        return (os.fsencode(str(Path(name).absolute()).removeprefix(start)) for name in names())

    kind = np.dtype([("checksum", "<u8"), ("name", f"S{max(map(len, relative()), default=1)}")])
    np.save(path, np.fromiter(zip(checksums, relative(), strict=True), kind, len(checksums)))


class OwnFiles:
    """A split's files. They are looked for under `root`, and else where `prepare` found them."""

    def __init__(self, path: Path, how: InPlace, depth: int, root: str) -> None:
        try:
            self._table = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError):
            raise InputError(f"{path}: is missing or cut short. Delete its folder and run again.") from None
        self._how, self._depth, self._root = how, depth, root
        self._tones = Tones.of({"range": how.range, "alpha": how.alpha})

    def __call__(self, index: int) -> np.ndarray:
        expected, name = self._table[index].item()
        path, before = (Path(root, os.fsdecode(name)) for root in (self._root, self._how.root))
        if path != before and not os.path.lexists(path) and os.path.lexists(before):
            path = before  # a function that was moved may still name the same files
        pixels = verified_picture(str(path), expected, self._depth, self._tones, self._how.side)
        return np.require(pixels, requirements=("C", "W"))
