"""A model folder's file to ship: which it is, and running it."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hyperprune.config.budget import Budget
from hyperprune.errors import HyperpruneError
from hyperprune.protocols import Forward
from hyperprune.runtimes.onnx_file import INPUT, session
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
    runtime = session(file, torch.get_num_threads())

    def forward(inputs: Tensor) -> Tensor | list[Tensor]:
        parts = inputs.cpu().contiguous().split(batch_size if file.name == INT8_ONNX else len(inputs))
        columns = zip(*(runtime.run(None, {INPUT: part.numpy()}) for part in parts), strict=True)
        outputs = [torch.from_numpy(np.concatenate(each)).to(inputs.device) for each in columns]
        return outputs if len(outputs) > 1 else outputs[0]

    return forward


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
