"""From files and overrides to one checked `Config`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hyperprune.config.fields import SettingError
from hyperprune.config.merge import merge
from hyperprune.config.paths import HF, anchored, find_config
from hyperprune.config.rules import check_combinations
from hyperprune.config.schema import Config
from hyperprune.config.text import MAX_DEPTH, check_size, read_yaml
from hyperprune.errors import InputError

_DEFAULT_PATHS = {"output": Config().output, "data": {"root": Config().data.root}}


@dataclass
class _Layer:
    place: str
    values: dict[str, Any] = field(default_factory=dict)

    def sets(self, key: str) -> bool:
        values: Any = self.values
        if key in values:
            return True
        for part in re.sub(r"\[.*", "", key).split("."):
            if not isinstance(values, dict) or part not in values:
                return False
            values = values[part]
        return True


def load_config(files: Sequence[str | Path] = (), overrides: Iterable[dict[str, Any]] = ()) -> Config:
    """Merge recipes or files in order, then the overrides. With none of either, that is the demo."""
    here = Path.cwd()
    overrides = [layer for layer in overrides if layer]
    layers = [_Layer("defaults", anchored(_DEFAULT_PATHS, here))]
    for name in files or ([] if overrides else ["demo"]):
        path = find_config(str(name), here)
        layers[0].values["name"] = path.stem
        layers += _expand(_Layer(str(path), read_yaml(path)), path.parent, [path])
    for values in overrides:
        try:
            check_size(values)  # Snakemake's --config has parsed them without limits
        except InputError as error:
            raise InputError(f"command line: {next(iter(values))}: {error}") from None
        layers += _expand(_Layer("command line", values), here, [])
    try:
        config = merge(Config, [layer.values for layer in layers])
        check_combinations(config)
        if config.model.name.startswith(HF) and config.model.finetune is None:
            asked = any(layer.sets("pretrain.epochs") for layer in layers)
            config.model.finetune = asked or config.federated is not None
    except SettingError as error:
        places = [layer.place for layer in layers[1:] if layer.sets(error.key)]
        raise InputError(f"{places[-1]}: {error}" if places else str(error)) from None
    return config


def _expand(layer: _Layer, base: Path, seen: list[Path]) -> list[_Layer]:
    """The layers that `layer` extends, then itself."""
    values = anchored(layer.values, base)
    own = [_Layer(layer.place, values)]
    if (parent := values.pop("extends", None)) is None:
        return own
    try:
        path = find_config(str(parent), base)
    except InputError as error:
        raise InputError(f"{layer.place}: extends: {error}") from None
    if path in seen:
        raise InputError(f"{layer.place}: extends: {path} is extended in a circle. Remove one `extends`.")
    if len(seen) > MAX_DEPTH:
        raise InputError(f"{layer.place}: extends: over {MAX_DEPTH} files extend one another. Merge some.")
    return _expand(_Layer(str(path), read_yaml(path)), path.parent, [*seen, path]) + own
