"""Which supernet each method needs, and what cannot be combined with a search for operations."""

import ast
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hyperprune.config.entries import MethodEntry
from hyperprune.config.fields import SettingError
from hyperprune.config.model import SpaceConfig
from hyperprune.config.nas import PathsConfig, SupernetConfig
from hyperprune.config.paths import split_function
from hyperprune.config.schema import Config
from hyperprune.config.search import DartsConfig
from hyperprune.config.spaces import BLOCK

_WHOLE = ("hyperprune", "hyperprune.*")  # imports that bring `Choice` along


def resolve_supernet(config: Config) -> None:
    """Say whether `model.name` is a supernet of the user's own. `prepare` checks that on the network."""
    model = config.model
    if function := split_function(model.name):
        if model.supernet is None:
            model.supernet = _uses_choice(file := Path(function[0]), file.parent, set())
    elif model.supernet is not None:
        raise SettingError("model.supernet", "is for FILE.py:function only. Remove it.")


def _uses_choice(file: Path, root: Path, seen: set[Path]) -> bool:
    """The plan is made without running the user's code, which is slow to import."""
    seen.add(file)
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # prepare says what is wrong with it
        return False
    imported = []  # each module's or attribute's folder, and its dotted name
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [(root, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = file.parent.joinpath(*[".."] * (node.level - 1)) if node.level else root
            imported += [(folder, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
    named = any(getattr(node, "attr", getattr(node, "id", None)) == "Choice" for node in nodes)
    if any(name == "hyperprune.Choice" or (named and name in _WHOLE) for _, name in imported):
        return True
    parts = ((folder, name.split(".")) for folder, name in imported)
    modules = (folder.joinpath(*each[:end]) for folder, each in parts for end in range(1, len(each) + 1))
    files = (each.resolve() for module in modules for each in (Path(f"{module}.py"), module / "__init__.py"))
    return any(each not in seen and _uses_choice(each, root, seen) for each in files)


def final_size(config: Config) -> dict[str, Any]:
    if config.model.supernet:
        return {}
    width, depth = config.model.space.size(config.model.name)
    return asdict(replace(config.model.space, width=width, depth=depth or None))


def supernet_of(config: Config, method: MethodEntry) -> dict[str, Any] | None:
    """The builder's options, if the method has a supernet."""
    if not isinstance(settings := method.settings, SupernetConfig):
        return None
    size = {"width": settings.supernet_width, "depth": settings.supernet_depth}
    space = final_size(config) | {name: value for name, value in size.items() if value}
    return {"space": space, "mixed": isinstance(settings, DartsConfig) and not config.model.supernet}


def inherits(config: Config, method: MethodEntry) -> bool:
    return config.retrain.mode == "finetune" and isinstance(method.settings, PathsConfig)


def check_space(config: Config, methods: list[MethodEntry]) -> None:
    name = config.model.name
    if not methods:
        raise SettingError(
            "search.methods", f"is empty, but {name} has no dense network. Use `given` to train one."
        )
    for key, value in (("federated", config.federated), ("retrain.control", config.retrain.control)):
        if value:
            raise SettingError(key, f"needs one network, and {name} is a space. Remove it.")
    if config.search.exclude:
        raise SettingError("search.exclude", "leaves channels whole, and a space has operations. Remove it.")
    if config.video:
        raise SettingError("video", f"{name} is a space, and those are searched for images only. Remove it.")
    _check_sizes(config, methods)
    supernets = [supernet for method in methods if (supernet := supernet_of(config, method))]
    if config.model.weights and (not supernets or any(each != supernets[0] for each in supernets)):
        raise SettingError("model.weights", "fit one kind of supernet. Keep only the methods that search it.")
    for method in methods:
        if isinstance(method.settings, DartsConfig) and method.settings.unrolled != "none":
            if config.pretrain.optimizer not in (None, "sgd") or config.pretrain.accumulate > 1:
                raise SettingError(
                    "search.unrolled", "unrolls one plain step. Use pretrain.optimizer=sgd and accumulate=1."
                )
        elif not config.search.recalibrate and isinstance(method.settings, PathsConfig):
            raise SettingError("search.recalibrate", "is 0, but a path needs statistics of its own. Try 20.")
        supernet = supernet_of(config, method)
        if supernet and inherits(config, method) and supernet["space"] != final_size(config):
            raise SettingError(
                "retrain.mode",
                f"{method.label}'s supernet has another size, so nothing is inherited. Use `scratch`.",
            )
        if not config.retrain.epochs and not inherits(config, method):
            raise SettingError("retrain.epochs", f"is 0, but {method.label} hands on no weights. Raise it.")


def _check_sizes(config: Config, methods: list[MethodEntry]) -> None:
    name, space = config.model.name, config.model.space
    depths = [("model.space.depth", space.depth)]
    depths += [
        ("search.supernet_depth", getattr(method.settings, "supernet_depth", None)) for method in methods
    ]
    if config.model.supernet:
        sizes = {"model.space": space != SpaceConfig()} | dict(depths[1:])
        sizes["search.supernet_width"] = any(getattr(each.settings, "supernet_width", 0) for each in methods)
        for key in filter(sizes.get, sizes):
            raise SettingError(key, "does not apply to your own supernet. Set its size in its function.")
    for key, depth in depths:
        if depth and name == "mobile":
            raise SettingError(key, "does not apply to `mobile`. Set model.space.stage_depths.")
        if depth and name == "darts" and depth < 3:
            raise SettingError(
                key, f"{depth} leaves no room for a normal and two reduction cells. Use 3 or more."
            )
    if not space.stage_widths or len(space.stage_widths) != len(space.stage_depths):
        raise SettingError(
            "model.space.stage_depths", "must match stage_widths. Give one of each for every stage."
        )
    known = all(block == "skip" or BLOCK.fullmatch(block) for block in space.blocks)
    if not (known and 1 < len(space.blocks) == len(set(space.blocks))):
        raise SettingError(
            "model.space.blocks", "needs two or more different blocks. Write them like skip or mb6_k5."
        )
