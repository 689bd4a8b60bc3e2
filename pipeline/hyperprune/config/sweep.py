"""The `sweep` section: reading its keys and values, and the config of each combination."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path
from typing import Any

from hyperprune.config.fields import SettingError
from hyperprune.config.merge import merge
from hyperprune.config.paths import HF, anchored
from hyperprune.config.schema import Config
from hyperprune.errors import suggest

SWEEP = "sweep"
MAX_COMBINATIONS = 100
Values = dict[str, Any]  # by dotted key
_SECTIONS = ("model", "pretrain", "search", "retrain")
_OFFERED = "A sweep takes data.augment, and the keys of model, pretrain, search and retrain."
_PATH = re.compile(rf"(?:{HF})?(/.*)", re.DOTALL)


def _keys(section: Any, prefix: str = "") -> Iterator[str]:
    for entry in fields(section):
        value, key = getattr(section, entry.name), prefix + entry.name
        yield from _keys(value, f"{key}.") if is_dataclass(value) else [key]


_ALL = [*_keys(Config())]
SWEEPABLE = [
    key for key in _ALL if key.startswith(tuple(f"{s}." for s in _SECTIONS)) or key == "data.augment"
]


def value_of(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def _nested(key: str, value: Any) -> Values:
    return reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)


def take_sweep(layer: Values, base: Path) -> Values | None:
    """Remove a layer's sweep, and return it by dotted key, with its paths anchored. None is `sweep: null`."""
    given = {name: layer.pop(name) for name in list(layer) if str(name).split(".")[0] == SWEEP}
    if given == {SWEEP: None}:
        return None
    found: Values = {}
    for place, values in _flattened(given):
        key = place.removeprefix(f"{SWEEP}.")
        _check_entry(place, key, values)
        if key in found:
            raise SettingError(place, "is given twice. Keep one list.")
        found[key] = values and [_anchored(key, value, base) for value in values]
    return found


def _flattened(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and key.removeprefix(f"{SWEEP}.") not in SWEEPABLE
        yield from _flattened(value, f"{key}.") if is_section else [(key, value)]


def _check_entry(place: str, key: str, values: Any) -> None:
    if place == SWEEP:
        raise SettingError(place, "maps keys to lists of values. Write it like {retrain.lr: [0.001, 0.003]}.")
    if inside := [each for each in SWEEPABLE if each.startswith(f"{key}.")]:
        raise SettingError(place, f"is a section. Sweep one of its keys, such as {inside[0]}.")
    if key in ("seed", "seeds"):
        raise SettingError(place, "cannot be swept. Set `seeds`, and each combination is run with each.")
    if key not in SWEEPABLE:
        if key.split(".")[0] in set(vars(Config())) - set(_SECTIONS):
            raise SettingError(place, f"cannot be swept. {_OFFERED}")
        hint = suggest(key, SWEEPABLE)
        raise SettingError(place, f"unknown key. {hint if hint.endswith('?') else _OFFERED}")
    if values == []:
        raise SettingError(place, "is empty. List its values, or remove the key.")
    if not isinstance(values, list | None):
        raise SettingError(
            place, f"{values!r:.100} is not a list. Put the values in brackets, as in [A, B], or set {key}."
        )


def _anchored(key: str, value: Any, base: Path) -> Any:
    return reduce(getitem, key.split("."), anchored(_nested(key, value), base))


def typed(sweep: Values) -> Values:
    """Each value as its key's own would be read. The size is checked first."""
    for key in (key for key, values in sweep.items() if values is None):
        raise SettingError(f"{SWEEP}.{key}", "has no values. List them, or remove the key.")
    if (count := math.prod(sizes := [len(values) for values in sweep.values()])) > MAX_COMBINATIONS:
        made = f" ({' × '.join(map(str, sizes))})" * (len(sizes) > 1)
        raise SettingError(
            SWEEP,
            f"has {count} combinations{made}, and the limit is {MAX_COMBINATIONS}. "
            "Sweep fewer keys or values.",
        )
    return {key: _typed(key, values) for key, values in sweep.items()}


def _typed(key: str, values: list[Any]) -> list[Any]:
    section, _, inner = key.partition(".")
    kind, found = type(getattr(Config(), section)), list[Any]()
    for value in values:
        try:
            read = value_of(merge(kind, [_nested(inner, value)], f"{section}."), inner)
        except SettingError as error:
            raise SettingError(f"{SWEEP}.{key}", str(error).removeprefix(f"{error.key}: ")) from None
        if read in found:
            raise SettingError(f"{SWEEP}.{key}", f"{shown(read)} is listed twice. Remove one.")
        found.append(read)
    return found


def combinations(config: Config) -> list[Values]:
    """The last key varies fastest. A run without a sweep has one, which sets nothing."""
    return [dict(zip(config.sweep, values, strict=True)) for values in product(*config.sweep.values())]


def with_values(config: Config, values: Values) -> Config:
    own = deepcopy(config)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        setattr(value_of(own, section), name, deepcopy(value))
    if not own.model.name.startswith(HF) and any(n.startswith(HF) for n in own.sweep.get("model.name", ())):
        own.model.finetune = None  # it is meant for those others
    return own


def public(config: Config, values: Values) -> Values:
    """With each path cut to what tells it from the others of its key, as in `mine.py:lion`."""
    cut = {}
    for key, value in values.items():
        folders = [
            Path(found[1]).parent for found in map(_PATH.fullmatch, _texts(config.sweep[key])) if found
        ]
        cut[key] = relative(value, Path(os.path.commonpath(folders))) if folders else value
    return cut


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield value


def relative(value: Any, folder: Path) -> Any:
    """A copy in which the paths inside `folder` start from there."""
    if isinstance(value, dict):
        return {name: relative(each, folder) for name, each in value.items()}
    if isinstance(value, list):
        return [relative(each, folder) for each in value]
    if isinstance(value, str) and (found := _PATH.fullmatch(value)) and Path(found[1]).is_relative_to(folder):
        return value[: found.start(1)] + str(Path(found[1]).relative_to(folder))
    return value


def shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {shown(each)}' for name, each in value.items())}}}"
    return value if isinstance(value, str) else json.dumps(value)


def spelt(values: Mapping[str, Any]) -> str:
    """As on the command line: `retrain.lr=0.001 data.augment=[crop,flip]`."""
    return " ".join(f"{key}={shown(value)}" for key, value in values.items())


def blaming(values: Mapping[str, Any]) -> str:
    """What goes ahead of an error in a combination."""
    return f"{SWEEP}, with {spelt(values)}: " if values else ""
