"""What a stage is given: its settings, its inputs, an engine, and somewhere to write."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from hyperprune.config.federated import RoundConfig
from hyperprune.config.paths import split_function
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.data import Data, DataInfo
from hyperprune.data.batchwise import augmented, changes_for
from hyperprune.engine.federation import Federation
from hyperprune.engine.hardware import name_of, peak_bytes
from hyperprune.engine.loop import Engine
from hyperprune.engine.replicas import all_gather
from hyperprune.files import read_json, seed_of, write_json
from hyperprune.models.heads import answering
from hyperprune.models.model import Card, Model
from hyperprune.models.trained import redraw
from hyperprune.models.zoo import Build, builder
from hyperprune.objectives.tasks import TASKS, TaskKind
from hyperprune.objectives.user_loss import with_own_loss
from hyperprune.plan.jobs import FORMAT, TRAFFIC, Job, Plan
from hyperprune.plan.settings import Fitting
from hyperprune.protocols import Batch, Clients, Objective, Replica
from hyperprune.stages.usage import Usage
from hyperprune.store.folder import WEIGHTS, fresh_network, load_model, read_card
from hyperprune.tracking.events import EventLog
from hyperprune.tracking.sharing import without_paths

if TYPE_CHECKING:
    from hyperprune.data.video import VideoData

log = logging.getLogger("hyperprune")
LOADED = "loaded.json"  # in prepare's result: the keys that the user's function fills with trained weights
_TELLING = 3  # seconds between words of progress
T = TypeVar("T", bound=TrainConfig)


def data_in(folder: Path, replica: Replica, settings: dict[str, Any]) -> "Data | VideoData":
    folder = folder.absolute()  # threads read on while the user's code runs in its own folder
    if "video" not in DataInfo.load(folder).preprocess:
        return Data(folder, replica, settings)
    from hyperprune.data.video import VideoData

    return VideoData(folder, replica)


class Context:
    def __init__(self, plan: Plan, job: Job, replica: Replica, events: EventLog | None) -> None:
        self.plan, self.job, self.replica, self._events = plan, job, replica, events
        self.settings = job.settings
        self.prepared, self.output = Path(job.prepared), job.staged
        self.leads = replica.rank == 0  # only one process writes
        self.seed = seed_of(job.settings.seed, job.stage)
        self._told_at = time.time()
        self._precision = "fp32"  # until it trains in another

    def input(self, role: str) -> Path:
        return Path(self.job.inputs[role])

    def file(self, fingerprint: str) -> Path:
        """One of the user's, which settings know by its contents."""
        return Path(self.job.files[fingerprint])

    @property
    def weights_given(self) -> bool:
        """Whether the run starts from trained weights: `model.weights`, or those that its function loads."""
        return (self.prepared / WEIGHTS).exists() or bool(self._loaded)

    @cached_property
    def _loaded(self) -> list[str]:
        return read_json(file, FORMAT)["keys"] if (file := self.prepared / LOADED).exists() else []

    @property
    def pooled(self) -> bool:
        return not self.data.info.clients

    @property
    def inference_batch(self) -> int:
        return self.data.info.inference_batch

    @cached_property
    def data(self) -> "Data | VideoData":
        return data_in(self.prepared / "data", self.replica, self.plan.config["data"])

    @property
    def images(self) -> Data:
        """`data`, for what the config refuses with video."""
        assert isinstance(self.data, Data)
        return self.data

    @cached_property
    def alone(self) -> Data:
        """Gives every process the same whole batches."""
        one = Replica(device=self.replica.device)
        return (
            self.images if self.replica.count == 1 else Data(self.data.folder, one, self.plan.config["data"])
        )

    @cached_property
    def engine(self) -> Engine:
        fitting, federation = self.settings.engine or Fitting("auto", sync_bn=False), None
        config = EngineConfig(
            self.plan.device,
            self.data.info.precision(fitting.precision),
            fitting.sync_bn,
            checkpoint_seconds=self.plan.checkpoint_seconds,
        )
        changes = changes_for(fitting.augment, len(self.data.info.classes), task=self.data.info.task)
        if clients := self.data.info.clients:
            sizes = [client.counts["train"] for client in clients]
            federation = Federation(
                fitting.rounds or RoundConfig(),
                Clients(sizes, lambda i: augmented(changes, i, self.images.client(i))),
            )
        engine = Engine(
            self.seed, self.job.folder, self.replica, config, self.job.work, self.record, federation
        )
        return replace(
            engine,
            note=self._resolved,
            progress=self._progress,
            augmented=partial(augmented, changes, self.replica.rank),
        )

    def _resolved(self, values: dict[str, Any]) -> None:
        self._precision = values.get("engine", {}).get("precision", self._precision)
        self.note({"resolved": values})

    def usage(self) -> Usage:
        device = self.replica.device
        return Usage.now(name_of(device), self._precision, peak_bytes(device))

    def _progress(self, share: float, seconds: float) -> None:
        if self.leads and time.time() > self._told_at + _TELLING:
            self._told_at = time.time()
            with suppress(OSError):  # on a full disk, the next save says so
                write_json(
                    self.job.progress, {"share": share, "seconds": seconds, "time": self._told_at}, FORMAT
                )

    @property
    def hosted(self) -> range:
        """This process's clients."""
        return self.replica.hosted(len(self.data.info.clients))

    def batches(self, split: str) -> Iterator[Batch]:
        """This process's part of a split."""
        sources = map(self.images.client, self.hosted) if self.data.info.clients else [self.data]
        return (batch for source in sources for batch in source.batches(split, self.inference_batch))

    def close(self) -> None:
        """Every process calls it. The memory that is recorded is the most that any one took."""
        every = all_gather(self.usage(), self.replica)
        self.note({"device": every[0].device, "precision": every[0].precision})
        self.record({name: max(each.figures()[name] for each in every) for name in every[0].figures()})
        if self.leads and self.settings.engine and self.engine.federation:
            write_json(self.output / TRAFFIC, asdict(self.engine.federation.traffic), FORMAT)

    def record(self, values: dict[str, float], step: int = 0) -> None:
        if self._events is not None:
            self._events.metrics(values, step)

    def note(self, params: dict[str, Any]) -> None:
        if self._events is not None:
            self._events.params(_flatten(without_paths(params)))

    @property
    def defaults(self) -> dict[str, Any]:
        """Of the training settings: the data's, and the task's."""
        return {**self.data.info.defaults, **self.task.defaults}

    def training(self, given: T, trained: nn.Module | None, examples: int = 0, **defaults: Any) -> T:
        """The training settings, with their defaults worked out for the data and any `trained` model.

        A task that draws from more `examples` than the training split, or has `defaults` of its own, says so.
        """
        info, defaults = self.data.info, {**self.defaults, **defaults}
        size = None if trained is None else self.task.size_of(trained)
        config = replace(
            given, **{name: value for name, value in defaults.items() if getattr(given, name) is None}
        )
        config = config.resolved(examples or info.counts["train"], size, len(info.clients), info.task)
        if config.epochs:
            self.note({"resolved": {k: v for k, v in asdict(config).items() if getattr(given, k) is None}})
        return config

    @cached_property
    def task(self) -> TaskKind:
        given = cache(lambda: self._open(self.prepared))
        return TASKS[self.data.info.task](self.data.info, lambda inputs: given()(inputs))

    def objective(self, train: TrainConfig | None = None) -> Objective:
        """What the job learns with the settings `train`, and what it scores by."""
        train = train or TrainConfig()
        return with_own_loss(self.task.objective(train), train, self.task.with_targets)

    def fresh_network(self, card: Card, but: Collection[str] = ()) -> nn.Module:
        """The dense network, with the new weights that this job's seed gives.

        Those that the user's function loads are drawn anew too, `but` for these keys.
        """
        torch.manual_seed(self.seed)
        net = fresh_network(card, self.build)
        if keys := set(self._loaded) - set(but):
            torch.manual_seed(self.seed)  # the function may have set a seed of its own
            redraw(net, keys)
        return net

    def model(self, role: str, member: str | None = None) -> Model:
        return self._open(self.input(role) / (member or ""))

    def load(self, folder: Path) -> Model:
        """Any run's model, with its logits in the order of this data's classes."""
        return answering(self._open(folder), self.data.info.classes)

    def _open(self, folder: Path) -> Model:
        build = self.build if split_function(read_card(folder).name) else None
        return load_model(folder, build).place(self.replica.device)

    @property
    def build(self) -> Build | None:
        """The user's own function, which is run because the config names it."""
        return builder(name) if (name := self.plan.functions.get("model.name")) else None


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
