"""Fail before the first epoch: read the data, build and trace the model, and check every budget."""

import argparse
import logging
import os
import shutil
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch

from hyperprune.config.budget import Budget, short
from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig, device_budgets, require_inside
from hyperprune.config.fields import SettingError, restore
from hyperprune.config.jobs import FORMAT, PREPARE, RECORD, Job, Plan
from hyperprune.config.model import ModelConfig
from hyperprune.config.paths import split_function
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.spaces import SPACES
from hyperprune.config.video import ClipConfig, FilesConfig, NetworkConfig
from hyperprune.data import DataInfo
from hyperprune.data.prepare import prepare_data
from hyperprune.engine.hardware import tune
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import read_json
from hyperprune.latency.measure import bench_for
from hyperprune.latency.profile import table_for
from hyperprune.latency.table import TABLE, Table
from hyperprune.models.classifier import Card, Classifier
from hyperprune.models.supernets import in_space
from hyperprune.models.weights import Weights
from hyperprune.models.widths import Widths, lacks_head
from hyperprune.search.operations.costs import RESOURCES, Costs
from hyperprune.search.targets import target_for
from hyperprune.stages.job import is_whole, publish, reporting_failure, start_logging
from hyperprune.stages.origin import InputSizeError, Origin
from hyperprune.store.folder import WEIGHTS, read_card, save_card, save_weights
from hyperprune.store.norms import save_norms
from hyperprune.store.onnx_file import to_onnx
from hyperprune.store.teacher import Teacher
from hyperprune.structure import ChannelSpace, trace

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
    for i, entry in enumerate(video["ensemble"] if video else ()):
        card = read_card(Path(entry["folder"]))
        if card.classes != model.card.classes or "video" not in card.options:
            raise SettingError(
                f"video.ensemble[{i}]", "is no video model of this data's classes. Use one that is."
            )
    if "federated" in settings:
        _check_clients(DataInfo.load(job.staged / "data"), settings["federated"])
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
        _check_space(model.card, job)
    elif settings["budgets"]:
        _check_budgets(model, job)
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


def _unchanged(job: Job, *names: str) -> bool:
    """Whether the last run's result is whole, and had the same values for these settings."""
    if not any(is_whole(stamp) for stamp in Path(PREPARE).glob(".done-*")):
        return False
    earlier = read_json(Path(PREPARE, RECORD), FORMAT)["settings"]
    return all(earlier.get(name) == job.settings.get(name) for name in names)


def _earlier_data(job: Job, folder: Path) -> DataInfo | None:
    """Take over the last run's arrays, if only budgets and the like have changed."""
    if not _unchanged(job, "origin", "holding", "backbone"):
        return None
    try:
        shutil.copytree(Path(PREPARE, "data"), folder, copy_function=os.link)
    except OSError:  # a file system without hard links
        shutil.copytree(Path(PREPARE, "data"), folder, dirs_exist_ok=True)
    return DataInfo.load(folder)


def _latency_table(model: Classifier, space: ChannelSpace, job: Job) -> Table:
    if Path(PREPARE, TABLE).exists() and _unchanged(job, "origin", "latency"):
        table = Table.load(Path(PREPARE, TABLE))
    else:
        config = LatencyConfig(**job.settings["latency"] | {"table": job.settings["table"]})
        table = table_for(space, bench_for(model, config))
    table.save(job.staged / TABLE)
    return table


def _check_budgets(model: Classifier, job: Job) -> None:
    settings = job.settings
    space = trace(model.net, model.normalise(model.example()), settings["exclude"])
    dense = space.cost()
    log.info(
        "%s has %s MACs, %s parameters and %d prunable groups",
        *(model.card.name, short(dense.macs), short(dense.params), len(space.groups)),
    )
    budgets = {key: Budget.parse(text) for key, text in settings["budgets"].items()}
    timed = any(budget.resource == "latency" for budget in budgets.values())
    table = _latency_table(model, space, job) if timed else None
    for key, budget in budgets.items():
        try:
            targets = [
                target_for(space, budget, model.card.name, n or None, table) for n in settings["aligns"]
            ]
        except InputError as error:
            raise SettingError(key, str(error)) from None
        if shared := budgets.get("federated.shared_budget"):
            require_inside(key, budget, shared, targets[0].dense)


def _check_space(card: Card, job: Job) -> None:
    settings = job.settings
    if settings["validated"] and DataInfo.load(job.staged / "data").counts["val"] < 2:
        raise SettingError(
            "data.validation", f"leaves {settings['validated'][0]} nothing to score on. Raise it."
        )
    costs = Costs(in_space(card, space=settings["space"]))
    macs, params = ([short(costs.extreme(resource, pick)) for pick in (min, max)] for resource in RESOURCES)
    log.info("networks of %s have %s to %s MACs, and %s to %s parameters", card.name, *macs, *params)
    for key, budget in settings["budgets"].items():
        try:
            costs.limit(Budget.parse(budget), card.name)
        except InputError as error:
            raise SettingError(key, str(error)) from None


def _check_clients(info: DataInfo, settings: dict[str, Any]) -> None:
    count = len(info.clients)
    device_budgets("macs=100%", settings["exceptions"], [client.name for client in info.clients])
    if settings["processes"] > count:
        raise SettingError(
            "launch.processes", f"{settings['processes']} in all are too many for {count} clients. Use fewer."
        )
    for section, batch, passes in settings["batches"]:
        if batch < 2 * passes * count:
            raise SettingError(
                f"{section}.batch_size",
                f"is global, and {batch} leaves each of {count} clients fewer than 2 examples in a pass. "
                f"Use at least {2 * passes * count}.",
            )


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
