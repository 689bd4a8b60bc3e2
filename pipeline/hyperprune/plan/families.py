"""Fanning a config out into jobs: seeds × methods × budgets."""

from dataclasses import asdict, replace
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.entries import MethodEntry
from hyperprune.config.federated import PersonalConfig
from hyperprune.config.fields import restore
from hyperprune.config.levers import INT8, given_levers, levers_of
from hyperprune.config.nas import searches_operations
from hyperprune.config.schema import Config
from hyperprune.config.search import CotrainConfig, LearntConfig, StructureConfig
from hyperprune.config.slimmable import InPlaceConfig, SlimmableConfig
from hyperprune.plan import settings
from hyperprune.plan.jobs import Plan
from hyperprune.plan.labels import with_labels_settled
from hyperprune.plan.nas import Nas
from hyperprune.plan.planner import Planner
from hyperprune.plan.sweep import Sweep


def make_plan(config: Config) -> Plan:
    return Sweep(config, plan_one).plan() if config.sweep else plan_one(config)


def plan_one(config: Config) -> Plan:
    """Of a run without a sweep, or of one combination."""
    config = with_labels_settled(config)
    if config.retrain.mode == "probe" and config.probe.solver == "descent" and not config.retrain.epochs:
        config = replace(
            config, retrain=replace(config.retrain, mode="finetune")
        )  # the given heads are scored
    if searches_operations(config.model):
        return Nas(config).plan()
    backbone = config.slimmable or config.pretrain.task != "supervised" or config.retrain.mode == "probe"
    return (_Backbones if backbone else _Channels)(config).plan()


