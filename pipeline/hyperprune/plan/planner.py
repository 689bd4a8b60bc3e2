"""Adding jobs to a plan, each with just the settings that it reads."""

from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.entries import MethodEntry, budgets_of, device_budgets_of, methods_of
from hyperprune.config.federated import TABLES, RoundConfig
from hyperprune.config.fields import restore
from hyperprune.config.model import short_name
from hyperprune.config.parts import batchwise_of, parts_of
from hyperprune.config.rules import batches_of, for_pictures
from hyperprune.config.schema import Config
from hyperprune.config.training import RetrainConfig, TrainConfig
from hyperprune.config.video import VideoConfig, ViewsConfig
from hyperprune.files import digest
from hyperprune.plan import settings, watched
from hyperprune.plan.entries import ENTRIES
from hyperprune.plan.fingerprints import fingerprint
from hyperprune.plan.jobs import REPORT, Job, Plan, Variant
from hyperprune.plan.origin import functions_of, holding_of, origin_of, partition_of
from hyperprune.plan.revisions import REVISIONS


def _job(
    parent: str,
    entry: str,
    inputs: dict[str, str],
    own: settings.Settings,
    jobs: dict[str, Job],
    origin: dict[str, Any],
    tokens: dict[str, str],
) -> Job:
    """`tokens` stand for the user's parts, by their names."""
    stage, kind = ENTRIES[entry]
    assert type(own) is kind
    folder, revision = f"{parent}/{stage}".lstrip("/"), REVISIONS[stage].number
    upstream = {role: jobs[source].key for role, source in inputs.items()}
    parts: dict[str, str] = {}
    key = digest([folder, entry, revision, origin, watched.keyed(own.keyed(), tokens, parts), upstream])
    return Job(stage, folder, inputs, asdict(own), key, entry, revision, origin, parts=parts)


def report_job(config: Config, variants: list[Variant], jobs: dict[str, Job], origin: dict[str, Any]) -> Job:
    results = {variant.folder: variant.jobs[-1] for variant in variants}
    rows = [{name: value for name, value in asdict(each).items() if value != {}} for each in variants]
    own = settings.Report(name=config.name, report=config.report, variants=rows)
    return _job("", "report", results, own, jobs, origin, {})


