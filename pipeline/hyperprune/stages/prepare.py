"""Fail before the first epoch: read the data, build and trace the model, and check every budget."""

import logging
import os
import shutil
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch

from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.config.fields import SettingError, restore
from hyperprune.config.jobs import FORMAT, PREPARE, Job
from hyperprune.config.model import ModelConfig
from hyperprune.config.paths import split_function
from hyperprune.config.spaces import SPACES
from hyperprune.config.video import ClipConfig, FilesConfig, NetworkConfig
from hyperprune.data import DataInfo
from hyperprune.data.prepare import prepare_data
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import write_json
from hyperprune.models.classifier import Classifier
from hyperprune.models.heads import new_layers
from hyperprune.models.weights import Weights
from hyperprune.models.widths import Widths, lacks_head
from hyperprune.stages.context import LOADED
from hyperprune.stages.conventions import check_conventions
from hyperprune.stages.feasibility import check_budgets, check_clients, check_ensemble, check_space, unchanged
from hyperprune.stages.origin import InputSizeError, Origin
from hyperprune.store.cards import save_card
from hyperprune.store.folder import WEIGHTS
from hyperprune.store.norms import save_norms
from hyperprune.store.onnx_file import to_onnx
from hyperprune.store.teacher import Teacher
from hyperprune.store.tensors import extra_state, save_weights

log = logging.getLogger("hyperprune")


def prepare(job: Job) -> None:
    settings = job.settings
    config, backbone = restore(ModelConfig, settings["model"]), settings.get("backbone")
    if video := settings["video"]:
        from hyperprune.stages.video_origin import VideoOrigin

        origin: Origin = VideoOrigin(config, restore(NetworkConfig, video), video["flow_weights"])
    else:
        origin = Origin(config, _searched(config, settings))
    model, weights = _data_and_model(job, origin)
    if backbone:
        widths = Widths(model, backbone["widths"])
        if backbone["probes"] and getattr(model.net.get_submodule(widths.head), "bias", None) is None:
            raise InputError(f"model.name: {widths.head} has no bias, which a probe needs. Give it one.")
        if weights and not settings["pretrains"]:
            widths.load_norms(origin.narrow)
        save_norms(origin.narrow, job.staged)
    check_ensemble(model.card, video["ensemble"] if video else [])
    if "federated" in settings:
        check_clients(DataInfo.load(job.staged / "data"), settings["federated"])
    _check_weights(job, origin, model, weights)
    if settings["latency"]["runtime"] == "onnxruntime":
        try:
            to_onnx(model, model.example())
        except HyperpruneError as error:
            raise InputError(f"latency.runtime: {error}\nSet it to pytorch to go without.") from None
    if "space" in settings:
        check_space(model.card, job)
    elif settings["budgets"]:
        check_budgets(model, job)
    if settings["teacher"]:
        try:
            Teacher(Path(settings["teacher"]), model.card.classes, torch.device("cpu"))(model.example())
        except InputError as error:
            raise SettingError("retrain.distill.teacher", str(error)) from None
    save_card(model.card, job.staged)
    if weights:
        save_weights(weights, job.staged / WEIGHTS)
    if origin.loaded:
        write_json(job.staged / LOADED, {"keys": origin.loaded}, FORMAT)


def _check_weights(job: Job, origin: Origin, model: Classifier, weights: Weights) -> None:
    """The network that pretraining starts from must be one that can be stored, and worth handing on."""
    settings, backbone = job.settings, job.settings.get("backbone")
    extra_state(model.net.state_dict())
    given = bool(origin.config.weights or origin.loaded) and "space" not in settings
    new = new_layers(model, weights) if given else []
    replaced = backbone and (backbone["probes"] or backbone["labels_optional"])
    check_conventions(model, origin, job.staged / "data", not (new or replaced), settings["pretrains"])
    solved = backbone or ("federated" not in settings and lacks_head(model, weights))
    if new and not (settings["pretrains"] or solved):
        raise SettingError(
            "pretrain.epochs",
            f"is 0, but the weights give no {', '.join(new[:3])} for these classes, so the network would "
            "only guess. Set it above 0.",
        )


def _data_and_model(job: Job, origin: Origin) -> tuple[Classifier, Weights]:
    """Store the data at its own size or, if the model does not take that, at the model's."""
    data, folder = restore(DataConfig, job.settings["data"]), job.staged.absolute() / "data"
    optional = job.settings.get("backbone", {}).get("labels_optional", False)
    size, fixed = origin.input_size()
    federated = job.settings.get("federated")
    partition = PartitionConfig(**federated["partition"]) if federated else None

    def read(fixed_size: bool) -> DataInfo:
        if video := job.settings["video"]:
            from hyperprune.data.video import prepare_videos

            return prepare_videos(data, restore(ClipConfig, video), restore(FilesConfig, video), folder, size)
        # A function's datasets open their files only as they are read.
        function = split_function(data.source)
        with chdir(Path(function[0]).parent if function else "."):
            trained_with = origin.earlier.preprocess if origin.earlier else None
            return prepare_data(data, folder, size, fixed_size, partition, optional, trained_with)

    info = _earlier_data(job, folder) or read(fixed)
    try:
        return origin.fit(info, data)
    except InputSizeError:
        if data.image_size is not None or info.shape[1:] == (size, size):
            raise
    shutil.rmtree(folder)
    return origin.fit(read(fixed_size=True), data)


def _searched(config: ModelConfig, settings: dict[str, Any]) -> dict[str, Any] | None:
    """A space is tried as the supernet that the weights are for, or else as a small network of it."""
    if "space" not in settings:
        return None
    space = SPACES[config.name](config.space)
    return settings["supernet"] or {"space": settings["space"], "genotype": space.genotype(space.plainest())}


def _earlier_data(job: Job, folder: Path) -> DataInfo | None:
    """Take over the last run's arrays, if only budgets and the like have changed."""
    if not unchanged(job, "origin", "holding", "backbone"):
        return None
    try:
        shutil.copytree(Path(PREPARE, "data"), folder, copy_function=os.link)
    except OSError:  # a file system without hard links
        shutil.copytree(Path(PREPARE, "data"), folder, dirs_exist_ok=True)
    info = DataInfo.load(folder)
    for line in info.reading:
        log.info("%s", line)
    return info
