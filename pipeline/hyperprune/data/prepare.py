"""Reading a source once, and writing the folder that every later stage reads."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.balance import Balance
from hyperprune.data.clients import Division, divide
from hyperprune.data.copies import usable
from hyperprune.data.examples import Collection
from hyperprune.data.geometry import Intake, choose_augmentation, choose_geometry
from hyperprune.data.info import (
    FORMAT,
    NAMES,
    SPLITS,
    UNLABELLED,
    Client,
    DataInfo,
    InPlace,
    labels_path,
    root_of,
    setting_of,
)
from hyperprune.data.labels import number_classes
from hyperprune.data.loading import Data
from hyperprune.data.naming import head_order
from hyperprune.data.reading import class_lines, preprocessing_line, split_line, value_line
from hyperprune.data.sources import read_source
from hyperprune.data.splits import Labels, Part, limited, make_splits
from hyperprune.data.storing import Split, levels_path
from hyperprune.data.tones import Tones, choose_tones
from hyperprune.data.unlabelled import read_unlabelled
from hyperprune.files import write_json

log = logging.getLogger("hyperprune")


def prepare_data(
    config: DataConfig,
    folder: Path,
    intake: Intake | int,
    partition: PartitionConfig | None = None,
    labels_optional: bool = False,
    output: Path | None = None,
    task: str = "classification",
) -> DataInfo:
    """Check the source, fix its splits, and keep them in `folder`: as bytes, or as their files' names.

    `intake` may be just the side that the model was made for.
    With a `partition`, the examples are divided among clients, and stored client by client.
    With `labels_optional`, the source may be a folder of images without classes, all for training.
    Picture files are decoded only if no run of `output` has done so.
    """
    intake = Intake((intake, intake)) if isinstance(intake, int) else intake
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        source = read_source(config, Path(scratch), partition, labels_optional, output)
        classes, labels = number_classes(source)
        looks = [split.looks for split in source.splits.values()]
        tones = choose_tones(looks, config.source, config, source.arrays, Tones.of(intake.trained_with or {}))
        clients, parts = _divided(source, labels, classes, config, partition, labels_optional)
        classes, labels, clients = _in_order(head_order(intake.labels, classes), classes, labels, clients)
        if source.arrays and intake.frames(source.splits["train"].sizes[0, :2].tolist(), config):
            source = replace(source, arrays=False)
        geometry = choose_geometry(source, config, tones, intake)
        augmentation = choose_augmentation(source, config, geometry)
        counts = {split: sum(len(part.indices) for part in parts[split]) for split in SPLITS}
        extra = read_unlabelled(config, source, parts["val"] + parts["test"], geometry.depth, folder, output)
        unlabelled = len(extra[1].indices) if extra else 0
        values = {}
        for split in SPLITS:
            values[split] = np.concatenate([labels[origin][indices] for origin, indices in parts[split]])
            np.save(labels_path(folder, split), values[split].astype(np.int64))
        write_json(folder / NAMES, {"names": _names(source, parts["test"], Path(config.source))}, FORMAT)
        splits = [Split(split, source, parts[split], tones, geometry) for split in SPLITS]
        if extra:
            own = choose_tones([extra[0].splits["train"].looks], str(config.unlabelled), config, False, tones)
            splits.append(Split(UNLABELLED, extra[0], [extra[1]], own, geometry))
        in_place, keeping = _in_place(splits, config)
        roots = {key: how.root for key, how in in_place.items()}
        kept = [split.keep(folder, output, roots.get(setting_of(split.name))) for split in splits]
    mean, std = moments(np.load(levels_path(folder)), geometry.shape[0])
    preprocess = geometry.framing.saved(geometry.depth)
    if source.arrays:
        del preprocess["framing"]
    elif all(kept):
        log.info("The pictures are those that an earlier run read, so none was decoded.")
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
    balance = Balance.of(values["train"], len(classes), config.balance) if source.labelled else Balance()
    reading = [
        *source.reading,
        *(class_lines(classes, values) if source.labelled else ["Labels: none."]),
        *balance.lines(classes),
        split_line(info, source, parts, config.limit),
        value_line(source, tones),
        preprocessing_line(info, source.splits["train"].sizes),
        *keeping,
    ]
    for line in reading:
        log.info("%s", line)
    if task == "classification" and not (source.labelled or labels_optional):
        task = "agreement"
    info = replace(info, reading=reading, in_place=in_place, task=task, balance=balance)
    info.save(folder)
    Data(folder).write_rows(labels_optional, config.store_mb)
    return info


def _divided(
    source: Collection,
    labels: Labels,
    classes: list[str],
    config: DataConfig,
    partition: PartitionConfig | None,
    labels_optional: bool,
) -> Division:
    given = usable(source, labels, classes)
    if labels_optional and not source.labelled:
        parts = given | dict.fromkeys(("val", "test"), Part("train", np.empty(0, np.int64)))
    elif partition:
        return divide(source, given, labels, len(classes), config, partition)
    else:
        parts = make_splits(source, given, labels, config)
    parts["train"] = limited(source, parts["train"], labels, config)
    return Division([], {split: [parts[split]] for split in SPLITS})


def _in_order(
    order: list[int], classes: list[str], labels: Labels, clients: list[Client]
) -> tuple[list[str], Labels, list[Client]]:
    """Classes are numbered anew only once the examples are divided, so that no model changes the splits."""
    if order == sorted(order):
        return classes, labels, clients
    numbers = np.argsort(order)
    return (
        [classes[index] for index in order],
        {split: numbers[own] for split, own in labels.items()},
        [replace(client, labels=[client.labels[index] for index in order]) for client in clients],
    )


def _names(source: Collection, parts: list[Part], given: Path) -> list[str]:
    """Each example's file, from the source's folder, or else its place in its array or data set."""
    folder = f"{given if given.is_dir() else given.parent}{os.sep}"
    names = []
    for origin, rows in parts:
        files, place = source.splits[origin].files, Path(source.splits[origin].place).name
        names += [files[row].removeprefix(folder) if files else f"{place}[{row}]" for row in rows]
    return names


def _in_place(splits: list[Split], config: DataConfig) -> tuple[dict[str, InPlace], list[str]]:
    """The picture files that are too many to copy, by setting, and what the user is told of that."""
    files = [split for split in splits if split.source.has_originals]
    if (size := sum(int(split.lengths.sum()) for split in files)) <= config.store_mb * 2**20:
        return {}, []
    in_place = {}
    for split in files:
        key, (span, alpha, _) = setting_of(split.name), split.tones
        root = root_of(getattr(config, key))
        in_place[key] = InPlace(root, split.geometry.framing.side, list(span) if span else None, alpha)
    return in_place, [
        f"Storage: a copy would take {size / 2**20:,.0f} MB, over data.store_mb, so jobs read the pictures' "
        "own files. Leave those as they are until the run ends."
    ]


def moments(histogram: np.ndarray, channels: int) -> tuple[list[float], list[float]]:
    """Each input channel's mean and deviation. A channel that never varies gets a deviation of 1."""
    shares = np.broadcast_to(histogram / histogram.sum(1, keepdims=True), (channels, 256))
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).round(6)
    return mean.round(6).tolist(), np.where(std > 0, std, 1.0).tolist()
