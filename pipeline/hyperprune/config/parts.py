"""The user's own parts in a config, and the runs that can take them, mixed batches and averaged weights."""

from collections.abc import Mapping
from pathlib import Path

from hyperprune.config.data import BATCHWISE
from hyperprune.config.entries import MethodEntry, methods_of
from hyperprune.config.fields import SettingError
from hyperprune.config.levers import given_levers
from hyperprune.config.nas import searches_operations
from hyperprune.config.paths import label_of, split_function
from hyperprune.config.schema import Config
from hyperprune.config.search import StructureConfig

AUGMENT = "data.augment"


def parts_of(config: Config) -> dict[str, str]:
    """By the key of its setting, each `FILE.py:function` but the model's and the data's."""
    named = {
        f"{train.section}.{name}": getattr(train, name)
        for train in (config.pretrain, config.retrain)
        for name in ("optimizer", "loss")
    }
    named |= {f"{AUGMENT}[{i}]": name for i, name in enumerate(config.data.augment or ())}
    named |= {f"search.methods[{i}]": method.name for i, method in enumerate(methods_of(config))}
    return {key: name for key, name in named.items() if name and split_function(name)}


def batchwise_of(config: Config) -> list[str]:
    """The entries of `data.augment` that act on the batches that train weights, after crops and flips."""
    return [name for name in config.data.augment or () if name in BATCHWISE or split_function(name)]


def check_parts(config: Config, methods: list[MethodEntry]) -> None:
    parts, by_label = parts_of(config), dict[str, str]()
    for key, name in parts.items():
        if not Path(file := name.rpartition(":")[0]).is_file():
            raise SettingError(key, f"{file} does not exist. Check the path.")
        if by_label.setdefault(label_of(name), name) != name:
            raise SettingError(key, f"another file gives a {label_of(name)} too. Rename one of them.")

    federated: dict[str, object] = {"a federated run": config.federated}
    video = config.video
    contrastive = {"contrastive pretraining": config.pretrain.task != "supervised"}
    probe = {"retrain.mode=probe": config.retrain.mode == "probe"}
    pretrain, retrain, batchwise = config.pretrain, config.retrain, batchwise_of(config)
    supernet = searches_operations(config.model) and any(method.name != "given" for method in methods)
    gated = {
        "the training of a supernet": supernet,
        "the method cotrain": any(method.name == "cotrain" for method in methods),
    }
    refused: list[tuple[str, object, Mapping[str, object]]] = [  # a key, any value, and the runs without it
        ("pretrain.optimizer", parts.get("pretrain.optimizer"), federated | contrastive),
        ("retrain.optimizer", parts.get("retrain.optimizer"), federated | probe),
        ("pretrain.loss", pretrain.loss, contrastive),
        ("retrain.loss", retrain.loss, probe | {"retrain.distill.alpha=1": retrain.distill.alpha == 1}),
        ("pretrain.ema", pretrain.ema, federated | contrastive | gated),
        ("retrain.ema", retrain.ema, federated | probe),
        *((AUGMENT, name, contrastive | probe) for name in batchwise),
        (AUGMENT, "vflip" in batchwise and "vflip", {"video.input=flow": video and video.input == "flow"}),
    ]
    for i, method in enumerate(methods):
        key = f"search.methods[{i}]"
        if isinstance(method.settings, StructureConfig):
            beyond_width = {"resolution", "int8"} & {*given_levers(config, str(method.settings.structure))}
            refused.append((key, method.name, federated | (probe if beyond_width else {})))
        refused.append((key, parts.get(key), federated))
    for key, value, runs in refused:
        for run in filter(runs.get, runs) if value else ():
            raise SettingError(key, f"{label_of(str(value))} is not offered with {run}. Remove one of them.")
