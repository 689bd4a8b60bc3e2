"""YAML files and `key=value` overrides, read into nested dicts whose scalars are still text.

The schema decides each type later, so `name: 1.10` and `name: no` stay what the user wrote.
"""

import codecs
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from hyperprune.errors import InputError

_NULLS = ("", "~", "null", "Null", "NULL")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def decode(raw: bytes) -> str:
    """Text as editors and spreadsheets save it: UTF-8 or UTF-16 with or without a mark, or Windows-1252."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    if b"\0" in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > 2**20:
            raise InputError(f"{path}: is over 1 MB, too large for a config. Check the path.")
        text = decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(^|[-:,])[ \xa0]+", lambda found: found[0].replace("\xa0", " "), text)
    content = _parse("\n".join(line.rstrip() for line in text.splitlines()), str(path))
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path}: is not a list of settings. Write `key: value` lines.")
    return content or {}


def read_override(argument: str) -> dict[str, Any]:
    """`a.b=c` as `{a: {b: c}}`. Only lists, mappings and quoted text are parsed; the rest is verbatim."""
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise InputError(f"{argument!r} is not an override. Write key=value, such as retrain.epochs=5.")
    value: Any = None if text in _NULLS else text
    if text.startswith(("[", "{", "'", '"')):
        value = _parse(text, key)
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _parse(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Correct the YAML there."
        raise InputError(f"{place}{line}: {error.problem}. {fix}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{place}: is not YAML text. Check the path.") from None
