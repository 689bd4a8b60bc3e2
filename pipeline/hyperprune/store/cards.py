"""`model.json`. People edit and copy it, so nothing in it is taken on trust."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hyperprune.config.data import BY_COLUMN, MAX_SIDE, MAX_VALUES, SPATIAL
from hyperprune.errors import InputError
from hyperprune.files import read_json, write_json
from hyperprune.models.model import Card

FORMAT = 5  # each is written only where a reader of the one before would feed the network wrongly
CARD = "model.json"
_OPTIONAL = {"bgr": False, "outputs": None, "task": "classification", "units": None, "overwrites": False}


def save_card(card: Card, folder: Path) -> None:
    content = {k: v for k, v in asdict(card).items() if k not in _OPTIONAL or (v and v != _OPTIONAL[k])}
    uncut = card.preprocess.get("framing", {}).get("mode", "center") != "center"
    latest = "task" in content or "units" in content or card.as_is
    later = card.bgr or uncut or card.outputs
    write_json(
        folder / CARD,
        content,
        max(5 * (card.task in SPATIAL), 4 * latest, 3 * ("hf" in card.options), 2 if later else 1),
    )


def card_content(folder: Path) -> dict[str, Any]:
    content = read_json(folder / CARD, FORMAT) if (folder / CARD).is_file() else {}
    if not isinstance(content.get("cuts"), list):
        raise InputError(
            f"{folder}: is not a model folder, as it has no valid {CARD}. "
            "Use one that summary.json lists as `model`."
        )
    return content


def damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"{folder / CARD}: is damaged: {cause}. Restore it, or copy the folder again.")


def _list_of(value: Any, holds: Callable[[Any], bool], *lengths: int) -> bool:
    return isinstance(value, list) and len(value) in (lengths or range(1, 2**31)) and all(map(holds, value))


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def is_shape(value: Any, *lengths: int) -> bool:
    return _list_of(value, lambda side: type(side) is int and 0 < side <= 16 * MAX_SIDE, *lengths)


def _are_shapes(value: Any) -> bool:
    shapes = list(value.values()) if isinstance(value, dict) else None
    return _list_of(shapes, lambda shape: shape == [] or _list_of(shape, lambda side: type(side) is int))


def _are_units(value: Any) -> bool:
    named = isinstance(value, dict) and value.keys() == {"mean", "std"}
    return named and all(_list_of(each, _number) for each in value.values())


_ENTRIES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "name": ("text", lambda value: isinstance(value, str)),
    "options": ("a mapping", lambda value: isinstance(value, dict)),
    "classes": ("a list of names", lambda value: value == [] or _list_of(value, lambda x: type(x) is str)),
    "input_shape": ("a shape", lambda value: _list_of(value, lambda side: type(side) is int and side > 0)),
    "mean": ("a list of numbers", lambda value: _list_of(value, _number)),
    "std": ("a list of numbers above 0", lambda value: _list_of(value, lambda x: _number(x) and x > 1e-30)),
    "preprocess": ("a mapping", lambda value: isinstance(value, dict)),
    "cuts": ("a list of cuts", lambda value: all(isinstance(cut, dict) for cut in value)),
    "channels_last": ("true or false", lambda value: isinstance(value, bool)),
    "bgr": ("true or false", lambda value: isinstance(value, bool)),
    "outputs": ("a mapping of shapes", lambda value: value is None or _are_shapes(value)),
    "task": ("a task", lambda value: value in ("classification", *BY_COLUMN, *SPATIAL)),
    "units": ("a mapping of mean and std", lambda value: value is None or _are_units(value)),
    "overwrites": ("true or false", lambda value: isinstance(value, bool)),
}


def read_card(folder: Path) -> Card:
    content: dict[str, Any] = _OPTIONAL | card_content(folder)
    if missing := [name for name in _ENTRIES if name not in content]:
        if len(missing) < len(_ENTRIES) - len(_OPTIONAL) - 1:
            raise damaged(folder, f"it lacks {', '.join(missing)}")
        raise InputError(
            f"{folder / CARD}: lacks {', '.join(missing)}. "
            "A folder saved from hyperprune.prune is opened with hyperprune.apply(folder, model)."
        )
    for name, (wanted, holds) in _ENTRIES.items():
        if not holds(content[name]):
            raise damaged(folder, f"`{name}` is not {wanted}")
    card = Card(**{name: content[name] for name in _ENTRIES})
    if not (card.classes or card.outputs):
        raise damaged(folder, "`classes` is not a list of names")
    if any(len(each) != len(card.classes) for each in (card.units or {}).values()):
        raise damaged(folder, "`units` does not have one value for each of `classes`")
    if card.as_is:
        _check_arrays(folder, card)
        return card
    if not is_shape(card.input_shape, 3, 4):
        raise damaged(folder, "`input_shape` is not the shape of an image or a clip")
    if len(card.mean) != len(card.std) or card.input_shape[-3] not in (1, len(card.mean)):
        raise damaged(folder, "`mean` and `std` do not have one value for each channel of `input_shape`")
    if len(card.input_shape) != 3 + ("video" in card.options):
        raise damaged(folder, "`input_shape` and `options` disagree on whether it takes video")
    return card


def _check_arrays(folder: Path, card: Card) -> None:
    seen, lengths = card.preprocess["values"], (1, card.input_shape[0])
    if math.prod(card.input_shape) > MAX_VALUES or card.input_shape != card.preprocess.get("stored"):
        raise damaged(folder, "`input_shape` is not the `stored` shape of `preprocess`")
    moments = [seen.get(name) if isinstance(seen, dict) else None for name in ("low", "high", "mean", "std")]
    if not all(_list_of(each, lambda x: type(x) in (int, float), *lengths) for each in moments):
        raise damaged(folder, "`preprocess.values` lacks each channel's range, mean or deviation")
    if not (len(card.mean) in lengths and len(card.std) in lengths):
        raise damaged(folder, "`mean` and `std` do not have one value for each channel of `input_shape`")
