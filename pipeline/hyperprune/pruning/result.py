"""What `hyperprune.prune` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.runtimes.onnx_file import call_to_onnx, feeds_for
from hyperprune.runtimes.quantisation import Quantisation, tune
from hyperprune.store.folder import save_bare
from hyperprune.store.onnx_data import INT8_ONNX, ONNX, Onnx, size_of
from hyperprune.structure import Cost, Cut, Structure, count_cost
from hyperprune.structure.calls import Call, Example


@dataclass(frozen=True)
class Shipping:
    """What a goal asks of the file to ship."""

    how: Quantisation | None = None  # if that is in INT8
    calls: Sequence[Call] = ()  # of the whole model on training data, to calibrate on
    latency: LatencyConfig = field(default_factory=LatencyConfig)
    speedup: float | None = None  # that INT8 must give over the float file
    size: int | None = None  # the most bytes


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
    levers: tuple[str, ...] = ("width",)  # those that were used
    _shipping: Shipping = field(default_factory=Shipping, repr=False)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the cut and `model`'s present weights, for `hyperprune.apply` or `hyperprune.load`."""
        require_type("folder", folder, str | os.PathLike, "a path")
        save_bare(self.model, self._cut, Path(folder))

    def export(self, folder: str | os.PathLike[str], example_input: Example | None = None) -> None:
        """Write what `save` does, and a `model.onnx` whose outputs are checked against `model`'s.

        It takes the tensors that the loss passed to the model, or else those of `example_input`. Where INT8
        was chosen, `model.int8.onnx` is the file to ship, calibrated for the present weights.
        """
        require_type("folder", folder, str | os.PathLike, "a path")
        call = self._call if example_input is None else Call.of(self.model, example_input)
        if call is None or not call.tensors:
            raise InputError("example_input: export needs a batch that the whole model takes. Give one.")
        save_bare(self.model, self._cut, Path(folder), partial(self._files, call))

    def _files(self, call: Call) -> dict[str, Onnx]:
        (model, call), goal = as_batch(self.model, call), self._shipping
        files = {ONNX: (onnx := call_to_onnx(model, call, model is self.model))}
        if goal.how:
            feeds = feeds_for(onnx, model, call, [as_batch(self.model, each)[1] for each in goal.calls])
            if not feeds:
                raise InputError(
                    "example_input: INT8 is calibrated on what the loss passed to the model, which lacks "
                    "some of these inputs. Give only those that it passed."
                )
            files[INT8_ONNX] = tune(onnx, feeds, goal.latency, goal.how, goal.speedup, goal.size).file
        if goal.size is not None and (size := size_of(files.get(INT8_ONNX, onnx))) > goal.size:
            raise HyperpruneError(
                f"Nothing was written, as the file would have {size:,} bytes, over the goal's {goal.size:,}. "
                "Export the model as it was pruned, on the same inputs, or prune to a smaller size."
            )
        return files


def require_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InputError(f"{name}: expected {wanted}, not {type(value).__name__}.")


def whole_cost(model: nn.Module, call: Call | None) -> Cost[int] | None:
    try:
        return count_cost(*as_batch(model, call)) if call else None
    except InputError:  # it takes this call in training mode only
        return None


def takes_pictures(call: Call) -> bool:
    """Whether it starts with a list of C×H×W pictures, as for torchvision's detectors."""
    first = next(iter((*call.args, *call.kwargs.values())), None)
    listed = first if isinstance(first, list | tuple) and first else [None]
    return all(isinstance(x, Tensor) and x.ndim == 3 and len(x) in (1, 3) for x in listed)


def as_batch(model: nn.Module, call: Call) -> tuple[nn.Module, Call]:
    """A model of a list of pictures as one of a batch, of its first picture."""
    return (_OnList(model), Call([call.tensors[0][None]])) if takes_pictures(call) else (model, call)


class _OnList(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pictures: Tensor) -> Any:
        return self.model(list(torch.unbind(pictures)))