class Planner(ABC):
    def __init__(self, config: Config) -> None:
        self.config, self.origin = config, origin_of(config)
        self.jobs: dict[str, Job] = {}
        self.variants: list[Variant] = []
        self._paths: dict[str, str] = {}  # by fingerprint
        self.teacher = self._known("retrain.distill.teacher", config.retrain.distill.teacher)
        self.timing = replace(config.latency, table=self._known("latency.table", config.latency.table))
        tables = config.federated.device_tables if config.federated else {}
        self.tables = {pattern: str(self._known(TABLES, path)) for pattern, path in tables.items()}
        voters = config.video.ensemble if config.video else []
        self.ensemble = [str(self._known("video.ensemble", entry["folder"])) for entry in voters]
        rounds = config.federated and restore(RoundConfig, asdict(config.federated))
        self.fitting = settings.Fitting(config.engine.precision, config.engine.sync_bn, rounds)
        self.augmented = replace(self.fitting, augment=batchwise_of(config))  # for training weights
        run = Path(config.output, config.name)
        self._tokens = {name: watched.token_of(name, run) for name in parts_of(config).values()}

    @property
    def pretrains(self) -> bool:
        """A network that has only itself to learn from stays as it is given."""
        config = self.config
        learns = config.data.labelled is not False or config.pretrain.task != "supervised"
        return learns and config.pretrain.epochs > 0

    def plan(self) -> Plan:
        config = self.config
        methods = methods_of(config)
        budgets = budgets_of(config) if methods else []
        # No other job has this one's key in its own, so a new budget to check reruns nothing else.
        entry, checks = self._prepare(methods, self._checks(methods))
        self._add("", entry, {}, checks, list(self._paths))
        for seed in config.seeds:
            self._fan_out(seed, methods, budgets)
        if config.video and self.ensemble:
            self._add_ensemble(config.seeds[0], config.video)
        self.jobs[REPORT] = report_job(config, self.variants, self.jobs, self.origin)
        shown = {name: value for name, value in asdict(config).items() if name != "tracking"}
        engine = config.engine
        unkeyed = engine.device, engine.checkpoint_seconds, engine.deterministic
        return Plan(shown, self.jobs, self.variants, functions_of(config), *unkeyed)

    @abstractmethod
    def _prepare(self, methods: list[MethodEntry], common: dict[str, Any]) -> tuple[str, settings.Prepare]:
        """The family's entry for `prepare`, and its settings, of which `common` are those of all families."""

    @abstractmethod
    def _fan_out(self, seed: int, methods: list[MethodEntry], budgets: list[Budget]) -> None:
        """Add one seed's jobs and variants."""

    def _known(self, key: str, path: str | None) -> str | None:
        if (found := fingerprint(key, path)) and path:
            self._paths[found] = path
        return found

    def _add(
        self,
        parent: str,
        entry: str,
        inputs: dict[str, str],
        own: settings.Settings,
        files: list[str | None] | None = None,
    ) -> str:
        """`files` are the fingerprints of those of the user's files that the job reads in place."""
        job = _job(parent, entry, inputs, own, self.jobs, self.origin, self._tokens)
        self.jobs[job.folder] = replace(job, files={each: self._paths[each] for each in files or () if each})
        return job.folder

    def _checks(self, methods: list[MethodEntry]) -> dict[str, Any]:
        config, clients = self.config, None
        ranks = any(method.name != "given" for method in methods)
        budgets = {key: str(budget) for key, budget in device_budgets_of(config).items() if ranks}
        if config.federated and (partition := partition_of(config)):
            if any(getattr(method.settings, "per_device", False) for method in methods):
                budgets["federated.shared_budget"] = config.federated.shared_budget
            exceptions = config.federated.device_budgets if methods else {}
            processes = config.launch.processes * config.launch.nodes
            clients = settings.Clients(partition, exceptions, processes, batches_of(config))
        return {
            **{"data": config.data, "model": config.model, "video": config.video, "clients": clients},
            **{"holding": holding_of(config), "pretrains": self.pretrains, "budgets": budgets},
            **{"latency": self.timing, "teacher": self.teacher, "ensemble": self.ensemble},
            **{"task": config.task, "precision": config.engine.precision},
            "for_pictures": for_pictures(config),
            **{"parts": parts_of(config), "augment": self.augmented.augment},
            "machine": settings.Machine(config.engine.device, config.launch.threads),
        }

    def _training(self, train: TrainConfig) -> dict[str, Any]:
        """The settings of a job that trains weights. With no epochs, it reads none of them."""
        if not train.epochs:
            return {"train": type(train)(epochs=0)}
        recalibrate = self.config.search.recalibrate if self.config.federated else 0
        return {"train": train, "engine": self.augmented, "recalibrate": recalibrate}

    def _retraining(self, seed: int, **changes: Any) -> dict[str, Any]:
        given: RetrainConfig = self.config.retrain
        train = replace(given, distill=replace(given.distill, teacher=self.teacher), control=False, **changes)
        return {"seed": seed, **self._training(train)}

    def _evaluate(
        self, folder: str, method: str, budget: str | None, seed: int, jobs: list[str], dense: str | None
    ) -> None:
        inputs = {"model": jobs[-1]} | ({"dense": dense} if dense else {}) | self._baseline(seed)
        if self.jobs[jobs[-1]].stage == "personalise":
            inputs["unpersonalised"] = jobs[-2]
        if video := self.config.video:
            job = self._add(folder, "video:evaluate", inputs, settings.EvaluateVideo(**self._viewing(video)))
        elif self.config.federated and (self.tables or self.timing.table):
            usual, exclude = self.timing.table, self.config.search.exclude
            own = settings.EvaluateDevices(
                latency=replace(self.timing, table=None), tables=self.tables, usual=usual, exclude=exclude
            )
            job = self._add(folder, "channels:evaluate", inputs, own, [usual, *self.tables.values()])
        else:
            job = self._add(
                folder, "evaluate", inputs, settings.Evaluate(latency=replace(self.timing, table=None))
            )
        network = short_name(self.config.model.name)
        self.variants.append(Variant(network, method, budget, seed, folder, [*jobs, job]))

    def _viewing(self, video: VideoConfig) -> dict[str, Any]:
        return {"latency": replace(self.timing, table=None), "views": restore(ViewsConfig, asdict(video))}

    def _baseline(self, seed: int) -> dict[str, str]:
        """A seed's first evaluation sets the clock for its others. It is of the dense network, if any."""
        first = next((variant for variant in self.variants if variant.seed == seed), None)
        return {"baseline": first.jobs[-1]} if first else {}

    def _add_ensemble(self, seed: int, video: VideoConfig) -> None:
        folder, weights = f"seed{seed}/ensemble", [entry["weight"] for entry in video.ensemble]
        own = settings.Ensemble(
            models=self.ensemble, weights=weights, softmax=video.softmax, **self._viewing(video)
        )
        job = self._add(folder, "video:ensemble", self._baseline(seed), own, [*self.ensemble])
        self.variants.append(Variant("ensemble", "ensemble", None, seed, folder, [job]))