class _Channels(Planner):
    def _prepare(self, methods: list[MethodEntry], common: dict[str, Any]) -> tuple[str, settings.Prepare]:
        return "channels:prepare", settings.PrepareChannels(**common, **self._tracing(methods, common))

    def _tracing(self, methods: list[MethodEntry], common: dict[str, Any]) -> dict[str, Any]:
        aligns = sorted({method.settings.align or 0 for method in methods if method.name != "given"})
        levers = {key: levers_of(self.config, Budget.parse(text)) for key, text in common["budgets"].items()}
        return {
            "exclude": self.config.search.exclude,
            "aligns": aligns,
            "levers": levers,
            "fit_config": self.config.search.fit_config,
            "tables": self.tables,
            "structures": {own.structure: own.levers for own in self._given(0, methods).values()},
        }

    def _given(self, seed: int, methods: list[MethodEntry]) -> dict[str, settings.Given]:
        """By the label of each method that has a structure file."""
        files = {
            m.label: str(m.settings.structure) for m in methods if isinstance(m.settings, StructureConfig)
        }
        return {
            label: settings.Given(
                seed=seed,
                structure=str(self._known("search.structure", file)),
                exclude=self.config.search.exclude,
                levers=given_levers(self.config, file),
            )
            for label, file in files.items()
        }

    def _fan_out(self, seed: int, methods: list[MethodEntry], budgets: list[Budget]) -> None:
        dense = self._dense(seed, methods)
        if self.config.retrain.control:
            control = self._retrain(f"seed{seed}/control", seed, dense, dense, inherited=True)
            jobs = self._personalised(f"seed{seed}/control", seed, [control])
            self._evaluate(f"seed{seed}/control", "control", None, seed, jobs, dense)
        given = self._given(seed, methods)
        levers = [levers_of(self.config, budget) for budget in budgets if len(given) < len(methods)]
        if any(INT8 in each for each in (*levers, *(own.levers for own in given.values()))):
            folder, own = f"seed{seed}/{INT8}", self._quantising(seed, None)
            quantised = self._add(folder, "quantise", {"model": dense}, own)
            self._evaluate(folder, INT8, None, seed, [quantised], dense)
        for method in methods:
            if method.label in given:  # its file says what it costs, so no budget applies
                folder, structure = f"seed{seed}/{method.slug}", given[method.label]
                search = self._add(
                    folder, "channels:given", {"model": dense}, structure, [structure.structure]
                )
                self._cut(folder, seed, method, None, [search], dense, dense, structure.levers)
                continue
            for budget in method.among(budgets):
                self._prune(seed, method, budget, dense)

    def _quantising(self, seed: int, budget: Budget | None) -> settings.Quantise:
        limit = str(budget) if budget and not (budget.timed and self.timing.table) else None
        return settings.Quantise(seed=seed, latency=replace(self.timing, table=None), budget=limit)

    def _dense(self, seed: int, methods: list[MethodEntry]) -> str:
        """Add the variants that no search makes. Returns the folder of the pretrained network."""
        folder = f"seed{seed}/dense"
        dense = self._pretrain(folder, seed, methods)
        jobs = self._personalised(folder, seed, [dense])
        self._evaluate(folder, "dense", None, seed, jobs, jobs[-1])
        return dense

    def _personalised(self, folder: str, seed: int, jobs: list[str]) -> list[str]:
        """`jobs`, and after them the one that every variant of a federated run ends with."""
        personal = self.config.federated.personalise if self.config.federated else None
        if personal is None or (not personal.prior and personal.epochs == 0):
            return jobs
        read = PersonalConfig(epochs=0) if personal.epochs == 0 else personal
        own = settings.Personalise(seed=seed, engine=self.fitting, personal=read)
        return [*jobs, self._add(folder, "channels:personalise", {"model": jobs[-1]}, own)]

    def _pretrain(self, folder: str, seed: int, methods: list[MethodEntry]) -> str:
        train = self.config.pretrain if self.pretrains else replace(self.config.pretrain, epochs=0)
        if_new = self.config.model.finetune is False and self.pretrains
        own = settings.Pretrain(seed=seed, if_new=if_new, **self._training(train))
        if (
            self.config.federated and methods
        ):  # the dense devices get their own statistics, as the pruned ones do
            own = replace(own, recalibrate=self.config.search.recalibrate)
        return self._add(folder, "channels:pretrain", {}, own)

    def _prune(self, seed: int, method: MethodEntry, budget: Budget, dense: str) -> None:
        config = self.config
        folder = f"seed{seed}/{method.slug}-{budget.slug}"
        own, start, searching = [], dense, self._searching(seed, method, budget)
        if isinstance(method.settings, CotrainConfig):
            # One rate schedule spans the method's own short pretraining and its search.
            schedule = replace(config.pretrain, epochs=method.settings.epochs or 0)
            searching = replace(searching, **self._training(schedule))
            new = f"seed{seed}/{method.slug}/pretrain" not in self.jobs
            training = self._training(replace(schedule, keep="last"))
            first = settings.Pretrain(seed=seed, stop_epoch=method.settings.start_epoch, **training)
            start = self._add(f"seed{seed}/{method.slug}", "channels:pretrain", {}, first)
            own += [start] if new else []
        quantised = {"quantised": f"seed{seed}/{INT8}/quantise"} if INT8 in searching.levers else {}
        search = self._add(
            folder, "channels:search", {"model": start} | quantised, searching, [*searching.tables.values()]
        )
        self._cut(folder, seed, method, budget, [*own, search], start, dense, searching.levers)

    def _cut(
        self,
        folder: str,
        seed: int,
        method: MethodEntry,
        budget: Budget | None,
        jobs: list[str],
        start: str,
        dense: str,
        levers: list[str],
    ) -> None:
        """What follows the search, which is the last of `jobs`, and was of the network `start`."""
        config, search = self.config, jobs[-1]
        cutting = settings.Export(
            seed=seed,
            exclude=config.search.exclude,
            recalibrate=config.search.recalibrate,
            # Co-trained weights have made up for the closed channels, and clients share no activations.
            compensate=config.search.compensate and start == dense and not config.federated,
            levers=levers,
        )
        export = self._add(folder, "channels:export", {"model": start, "search": search}, cutting)
        own = [*jobs, export, self._retrain(folder, seed, export, dense, start == dense, search)]
        if INT8 in levers:
            quantised = f"seed{seed}/{INT8}/quantise"
            inputs = {"model": own[-1], "search": search, "dense": dense, "quantised": quantised}
            own.append(self._add(folder, "quantise", inputs, self._quantising(seed, budget)))
        limit = str(budget) if budget else None
        self._evaluate(folder, method.label, limit, seed, self._personalised(folder, seed, own), dense)

    def _searching(self, seed: int, method: MethodEntry, budget: Budget) -> settings.Search:
        federated = self.config.federated
        shared = federated.shared_budget if federated and method.settings.per_device else None
        levers = levers_of(self.config, budget)
        exceptions = federated.device_budgets if federated else {}
        on_devices = budget.timed or any(Budget.parse(each).timed for each in exceptions.values())
        timed = on_devices or settings.needs_bench(budget, levers) or (shared and Budget.parse(shared).timed)
        return settings.Search(
            seed=seed,
            engine=self.fitting if isinstance(method.settings, LearntConfig) else None,
            method=method.name,
            search={k: v for k, v in asdict(method.settings).items() if federated or k != "per_device"},
            budget=str(budget),
            exclude=self.config.search.exclude,
            latency=self.timing if timed else None,
            exceptions=exceptions,
            tables=self.tables if on_devices else {},
            shared_budget=shared,
            levers=levers,
            retrained=levers != settings.WIDTH and self.config.retrain.epochs > 0,
            fit_config=self.config.search.fit_config,
        )

    def _retrain(
        self, folder: str, seed: int, model: str, dense: str, inherited: bool, search: str | None = None
    ) -> str:
        federated, inputs = self.config.federated, {"model": model, "dense": dense}
        values = self._retraining(seed)
        values["inherited"] = inherited
        if federated and (search or self.config.pretrain.epochs):
            # The devices are made again from the shared network, whether that is trained or not.
            values["recalibrate"] = self.config.search.recalibrate
        searched = self.jobs[search].settings if search else None
        if federated and search and isinstance(searched, settings.Search) and searched.shared_budget:
            values["devices"] = federated.retrain != "shared"
            if federated.retrain == "adaptive" and searched.engine:  # a baseline has no generator to adapt
                own = settings.Adapt(searched=searched, **values)
                return self._add(folder, "channels:adapt", inputs | {"search": search}, own, [self.teacher])
        if search and isinstance(searched, settings.Search) and searched.chooses and not federated:
            chosen, inputs = (
                settings.RetrainChosen(budget=searched.budget, **values),
                inputs | {"search": search},
            )
            return self._add(folder, "channels:retrain_chosen", inputs, chosen, [self.teacher])
        return self._add(folder, "channels:retrain", inputs, settings.Retrain(**values), [self.teacher])


