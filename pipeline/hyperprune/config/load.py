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
from hyperprune.config.sweep import (
    SWEEP,
    Values,
    blaming,
    combinations,
    public,
    take_sweep,
    typed,
    with_values,
)
from hyperprune.config.tasks import DEFAULTS, defaults_of
from hyperprune.config.text import MAX_DEPTH, check_size, read_yaml
from hyperprune.errors import InputError

_DEFAULT_PATHS = {"output": Config().output, "data": {"root": Config().data.root}}


@dataclass
class _Layer:
    place: str
    values: dict[str, Any] = field(default_factory=dict)
    sweep: Values | None = field(default_factory=dict)  # None ends that of the layers before

    def sets(self, key: str) -> bool:
        values: Any = self.values
        if key in values or (self.sweep and (key == SWEEP or key.removeprefix(f"{SWEEP}.") in self.sweep)):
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
        if config.task in DEFAULTS:
            config = merge(Config, [*defaults_of(config), *(layer.values for layer in layers)])
        config.sweep = typed(_sweep_of(layers))
        _check(config)
        names = config.sweep.get("model.name", [config.model.name])
        if any(name.startswith(HF) for name in names) and config.model.finetune is None:
            asked = any(layer.sets("pretrain.epochs") for layer in layers)
            config.model.finetune = asked or config.federated is not None
    except SettingError as error:
        places = [layer.place for layer in layers[1:] if layer.sets(error.key)]
        raise InputError(f"{places[-1]}: {error}" if places else str(error)) from None
    return config


def _sweep_of(layers: list[_Layer]) -> Values:
    """A later layer takes a key out of the sweep by a null there, or by giving the key itself a value."""
    swept: dict[str, tuple[str, Any]] = {}  # each with its place
    for layer in layers:
        if layer.sweep is None:
            swept = {}
            continue
        ended = {key for key, (place, _) in swept.items() if place != layer.place and layer.sets(key)}
        ended -= {key for key, values in layer.sweep.items() if values}
        ended |= {key for key in swept if layer.sweep.get(key, ()) is None}
        swept |= {key: (layer.place, values) for key, values in layer.sweep.items()}
        swept = {key: each for key, each in swept.items() if key not in ended}
    return {key: values for key, (_, values) in swept.items()}


def _check(config: Config) -> None:
    """Of a sweep, only the combinations need to make sense."""
    if not config.sweep:
        return check_combinations(config)
    problems = {}
    for values in (every := combinations(config)):
        try:
            check_combinations(with_values(config, values))
        except SettingError as error:
            problems[blaming(public(config, values))] = error
    for blame, problem in problems.items():
        everywhere = len(problems) == len(every) > 1 and len(set(map(str, problems.values()))) == 1
        raise problem if everywhere else InputError(f"{blame}{problem}")


def _expand(layer: _Layer, base: Path, seen: list[Path]) -> list[_Layer]:
    """The layers that `layer` extends, then itself."""
    values = anchored(layer.values, base)
    try:
        own = [_Layer(layer.place, values, take_sweep(values, base))]
    except SettingError as error:
        raise InputError(f"{layer.place}: {error}") from None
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
