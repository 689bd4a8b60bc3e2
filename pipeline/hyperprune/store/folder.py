"""Model folders: `model.safetensors` under the network's own keys, and `model.json`."""

import os
from collections.abc import Callable
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperprune.config.paths import split_function
from hyperprune.errors import InputError, gist, some
from hyperprune.files import write_json
from hyperprune.models.assembly import adapted, around
from hyperprune.models.detection.loaded import Detector
from hyperprune.models.model import Card, Model, load_state
from hyperprune.models.units import InUnits
from hyperprune.models.zoo import LOGITS, Build, build_network, call_builder
from hyperprune.store.cards import CARD, card_content, damaged, read_card, save_card
from hyperprune.store.onnx_data import INT8_ONNX, ONNX, ONNX_DATA, Onnx, contents, write_onnx
from hyperprune.store.pretrained import ENTRY, dense_network, entry_for
from hyperprune.store.tensors import extra_state, notes_of, save_weights, stored_weights
from hyperprune.structure import Cut
from hyperprune.structure.copying import duplicate
from hyperprune.structure.history import catch_up, history, remember
from hyperprune.structure.parallel import was_parallel
from hyperprune.structure.pretrained.saving import handed_back
from hyperprune.structure.soundness import unsound_weights
from hyperprune.structure.tracing import copy_of

WEIGHTS = "model.safetensors"
_SIGNATURE = {"saved_by": "hyperprune.prune"}
_COMPANIONS = ("model*.onnx*", "widths.safetensors", "members.json")  # they hold or follow from the weights


def save_model(model: Model, folder: Path) -> None:
    save_weights(model.net.state_dict(), folder / WEIGHTS)
    save_card(model.card, folder)


def save_bare(
    net: nn.Module, cut: Cut, folder: Path, export: Callable[[], dict[str, Onnx]] | None = None
) -> None:
    """A folder for a network that need not be a classifier: its JSON holds the cuts, and any dense config.

    `export` makes the ONNX files, by name. The weights carry their hashes, by which a later call knows them.
    """
    if faults := unsound_weights(net):
        raise InputError(
            f"{folder}: nothing was written, as the weights are not finite, or not valid:\n"
            f"{some(faults, 5)}\nSave the model as it was before its training diverged."
        )
    try:
        if problem := _obstacle(folder, export is not None):
            raise InputError(f"{folder}: {problem} Nothing was written. Save to another folder.")
        weights, files = net.state_dict(), export() if export else {}
        extra_state(weights)  # it may be refused, and must be before a file goes
        for name in (ONNX, ONNX_DATA, INT8_ONNX):
            (folder / name).unlink(missing_ok=True)
        parts = {own: part for name, file in files.items() for own, part in contents(file, name).items()}
        save_weights(weights, folder / WEIGHTS, _SIGNATURE | {name: _hash(parts[name]) for name in parts})
        cuts = history(net) or [cut.to_json()]
        write_json(folder / CARD, {"cuts": cuts, **entry_for(net, cuts), **_SIGNATURE}, 1)
        for name, file in files.items():
            write_onnx(file, folder, name)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}). Save to another folder.") from None


