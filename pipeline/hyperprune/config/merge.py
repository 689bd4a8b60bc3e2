"""Merging layers of text values into a typed OmegaConf schema."""

import re
from collections.abc import Iterable
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyperprune.config.fields import SettingError, check
from hyperprune.config.text import MAX_VALUES
from hyperprune.errors import suggest

T = TypeVar("T")
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "0", "1")


def merge(cls: type[T], layers: Iterable[dict[str, Any]], prefix: str = "") -> T:
    """Later layers win: mappings merge, lists are replaced. Raises SettingError."""
    fitted = [_fit(layer, cls, prefix.rstrip(".")) for layer in layers]
    try:
        section = cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(cls()), *fitted)))
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        raise SettingError(f"{prefix}{error.full_key}", f"{problem}. Correct the value.") from None
    check(section, prefix)
    return section


def _fit(value: Any, kind: Any, key: str) -> Any:
    """Refuse what OmegaConf would let through, and reshape what it would refuse or misread."""
    if isinstance(kind, UnionType):
        # Python's None, as Snakemake passes it on. For a column, it is the word `none`.
        unset = value is None or (value == "None" and not key.endswith("_column"))
        lists = [each for each in get_args(kind) if get_origin(each) is list]
        several = isinstance(value, list) or "," in str(value)
        return None if unset else _fit(value, (lists if lists and several else get_args(kind))[0], key)
    if is_dataclass(kind):
        return _fit_section({} if value is None else value, kind, key)
    if get_origin(kind) is list:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        if value is None:
            raise SettingError(key, "has no value. Give a list; an empty one is [].")
        items = value if isinstance(value, list) else [value]
        if len(items) > MAX_VALUES:
            raise SettingError(key, f"has over {MAX_VALUES:,} values, the limit. Shorten it.")
        return [_fit(item, get_args(kind)[0], f"{key}[{i}]") for i, item in enumerate(items)]
    if get_origin(kind) is dict:
        if not isinstance(value, dict | None):
            raise SettingError(key, "is a mapping. Write it like {name: value}.")
        return {
            str(name): _fit(item, get_args(kind)[1], f"{key}.{name}") for name, item in (value or {}).items()
        }
    if kind is Any:
        if isinstance(value, dict):
            return {name: _fit(item, Any, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [_fit(item, Any, key) for item in value]
        return _literal(value) if isinstance(value, str) else value
    return _fit_scalar(value, kind, key)


def _fit_section(value: Any, cls: Any, key: str) -> dict[str, Any]:
    hints = get_type_hints(cls)
    if not isinstance(value, dict):
        raise SettingError(key, f"is a section, not a value. Set one of its keys: {', '.join(hints)}.")
    dotted = {name: f"{key}.{name}".lstrip(".") for name in value}
    for name in value:
        if name not in hints:
            nested = "." in str(name) and str(name).split(".")[0] in hints
            fix = "In a file, nest keys by indenting." if nested else suggest(str(name), hints)
            raise SettingError(dotted[name], f"unknown key. {fix}")
    return {name: _fit(item, hints[name], dotted[name]) for name, item in value.items()}


def _fit_scalar(value: Any, kind: type, key: str) -> Any:
    if value is None:
        raise SettingError(key, f"has no value. Give {_WANTED[kind]}, or remove the key.")
    if isinstance(value, str | int | float):
        text = str(value)
        if kind is str:
            return _literal(text)
        if kind is bool:
            if text.lower() in _BOOLEANS:
                return text
        elif (number := _number(text)) is not None and (kind is float or number.is_integer()):
            return kind(number)
    raise SettingError(key, f"{value!r:.200} is not {_WANTED[kind]}. Correct the value.")


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _literal(text: str) -> str:
    """Keep OmegaConf from interpolating `${...}`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
