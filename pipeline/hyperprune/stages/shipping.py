"""A model folder's file to ship: which it is, and running it."""

from pathlib import Path

import torch

from hyperprune.config.budget import Budget
from hyperprune.errors import HyperpruneError
from hyperprune.protocols import Forward
from hyperprune.runtimes.onnx_file import forward_in, session
from hyperprune.store.onnx_data import INT8_ONNX, ONNX, size_of


def shipped(folder: Path) -> Path | None:
    """The INT8 file if there is one. A model that cannot be exported has neither."""
    return next(filter(Path.exists, (folder / INT8_ONNX, folder / ONNX)), None)


def described(folder: Path) -> dict[str, str | int | None]:
    """For the folder's row."""
    file = shipped(folder)
    return {
        "precision": "int8" if file and file.name == INT8_ONNX else "fp32",
        "size_bytes": size_of(file) if file else None,
        "onnx": str(file) if file else None,
    }


def forward_of(file: Path, batch_size: int) -> Forward:
    """An INT8 file runs on `batch_size` examples at a time, as it may take its ranges from each batch."""
    return forward_in(session(file, torch.get_num_threads()), batch_size if file.name == INT8_ONNX else None)


def require_size(folder: Path, budget: Budget) -> None:
    if budget.resource != "size":
        return
    if (file := shipped(folder)) is None:
        raise HyperpruneError(f"{budget} cannot be met, as the network has no ONNX file. Use params=.")
    if (size := size_of(file)) > budget.ceiling(0):
        raise HyperpruneError(
            f"{file.name} would have {size:,} bytes, which is over {budget}, so it was not published. "
            "Ask for a slightly smaller size, which makes the search cut more."
        )
