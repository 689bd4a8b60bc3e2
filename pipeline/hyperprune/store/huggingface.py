"""The transformers folder inside a model folder: config, labels, weights and preprocessor."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hyperprune.data.framing import Framing
from hyperprune.files import write_text
from hyperprune.models.hf.network import library
from hyperprune.models.hf.processor import follow
from hyperprune.models.model import Card, Model
from hyperprune.models.units import folded
from hyperprune.structure.pretrained.building import apart
from hyperprune.structure.pretrained.describing import Undescribed
from hyperprune.structure.pretrained.proof import proved
from hyperprune.structure.pretrained.saving import save_plain

log = logging.getLogger("hyperprune")
_PROCESSOR = "preprocessor_config.json"


def save_transformers(model: Model, folder: Path) -> None:
    """Nothing is written unless the network's config can describe it."""
    if (net := folded(model)) is None:
        log.debug("there is no folder for from_pretrained, as no layer can take the targets' units")
        return
    try:
        found = proved(net)
    except Undescribed as cause:
        log.debug("there is no folder for from_pretrained, as %s", cause)
        return
    with _quietly():
        save_plain(net, found, folder)
        for settings in _processors(model.card):
            if settings is not None:
                write_text(folder / _PROCESSOR, json.dumps(settings, indent=2) + "\n")
            if _feeds_as(folder, model.card):
                return
    (folder / _PROCESSOR).unlink()
    log.warning(
        "no image processor feeds the network as this run does, so %s/ has none. "
        "Follow `preprocess`, `mean` and `std` of the model.json beside it.",
        folder.name,
    )


@contextmanager
def _quietly() -> Iterator[None]:
    bars = library().logging
    shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        with apart():
            yield
    finally:
        if shown:
            bars.enable_progress_bar()


def _processors(card: Card) -> Iterator[dict[str, Any] | None]:
    """The model's own, which a timm model has in its config; then one for a run that set its own sizes."""
    yield card.options["hf"].get("processor")
    if card.task == "segmentation":
        yield {
            "image_processor_type": "SegformerImageProcessor",
            "size": dict(zip(("height", "width"), card.input_shape[1:], strict=True)),
            "image_mean": card.mean,
            "image_std": card.std,
        }
        return
    framing = Framing.of(card.preprocess)
    resize, crop = (dict(zip(("height", "width"), x, strict=True)) for x in (framing.resize, framing.crop))
    yield {
        "image_processor_type": "BitImageProcessor",
        "size": resize if framing.mode == "squash" else {"shortest_edge": framing.resize[0]},
        "crop_size": crop,
        "resample": Image.Resampling[framing.interpolation.upper()].value,
        "image_mean": card.mean,
        "image_std": card.std,
        "do_convert_rgb": len(card.mean) == 3,
    }


def _feeds_as(folder: Path, card: Card) -> bool:
    """Whether the processor that the folder gives frames and normalises as `card` does."""
    with suppress(OSError, ValueError, TypeError, LookupError):
        processor = library().AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        feed, ours = follow(processor, len(card.mean)), Framing.of(card.preprocess)
        if card.task == "segmentation":  # whatever size the pictures are stored at
            size = card.input_shape[1], card.input_shape[2]
            ours = Framing(size, size, "squash", "bilinear")
        framed = feed.framing is not None and feed.framing[:4] == ours[:4]
        # It reads the outputs of a detector and the like, for which no other processor could stand in.
        framed |= bool(card.outputs) and any(name.startswith("post_process_") for name in dir(processor))
        return (
            framed
            and feed.bgr == card.bgr
            and np.allclose([feed.mean, feed.std], [card.mean, card.std], 0, 1e-4)
        )
    return False
