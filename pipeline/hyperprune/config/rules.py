"""Checks that span several settings, and the typed form of the method and budget lists."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.data import NAMED_SETS
from hyperprune.config.federated import FederatedConfig, require_inside
from hyperprune.config.fields import SettingError
from hyperprune.config.merge import merge
from hyperprune.config.model import BUILT_IN_MODELS, SMALL_IMAGE_MODELS, ModelConfig
from hyperprune.config.paths import file_named, split_function
from hyperprune.config.schema import Config
from hyperprune.config.search import METHODS, BaselineConfig, CotrainConfig
from hyperprune.errors import InputError, suggest


@dataclass(frozen=True)
class MethodEntry:
    name: str
    label: str
    settings: BaselineConfig

    @property
    def slug(self) -> str:
        """The label in a folder's name."""
        return re.sub(r"[^\w+-]+", "_", self.label).strip("-")[:80]


def check_combinations(config: Config) -> None:
    name = config.name
    if name.strip() in ("", ".", "..") or re.search(r"[/\x00-\x1f]", name) or len(name.encode()) > 200:
        raise SettingError("name", f"{name!r} cannot name a folder. Use a short name without slashes.")
    if not config.seeds or len(set(config.seeds)) < len(config.seeds):
        raise SettingError("seeds", f"{config.seeds} is empty or repeats a seed. List each seed once.")
    if (config.data.mean is None) != (config.data.std is None):
        given = "data.std" if config.data.mean is None else "data.mean"
        raise SettingError(given, "needs its partner. Give both data.mean and data.std, or neither.")
    _check_model(config.model)
    _check_files(config)
    _check_batches(config)
    config.slurm.check()
    budgets, methods = budgets_of(config), methods_of(config)
    if methods and not budgets:
        raise SettingError("search.budgets", "is empty. Give a budget, or set search.methods to [].")
    if config.federated is not None:
        _check_federation(config, config.federated, methods)


def _check_model(model: ModelConfig) -> None:
    built_in, library = model.name in BUILT_IN_MODELS, model.name.startswith(("torchvision:", "timm:"))
    if not (built_in or library or split_function(model.name)):
        raise SettingError(
            "model.name",
            f"{model.name!r} is not built in. {suggest(model.name, BUILT_IN_MODELS)} "
            "Other models are written torchvision:NAME, timm:NAME or FILE.py:function.",
        )
    if model.norm != "batch" and not built_in:
        raise SettingError("model.norm", "applies to built-in models only. Remove it.")
    published = library or (built_in and model.name not in SMALL_IMAGE_MODELS and model.norm == "batch")
    if model.weights == "pretrained" and not published:
        raise SettingError("model.weights", f"{model.name} has no pretrained weights. Give a file.")


def _check_files(config: Config) -> None:
    model = config.model
    named = {"data.source": config.data.source, "model.name": model.name, "model.weights": model.weights}
    for key, value in (named | {"latency.table": config.latency.table}).items():
        if (file := file_named(key, value)) and not Path(file).exists():
            bare = key == "data.source" and not Path(file).suffix
            fix = f"Check the path, or name a data set. {suggest(Path(file).name, NAMED_SETS)}"
            raise SettingError(key, f"{file} does not exist. {fix if bare else 'Check the path.'}")
    run = Path(config.output, config.name)
    if (weights := file_named("model.weights", model.weights)) and Path(weights).resolve().is_relative_to(
        run.resolve()
    ):
        raise SettingError(
            "model.weights", f"lie in {run}, whose results this run replaces. Use another `name`."
        )


def batches_of(config: Config) -> list[tuple[str, int, int]]:
    """Each batch size that is set: its section, the size, and the passes that it is split into."""
    searches = [getattr(method.settings, "batch_size", None) for method in methods_of(config)]
    batches = [
        ("pretrain", config.pretrain.batch_size, config.pretrain.accumulate),
        *(("search", size, 1) for size in searches),
        ("retrain", config.retrain.batch_size, config.retrain.accumulate),
    ]
    return [(section, size, passes) for section, size, passes in batches if size is not None]


