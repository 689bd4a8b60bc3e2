"""YAML files and `key=value` overrides, read into nested dicts whose scalars are still text.

The schema decides each type later, so `name: 1.10` and `name: no` stay what the user wrote.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import chardet
import yaml

from hyperprune.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 10_000, 20
_NULLS = ("", "~", "null", "Null", "NULL")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep, the limit, or holds itself. Write it more flatly."
_TOO_LARGE = f"has over {MAX_VALUES:,} values or 1 MB with any aliases written out, the limit. Shorten it."


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    _nodes = _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops at the limits, as parsing all of a large file would take seconds."""
        self._nodes, self._depth = self._nodes + 1, self._depth + 1
        if self._nodes > MAX_VALUES or self._depth > MAX_DEPTH:
            raise InputError(_TOO_DEEP if self._depth > MAX_DEPTH else _TOO_LARGE)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        check_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def check_size(value: Any) -> None:
    """Refuse lists and mappings, or their YAML nodes, that would be too large or deep if written out."""
    pending, count, characters = [(value, 1)], 1, 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, yaml.MappingNode):
            value = [node for pair in value.value for node in pair]
        elif isinstance(value, yaml.Node):
            value = value.value
        elif isinstance(value, dict):
            value = [*value, *value.values()]
        items = value if isinstance(value, list) else []
        count, characters = count + len(items), characters + (len(value) if isinstance(value, str) else 0)
        if depth > MAX_DEPTH or count > MAX_VALUES or characters > MAX_BYTES:
            raise InputError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_LARGE)
        pending += [(item, depth + 1) for item in items]


def decode(raw: bytes, path: Path) -> str:
    """Text as editors and spreadsheets save it: UTF-8 or UTF-16 with or without a mark, or Windows-1252."""
    found = chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=len(raw) + 1)
    if found["encoding"]:
        with suppress(UnicodeDecodeError):
            return raw.decode(found["encoding"])
    raise InputError(f"{path}: is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def read_small(path: Path) -> str:
    """The text of a file of settings."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: is over 1 MB, the limit for a file of settings. Check the path.")
    return decode(raw, path)


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_small(path)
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
    if key.count(".") >= MAX_DEPTH:
        raise InputError(f"{key[:60]}...: {_TOO_DEEP}")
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
    except yaml.YAMLError:
        raise InputError(f"{place}: is not YAML text. Check the path.") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except (ValueError, LookupError, AttributeError, TypeError):  # as PyYAML fails on `!!int x`
        raise InputError(
            f"{place}: a value is not of the type that its `!!` tag gives. Remove the tag."
        ) from None
