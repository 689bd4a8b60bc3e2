"""Where the workflow and recipes are, and which settings name files."""

import os
import re
from copy import deepcopy
from pathlib import Path
from typing import Any

from hyperprune.config.data import GENERATED_SHAPES, GENERATED_VIDEOS, NAMED_SETS
from hyperprune.errors import InputError, suggest

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the workflow inside the package; a checkout has it at the top.
HOME = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent.parent
STATE = Path(".state")  # a run folder's bookkeeping; deleting it loses only unfinished work
PLAN = STATE / "plan.json"
_PATH_KEYS = (
    *("output", "data.root", "data.source", "data.unlabelled", "model.name", "model.weights"),
    *("latency.table", "retrain.distill.teacher", "search.genotype", "search.methods.genotype"),
    *("video.root", "video.flow_weights", "video.ensemble.folder"),
    *("search.structure", "search.methods.structure"),
)
_PART_KEYS = (  # each may have a word of ours, or `FILE.py:function`, or a list of those
    *("pretrain.optimizer", "pretrain.loss", "retrain.optimizer", "retrain.loss"),
    *("data.augment", "search.methods", "search.methods.name"),
)
MODEL_FILES = ("model.json", "model.safetensors")
HF = "hf:"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_NAMED = "named:"  # ahead of a word that could also be a path
_WORDS = {"data.source": (*NAMED_SETS, GENERATED_SHAPES, GENERATED_VIDEOS), "model.weights": ("pretrained",)}


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((HOME / "configs").glob("*.yaml"))}


def find_config(name: str, base: Path) -> Path:
    """A recipe by its name, or a file relative to `base`."""
    path = base / Path(name).expanduser()
    if name in recipes():
        if path.is_file():
            raise InputError(
                f"{name!r} is a recipe and also a file here. Rename the file, or write ./{name}."
            )
        return recipes()[name]
    if path.is_file():
        return path.resolve()
    if Path(name).suffix or "/" in name:
        raise InputError(f"{path}: no such config file. Check the path.")
    raise InputError(f"{name!r} is neither a recipe nor a file. {suggest(name, recipes())}")


def split_function(text: str) -> tuple[str, str] | None:
    """`FILE.py:function` as its two parts."""
    file, colon, function = text.rpartition(":")
    return (file, function) if colon and file.endswith(".py") else None


def label_of(name: str) -> str:
    """`FILE.py:function` without the file's folder."""
    parts = split_function(name)
    return f"{Path(parts[0]).name}:{parts[1]}" if parts else name


def _anchored_parts(value: Any, base: Path, listed: bool) -> Any:
    if listed and isinstance(value, str) and "," in value:
        value = [item.strip() for item in value.split(",")]
    if isinstance(value, list):
        return [_anchored_parts(item, base, listed=False) for item in value]
    if not (isinstance(value, str) and (parts := split_function(value))):
        return value
    name = f"{os.path.normpath(base / Path(parts[0]).expanduser())}:{parts[1]}"
    return [name] if listed else name  # the folder's name may have a comma


def hf_folder(name: str) -> Path | None:
    """The folder of `hf:FOLDER`, once that is anchored. A name on the hub has none."""
    path = Path(name.removeprefix(HF))
    return path if name.startswith(HF) and path.is_absolute() else None


def anchored_hf(name: str, base: Path) -> str:
    """As in transformers, a folder goes before a name on the hub."""
    source = name.removeprefix(HF)
    path = os.path.normpath(base / Path(source).expanduser())
    is_path = os.path.lexists(path) or not HUB_NAME.fullmatch(source)
    return HF + path if source and is_path else name


def is_model_folder(path: Path) -> bool:
    """Whether `model.weights` names one of ours, by itself or by its weights."""
    return path.is_dir() or (path.name == MODEL_FILES[1] and path.with_name(MODEL_FILES[0]).exists())


def file_named(key: str, value: Any) -> str | None:
    """The file or folder that a setting's value begins with, if it names one."""
    if not isinstance(value, str) or not value:
        return None
    if parts := split_function(value):
        return parts[0]
    if key.endswith("genotype"):
        return value if value.lower().endswith(".json") else None
    return None if key == "model.name" or value in _WORDS.get(key, ()) else value


def _plain_word(key: str, value: Any, base: Path) -> Any:
    """A word of ours that is also the name of something in `base` could mean either."""
    words = _WORDS.get(key, ())
    if value in words:
        own, inside = base / value, "*/" if key == "data.source" else MODEL_FILES[0]
        if own.is_file() or (any(own.glob(inside)) and not (own / PLAN).exists()):  # not a run of that name
            if value == GENERATED_SHAPES:  # a likely name for one's own folder, which it has always meant
                return str(own)
            raise InputError(
                f"{key}: {value!r} could be the name that hyperprune knows, or {own}. "
                f"Write ./{value} for yours, or {_NAMED}{value} for the other."
            )
    return value.removeprefix(_NAMED) if value in [_NAMED + word for word in words] else value


def _mappings(value: Any, sections: list[str]) -> list[dict[str, Any]]:
    """The mapping under these keys, or each in the list there."""
    for section in sections:
        value = value.get(section) if isinstance(value, dict) else None
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def anchored(layer: dict[str, Any], base: Path) -> dict[str, Any]:
    """A copy of one layer of settings with its relative paths made absolute from `base`."""
    layer = deepcopy(layer)
    for video in _mappings(layer, ["video"]):
        if isinstance(voters := video.get("ensemble"), list):
            video["ensemble"] = [{"folder": each} if isinstance(each, str) else each for each in voters]
    for key in _PATH_KEYS:
        *sections, name = key.split(".")
        for values in _mappings(layer, sections):
            if name in values:
                values[name] = _plain_word(key, values[name], base)
            if key == "model.name" and str(values.get(name)).startswith(HF):
                values[name] = anchored_hf(values[name], base)
            elif file := file_named(key, values.get(name)):
                if any(len(part.encode(errors="replace")) > 255 for part in Path(file).parts):
                    raise InputError(f"{key}: {file[:60]}... is too long for a file's name. Check the path.")
                values[name] = os.path.normpath(base / Path(file).expanduser()) + values[name][len(file) :]
    for key in _PART_KEYS:
        *sections, name = key.split(".")
        for values in (each for each in _mappings(layer, sections) if name in each):
            values[name] = _anchored_parts(values[name], base, listed=name in ("augment", "methods"))
    for tables in _mappings(layer, ["federated", "device_tables"]):
        for name, file in tables.items():
            if isinstance(file, str) and file:
                tables[name] = os.path.normpath(base / Path(file).expanduser())
    tracking = layer.get("tracking")
    if isinstance(tracking, dict) and str(tracking.get("uri")).startswith("sqlite:///"):
        escaped = Path(str(base).replace("%", "%25").replace("?", "%3F"))
        tracking["uri"] = f"sqlite:///{escaped / tracking['uri'].removeprefix('sqlite:///')}"
    return layer