def _check_batches(config: Config) -> None:
    processes = config.launch.processes * config.launch.nodes
    for key, batch, passes in batches_of(config):
        if batch < processes * passes:
            raise SettingError(
                f"{key}.batch_size",
                f"{batch} examples cannot be shared by {processes} processes in {passes} passes each. "
                f"Use at least {processes * passes}.",
            )


def _check_federation(config: Config, federated: FederatedConfig, methods: list[MethodEntry]) -> None:
    if config.engine.sync_bn:
        raise SettingError(
            "engine.sync_bn", "would pool the clients' batches in a federated run. Turn it off."
        )
    shared = _budget("federated.shared_budget", federated.shared_budget)
    devices, usual = device_budgets_of(config), budgets_of(config)
    for key, budget in devices.items() if methods else ():
        if any(method.settings.per_device for method in methods):
            require_inside(key, budget, shared)
        if key.startswith("federated") and any(other.resource != budget.resource for other in usual):
            raise SettingError(key, f"{budget} limits another resource than search.budgets. Use one kind.")
        if budget.resource == "latency" and federated.retrain == "adaptive":
            raise SettingError(key, "cannot be timed in adaptive retraining. Set federated.retrain=device.")
    for method in methods:
        interval = getattr(method.settings, "hyper_interval", None)
        if interval and interval % federated.local_steps:
            raise SettingError(
                "search.hyper_interval",
                f"is {interval}, but generator steps follow an average. "
                f"Use a multiple of federated.local_steps, {federated.local_steps}.",
            )


def _budget(key: str, text: str) -> Budget:
    try:
        return Budget.parse(text)
    except InputError as error:
        raise SettingError(key, str(error)) from None


def budgets_of(config: Config) -> list[Budget]:
    budgets: list[Budget] = []
    for i, text in enumerate(config.search.budgets):
        budgets.append(_budget(f"search.budgets[{i}]", text))
        if budgets[-1] in budgets[:-1]:
            raise SettingError(f"search.budgets[{i}]", f"{text} is listed twice. Remove one.")
    return budgets


def device_budgets_of(config: Config) -> dict[str, Budget]:
    """Every budget that a deployed network may get, by its key."""
    exceptions = config.federated.device_budgets if config.federated else {}
    texts = {f"search.budgets[{i}]": text for i, text in enumerate(config.search.budgets)}
    texts |= {f"federated.device_budgets.{name}": text for name, text in exceptions.items()}
    return {key: _budget(key, text) for key, text in texts.items()}


def methods_of(config: Config) -> list[MethodEntry]:
    entries: list[MethodEntry] = []
    taken = {"dense", "control", ""}
    for i, item in enumerate(config.search.methods):
        key = f"search.methods[{i}]"
        entries.append(entry := _method(config, item if isinstance(item, dict) else {"name": item}, key))
        if entry.slug.lower() in taken:
            raise SettingError(key, f"the label {entry.label!r} is taken. Give this entry its own `label`.")
        taken.add(entry.slug.lower())
    return entries


def _method(config: Config, item: dict[str, Any], key: str) -> MethodEntry:
    own = dict(item)
    name = str(own.pop("name", ""))
    if name not in METHODS:
        raise SettingError(key, f"{name!r} is not a method's name. {suggest(name, METHODS)}")
    label = str(own.pop("label", None) or name)
    settings = merge(METHODS[name], [config.search.shared_with(name), own], f"{key}.")
    if isinstance(settings, CotrainConfig):
        settings.epochs = settings.epochs or config.pretrain.epochs
        if settings.start_epoch is None:
            settings.start_epoch = settings.epochs // 10
        if settings.start_epoch >= settings.epochs:
            raise SettingError(
                key, f"{name} has no epoch to train in. Set search.epochs above {settings.start_epoch}."
            )
    return MethodEntry(name, label, settings)
