"""Adding jobs to a plan, each with just the settings that it reads."""

from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.data import NAMED_SETS
from hyperprune.config.dependencies import token_for
from hyperprune.config.entries import MethodEntry, budgets_of, device_budgets_of, methods_of
from hyperprune.config.federated import PartitionConfig, RoundConfig
from hyperprune.config.fields import restore
from hyperprune.config.jobs import PREPARE, REPORT, Job, Plan, Variant
from hyperprune.config.model import short_name
from hyperprune.config.paths import fingerprint, split_function
from hyperprune.config.revisions import REVISIONS
from hyperprune.config.rules import batches_of
from hyperprune.config.schema import Config
from hyperprune.config.training import TrainConfig
from hyperprune.config.video import FilesConfig, NetworkConfig, VideoConfig, ViewsConfig
from hyperprune.files import digest


class Planner(ABC):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.jobs: dict[str, Job] = {}
        self.variants: list[Variant] = []
        # Files count by their contents, so that moving them reruns nothing.
        data, model = asdict(config.data), asdict(config.model)
        # These say where and how the data is held. The batches stay the same.
        self.holding = {name: data.pop(name) for name in ("cache_mb", "workers")}
        own_copy = Path(data.pop("root"), f"{Path(config.data.source).name}.npz")
        source = str(own_copy) if config.data.source in NAMED_SETS and own_copy.is_file() else data["source"]
        federated = asdict(config.federated) if config.federated else {}
        self.partition = restore(PartitionConfig, federated) if federated else None
        data |= asdict(self.partition) if self.partition else {}
        data["unlabelled"] = fingerprint("data.unlabelled", config.data.unlabelled)
        video = asdict(config.video) if config.video else {}
        files = restore(FilesConfig, video) if video else None
        if files:
            self.holding |= {"source": data["source"], "videos": files.root}  # long videos are read in place
            flow = fingerprint("video.flow_weights", video["flow_weights"])
            data["video"] = [asdict(restore(NetworkConfig, video)), files.template, files.recording, flow]
        self.viewing = {"views": asdict(restore(ViewsConfig, video))} if video else {}
        self.ensemble = [
            entry | {"folder": fingerprint("video.ensemble", entry["folder"])}
            for entry in video.get("ensemble", ())
        ]
        data_key = digest(
            data | {"source": fingerprint("data.source", source, self.partition, files, config.data.columns)}
        )
        named = {name: fingerprint(f"model.{name}", model[name]) for name in ("name", "weights")}
        settings = {"data.source": config.data.source, "model.name": config.model.name}
        self.functions = {key: name for key, name in settings.items() if split_function(name)}
        self.origin = {
            "data": data_key,
            "model": digest(model | named),
            "code": token_for(self.functions, Path(config.output, config.name)),
            PREPARE: REVISIONS[PREPARE].number,
        }
        self.teacher = fingerprint("retrain.distill.teacher", config.retrain.distill.teacher)
        self.timing = asdict(config.latency) | {"table": fingerprint("latency.table", config.latency.table)}
        self.numerics = {"precision": config.engine.precision, "sync_bn": config.engine.sync_bn}
        self.fitting: dict[str, Any] = {"engine": self.numerics}  # what every job that trains reads
        if federated:
            self.fitting["rounds"] = asdict(restore(RoundConfig, federated))

    def plan(self) -> Plan:
        config = self.config
        methods = methods_of(config)
        budgets = budgets_of(config) if methods else []
        self._prepare(methods)
        for seed in config.seeds:
            self._fan_out(seed, methods, budgets)
        if config.video and self.ensemble:
            self._add_ensemble(config.seeds[0], config.video)
        results = {variant.folder: variant.jobs[-1] for variant in self.variants}
        rows = [asdict(variant) for variant in self.variants]
        self._add("", REPORT, results, {"name": config.name, **asdict(config.report)}, also=rows)
        shown = {name: value for name, value in asdict(config).items() if name != "tracking"}
        return Plan(shown, self.jobs, self.variants, self.functions)

    @abstractmethod
    def _fan_out(self, seed: int, methods: list[MethodEntry], budgets: list[Budget]) -> None:
        """Add one seed's jobs and variants."""

    @abstractmethod
    def _checks(self, methods: list[MethodEntry]) -> dict[str, Any]:
        """What else `prepare` needs for this kind of structure."""

    def _add(
        self, parent: str, stage: str, inputs: dict[str, str], settings: dict[str, Any], also: Any = None
    ) -> str:
        folder = f"{parent}/{stage}".lstrip("/")
        upstream = {role: self.jobs[source].key for role, source in inputs.items()}
        revision = REVISIONS[stage].number
        key = digest([folder, revision, self.origin, settings, upstream, also])
        self.jobs[folder] = Job(stage, folder, inputs, settings, key, revision, self.origin)
        return folder

    def _prepare(self, methods: list[MethodEntry]) -> None:
        """No other job has this one's key in its own, so a new budget to check reruns nothing else."""
        config = self.config
        checked: dict[str, Any] = {
            "budgets": {key: str(budget) for key, budget in device_budgets_of(config).items() if methods},
            **self._checks(methods),
            "teacher": self.teacher,
            "ensemble": self.ensemble,
            "latency": self.timing,
            "pretrains": config.pretrain.epochs > 0,
            "holding": self.holding,
            "origin": digest(self.origin),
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
        sources: dict[str, Any] = {
            "data": asdict(config.data),
            "model": asdict(config.model),
            "table": config.latency.table,
        }
        sources |= {
            "teacher": config.retrain.distill.teacher,
            "video": asdict(config.video) if config.video else None,
        }
        self.jobs[PREPARE] = replace(job, settings=checked | sources)

    def _training(self, train: TrainConfig) -> dict[str, Any]:
        if not train.epochs:
            return {"train": {"epochs": 0}}
        values = asdict(train)
        settings = {"train": {k: v for k, v in values.items() if k != "control"}, **self.fitting}
        return settings | ({"recalibrate": self.config.search.recalibrate} if self.partition else {})

    def _pretrain(
        self, parent: str, seed: int, train: TrainConfig, stop: int | None = None, **more: Any
    ) -> str:
        settings = {"seed": seed, "stop_epoch": stop, **self._training(train), **more}
        return self._add(parent, "pretrain", {}, settings)

    def _retrain(
        self,
        parent: str,
        seed: int,
        model: str,
        dense: str | None,
        search: str | None = None,
        scratch: bool = False,
        **more: Any,
    ) -> str:
        train = self.config.retrain
        train = replace(train, distill=replace(train.distill, teacher=self.teacher))  # by its contents
        settings = {"seed": seed, **self._training(replace(train, mode="scratch") if scratch else train)}
        inputs = {"model": model} | ({"dense": dense} if dense else {})
        if train.mode == "probe":
            numerics = {"precision": "fp32", "sync_bn": False}
            settings, inputs = (
                settings | {"probe": asdict(self.config.probe), "engine": numerics},
                {"model": model},
            )
        settings |= more
        if self.config.federated and (search or self.config.pretrain.epochs):
            # The devices are made again from the shared network, whether that is trained or not.
            settings["recalibrate"] = self.config.search.recalibrate
        if self.config.federated and search and "shared_budget" in (searched := self.jobs[search].settings):
            settings["devices"] = self.config.federated.retrain
            if settings["devices"] == "adaptive" and "engine" not in searched:
                settings["devices"] = "device"  # a baseline has no generator to adapt
            if settings["devices"] == "adaptive":
                settings["searched"], inputs["search"] = searched, search
        job = self.jobs[self._add(parent, "retrain", inputs, settings)]
        if (path := self.config.retrain.distill.teacher) and self.teacher:
            job.watched[path] = self.teacher
        return job.folder

    def _evaluate(
        self, folder: str, method: str, budget: str | None, seed: int, jobs: list[str], dense: str | None
    ) -> None:
        settings = {"latency": self.timing | {"table": None}, **self.viewing}
        inputs = {"model": jobs[-1]} | ({"dense": dense} if dense else {}) | self._baseline(seed)
        evaluate = self._add(folder, "evaluate", inputs, settings)
        self.variants.append(
            Variant(short_name(self.config.model.name), method, budget, seed, folder, [*jobs, evaluate])
        )

    def _baseline(self, seed: int) -> dict[str, str]:
        """A seed's first evaluation sets the clock for its others. It is of the dense network, if any."""
        first = next((variant for variant in self.variants if variant.seed == seed), None)
        return {"baseline": first.jobs[-1]} if first else {}

    def _add_ensemble(self, seed: int, video: VideoConfig) -> None:
        settings = {
            "latency": self.timing | {"table": None},
            "ensemble": self.ensemble,
            "softmax": video.softmax,
        }
        evaluate = self._add(
            folder := f"seed{seed}/ensemble", "evaluate", self._baseline(seed), settings | self.viewing
        )
        for given, known in zip(video.ensemble, self.ensemble, strict=True):
            self.jobs[evaluate].watched[given["folder"]] = known["folder"]
        self.variants.append(Variant("ensemble", "ensemble", None, seed, folder, [evaluate]))
