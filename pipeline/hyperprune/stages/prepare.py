"""Fail before the first epoch: read the data, build and trace the model, and check every budget."""

import argparse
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
from hyperprune.config.jobs import PREPARE, Job, Plan
from hyperprune.config.model import ModelConfig
from hyperprune.config.paths import split_function
from hyperprune.config.spaces import SPACES
from hyperprune.config.video import ClipConfig, FilesConfig, NetworkConfig
from hyperprune.data import DataInfo
from hyperprune.data.prepare import prepare_data
from hyperprune.engine.hardware import tune
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.models.classifier import Classifier
from hyperprune.models.weights import Weights
from hyperprune.models.widths import Widths, lacks_head
from hyperprune.stages.feasibility import check_budgets, check_clients, check_ensemble, check_space, unchanged
from hyperprune.stages.job import publish, reporting_failure, start_logging
from hyperprune.stages.origin import InputSizeError, Origin
from hyperprune.store.folder import WEIGHTS, save_card, save_weights
from hyperprune.store.norms import save_norms
from hyperprune.store.onnx_file import to_onnx
from hyperprune.store.teacher import Teacher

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
    untrained = [name for name, _ in model.net.named_parameters() if name not in weights]
    solved = backbone or ("federated" not in settings and lacks_head(model, weights))
    if weights and untrained and not settings["pretrains"] and not solved:
        log.warning("the new head stays untrained, so the network only guesses; set pretrain.epochs above 0")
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
            return prepare_data(data, folder, size, fixed_size, partition, optional)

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
    return DataInfo.load(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threads", type=int)
    parser.add_argument("log", type=Path)
    args = parser.parse_args()
    job = Plan.load(Path()).jobs[PREPARE]
    start_logging(job, args.log)
    tune(args.threads)
    torch.manual_seed(0)
    with reporting_failure(job, args.log):
        shutil.rmtree(job.work.parent, ignore_errors=True)
        job.staged.mkdir(parents=True)
        try:
            prepare(job)
            publish(job)
        finally:
            shutil.rmtree(job.work.parent, ignore_errors=True)


if __name__ == "__main__":
    main()
