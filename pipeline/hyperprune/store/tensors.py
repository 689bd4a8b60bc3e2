"""A state dict in a safetensors file. A module's extra state, which need be no tensor, goes in its header."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from hyperprune.errors import InputError, gist
from hyperprune.files import replacing

_EXTRA = "extra_state"


def save_weights(weights: Mapping[str, Any], path: Path, notes: Mapping[str, str] | None = None) -> None:
    tensors = {
        key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in weights.items()
        if torch.is_tensor(value)
    }
    content = save(tensors, {**(notes or {}), **extra_state(weights)} or None)
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def extra_state(weights: Mapping[str, Any]) -> dict[str, str]:
    """The header's entry for what is no tensor. It must be data that reads back without running code."""
    if not (others := {key: value for key, value in weights.items() if not torch.is_tensor(value)}):
        return {}
    try:
        torch.save(others, file := io.BytesIO())
        _decoded(text := base64.b64encode(file.getvalue()).decode())
    except Exception:
        raise InputError(
            f"The model's {', '.join(others)} cannot be stored without pickled code. "
            "Have get_extra_state return numbers, text or tensors, or lists and dicts of those."
        ) from None
    return {_EXTRA: text}


def _decoded(text: str) -> dict[str, Any]:
    return torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)


def stored_weights(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            extra = (file.metadata() or {}).get(_EXTRA)
            return {key: file.get_tensor(key) for key in file.offset_keys()} | (
                _decoded(extra) if extra else {}
            )
    except Exception as error:
        raise InputError(f"{path}: cannot be read ({gist(error)}). Copy it again.") from None


def notes_of(path: Path) -> dict[str, str]:
    """Empty for a file of any other kind."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return {}
