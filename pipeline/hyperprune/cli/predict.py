"""`hyperprune predict`: what the model makes of each image, video or array."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperprune.cli.destination import without_predictions
from hyperprune.config.data import SPATIAL
from hyperprune.data.images import BrokenImageError, images_in, load_input
from hyperprune.data.npy import arrays_in, examples_in
from hyperprune.errors import InputError, gist
from hyperprune.models.model import Card
from hyperprune.plan.jobs import CONFIDENT
from hyperprune.runtimes.onnx_file import forward_in, session
from hyperprune.stages.shipping import shipped
from hyperprune.store.cards import damaged, is_shape, read_card
from hyperprune.store.folder import load_model, require_logits
from hyperprune.store.onnx_data import ONNX
from hyperprune.structure.calls import tensors_in
from hyperprune.workflow.machine import within_quota

Reader = Callable[[Path], Iterable[tuple[str, Tensor]]]  # a file's examples, each with its place there
Answer = Callable[[Path, Path, list[Tensor]], list[list[str]]]  # from a file, its name and outputs: lines


def predict(target: Path, files: list[Path], top: int | None, threshold: float | None, output: Path) -> int:
    """`target` is a model folder, or an ONNX file in one.

    A file that cannot be read is named, and the others are still answered. Outputs that are no labels are
    written into the folder `output`.
    """
    named = target.suffix == ".onnx" and not target.is_dir()
    folder, onnx = (target.parent, target) if named else (target, shipped(target))
    card, status = read_card(folder), 0
    if threshold is not None and not card.detects:
        raise InputError(f"--threshold: is for detectors, and {folder} holds none. Leave it out.")
    if top and card.task == "segmentation":
        raise InputError(f"--top: {folder} holds a segmenter, which gives a pixel one class. Leave it out.")
    kind, find, read = _reader(folder, card)
    model = _model(folder, onnx, card)
    if onnx and onnx != target and onnx.name != ONNX:
        print(f"Running {onnx}. For float32, name {folder / ONNX}.", file=sys.stderr)
    found: list[tuple[Path, Path]] = []  # each file, and its path within what was given
    for given in files:
        if not (paths := without_predictions(find(given), given) if given.is_dir() else [given]):
            print(f"error: {given}: holds no {kind}. Check the path.", file=sys.stderr)
            status = 2
        found += [(path, path.relative_to(given) if path != given else Path(path.name)) for path in paths]
    answer = _answer(folder, card, dict(found), top, threshold, output)
    for path, name in found:
        try:
            for row, outputs in _outputs(folder, card, model, read, path):
                for line in answer(path, Path(f"{name}{row}"), outputs):
                    print(f"{path}{row}", *line, sep="\t")
        except (_FileError, BrokenImageError) as error:
            print(f"error: {error}", file=sys.stderr)
            status = 2
    return status


def _answer(
    folder: Path, card: Card, names: dict[Path, Path], top: int | None, threshold: float | None, output: Path
) -> Answer:
    if card.task in SPATIAL:
        from hyperprune.cli.spatial import Boxes, Masks

        least = CONFIDENT if threshold is None else threshold
        return Boxes(card, names, output, least, top) if card.detects else Masks(folder, card, names, output)
    if card.outputs:
        arrays = _Arrays(card, output)
        return lambda _, name, outputs: [arrays(name, outputs)]
    return lambda _, name, outputs: [_labels(folder, card, top, outputs)]


class _FileError(InputError):
    """One of the files cannot be answered, and the others still can."""


def _outputs(
    folder: Path, card: Card, model: Callable[[Tensor], Any], read: Reader, path: Path
) -> Iterator[tuple[str, list[Tensor]]]:
    """For each example in the file."""
    try:
        for row, example in read(path):
            if list(example.shape) != card.input_shape:
                raise ValueError(f"it gives {list(example.shape)}, not `input_shape`")
            outputs = [x[0] for x in tensors_in(model(example[None].contiguous()))]
            if not all(x.isfinite().all() for x in outputs):
                break
            yield row, outputs
        else:
            return
    except InputError as error:
        raise _FileError(str(error)) from None
    except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise damaged(folder, f"`preprocess` makes no input for the network ({gist(error)})") from None
    raise InputError(
        f"{folder}: the model's outputs for {path}{row} are not finite, so its weights are damaged or "
        "its training diverged. Use another model, or train again at a lower rate."
    )


def _labels(folder: Path, card: Card, top: int | None, outputs: list[Tensor]) -> list[str]:
    (logits,) = outputs
    require_logits(folder, card, len(logits))
    if card.task == "regression":
        return [f"{name}\t{value:.8g}" for name, value in zip(card.classes, logits.tolist(), strict=True)]
    if card.task == "multilabel":
        best = logits.sigmoid().topk(min(top or int((logits > 0).sum()), len(card.classes)))
    else:
        best = logits.softmax(0).topk(min(top or 1, len(card.classes)))
    return [f"{card.classes[i]}\t{p:.3f}" for p, i in zip(*best, strict=True)]


class _Arrays:
    """Writes each picture's outputs, by their names, into an `.npz` file that is named after it."""

    def __init__(self, card: Card, folder: Path) -> None:
        self._names, self._folder, self._written = list(card.outputs or ()), folder, set[Path]()

    def __call__(self, name: Path, outputs: list[Tensor]) -> list[str]:
        if (file := self._folder / f"{name}.npz") in self._written:
            raise InputError(f"{file}: two pictures have this name. Give their folder, or another --output.")
        self._written.add(file)
        arrays: dict[str, Any] = dict(zip(self._names, map(Tensor.numpy, outputs), strict=True))
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            np.savez(file, **arrays)
        except OSError as error:
            raise InputError(f"--output: {file} cannot be written ({error.strerror}). Change it.") from None
        return [str(file)]


