"""Reading a source once, and writing the folder that every later stage reads."""

import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tqdm import tqdm

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.clients import Division, divide
from hyperprune.data.copies import usable
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.geometry import choose_augmentation, choose_geometry
from hyperprune.data.info import SPLITS, UNLABELLED, DataInfo, Shape, images_path, labels_path
from hyperprune.data.labels import number_classes
from hyperprune.data.reading import class_lines, preprocessing_line, split_line, value_line
from hyperprune.data.sources import read_source
from hyperprune.data.splits import Labels, Part, limited, make_splits
from hyperprune.data.tones import Tones, choose_tones
from hyperprune.data.unlabelled import read_unlabelled
from hyperprune.errors import InputError

_CHUNK_BYTES = 2**23
log = logging.getLogger("hyperprune")


def prepare_data(
    config: DataConfig,
    folder: Path,
    model_size: int,
    fixed_size: bool = False,
    partition: PartitionConfig | None = None,
    labels_optional: bool = False,
    trained_with: dict[str, Any] | None = None,
) -> DataInfo:
    """Check the source, fix its splits, and store them in `folder` as bytes of one size.

    `model_size` is the side that the model was made for, and `fixed_size` says that it takes no other.
    With a `partition`, the examples are divided among clients, and stored client by client.
    With `labels_optional`, the source may be a folder of images without classes.
    `trained_with` is the `preprocess` of the model whose weights will be used.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        source = read_source(config, Path(scratch), partition, labels_optional)
        classes, labels = number_classes(source)
        looks = [split.looks for split in source.splits.values()]
        tones = choose_tones(looks, config.source, config, source.arrays, Tones.of(trained_with or {}))
        clients, parts = _divided(source, labels, classes, config, partition)
        geometry = choose_geometry(source, config, tones, model_size, fixed_size)
        augmentation = choose_augmentation(source, config, geometry)
        counts = {split: sum(len(part.indices) for part in parts[split]) for split in SPLITS}
        extra = read_unlabelled(config, source, parts["val"] + parts["test"], geometry.stored)
        unlabelled = len(extra[1].indices) if extra else 0
        total = sum(counts.values()) + unlabelled
        _check_room(folder, total, geometry.stored)
        histograms, values = {}, {}
        with tqdm(total=total, desc="storing", unit="image", leave=False, disable=None) as bar:
            store = partial(_store, stored=geometry.stored, done=bar.update)
            if extra:
                own = choose_tones([extra[0].looks], str(config.unlabelled), config, False, tones)
                store({UNLABELLED: extra[0]}, [extra[1]], own, images_path(folder, UNLABELLED))
            for split in SPLITS:
                values[split] = np.concatenate([labels[origin][indices] for origin, indices in parts[split]])
                np.save(labels_path(folder, split), values[split].astype(np.int64))
                histograms[split] = store(source.splits, parts[split], tones, images_path(folder, split))
    mean, std = moments(histograms["train"], geometry.shape[0])
    info = DataInfo(
        classes,
        geometry.shape,
        mean,
        std,
        counts,
        {"stored": list(geometry.stored), "crop": list(geometry.crop)} | tones.saved(),
        augmentation,
        config.cache_mb,
        config.workers,
        clients,
        unlabelled,
        source.labelled,
        [name for name in SPLITS[1:] if any(origin == "train" and len(rows) for origin, rows in parts[name])],
    )
    reading = [
        *source.reading,
        *(
            class_lines(classes, values)
            if source.labelled
            else ["Classes: none, as the images have no labels."]
        ),
        split_line(info, source, parts, config.limit),
        value_line(source, tones),
        preprocessing_line(info, source.splits["train"].sizes),
    ]
    for line in reading:
        log.info("%s", line)
    info = replace(info, reading=reading)
    info.save(folder)
    return info


def _divided(
    source: Collection,
    labels: Labels,
    classes: list[str],
    config: DataConfig,
    partition: PartitionConfig | None,
) -> Division:
    given = usable(source, labels, classes)
    if not source.labelled:
        parts = given | dict.fromkeys(("val", "test"), Part("train", np.empty(0, np.int64)))
    elif partition:
        return divide(source, given, labels, len(classes), config, partition)
    else:
        parts = make_splits(source, given, labels, config)
    parts["train"] = limited(source, parts["train"], labels, config)
    return Division([], {split: [parts[split]] for split in SPLITS})


def _check_room(folder: Path, count: int, stored: Shape) -> None:
    needed, free = count * math.prod(stored), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"data.source: {count:,} images of {stored[0]}×{stored[1]} need {needed / 1e9:.1f} GB, and the "
            f"disk of {folder.parent} has {free / 1e9:.1f} GB free. "
            "Put `output` on a larger disk, or lower data.image_size or data.limit."
        )


def _store(
    splits: dict[str, Examples],
    parts: list[Part],
    tones: Tones,
    path: Path,
    stored: Shape,
    done: Callable[[int], Any],
) -> np.ndarray:
    """Write the images, and return how often each channel has each value."""
    histogram = np.zeros((stored[2], 256), np.int64)
    step = max(_CHUNK_BYTES // math.prod(stored), 1)
    chunks = (
        Part(origin, indices[start : start + step])
        for origin, indices in parts
        for start in range(0, len(indices), step)
    )
    with path.open("wb") as file:
        for origin, indices in chunks:
            images = np.ascontiguousarray(splits[origin].read(indices, stored, tones))
            file.write(images.data)
            for channel, counts in enumerate(histogram):
                counts += np.bincount(images[..., channel].ravel(), minlength=256)
            done(len(images))
    return histogram


def moments(histogram: np.ndarray, channels: int) -> tuple[list[float], list[float]]:
    """Each input channel's mean and deviation. A channel that never varies gets a deviation of 1."""
    shares = np.broadcast_to(histogram / histogram.sum(1, keepdims=True), (channels, 256))
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).round(6)
    return mean.round(6).tolist(), np.where(std > 0, std, 1.0).tolist()
