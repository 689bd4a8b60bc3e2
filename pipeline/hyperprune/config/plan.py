"""Fanning a config out into jobs: seeds × methods × budgets."""

from dataclasses import asdict, replace
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.entries import MethodEntry
from hyperprune.config.jobs import Plan
from hyperprune.config.operations import GivenConfig, PathsConfig, searches_operations
from hyperprune.config.planner import Planner
from hyperprune.config.schema import Config
from hyperprune.config.search import CotrainConfig, DartsConfig, LearntConfig
from hyperprune.config.slimmable import SlimmableConfig
from hyperprune.config.supernets import final_size, inherits, supernet_of


def make_plan(config: Config) -> Plan:
    return (_Operations if searches_operations(config.model) else _Channels)(config).plan()


class _Channels(Planner):
    def _checks(self, methods: list[MethodEntry]) -> dict[str, Any]:
        aligns = sorted({method.settings.align or 0 for method in methods})
        config = self.config
        checks: dict[str, Any] = {"exclude": config.search.exclude, "aligns": aligns}
        if self._is_backbone:
            checks["backbone"] = {
                "widths": config.slimmable.narrow() if config.slimmable else [],
                "labels_optional": config.pretrain.task != "supervised" and not methods,
                "probes": config.retrain.mode == "probe",
            }
        return checks

    @property
    def _is_backbone(self) -> bool:
        config = self.config
        return (
            bool(config.slimmable) or config.pretrain.task != "supervised" or config.retrain.mode == "probe"
        )

    def _backbone(self, methods: list[MethodEntry]) -> dict[str, Any]:
        """What pretraining reads of a backbone's settings. Plain supervised training reads none."""
        config, trains = self.config, self.config.pretrain.epochs > 0
        contrasts = config.pretrain.task != "supervised"
        if not self._is_backbone or (trains and not contrasts and not config.slimmable):
            return {}
        # A search needs a head before the probe has run. After a long training it is cheap, so always made.
        # None leaves it to whether the given weights have one.
        probes = config.retrain.mode == "probe"
        solves = contrasts if trains else bool(methods) if probes else contrasts or None
        settings = {"slimmable": config.slimmable and asdict(config.slimmable), "solve_head": solves}
        if contrasts and trains:
            numerics = self.numerics | {"sync_bn": config.pretrain.task != "mocov2"}
            settings |= {"contrastive": asdict(config.contrastive), "engine": numerics}
        return settings

    def _widths(self, seed: int, dense: str, config: SlimmableConfig) -> None:
        folder, own = f"seed{seed}/slimmable", {"widths": config.narrow()}
        search = self._add(folder, "search", {"model": dense}, own)
        export = self._add(folder, "export", {"model": dense, "search": search}, own)
        inplace = {"inplace": config.inplace, "inplace_from": config.inplace_from}
        retrain = self._retrain(folder, seed, export, None, inplace=inplace, widths=config.narrow())
        self._evaluate(folder, "slimmable", None, seed, [search, export, retrain], dense)

    def _fan_out(self, seed: int, methods: list[MethodEntry], budgets: list[Budget]) -> None:
        config = self.config
        folder = f"seed{seed}/dense"
        more = self._backbone(methods)
        if config.federated and methods:  # the dense devices get their own statistics, as the pruned ones do
            more["recalibrate"] = config.search.recalibrate
        dense = self._pretrain(folder, seed, config.pretrain, **more)
        probed = [self._retrain(folder, seed, dense, None)] if config.retrain.mode == "probe" else []
        self._evaluate(folder, "dense", None, seed, [dense, *probed], (probed or [dense])[0])
        if config.slimmable:
            self._widths(seed, dense, config.slimmable)
        if config.retrain.control:
            control = self._retrain(f"seed{seed}/control", seed, dense, dense)
            self._evaluate(f"seed{seed}/control", "control", None, seed, [control], dense)
        for method in methods:
            for budget in budgets:
                self._prune(seed, method, budget, dense)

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
        values = asdict(method.settings)
        settings: dict[str, Any] = {
            "method": method.name,
            "budget": str(budget),
            "exclude": self.config.search.exclude,
            "search": {k: v for k, v in values.items() if federated or k != "per_device"},
        }
        if federated:
            settings["exceptions"] = federated.device_budgets
            if method.settings.per_device:
                settings["shared_budget"] = federated.shared_budget
                resources.add(Budget.parse(federated.shared_budget).resource)
        if "latency" in resources:
            settings["latency"] = self.timing
        return settings | (self.fitting if isinstance(method.settings, LearntConfig) else {})


class _Operations(Planner):
    def _checks(self, methods: list[MethodEntry]) -> dict[str, Any]:
        supernets = [supernet for method in methods if (supernet := supernet_of(self.config, method))]
        scored = [
            m.label for m in methods if m.name == "oneshot" or getattr(m.settings, "paths", "") == "guided"
        ]
        return {
            "space": final_size(self.config),
            "supernet": supernets[0] if self.config.model.weights else None,
            "validated": scored,
            **(
                {"budgets": {}} if all(isinstance(method.settings, GivenConfig) for method in methods) else {}
            ),
        }

    def _fan_out(self, seed: int, methods: list[MethodEntry], budgets: list[Budget]) -> None:
        for method in methods:
            for budget in [None] if isinstance(method.settings, GivenConfig) else budgets:
                self._search(seed, method, budget)

    def _search(self, seed: int, method: MethodEntry, budget: Budget | None) -> None:
        config, known = self.config, set(self.jobs)
        folder, limit = (
            f"seed{seed}/{method.slug}" + (f"-{budget.slug}" if budget else ""),
            str(budget) if budget else None,
        )
        common = {"seed": seed, "space": final_size(config)}
        settings = common | {"method": method.name, "budget": limit, "search": asdict(method.settings)}
        start, scoring = {}, {"recalibrate": config.search.recalibrate}
        if supernet := supernet_of(config, method):
            train = replace(config.pretrain, keep="last")
            if isinstance(method.settings, DartsConfig):
                optimizer = train.optimizer or "sgd"
                train = replace(train, epochs=method.settings.epochs or 0, optimizer=optimizer)
                own = f"seed{seed}/{method.slug}"
                start["model"] = self._pretrain(
                    own, seed, train, method.settings.start_epoch, supernet=supernet
                )
                settings |= self._training(train)
            else:
                own, paths = self._shared_supernet(method)
                start["model"] = self._pretrain(
                    f"seed{seed}/{own}", seed, train, supernet=supernet, paths=paths, **scoring
                )
                settings |= self.fitting | scoring
        search = self._add(folder, "search", start, settings)
        if inherited := inherits(config, method):
            export = self._add(folder, "export", start | {"search": search}, common | scoring)
        else:
            export = self._add(folder, "export", {"search": search}, common)
        self._retrain(folder, seed, export, None, scratch=not inherited)
        self._evaluate(
            folder, method.label, limit, seed, [job for job in self.jobs if job not in known], None
        )

    @staticmethod
    def _shared_supernet(method: MethodEntry) -> tuple[str, dict[str, Any]]:
        """Its folder, which methods with the same supernet share, and how its training picks paths."""
        own: PathsConfig = method.settings
        if own.paths == "guided":
            return method.slug, {"paths": own.paths, "guide_every": own.guide_every, "sampler": own.sampler}
        parts = ["supernet", *["fair"] * (own.paths == "fair")]
        parts += [f"{k}{v}" for k, v in (("width", own.supernet_width), ("depth", own.supernet_depth)) if v]
        return "-".join(parts), {"paths": own.paths}
