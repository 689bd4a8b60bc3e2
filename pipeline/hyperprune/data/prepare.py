"""Reading a source once, and writing the folder that every later stage reads."""

import logging
import math
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tqdm import tqdm

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.clients import Division, divide
from hyperprune.data.examples import Examples
from hyperprune.data.geometry import choose_augmentation, choose_geometry
from hyperprune.data.info import SPLITS, UNLABELLED, DataInfo, Shape, images_path, labels_path
from hyperprune.data.labels import number_classes
from hyperprune.data.sources import read_source
from hyperprune.data.splits import Part, make_splits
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
) -> DataInfo:
    """Check the source, fix its splits, and store them in `folder` as bytes of one size.

    `model_size` is the side that the model was made for, and `fixed_size` says that it takes no other.
    With a `partition`, the examples are divided among clients, and stored client by client.
    With `labels_optional`, the source may be a folder of images without classes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        source = read_source(config, Path(scratch), partition, labels_optional)
        classes, labels = number_classes(source)
        if not source.labelled:
            rows = {split: np.arange(len(labels.get(split, ()))) for split in SPLITS}
            if config.limit is not None:
                chosen = np.random.default_rng(config.split_seed).permutation(rows["train"])[: config.limit]
                rows["train"] = np.sort(chosen)
            division = Division([], {split: [Part("train", rows[split])] for split in SPLITS})
        elif partition is None:
            division = Division([], {split: [part] for split, part in make_splits(labels, config).items()})
        else:
            division = divide(source, labels, len(classes), config, partition)
        clients, parts = division
        geometry = choose_geometry(source, config, model_size, fixed_size)
        augmentation = choose_augmentation(source, config, geometry)
        counts = {split: sum(len(part.indices) for part in parts[split]) for split in SPLITS}
        extra = read_unlabelled(config, source, parts["val"] + parts["test"], geometry.stored)
        unlabelled = len(extra.labels) if extra else 0
        total = sum(counts.values()) + unlabelled
        _check_room(folder, total, geometry.stored)
        histograms = {}
        with tqdm(total=total, desc="storing", unit="image", leave=False, disable=None) as bar:
            for split, pieces in parts.items():
                values = np.concatenate([labels[origin][indices] for origin, indices in pieces])
                np.save(labels_path(folder, split), values.astype(np.int64))
                path = images_path(folder, split)
                histograms[split] = _store(source.splits, pieces, geometry.stored, path, bar)
            if extra:
                pieces, path = [Part(UNLABELLED, np.arange(unlabelled))], images_path(folder, UNLABELLED)
                _store({UNLABELLED: extra}, pieces, geometry.stored, path, bar)
    mean, std = moments(histograms["train"], geometry.shape[0])
    preprocess = {"stored": list(geometry.stored), "crop": list(geometry.crop)}
    info = DataInfo(
        classes,
        geometry.shape,
        mean,
        std,
        counts,
        preprocess,
        augmentation,
        config.cache_mb,
        config.workers,
        clients,
        unlabelled,
        source.labelled,
    )
    info.save(folder)
    sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    sizes += f", {unlabelled:,} unlabelled" if unlabelled else ""
    kinds = f"{len(classes)} classes" if source.labelled else "no labels"
    log.info("Data: %s; %s; inputs of %d×%d×%d.", kinds, sizes, *info.shape)
    return info


def _check_room(folder: Path, count: int, stored: Shape) -> None:
    needed, free = count * math.prod(stored), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"data.source: {count:,} images of {stored[0]}×{stored[1]} need {needed / 1e9:.1f} GB, and the "
            f"disk of {folder.parent} has {free / 1e9:.1f} GB free. "
            "Put `output` on a larger disk, or lower data.image_size or data.limit."
        )


def _store(
    splits: dict[str, Examples], parts: list[Part], stored: Shape, path: Path, bar: tqdm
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
            images = np.ascontiguousarray(splits[origin].read(indices, stored))
            file.write(images.data)
            for channel, counts in enumerate(histogram):
                counts += np.bincount(images[..., channel].ravel(), minlength=256)
            bar.update(len(images))
    return histogram


def moments(histogram: np.ndarray, channels: int) -> tuple[list[float], list[float]]:
    """Each input channel's mean and deviation. A channel that never varies gets a deviation of 1."""
    shares = np.broadcast_to(histogram / histogram.sum(1, keepdims=True), (channels, 256))
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).round(6)
    return mean.round(6).tolist(), np.where(std > 0, std, 1.0).tolist()
