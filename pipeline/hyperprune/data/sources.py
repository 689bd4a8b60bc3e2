"""Picking the reader for `data.source`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from hyperprune.config.data import GENERATED_SHAPES, DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.config.paths import split_function
from hyperprune.data.boxes import read_boxes
from hyperprune.data.examples import Collection
from hyperprune.data.info import SURVEY
from hyperprune.data.labels import checked_labels
from hyperprune.data.masks import read_masks
from hyperprune.data.named import NAMED
from hyperprune.data.npz import read_npz
from hyperprune.data.pictures import read_listing
from hyperprune.data.shapes import shapes
from hyperprune.data.targets import TARGETS
from hyperprune.data.usersets import read_function
from hyperprune.datasets.listing import list_source, no_clients
from hyperprune.datasets.table import TABLE_SUFFIXES, list_table
from hyperprune.datasets.targets import list_targets
from hyperprune.errors import InputError

# Each takes the settings, the partition, the file for the survey of its pictures, and `output`.
SPATIAL_READERS: dict[str, Callable[[DataConfig, PartitionConfig | None, Path, Path | None], Collection]] = {
    "segmentation": read_masks,
    "detection": read_boxes,
}


def read_source(
    config: DataConfig,
    scratch: Path,
    partition: PartitionConfig | None,
    labels_optional: bool,
    output: Path | None,
    task: str = "classification",
) -> Collection:
    """Read and check the source. What is returned may rely on files left in `scratch`, or beside it."""
    source = _read(config, scratch, partition, labels_optional, output, task)
    if config.labelled is False:
        source.labelled, source.classes = False, None
    for split, examples in source.splits.items():
        if config.labelled is False:
            examples.labels = np.zeros(len(examples.labels), np.int64)
        examples.name = examples.name or "the source" + f"'s {split}" * (len(source.splits) > 1)
    if "val" in source.splits and "test" not in source.splits:
        # ImageNet's layout. A test split cut from train would flatter weights that were trained on it.
        source.splits["test"] = source.splits.pop("val")
    return source


def _read(
    config: DataConfig,
    scratch: Path,
    partition: PartitionConfig | None,
    labels_optional: bool,
    output: Path | None,
    task: str,
) -> Collection:
    checked = TARGETS[task](config).checked if task in TARGETS else checked_labels
    name, path, survey = config.source, Path(config.source), scratch.parent / SURVEY
    unlisted = name in (*NAMED, GENERATED_SHAPES) or split_function(name) or path.suffix.lower() == ".npz"
    if unlisted and partition and partition.partition == "own":
        raise no_clients(name)
    if name == GENERATED_SHAPES:
        return shapes(task)
    if task in SPATIAL_READERS:
        return SPATIAL_READERS[task](config, partition, survey, output)
    if name in NAMED:
        return replace(NAMED[name](Path(config.root), scratch), fixed=True)
    if split_function(name):
        return read_function(config, checked)
    if path.is_dir():
        return read_listing(
            list_source(path, partition, labels_optional, config.columns), name, False, survey, output
        )
    if path.suffix.lower() == ".npz":
        return read_npz(path, scratch, config, checked)
    if path.suffix.lower() in TABLE_SUFFIXES and task in TARGETS:
        return read_listing(
            list_targets(path, config.columns._replace(task=task)), name, False, survey, output
        )
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_listing(list_table(path, partition, config.columns), name, True, survey, output)
    problem = "is of a kind that is not read" if path.exists() else "does not exist"
    raise InputError(
        f"data.source: {path} {problem}. Give a folder of class folders, FILE.npz, FILE.csv, "
        f"FILE.py:function, or one of {', '.join(NAMED)}."
    )
