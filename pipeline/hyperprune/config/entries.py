"""The typed form of the lists of methods and budgets."""

import re
from dataclasses import dataclass
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.fields import FUNCTION, SettingError
from hyperprune.config.given import KEY, structure_file
from hyperprune.config.merge import merge
from hyperprune.config.model import SPACE_NAMES
from hyperprune.config.nas import GivenConfig, read_genotype, searches_operations
from hyperprune.config.paths import label_of, split_function
from hyperprune.config.schema import Config
from hyperprune.config.search import (
    CHANNEL_METHODS,
    OPERATION_METHODS,
    CotrainConfig,
    EpochsConfig,
    ScoredConfig,
    StructureConfig,
)
from hyperprune.errors import InputError, suggest


@dataclass(frozen=True)
class MethodEntry:
    name: str
    label: str
    settings: Any  # of the dataclass that the method names
    skip: tuple[Budget, ...] = ()

    def among(self, budgets: list[Budget]) -> list[Budget]:
        """Those that it is run with."""
        return [budget for budget in budgets if budget not in self.skip]

    @property
    def slug(self) -> str:
        """The label in a folder's name."""
        return re.sub(r"[^\w+-]+", "_", self.label).strip("-")[:80]


def parse_budget(key: str, text: str) -> Budget:
    try:
        return Budget.parse(text)
    except InputError as error:
        raise SettingError(key, str(error)) from None


def budgets_of(config: Config) -> list[Budget]:
    budgets: list[Budget] = []
    for i, text in enumerate(config.search.budgets):
        budgets.append(parse_budget(f"search.budgets[{i}]", text))
        if budgets[-1] in budgets[:-1]:
            raise SettingError(f"search.budgets[{i}]", f"{text} is listed twice. Remove one.")
    return budgets


def device_budgets_of(config: Config) -> dict[str, Budget]:
    """Every budget that a deployed network may get, by its key."""
    exceptions = config.federated.device_budgets if config.federated else {}
    texts = {f"search.budgets[{i}]": text for i, text in enumerate(config.search.budgets)}
    texts |= {f"federated.device_budgets.{name}": text for name, text in exceptions.items()}
    return {key: parse_budget(key, text) for key, text in texts.items()}


def methods_of(config: Config) -> list[MethodEntry]:
    entries: list[MethodEntry] = []
    taken = {"dense", "control", "slimmable", "ensemble", ""}
    for i, item in enumerate(config.search.methods):
        key = f"search.methods[{i}]"
        entries.append(entry := _method(config, item if isinstance(item, dict) else {"name": item}, key))
        if entry.slug.lower() in taken or entry.slug.lower().split("-")[0] == "supernet":
            raise SettingError(key, f"the label {entry.label!r} is taken. Give this entry its own `label`.")
        taken.add(entry.slug.lower())
    return entries


def _method(config: Config, item: dict[str, Any], key: str) -> MethodEntry:
    own = dict(item)
    name = str(own.pop("name", ""))
    pruning = CHANNEL_METHODS | {name if split_function(name) else FUNCTION: ScoredConfig}
    methods = OPERATION_METHODS if searches_operations(config.model) else pruning
    if name not in methods:
        if name in pruning:
            plain = " If it has no hyperprune.Choice, set model.supernet=false." * bool(config.model.supernet)
            raise SettingError(
                key,
                f"{label_of(name)} prunes channels, and {config.model.name} is a space. "
                f"{suggest('', methods)}{plain}",
            )
        if name in OPERATION_METHODS:
            spaces = ", ".join(SPACE_NAMES)
            raise SettingError(
                key,
                f"{name} needs a space. Set model.name to one of {spaces}, or to a supernet of your own with "
                "model.supernet=true, and give no found network as weights.",
            )
        raise SettingError(key, f"{name!r} is not a method's name. {suggest(name, methods)}")
    label = str(own.pop("label", None) or label_of(name))
    skipped = own.pop("skip", None) or []
    skip = tuple(
        parse_budget(f"{key}.skip", text) for text in (skipped if isinstance(skipped, list) else [skipped])
    )
    settings = merge(methods[name], [config.search.shared_with(methods[name]) | own], f"{key}.")
    if isinstance(settings, GivenConfig):
        place = f"{key}.genotype" if "genotype" in own else "search.genotype"
        settings.genotype = read_genotype(place, settings.genotype, config.model)
    if isinstance(settings, StructureConfig):
        place = f"{key}.structure" if "structure" in own else KEY
        settings.structure = structure_file(place, settings.structure)
    if isinstance(settings, EpochsConfig):
        settings.epochs = settings.epochs or config.pretrain.epochs
        if settings.start_epoch is None:
            settings.start_epoch = settings.epochs // 10 if isinstance(settings, CotrainConfig) else 0
        if settings.start_epoch >= settings.epochs:
            raise SettingError(
                key, f"{name} has no epoch to train in. Set search.epochs above {settings.start_epoch}."
            )
    return MethodEntry(name, label, settings, skip)
