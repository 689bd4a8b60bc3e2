"""The images of a prepared folder as rows of one size, from wherever they are kept."""

import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.data.framing import Framing
from hyperprune.data.info import UNLABELLED, DataInfo, images_path, root_of, setting_of, sizes_path
from hyperprune.data.rows import RowFile
from hyperprune.data.whole import Pictures, Resized, covering, framed, stretched, typical_size


class Prepared:
    """What is opened here serves all of a process's clients. `settings` are as for `Data`."""

    def __init__(self, folder: Path, info: DataInfo, settings: Mapping[str, Any]) -> None:
        self.folder, self._info, self._settings = folder, info, settings
        self._whole: dict[str, Pictures] = {}
        self._rows: dict[tuple[str, str], tuple[RowFile | Resized, np.ndarray]] = {}

    def has_pictures(self, split: str) -> bool:
        """Or else arrays."""
        return sizes_path(self.folder, split).exists()

    def rows(self, split: str, form: str) -> tuple[RowFile | Resized, np.ndarray]:
        """With each row's size for augmentation. `form` names the function that makes rows of pictures."""
        if (split, form) not in self._rows:
            self._rows[split, form] = (
                self._of_pictures(split, form) if self.has_pictures(split) else self._of_arrays(split)
            )
        return self._rows[split, form]

    def _of_arrays(self, split: str) -> tuple[RowFile, np.ndarray]:
        row = self._info.preprocess["stored"]
        size = row[:2]
        if values := self._info.preprocess.get("values"):  # as bytes, which the device reads as that type
            row, size = [math.prod(row) * np.dtype(values["dtype"]).itemsize], [1, *row][-2:]
        (file := RowFile(images_path(self.folder, split), (self._info.counts[split], *row))).check()
        return file, np.broadcast_to(size, (len(file), 2))

    def _of_pictures(self, split: str, form: str) -> tuple[RowFile | Resized, np.ndarray]:
        pictures, framing = self._pictures(split), Framing.of(self._info.preprocess)
        if form == "stretched":
            size = framing.resize  # beside arrays
            if "framing" in self._info.preprocess:
                size = typical_size(self._pictures("train"), framing)
            rows = stretched(pictures, size)
        elif form == "covering" and framing.mode == "center" and framing.resize >= framing.crop:
            rows = covering(pictures, framing)
        else:
            rows = framed(pictures, framing)
        as_stored = (pictures.own == rows.shape[1:3]).all() and (pictures.shapes == rows.shape[1:]).all()
        if pictures.copy and as_stored and (form == "stretched" or framing.resize == framing.crop):
            return RowFile(pictures.copy, rows.shape), rows.sizes
        if (written := RowFile(self._written(split, form), rows.shape)).path.exists():
            written.check()
            return written, rows.sizes
        return rows, rows.sizes

    def _pictures(self, split: str) -> Pictures:
        if split not in self._whole:
            if how := self._info.in_place.get(key := setting_of(split)):
                root = root_of(self._settings[key]) if key in self._settings else how.root
                self._whole[split] = Pictures.in_place(self.folder, split, how, root)
            else:
                self._whole[split] = Pictures.stored(self.folder, split)
        return self._whole[split]

    def _written(self, split: str, form: str) -> Path:
        return images_path(self.folder, f"{split}-{form}")

    def write_rows(self, forms: Iterable[tuple[str, str]], store_mb: int) -> None:
        """Of a copy, if it is over the cache. Of pictures in place, if these rows are within `store_mb`."""
        counts = self._info.counts | {UNLABELLED: self._info.unlabelled}
        found = {(split, form): self.rows(split, form)[0] for split, form in forms if counts[split]}
        resized = {key: rows for key, rows in found.items() if isinstance(rows, Resized)}
        splits = {split for split, _ in found}
        copies = (images_path(self.folder, split) for split in splits)
        stored, total = (
            sum(path.stat().st_size for path in copies if path.exists()),
            sum(map(counts.__getitem__, splits)),
        )
        decoded = sum(math.prod(rows.shape) for rows in resized.values() if not rows.pictures.copy)
        small = decoded <= min(store_mb * 2**20, shutil.disk_usage(self.folder).free // 2)
        for key, rows in resized.items():
            large = max(stored, total * math.prod(rows.shape[1:])) > self._info.cache_mb * 2**20
            if large if rows.pictures.copy else small:
                rows.write(self._written(*key))
                del self._rows[key]