class _Backbones(_Channels):
    """Slimmable widths, pretraining without labels, and probes. Their networks can be pruned too."""

    def _prepare(self, methods: list[MethodEntry], common: dict[str, Any]) -> tuple[str, settings.Prepare]:
        config = self.config
        return "slimmable:prepare", settings.PrepareBackbone(
            **common,
            **self._tracing(methods, common),
            widths=config.slimmable.narrow() if config.slimmable else [],
            labels_optional=config.pretrain.task != "supervised" and not methods,
            probes=config.retrain.mode == "probe",
        )

    def _dense(self, seed: int, methods: list[MethodEntry]) -> str:
        folder = f"seed{seed}/dense"
        dense = self._pretrain(folder, seed, methods)
        jobs = [dense, self._probe(folder, seed, dense)] if self.config.retrain.mode == "probe" else [dense]
        self._evaluate(folder, "dense", None, seed, jobs, jobs[-1])
        if self.config.slimmable:
            self._widths(seed, dense, self.config.slimmable)
        return dense

    def _pretrain(self, folder: str, seed: int, methods: list[MethodEntry]) -> str:
        config, trains = self.config, self.config.pretrain.epochs > 0
        contrasts = config.pretrain.task != "supervised"
        if trains and not contrasts and not config.slimmable:
            return super()._pretrain(folder, seed, methods)
        # A search needs a head before the probe has run. After a long training it is cheap, so always made.
        unheaded = contrasts and not config.model.weights
        solves = (
            contrasts if trains else bool(methods) if config.retrain.mode == "probe" else unheaded or None
        )
        own = settings.PretrainBackbone(
            seed=seed,
            slimmable=config.slimmable,
            contrastive=None,
            solve_head=solves,
            **self._training(config.pretrain),
        )
        if contrasts and trains:
            engine = replace(self.fitting, sync_bn=config.pretrain.task != "mocov2")
            own = replace(own, contrastive=config.contrastive, engine=engine)
        return self._add(folder, "slimmable:pretrain", {}, own)

    def _widths(self, seed: int, dense: str, config: SlimmableConfig) -> None:
        folder, own = f"seed{seed}/slimmable", settings.Narrow(widths=config.narrow())
        search = self._add(
            folder, "slimmable:search", {"model": dense}, settings.ListWidths(widths=own.widths)
        )
        export = self._add(folder, "slimmable:export", {"model": dense, "search": search}, own)
        if self.config.retrain.mode == "probe":
            retrain = self._probe(folder, seed, export, own.widths)
        else:
            inplace = restore(InPlaceConfig, asdict(config))
            training = settings.RetrainWidths(widths=own.widths, inplace=inplace, **self._retraining(seed))
            retrain = self._add(folder, "slimmable:retrain", {"model": export}, training)
        self._evaluate(folder, "slimmable", None, seed, [search, export, retrain], dense)

    def _retrain(
        self, folder: str, seed: int, model: str, dense: str, inherited: bool, search: str | None = None
    ) -> str:
        if self.config.retrain.mode == "probe":
            return self._probe(folder, seed, model)
        return super()._retrain(folder, seed, model, dense, inherited, search)

    def _probe(self, folder: str, seed: int, model: str, widths: list[float] | None = None) -> str:
        values = self._retraining(seed)
        values["engine"] = settings.Fitting("fp32", sync_bn=False)
        own = settings.ProbeWidths(widths=widths, probe=self.config.probe, **values)
        return self._add(folder, "slimmable:probe", {"model": model}, own)
