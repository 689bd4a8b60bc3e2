"""The jobs of an architecture search."""

from dataclasses import asdict, replace
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.entries import MethodEntry
from hyperprune.config.fields import restore
from hyperprune.config.nas import GivenConfig, PathsConfig
from hyperprune.config.search import DartsConfig
from hyperprune.config.supernets import final_size, inherits, supernet_of
from hyperprune.config.training import TrainConfig
from hyperprune.plan import settings
from hyperprune.plan.planner import Planner


class Nas(Planner):
    def _prepare(self, methods: list[MethodEntry], common: dict[str, Any]) -> tuple[str, settings.Prepare]:
        supernets = [supernet for method in methods if (supernet := supernet_of(self.config, method))]
        scored = [
            m.label for m in methods if m.name == "oneshot" or getattr(m.settings, "paths", "") == "guided"
        ]
        supernet = supernets[0] if self.config.model.weights else None
        unread = [m for m in methods if isinstance(m.settings, GivenConfig) and self.config.model.supernet]
        genotypes = {method.label: method.settings.genotype for method in unread}
        own = settings.PrepareNas(
            **common, space=final_size(self.config), supernet=supernet, validated=scored, genotypes=genotypes
        )
        return "nas:prepare", own

    def _fan_out(self, seed: int, methods: list[MethodEntry], budgets: list[Budget]) -> None:
        for method in methods:
            for budget in [None] if isinstance(method.settings, GivenConfig) else method.among(budgets):
                self._search(seed, method, budget)

    def _search(self, seed: int, method: MethodEntry, budget: Budget | None) -> None:
        config, known, space = self.config, set(self.jobs), final_size(self.config)
        folder = f"seed{seed}/{method.slug}" + (f"-{budget.slug}" if budget else "")
        limit = str(budget) if budget else None
        start, reads = self._supernet(seed, method)
        reads |= {"latency": self.timing} if budget and budget.timed else {}
        if epochs := getattr(method.settings, "ranking_epochs", 0):
            unrecorded = {"log_every": None, "save_every": 0}
            reads |= {"alone": restore(TrainConfig, asdict(config.retrain) | unrecorded | {"epochs": epochs})}
            reads |= {"engine": self.augmented}
        searching = settings.SearchNas(
            seed=seed, space=space, method=method.name, budget=limit, search=asdict(method.settings), **reads
        )
        search, inherited = self._add(folder, "nas:search", start, searching), inherits(config, method)
        building = settings.Space(seed=seed, space=space, recalibrate=config.search.recalibrate * inherited)
        export = self._add(folder, "nas:export", (start if inherited else {}) | {"search": search}, building)
        training = self._retraining(seed) if inherited else self._retraining(seed, mode="scratch")
        self._add(folder, "channels:retrain", {"model": export}, settings.Retrain(**training), [self.teacher])
        self._evaluate(
            folder, method.label, limit, seed, [job for job in self.jobs if job not in known], None
        )

    def _supernet(self, seed: int, method: MethodEntry) -> tuple[dict[str, str], dict[str, Any]]:
        """Add the method's supernet, if it has one. Returns the search's inputs, and its further settings."""
        if not (supernet := supernet_of(self.config, method)):
            return {}, {}
        train, given = replace(self.config.pretrain, keep="last"), method.settings
        if isinstance(given, DartsConfig):
            train = replace(train, epochs=given.epochs or 0, optimizer=train.optimizer or "sgd")
            reads = self._training(replace(train, keep=self.config.pretrain.keep))
            folder = method.slug
            own = settings.PretrainSupernet(
                seed=seed, stop_epoch=given.start_epoch, supernet=supernet, **self._training(train)
            )
        else:
            folder, paths = _shared_supernet(method)
            reads = {"engine": self.fitting, "recalibrate": self.config.search.recalibrate}
            own = settings.PretrainSupernet(
                seed=seed, supernet=supernet, paths=paths, **self._training(train)
            )
            own = replace(own, recalibrate=self.config.search.recalibrate)
        return {"model": self._add(f"seed{seed}/{folder}", "nas:pretrain", {}, own)}, reads


def _shared_supernet(method: MethodEntry) -> tuple[str, PathsConfig]:
    """Its folder, which methods with the same supernet share, and how its training picks paths."""
    own: PathsConfig = method.settings
    if own.paths == "guided":
        return method.slug, PathsConfig(paths=own.paths, guide_every=own.guide_every, sampler=own.sampler)
    parts = ["supernet", *["fair"] * (own.paths == "fair")]
    parts += [f"{k}{v}" for k, v in (("width", own.supernet_width), ("depth", own.supernet_depth)) if v]
    return "-".join(parts), PathsConfig(paths=own.paths)
