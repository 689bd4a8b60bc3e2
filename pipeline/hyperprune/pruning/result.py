"""What `hyperprune.prune` returns."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError
from hyperprune.runtimes.onnx_file import call_to_onnx
from hyperprune.store.folder import save_bare
from hyperprune.structure import Cost, Cut, Structure, count_cost
from hyperprune.structure.calls import Call, Example


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)  # a smaller copy, of the model's own class
    structure: Structure = field(repr=False)
    cost: Cost[int]  # of the pruned parts
    dense_cost: Cost[int]
    model_cost: Cost[int] | None  # of the whole model, unless the loss never runs that
    dense_model_cost: Cost[int] | None
    _cut: Cut = field(repr=False)
    _call: Call | None = field(repr=False)  # of the whole model, with a few examples

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the cut and `model`'s present weights, for `hyperprune.apply` or `hyperprune.load`."""
        require_type("folder", folder, str | os.PathLike, "a path")
        save_bare(self.model, self._cut, Path(folder))

    def export(self, folder: str | os.PathLike[str], example_input: Example | None = None) -> None:
        """Write what `save` does, and a `model.onnx` whose outputs are checked against `model`'s.

        It takes the tensors that the loss passed to the model, or else those of `example_input`.
        """
        require_type("folder", folder, str | os.PathLike, "a path")
        call = self._call if example_input is None else Call.of(self.model, example_input)
        if call is None or not call.tensors:
            raise InputError("example_input: export needs a batch that the whole model takes. Give one.")
        model, batched = _batched(self.model, call)
        save_bare(
            self.model, self._cut, Path(folder), partial(call_to_onnx, model, batched, model is self.model)
        )


def require_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InputError(f"{name}: expected {wanted}, not {type(value).__name__}.")


def whole_cost(model: nn.Module, call: Call | None) -> Cost[int] | None:
    try:
        return count_cost(*_batched(model, call)) if call else None
    except InputError:  # it takes this call in training mode only
        return None


def takes_pictures(call: Call) -> bool:
    """Whether it starts with a list of C×H×W pictures, as for torchvision's detectors."""
    first = next(iter((*call.args, *call.kwargs.values())), None)
    listed = first if isinstance(first, list | tuple) and first else [None]
    return all(isinstance(x, Tensor) and x.ndim == 3 and len(x) in (1, 3) for x in listed)


def _batched(model: nn.Module, call: Call) -> tuple[nn.Module, Call]:
    """A model of a list of pictures as one of a batch, of its first picture."""
    return (_OnList(model), Call([call.tensors[0][None]])) if takes_pictures(call) else (model, call)


class _OnList(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pictures: Tensor) -> Any:
        return self.model(list(torch.unbind(pictures)))
