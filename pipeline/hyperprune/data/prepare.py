"""Reading a source once, and writing the folder that every later stage reads."""

import logging
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tqdm import tqdm

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.clients import Division, divide
from hyperprune.data.copies import usable
from hyperprune.data.examples import Collection
from hyperprune.data.framing import stored_sizes
from hyperprune.data.geometry import Geometry, Intake, choose_augmentation, choose_geometry
from hyperprune.data.info import (
    FORMAT,
    NAMES,
    SPLITS,
    UNLABELLED,
    DataInfo,
    images_path,
    labels_path,
    sizes_path,
)
from hyperprune.data.labels import number_classes
from hyperprune.data.loading import Data
from hyperprune.data.reading import class_lines, preprocessing_line, split_line, value_line
from hyperprune.data.shared import shared
from hyperprune.data.sources import read_source
from hyperprune.data.splits import Labels, Part, limited, make_splits
from hyperprune.data.tones import Tones, choose_tones
from hyperprune.data.unlabelled import read_unlabelled
from hyperprune.errors import InputError
from hyperprune.files import write_json

_CHUNK_BYTES = 2**23
log = logging.getLogger("hyperprune")


def prepare_data(
    config: DataConfig,
    folder: Path,
    intake: Intake | int,
    partition: PartitionConfig | None = None,
    labels_optional: bool = False,
    output: Path | None = None,
) -> DataInfo:
    """Check the source, fix its splits, and store them in `folder` as bytes.

    `intake` may be just the side that the model was made for.
    With a `partition`, the examples are divided among clients, and stored client by client.
    With `labels_optional`, the source may be a folder of images without classes.
    Picture files are decoded only if no run of `output` has done so.
    """
    intake = Intake((intake, intake)) if isinstance(intake, int) else intake
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        source = read_source(config, Path(scratch), partition, labels_optional, output)
        classes, labels = number_classes(source)
        looks = [split.looks for split in source.splits.values()]
        tones = choose_tones(looks, config.source, config, source.arrays, Tones.of(intake.trained_with or {}))
        clients, parts = _divided(source, labels, classes, config, partition)
        geometry = choose_geometry(source, config, tones, intake)
        augmentation = choose_augmentation(source, config, geometry)
        counts = {split: sum(len(part.indices) for part in parts[split]) for split in SPLITS}
        extra = read_unlabelled(config, source, parts["val"] + parts["test"], geometry.depth, folder, output)
        unlabelled = len(extra[1].indices) if extra else 0
        store = partial(_store, folder=folder, geometry=geometry, output=output)
        values = {}
        for split in SPLITS:
            values[split] = np.concatenate([labels[origin][indices] for origin, indices in parts[split]])
            np.save(labels_path(folder, split), values[split].astype(np.int64))
        write_json(folder / NAMES, {"names": _names(source, parts["test"], Path(config.source))}, FORMAT)
        kept = [store(split, source, parts[split], tones) for split in SPLITS]
        if extra:
            own = choose_tones([extra[0].splits["train"].looks], str(config.unlabelled), config, False, tones)
            kept.append(store(UNLABELLED, extra[0], [extra[1]], own))
    mean, std = moments(np.load(_levels_path(folder, "train")), geometry.shape[0])
    preprocess = geometry.framing.saved(geometry.depth)
    if source.arrays:
        del preprocess["framing"]
    elif all(kept):
        log.info("The pictures are those that an earlier run stored, so none was decoded.")
    info = DataInfo(
        classes,
        geometry.shape,
        mean,
        std,
        counts,
        preprocess | tones.saved(),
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
    Data(folder).write_rows(views=labels_optional)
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


def _names(source: Collection, parts: list[Part], given: Path) -> list[str]:
    """Each example's file, from the source's folder, or else its place in its array or data set."""
    folder = f"{given if given.is_dir() else given.parent}{os.sep}"
    names = []
    for origin, rows in parts:
        files, place = source.splits[origin].files, Path(source.splits[origin].place).name
        names += [files[row].removeprefix(folder) if files else f"{place}[{row}]" for row in rows]
    return names


def _check_room(folder: Path, shapes: np.ndarray) -> None:
    needed, free = shapes.prod(1).sum(), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"data.source: {len(shapes):,} images need {needed / 1e9:.1f} GB, and the "
            f"disk of {folder.parent} has {free / 1e9:.1f} GB free. "
            "Put `output` on a larger disk, or lower data.image_size or data.limit."
        )


def _store(
    name: str,
    source: Collection,
    parts: list[Part],
    tones: Tones,
    *,
    folder: Path,
    geometry: Geometry,
    output: Path | None,
) -> bool:
    """Write a split's images, and how often each channel has each value. True if another run had done so."""
    own = np.concatenate([source.splits[origin].sizes[indices, :2] for origin, indices in parts])
    depth, side = geometry.depth, geometry.framing.side
    shapes = np.column_stack([stored_sizes(own, side), np.full(len(own), depth)])
    files = [images_path(folder, name), _levels_path(folder, name)]
    if not source.arrays:
        np.save(sizes_path(folder, name), np.hstack([own, shapes]))

    def write() -> None:
        _check_room(folder, shapes)
        histogram = np.zeros((depth, 256), np.int64)
        step = max(_CHUNK_BYTES // int(shapes.prod(1).max(initial=1)), 1)
        bar = tqdm(total=len(own), desc=f"storing {name}", unit="image", leave=False, disable=None)
        with files[0].open("wb") as file, bar:
            for origin, indices in parts:
                for start in range(0, len(indices), step):
                    images = list(
                        source.splits[origin].read(indices[start : start + step], depth, tones, side)
                    )
                    pixels = np.concatenate([image.reshape(-1, depth) for image in images])
                    file.write(np.ascontiguousarray(pixels).data)
                    histogram += [np.bincount(channel, minlength=256) for channel in pixels.T]
                    bar.update(len(images))
        np.save(files[1], histogram)
        if files[0].stat().st_size != shapes.prod(1).sum():
            raise InputError(
                "data.source: an image had another size when it was read again. Run the same command again, "
                "and have a function give a fixed example for each [i]."
            )

    # The side counts only where it shrinks a picture, so that any model shares a set of small ones.
    digests = [source.splits[origin].digests[indices].tolist() for origin, indices in parts]
    settings = [name, digests, depth, tones.range, tones.alpha, min(side, int(own.min(1).max(initial=0)))]
    return shared(output, source.files, settings, files, write)


def _levels_path(folder: Path, split: str) -> Path:
    return folder / f"{split}-levels.npy"


def moments(histogram: np.ndarray, channels: int) -> tuple[list[float], list[float]]:
    """Each input channel's mean and deviation. A channel that never varies gets a deviation of 1."""
    shares = np.broadcast_to(histogram / histogram.sum(1, keepdims=True), (channels, 256))
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).round(6)
    return mean.round(6).tolist(), np.where(std > 0, std, 1.0).tolist()
