"""BatchNorm statistics from batches that are each unlike the whole: of one class, or of one example."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.protocols import Batch
from hyperprune.structure.hooks import watching


class _Reached(BaseException):
    """Ends a pass early. It is no `Exception`, so that it gets past the model's own handlers."""


def norms_of(model: nn.Module) -> dict[str, Any]:
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, _BatchNorm) and module.running_mean is not None
    }


@torch.no_grad()
def recalibrate_in_turn(
    model: nn.Module, batches: Callable[[], Iterable[Batch]], run: Callable[[Batch], Any]
) -> None:
    """Give each norm the moments of all its inputs, once those before it are set. They run in eval mode."""
    norms, order = norms_of(model), list[str]()
    with watching(norms, lambda path, *_: order.append(path), before=True):
        for batch in batches():
            run(batch)
    for path in dict.fromkeys(order):
        if (sums := _sums(norms[path], batches(), run)) is not None:
            count, first, second = sums
            norms[path].running_mean.copy_(first / count)
            norms[path].running_var.copy_((second - first**2 / count).clamp_min(0) / (count - 1).clamp_min(1))


def _sums(norm: nn.Module, batches: Iterable[Batch], run: Callable[[Batch], Any]) -> Tensor | None:
    """For each channel that reaches `norm`, the sums of its values to the powers 0, 1 and 2."""
    parts = []

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].transpose(0, 1).flatten(1).double()
        parts.append(torch.stack([x.pow(power).sum(1) for power in range(3)]))
        raise _Reached

    with norm.register_forward_pre_hook(note):
        for batch in batches:
            with suppress(_Reached):
                run(batch)
    return torch.stack(parts).sum(0) if parts else None
