"""The time and the disk that a plan's jobs will take, from the pace that `prepare` measured.

The factors here were fitted to runs of convolutional networks and a ViT on a CPU.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hyperprune.config.budget import Budget
from hyperprune.config.data import SPATIAL
from hyperprune.config.levers import INT8
from hyperprune.config.search import CotrainConfig, GeneratorConfig, ScoredConfig
from hyperprune.config.training import TrainConfig, batch_sizes
from hyperprune.plan import settings
from hyperprune.plan.jobs import PREPARE, REPORT, Job, Plan
from hyperprune.plan.pace import Pace

_AROUND = 1.12  # a step also draws its batch and updates the weights
_THINNER = 0.8  # a network with a share s of the cost trains in s to this power of the time
_TRIALS, _MEASUREMENTS = 4, 12  # in a typical search for a goal
_MIXED = 8  # a supernet that mixes its operations, over one of its networks
_PLOTS = 10**6  # bytes, for each variant


class Work(NamedTuple):
    """A job's seconds before its training loop, in it and after it, and the bytes that it leaves."""

    before: float
    loop: float = 0.0
    after: float = 0.0
    disk: float = 0.0

    @property
    def seconds(self) -> float:
        return self.before + self.loop + self.after


class Estimate:
    def __init__(self, plan: Plan, pace: Pace, threads: int) -> None:
        """`threads` are those of a training job."""
        self._plan, self._pace, self._counts = plan, pace, pace.counts
        self._task = plan.config.get("task", "classification")  # earlier releases' plans name none
        launch = plan.config["launch"]
        more = launch["nodes"] * (launch["processes"] if pace.device == "cuda" else threads / pace.threads)
        self._quicker = more**0.7
        workers = plan.config["data"]["workers"] if pace.device == "cuda" else None
        each_node = threads if workers is None else min(threads, max(workers, 1) * launch["processes"])
        self._readers = launch["nodes"] * each_node
        self._budgets = {folder: each.budget for each in plan.variants for folder in each.jobs}
        self._start = 2.6 * pace.start  # torchrun and its worker both import torch
        self._networks = 1 + pace.clients + len((plan.config["slimmable"] or {}).get("widths", [1])[1:])

    def of(self, job: Job) -> Work:
        if job.stage == PREPARE:
            return Work(0)
        if job.stage == REPORT:  # MLflow and best/ hold copies of the files to ship
            variants = len(self._plan.variants)
            return Work(self._start + variants, disk=variants * _PLOTS + (variants + 1) * self._size(1))
        share, train = self._share(job), job.settings.train
        work: Work = getattr(self, f"_{job.stage}")(job.settings, share)
        saved = train.epochs // train.save_every if train and train.save_every else 0
        disk = work.disk + saved * self._networks * self._size(share)
        return work._replace(before=work.before + self._start, disk=disk)

    def _share(self, job: Job) -> float:
        """Of the dense network's cost, that which the job's network is expected to have."""
        if not (text := self._budgets.get(job.folder)) or job.stage == "pretrain":
            return 1.0
        budget, pace = Budget.parse(text), self._pace
        if budget.timed and budget.unit not in ("x", "%"):
            return 0.5
        if pace.clients and budget.is_goal:  # by width alone
            return budget.ceiling(1)
        share = budget.ceiling(dense := pace.dense.get(budget.resource, 1.0)) / dense
        return min(1.0, share * {"speedup": pace.int8_gain, "size": 4}.get(budget.resource, 1))

    def _size(self, share: float) -> float:
        return share * self._pace.dense["size"]

    def _trained(self, examples: float, batch: float, share: float = 1.0) -> float:
        pace, steps = self._pace, examples / batch * max(1, self._pace.clients)
        return _AROUND * (steps * pace.step + examples * pace.trained * share**_THINNER / self._quicker)

    def _scored(self, examples: float, share: float = 1.0, batch: float = 0) -> float:
        pace, calls = self._pace, examples / (batch or self._counts["inference"])
        return calls * pace.call + examples * pace.scored * share**_THINNER / self._quicker

    def _fed(self, seconds: float, examples: float) -> float:
        """With the decoding of so many pictures, which a GPU waits for, and which takes a CPU's own cores."""
        decoding = examples * self._pace.decoded / self._readers
        return max(seconds, decoding) if self._pace.device == "cuda" else seconds + decoding

    def _read(self, train: TrainConfig, epochs: float) -> float:
        """The pictures of so many epochs."""
        return epochs * (self._counts["train"] + self._counts["val"] / train.validate_every)

    def _epochs(self, train: TrainConfig, epochs: float, share: float = 1.0, taught: bool = False) -> float:
        examples = self._counts["train"]
        batch = train.resolved(examples, clients=self._pace.clients, task=self._task).batch_size or 1
        teaching = self._scored(examples, batch=batch) if taught else 0
        validating = self._scored(self._counts["val"], share) / train.validate_every
        return epochs * (self._trained(examples, batch, share) + teaching + validating)

    def _delivered(self, loop: float, share: float) -> Work:
        """Of a job that ends with a model folder, which has the weights twice."""
        exports = self._networks * (2 * self._pace.export + self._scored(self._counts["val"], share))
        return Work(0, loop, exports, self._networks * 2 * self._size(share))

    def _pretrain(self, own: Any, share: float) -> Work:
        passes = _MIXED if getattr(own, "supernet", {}).get("mixed") else 1.0
        if isinstance(own, settings.PretrainBackbone):
            passes += sum(width**_THINNER for width in own.slimmable.narrow()) if own.slimmable else 0
            passes *= 2 * (1 + self._counts["unlabelled"] / self._counts["train"]) if own.contrastive else 1
        epochs = own.train.epochs if own.stop_epoch is None else own.stop_epoch
        epochs = 0 if own.if_new and self._pace.as_given else epochs
        read = self._read(own.train, epochs) + epochs * self._counts["unlabelled"]
        return self._delivered(self._fed(passes * self._epochs(own.train, epochs), read), share)

    def _retrain(self, own: Any, share: float) -> Work:
        widths = 1 + sum(width**_THINNER for width in getattr(own, "widths", None) or ())
        if isinstance(own, settings.ProbeWidths):
            examples = self._counts["train"]
            return self._delivered(self._fed(widths * self._scored(examples), examples), share)
        taught = own.train.distill.alpha > 0 and own.train.mode != "scratch"
        loop = widths * self._epochs(own.train, own.train.epochs, share, taught)
        return self._delivered(self._fed(loop, self._read(own.train, own.train.epochs)), share)

    def _search(self, own: Any, share: float) -> Work:
        if isinstance(own, settings.Narrow | settings.Given):
            return Work(self._pace.export)
        config, loop, usual = own.config, 0.0, batch_sizes(self._task)
        if isinstance(config, GeneratorConfig):
            batch = config.batch_for(self._counts["train"], usual.client * self._pace.clients, usual)
            examples = config.steps * batch
            loop = self._trained(examples, batch) + 2 * config.steps * self._pace.step * max(
                1, self._pace.clients
            )
        if isinstance(config, ScoredConfig):
            loop = self._trained(usual.small * config.score_batches, usual.small)
        if own.train:  # co-training, or DARTS
            passes = 1.3 if isinstance(config, CotrainConfig) else _MIXED
            epochs = config.epochs - config.start_epoch
            loop += self._fed(passes * self._epochs(own.train, epochs), self._read(own.train, epochs))
        scored = self._counts["val"] + own.recalibrate * self._counts["inference"]
        ranked = getattr(config, "ranked_paths", 0)
        loop += (ranked + getattr(config, "queries", 0)) * self._fed(
            self._scored(scored, share), self._counts["val"]
        )
        if alone := getattr(own, "alone", None):
            loop += ranked * self._fed(
                self._epochs(alone, alone.epochs, share), self._read(alone, alone.epochs)
            )
        return Work(
            2 * self._pace.export, loop, self._choosing(own, share) if isinstance(own, settings.Search) else 0
        )

    def _choosing(self, own: settings.Search, share: float) -> float:
        """Measuring candidates, and the trials that compare them."""
        if self._pace.clients:  # each device that is timed here has its own network
            networks = self._networks if own.shared_budget else 1
            return 4 * networks * self._measurement(own) if own.timed and not own.tables else 0.0
        if not own.chooses:
            return 4 * self._measurement(own) if own.timed else 0.0
        batch = min(32, self._counts["inference"] // 2)
        examples = self._counts["trial"] * own.retrained
        trial = self._trained(examples, batch, share) + self._scored(examples + 24 * batch + 256, batch=batch)
        return _TRIALS * trial + _MEASUREMENTS * self._measurement(own)

    def _measurement(self, own: settings.Search) -> float:
        return min(2, max(0.5, 1000 * self._pace.scored)) + self._pace.export * (
            3 if INT8 in own.levers else 1
        )

    def _export(self, own: Any, share: float) -> Work:
        batches = 3 * own.recalibrate + 40 * getattr(own, "compensate", False)
        examples = batches * min(self._counts["inference"], self._counts["train"]) + 3 * self._counts["val"]
        return Work(
            2 * self._pace.export + self._fed(self._scored(examples, share), examples),
            disk=self._networks * self._size(share),
        )

    def _personalise(self, own: Any, share: float) -> Work:
        pace, personal = self._pace, own.personal
        examples = personal.epochs_for(self._counts) * self._counts["train"]
        loop = self._trained(examples, personal.batch_size * pace.clients, share)
        passes = 1 + 2 * personal.prior + bool(examples)
        scoring = self._scored(passes * self._counts["val"], share)
        return Work(scoring, loop, 2 * pace.clients * pace.export, self._networks * 2 * self._size(share))

    def _quantise(self, own: Any, share: float) -> Work:
        examples = 96 if self._task in SPATIAL else 512
        return Work(1 + 6 * self._pace.export + self._scored(examples, share), disk=2.25 * self._size(share))

    def _evaluate(self, own: Any, share: float) -> Work:
        examples = (self._counts["val"] + self._counts["test"]) * self._networks
        return Work(1 + 2 * self._pace.export + self._fed(self._scored(examples, share) / 2, examples))


def duration(
    jobs: Sequence[Job], seconds: Mapping[str, float], slots: Mapping[str, int], cores: int
) -> float:
    """How long the jobs take together, if each holds its `slots` of the `cores` once its inputs are made."""
    depths: dict[str, int] = {}
    for job in jobs:
        depths[job.folder] = 1 + max((depths.get(each, 0) for each in job.inputs.values()), default=0)
    free, ends = [0.0] * cores, {PREPARE: 0.0}
    for job in sorted(jobs, key=lambda job: depths[job.folder]):
        count = min(slots[job.folder], cores)
        start = max([free[count - 1], *(ends.get(each, 0) for each in job.inputs.values())])
        ends[job.folder] = start + seconds[job.folder]
        free = sorted([ends[job.folder]] * count + free[count:])
    return max(ends.values())


def spoken(seconds: float) -> str:
    if seconds < 55:
        return f"{5 * math.ceil(seconds / 5) or 5} s"
    if seconds < 570:
        return f"{round(seconds / 30) / 2:g} min"
    hours = seconds / 3600
    return f"{seconds / 60:.0f} min" if hours < 1.5 else f"{hours:.{int(hours < 10)}f} h"
