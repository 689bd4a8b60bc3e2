"""Fanning a config out into jobs, each with just the settings that it reads."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.data import NAMED_SETS
from hyperprune.config.federated import PartitionConfig, RoundConfig
from hyperprune.config.fields import restore
from hyperprune.config.jobs import PREPARE, REPORT, Job, Plan, Variant
from hyperprune.config.model import short_name
from hyperprune.config.paths import fingerprint
from hyperprune.config.rules import MethodEntry, batches_of, budgets_of, device_budgets_of, methods_of
from hyperprune.config.schema import Config
from hyperprune.config.search import CotrainConfig, LearntConfig
from hyperprune.config.training import TrainConfig
from hyperprune.files import digest


def make_plan(config: Config, store: str = "") -> Plan:
    """`store` names the MLflow store, whose run ids the summary holds."""
    return _Planner(config).plan(store)


class _Planner:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.jobs: dict[str, Job] = {}
        self.variants: list[Variant] = []
        # Files count by their contents, so that moving them reruns nothing.
        data, model = asdict(config.data), asdict(config.model)
        # These say where and how the data is held. The batches stay the same.
        self.holding = {name: data.pop(name) for name in ("root", "cache_mb", "workers")}
        own_copy = Path(config.data.root, f"{Path(config.data.source).name}.npz")
        source = str(own_copy) if config.data.source in NAMED_SETS and own_copy.is_file() else data["source"]
        federated = asdict(config.federated) if config.federated else {}
        self.partition = restore(PartitionConfig, federated) if federated else None
        data |= asdict(self.partition) if self.partition else {}
        data_key = digest(data | {"source": fingerprint("data.source", source, self.partition)})
        named = {name: fingerprint(f"model.{name}", model[name]) for name in ("name", "weights")}
        self.origin = digest([data_key, model | named])
        self.timing = asdict(config.latency) | {"table": fingerprint("latency.table", config.latency.table)}
        self.numerics = {"precision": config.engine.precision, "sync_bn": config.engine.sync_bn}
        self.fitting: dict[str, Any] = {"engine": self.numerics}  # what every job that trains reads
        if federated:
            self.fitting["rounds"] = asdict(restore(RoundConfig, federated))

    def plan(self, store: str) -> Plan:
        config = self.config
        methods = methods_of(config)
        budgets = budgets_of(config) if methods else []
        self._prepare(methods)
        for seed in config.seeds:
            dense = self._pretrain(f"seed{seed}/dense", seed, config.pretrain)
            self._evaluate(f"seed{seed}/dense", "dense", None, seed, [dense], dense)
            if config.retrain.control:
                control = self._retrain(f"seed{seed}/control", seed, dense, dense)
                self._evaluate(f"seed{seed}/control", "control", None, seed, [control], dense)
            for method in methods:
                for budget in budgets:
                    self._prune(seed, method, budget, dense)
        results = {variant.folder: variant.jobs[-1] for variant in self.variants}
        rows = [asdict(variant) for variant in self.variants]
        self._add("", REPORT, results, {"name": config.name, **asdict(config.report)}, also=[rows, store])
        shown = {name: value for name, value in asdict(config).items() if name != "tracking"}
        return Plan(shown, self.jobs, self.variants)

    def _add(
        self, parent: str, stage: str, inputs: dict[str, str], settings: dict[str, Any], also: Any = None
    ) -> str:
        folder = f"{parent}/{stage}".lstrip("/")
        upstream = {role: self.jobs[source].key for role, source in inputs.items()}
        key = digest([folder, self.origin, settings, upstream, also])
        self.jobs[folder] = Job(stage, folder, inputs, settings, key)
        return folder

    def _prepare(self, methods: list[MethodEntry]) -> None:
        """No other job has this one's key in its own, so a new budget to check reruns nothing else."""
        config = self.config
        checked: dict[str, Any] = {
            "budgets": {key: str(budget) for key, budget in device_budgets_of(config).items() if methods},
            "exclude": config.search.exclude,
            "aligns": sorted({method.settings.align or 0 for method in methods}),
            "latency": self.timing,
            "pretrains": config.pretrain.epochs > 0,
            "holding": self.holding,
            "origin": self.origin,
        }
        if config.federated is not None and self.partition is not None:
            if any(method.settings.per_device for method in methods):
                checked["budgets"]["federated.shared_budget"] = config.federated.shared_budget
            checked["federated"] = {
                "partition": asdict(self.partition),
                "exceptions": config.federated.device_budgets if methods else {},
                "processes": config.launch.processes * config.launch.nodes,
                "batches": batches_of(config),
            }
        job = self.jobs[self._add("", PREPARE, {}, checked)]
        sources = {"data": asdict(config.data), "model": asdict(config.model), "table": config.latency.table}
        self.jobs[PREPARE] = replace(job, settings=checked | sources)

    def _training(self, train: TrainConfig) -> dict[str, Any]:
        if not train.epochs:
            return {"train": {"epochs": 0}}
        settings = {"train": {k: v for k, v in asdict(train).items() if k != "control"}, **self.fitting}
        return settings | ({"recalibrate": self.config.search.recalibrate} if self.partition else {})

    def _pretrain(self, parent: str, seed: int, train: TrainConfig, stop: int | None = None) -> str:
        return self._add(parent, "pretrain", {}, {"seed": seed, "stop_epoch": stop, **self._training(train)})

    def _retrain(self, parent: str, seed: int, model: str, dense: str, search: str | None = None) -> str:
        settings = {"seed": seed, **self._training(self.config.retrain)}
        inputs = {"model": model, "dense": dense}
        if self.config.federated and (search or self.config.pretrain.epochs):
            # The devices are made again from the shared network, whether that is trained or not.
            settings["recalibrate"] = self.config.search.recalibrate
        if self.config.federated and search and "shared_budget" in (searched := self.jobs[search].settings):
            settings["devices"] = self.config.federated.retrain
            if settings["devices"] == "adaptive" and "engine" not in searched:
                settings["devices"] = "device"  # a baseline has no generator to adapt
            if settings["devices"] == "adaptive":
                settings["searched"], inputs["search"] = searched, search
        return self._add(parent, "retrain", inputs, settings)

    def _prune(self, seed: int, method: MethodEntry, budget: Budget, dense: str) -> None:
        config = self.config
        folder = f"seed{seed}/{method.slug}-{budget.slug}"
        own, start, settings = [], dense, {"seed": seed, **self._searching(method, budget)}
        if isinstance(method.settings, CotrainConfig):
            # One rate schedule spans the method's own short pretraining and its search.
            train = replace(config.pretrain, epochs=method.settings.epochs or 0, keep="last")
            settings |= self._training(train)
            new = f"seed{seed}/{method.slug}/pretrain" not in self.jobs
            start = self._pretrain(f"seed{seed}/{method.slug}", seed, train, method.settings.start_epoch)
            own += [start] if new else []
        search = self._add(folder, "search", {"model": start}, settings)
        cutting = {"seed": seed, "exclude": config.search.exclude, "recalibrate": config.search.recalibrate}
        # Co-trained weights have already made up for the closed channels, and clients share no activations.
        cutting["compensate"] = config.search.compensate and start == dense and not config.federated
        export = self._add(folder, "export", {"model": start, "search": search}, cutting)
        own += [search, export, self._retrain(folder, seed, export, dense, search)]
        self._evaluate(folder, method.label, str(budget), seed, own, dense)

    def _searching(self, method: MethodEntry, budget: Budget) -> dict[str, Any]:
        federated, resources = self.config.federated, {budget.resource}
        settings: dict[str, Any] = {
            "method": method.name,
            "budget": str(budget),
            "exclude": self.config.search.exclude,
            "search": {k: v for k, v in asdict(method.settings).items() if federated or k != "per_device"},
        }
        if federated:
            settings["exceptions"] = federated.device_budgets
            if method.settings.per_device:
                settings["shared_budget"] = federated.shared_budget
                resources.add(Budget.parse(federated.shared_budget).resource)
        if "latency" in resources:
            settings["latency"] = self.timing
        return settings | (self.fitting if isinstance(method.settings, LearntConfig) else {})

    def _evaluate(
        self, folder: str, method: str, budget: str | None, seed: int, jobs: list[str], dense: str
    ) -> None:
        settings = {"latency": self.timing | {"table": None}}
        evaluate = self._add(folder, "evaluate", {"model": jobs[-1], "dense": dense}, settings)
        self.variants.append(
            Variant(short_name(self.config.model.name), method, budget, seed, folder, [*jobs, evaluate])
        )