def _hash(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return sha256(content).hexdigest()
    with content.open("rb") as file:
        return file_digest(file, sha256).hexdigest()


def _obstacle(folder: Path, exporting: bool) -> str | None:
    """Why saving here would outdate a file, or lose one that `save_bare` did not write."""
    if any(folder.glob(".done-*")):
        return "is a finished result of a run."
    try:
        keys = card_content(folder).keys()
    except InputError:
        keys = {}.keys()
    unsigned = keys == {"format", "cuts"}  # as release 0.1 saved it
    ours = {
        CARD: unsigned or keys - {ENTRY} == {"format", "cuts", *_SIGNATURE},
        WEIGHTS: unsigned or _SIGNATURE.items() <= notes_of(folder / WEIGHTS).items(),
    }
    if foreign := [name for name, own in ours.items() if not own and os.path.lexists(folder / name)]:
        return f"holds a {' and a '.join(foreign)} that `save` did not write."
    stale = sorted(path.name for pattern in _COMPANIONS for path in folder.glob(pattern))
    notes = notes_of(folder / WEIGHTS)
    if stale and all(name in notes and notes[name] == _hash(folder / name) for name in stale):
        return (
            None
            if exporting
            else f"holds a {' and a '.join(stale)}, which only `export` would keep up to date."
        )
    return f"holds {', '.join(stale)}, which would no longer match the weights." if stale else None


def fresh_network(card: Card, build: Build | None = None) -> nn.Module:
    """The dense network of `card`, with new weights."""
    classes = len(card.classes)
    if build is not None:  # a copy, as the function may return one network each time
        return around(
            lambda: copy_of(call_builder(build, card.options.get(LOGITS, classes))), classes, card.options
        )
    if split_function(card.name):
        raise InputError(
            f"This model is of your own class ({card.name}), and opening a folder never runs code that it "
            f"names. Use hyperprune.load(folder, build=function), or an ONNX file of it."
        )
    return around(lambda: build_network(card.name, classes, card.options), classes, card.options)


def apply_cuts(net: nn.Module, cuts: list[dict[str, Any]]) -> nn.Module:
    for cut in map(Cut.from_json, cuts):
        remember(cut.apply(net), cut)
    return net


def restore_weights(net: nn.Module, path: Path) -> None:
    try:
        load_state(net, stored_weights(path))
    except RuntimeError as error:
        problems = some(line.strip()[:300] for line in str(error).splitlines()[1:])
        raise InputError(
            f"{path}: does not fit the model:\n{problems}\nBuild it, and keep {CARD}, as it was saved."
        ) from None


def apply(folder: str | os.PathLike[str], model: nn.Module, weights: bool = True) -> nn.Module:
    """A copy of the dense `model`, cut as the folder's network is, and with its `weights` unless false."""
    content = card_content(Path(folder))
    if was_parallel(name for cut in content["cuts"] for name in Cut.from_json(cut).tensors) and not hasattr(
        model, "module"
    ):
        return apply(folder, nn.ModuleDict({"module": model}), weights).get_submodule("module")
    net = adapted(duplicate(model), len(content.get("classes", ())), content.get("options", {}))
    net = catch_up(net, content["cuts"])
    if weights:
        restore_weights(net, Path(folder, WEIGHTS))
        if content.get("units"):
            net.register_forward_hook(InUnits(**(read_card(Path(folder)).units or {})))
    return handed_back(net)


def load_model(folder: Path, build: Build | None = None) -> Model:
    card = read_card(folder)
    with torch.random.fork_rng(devices=[]):
        try:
            net = fresh_network(card, build)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            if build is not None or isinstance(error, InputError):
                raise
            raise damaged(folder, f"its `options` build no {card.name} ({gist(error)})") from None
    try:
        apply_cuts(net, card.cuts)
    except InputError as error:
        raise InputError(f"{folder / CARD}: {error}") from None
    restore_weights(net, folder / WEIGHTS)
    return Model(net, card).eval()


def load(folder: str | os.PathLike[str], build: Build | None = None) -> nn.Module:
    """Open a model folder, in eval mode. The model takes float32 images in [0, 1] and returns logits,
    for regression values in the labels' own units, or for detection each picture's boxes, scores and labels.

    One that was trained on arrays as they are takes those, as float32 in their own shape and units.
    A model of your own class needs `build`, the function that `model.name` named. For a folder saved from
    `prune`, `build` is called without arguments, and the model takes what yours does. A class of
    transformers' own needs none.
    """
    content = card_content(Path(folder))
    if "name" not in content and (build is not None or ENTRY in content):
        return apply(folder, build() if build else dense_network(Path(folder), content[ENTRY])).eval()
    model = load_model(Path(folder), build)
    if model.card.cuts:
        handed_back(model.net)
    # A function may ignore num_classes.
    if build is not None and not (model.card.outputs or model.card.detects):
        try:
            with torch.no_grad():
                count = model(model.example()).shape[1]
        except RuntimeError as error:
            raise damaged(Path(folder), f"the network fails on `input_shape` ({gist(error)})") from None
        require_logits(Path(folder), model.card, count)
    return Detector(model.net, model.card).eval() if model.card.detects else model


def require_logits(folder: Path, card: Card, count: int) -> None:
    if count != len(card.classes):
        raise damaged(folder, f"it names {len(card.classes)} classes, and the network has {count}")
