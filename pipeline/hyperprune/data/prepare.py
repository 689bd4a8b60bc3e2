"""Reading a source once, and writing the folder that every later stage reads."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.as_is import expecting, settled
from hyperprune.data.balance import Balance
from hyperprune.data.clients import Division, divide
from hyperprune.data.copies import usable
from hyperprune.data.examples import Collection
from hyperprune.data.geometry import Intake
from hyperprune.data.info import (
    FORMAT,
    NAMES,
    SPLITS,
    Client,
    DataInfo,
    labels_path,
)
from hyperprune.data.labels import number_classes
from hyperprune.data.layers import LAYERS
from hyperprune.data.loading import Data
from hyperprune.data.naming import head_order
from hyperprune.data.reading import class_lines, split_line
from hyperprune.data.sources import read_source
from hyperprune.data.spatial import Spatial
from hyperprune.data.splits import Labels, Part, limited, make_splits
from hyperprune.data.storing import store_pictures
from hyperprune.data.targets import TARGETS
from hyperprune.data.values import store_values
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
        config = expecting(config, intake)
        source = read_source(config, Path(scratch), partition, labels_optional, output, task)
        targets = TARGETS[task](config) if task in TARGETS else None
        spatial = Spatial(LAYERS[task], source, config) if task in LAYERS else None
        if spatial:
            source = settled(source, len(spatial.classes), config, intake)
            clients, parts = spatial.divided(partition)
            order, amounts = head_order(intake.labels, spatial.classes), spatial.amounts
            classes, labels = [spatial.classes[k] for k in order], {s: amounts[s][:, order] for s in amounts}
            clients = [replace(each, labels=[each.labels[k] for k in order]) for each in clients]
        elif targets:
            source = settled(source, source.splits["train"].labels.shape[1], config, intake)
            classes, labels, whole = targets.divided(source, intake.labels)
            clients, parts = Division([], {split: [whole[split]] for split in SPLITS})
            config, intake = targets.augmenting(), targets.seen_whole(intake)
        else:
            classes, labels = number_classes(source)
            source = settled(source, len(classes), config, intake)
            clients, parts = _divided(source, labels, classes, config, partition, labels_optional)
            classes, labels, clients = _in_order(head_order(intake.labels, classes), classes, labels, clients)
        counts = {split: sum(len(part.indices) for part in parts[split]) for split in SPLITS}
        values = {}
        for split in SPLITS:
            values[split] = np.concatenate([labels[origin][indices] for origin, indices in parts[split]])
            np.save(labels_path(folder, split), values[split].astype(targets.dtype if targets else np.int64))
        if targets:
            units, balance = targets.units(classes, values["train"]), Balance()
            said = targets.lines(classes, values)
        elif spatial:
            units, balance, said = None, Balance(), spatial.lines(classes, values)
        elif source.labelled:
            units, balance = None, Balance.of(values["train"], len(classes), config.balance)
            said = class_lines(classes, values) + balance.lines(classes)
        else:
            units, balance, said = None, Balance(), ["Labels: none."]
        names = _names(source, parts["test"], Path(config.source))
        write_json(folder / NAMES, {"names": names, **_ids(source, parts["test"], classes)}, FORMAT)
        if source.as_is:
            stored = store_values(source, parts, config, folder)
        else:
            stored = store_pictures(source, parts, config, folder, intake, output)
        laid = spatial.store(parts, order, stored.shape[1:], folder) if spatial else {}
    info = DataInfo(
        classes,
        stored.shape,
        stored.mean,
        stored.std,
        counts,
        stored.preprocess,
        stored.augmentation,
        config.cache_mb,
        config.workers,
        clients,
        stored.unlabelled,
        source.labelled,
        [name for name in SPLITS[1:] if any(origin == "train" and len(rows) for origin, rows in parts[name])],
        **laid,
    )
    reading = [
        *source.reading,
        *said,
        split_line(info, source, parts, config.limit),
        *stored.reading,
    ]
    for line in reading:
        log.info("%s", line)
    if task == "classification" and not (source.labelled or labels_optional):
        task = "agreement"
    info = replace(info, reading=reading, in_place=stored.in_place, task=task, balance=balance, units=units)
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


def _ids(source: Collection, parts: list[Part], classes: list[str]) -> dict[str, list[int | str]]:
    """Those of a COCO file, against which its owner will score the detections."""
    images = [ids[row] for origin, rows in parts if (ids := source.splits[origin].ids) for row in rows]
    return (
        {"image_ids": images, "category_ids": [source.class_ids[name] for name in classes]} if images else {}
    )
