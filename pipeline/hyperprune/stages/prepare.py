"""What each family's `prepare` shares. What cannot work fails here, before the first epoch."""

import logging
import shutil
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hyperprune.config.data import DataConfig
from hyperprune.config.fields import SettingError, restore
from hyperprune.config.paths import split_function
from hyperprune.config.video import ClipConfig, FilesConfig
from hyperprune.data import DataInfo
from hyperprune.data.geometry import Intake
from hyperprune.data.info import SURVEY, root_of
from hyperprune.data.prepare import prepare_data
from hyperprune.data.shared import link
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.files import write_json
from hyperprune.given.conventions import check_conventions
from hyperprune.given.label_free import as_teacher
from hyperprune.given.model_source import ModelSource
from hyperprune.given.sizing import fit_at_a_size
from hyperprune.given.sources import source_for
from hyperprune.models.choice import choices_in
from hyperprune.models.feeding import require_pictures, suit_training
from hyperprune.models.heads import new_layers
from hyperprune.models.model import Model
from hyperprune.models.weights import Weights
from hyperprune.objectives.teacher import Teacher
from hyperprune.plan.jobs import FORMAT, Job
from hyperprune.plan.settings import Prepare
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.stages.context import LOADED
from hyperprune.stages.feasibility import check_clients, check_ensemble, prepared_inputs, unchanged
from hyperprune.stages.pace import record_pace
from hyperprune.stages.tryout import try_parts
from hyperprune.store.cards import save_card
from hyperprune.store.folder import WEIGHTS
from hyperprune.store.tensors import extra_state, save_weights

log = logging.getLogger("hyperprune")


class Start(NamedTuple):
    """The network that pretraining starts from."""

    source: ModelSource
    model: Model
    weights: Weights  # those of its own that are given

    def new_layers(self) -> list[str]:
        return (
            new_layers(self.model, self.weights) if self.source.config.weights or self.source.loaded else []
        )


def read(
    job: Job, settings: Prepare, searched: dict[str, Any] | None = None, labels_optional: bool = False
) -> Start:
    """Store the data, and fit the model to it. `searched` is the builder's options, for a space."""
    source = source_for(settings, searched)
    start = Start(source, *_data_and_model(job, settings, source, labels_optional))
    if searched is None and (choices := choices_in(start.model.net)):
        raise InputError(
            f"model.name: {start.model.card.name} has a hyperprune.Choice at {next(iter(choices))!r}, so it "
            "cannot be pruned as it is. Set model.supernet=true to search it."
        )
    check_ensemble(start.model.card, [Path(job.files[each]) for each in settings.ensemble])
    if settings.clients:
        check_clients(DataInfo.load(job.staged / "data"), settings.clients)
    extra_state(start.model.net.state_dict())
    suit_training(start.model, job.staged / "data", source.trained)
    if DataInfo.load(data := job.staged / "data").imitates:
        return start._replace(weights=as_teacher(start.model, start.weights, source.place, data))
    return start


def check_weights(job: Job, settings: Prepare, start: Start, keeps_head: bool) -> None:
    trains = settings.pretrains and not (keeps_head and settings.model.finetune is False)
    check_conventions(start.model, start.source, job.staged / "data", keeps_head, trains)
    check_export(job, settings, start.model)


def check_export(job: Job, settings: Prepare, model: Model) -> None:
    if settings.latency.runtime == "onnxruntime":
        try:
            to_onnx(model, prepared_inputs(job, model))
        except HyperpruneError as error:
            raise InputError(f"latency.runtime: {error}\nSet it to pytorch to go without.") from None


def finish(job: Job, settings: Prepare, start: Start, typical: Model | None = None) -> None:
    """The run's pace is measured on the network that it starts from, unless another is more `typical`."""
    source, model, weights = start
    if settings.teacher:
        try:
            folder, card = Path(job.files[settings.teacher]), model.card
            Teacher(folder, card.classes, torch.device("cpu"), task=card.task).try_on(model)
        except InputError as error:
            raise SettingError("retrain.distill.teacher", str(error)) from None
    try_parts(typical or model, job, settings)
    save_card(model.card, job.staged)
    if weights:
        save_weights(weights, job.staged / WEIGHTS)
    if source.loaded:
        write_json(job.staged / LOADED, {"keys": source.loaded}, FORMAT)
    as_given = settings.model.finetune is False and not start.new_layers()
    record_pace(typical or model, job.staged, settings, as_given)


def _data_and_model(
    job: Job, settings: Prepare, source: ModelSource, optional: bool
) -> tuple[Model, Weights]:
    """Store the data, and fit the model to its own size or, if it does not take that, to a larger one."""
    data, folder, intake = settings.data, job.staged.absolute() / "data", source.intake()
    intake = intake._replace(failure=source.trial(data.labelled is not False, settings.task))
    partition, output = settings.clients.partition if settings.clients else None, Path.cwd().parent

    def stored(intake: Intake) -> DataInfo:
        if video := settings.video and asdict(settings.video):
            from hyperprune.data.video import prepare_videos

            clip, files = restore(ClipConfig, video), restore(FilesConfig, video)
            return prepare_videos(data, clip, files, folder, intake.size[1])
        # A function's datasets open their files only as they are read.
        function = split_function(data.source)
        with chdir(Path(function[0]).parent if function else "."):
            return prepare_data(data, folder, intake, partition, optional, output, settings.task)

    def stored_anew(intake: Intake) -> DataInfo:
        shutil.rmtree(folder)
        return stored(intake)

    info = _earlier_data(job, data, folder) or stored(intake)
    require_pictures(info, settings.for_pictures)
    return fit_at_a_size(source, info, data, intake, stored_anew)


def _earlier_data(job: Job, data: DataConfig, folder: Path) -> DataInfo | None:
    """Take over data that `output` does not share from the last run, if only budgets and the like differ."""
    if Path(job.prepared, "data", SURVEY).exists() or not unchanged(job, "holding", "labels_optional"):
        return None
    info = DataInfo.load(Path(job.prepared, "data"))
    if any(how.root != root_of(getattr(data, key)) for key, how in info.in_place.items()):
        return None  # its pictures have moved
    shutil.copytree(Path(job.prepared, "data"), folder, copy_function=link)
    for line in info.reading:
        log.info("%s", line)
    return info