def _reader(folder: Path, card: Card) -> tuple[str, Callable[[Path], list[Path]], Reader]:
    """What the model takes, how to find those in a folder, and how to read one."""
    if card.as_is:
        return ".npy files", arrays_in, partial(examples_in, shape=tuple(card.input_shape))
    if "video" not in card.options:
        stored, crop = (card.preprocess.get(name, []) for name in ("stored", "crop"))
        if not (is_shape(stored, 3) and is_shape(crop, 2) and crop[0] <= stored[0] and crop[1] <= stored[1]):
            raise damaged(folder, "`preprocess` has no `stored` size with a `crop` inside it")
        shape = card.input_shape[0], card.input_shape[1], card.input_shape[2]
        return "images", images_in, lambda path: [("", load_input(path, card.preprocess, shape))]
    from hyperprune.data.video import VIDEO_SUFFIXES, load_clip

    def videos_in(folder: Path) -> list[Path]:
        files = (path for path in sorted(folder.rglob("[!.]*")) if path.suffix.lower() in VIDEO_SUFFIXES)
        return list(files) or ([folder] if images_in(folder) else [])  # a folder of frames is one video

    return "videos", videos_in, lambda path: [("", load_clip(path, card.preprocess))]


def _model(folder: Path, onnx: Path | None, card: Card) -> Callable[[Tensor], Any]:
    """The ONNX file where there is one, since it needs none of the user's code."""
    if "space" in card.options and "genotype" not in card.options:
        raise InputError(
            f"{folder}: is a supernet, which has yet to choose its layers. Give a `retrain` folder."
        )
    if onnx is None:
        network = torch.no_grad()(load_model(folder))
        return (lambda images: network(images).detections()) if card.detects else network
    try:
        runtime = session(onnx, within_quota(torch.get_num_threads()))
    except Exception as error:
        raise InputError(f"{onnx}: cannot be read ({gist(error)}). Copy it again.") from None
    if (shape := runtime.get_inputs()[0].shape[1:]) != card.input_shape:
        raise damaged(folder, f"`input_shape` is not that of {onnx.name}, {shape}")
    return forward_in(runtime)
