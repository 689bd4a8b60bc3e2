"""BatchNorm statistics: searching without the stored ones, and estimating them again after a cut."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.protocols import Batch
from hyperprune.structure.hooks import watching


@contextmanager
def untracked(model: nn.Module) -> Iterator[list[_BatchNorm]]:
    """BatchNorm normalises by the batch, and neither reads nor writes its buffers."""
    norms = {m: m.training for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats}
    for norm in norms:
        norm.training, norm.track_running_stats = True, False
    try:
        yield list(norms)
    finally:
        for norm, mode in norms.items():
            norm.training, norm.track_running_stats = mode, True


@contextmanager
def frozen(model: nn.Module, batch_statistics: bool, keep_mode: bool = False) -> Iterator[list[_BatchNorm]]:
    """Eval mode without gradients. With `batch_statistics`, BatchNorm is `untracked`.

    `keep_mode` is for a model that computes its loss only in training mode. Yields the BatchNorm layers that
    were switched over.
    """
    modes = {module: module.training for module in model.modules()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    (model if keep_mode else model.eval()).requires_grad_(False)
    dropouts = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    for recurrent in dropouts:  # cuDNN back-propagates through these only in training mode
        recurrent.training, recurrent.dropout = True, 0.0
    try:
        with untracked(model if batch_statistics else nn.Module()) as norms:
            yield norms
    finally:
        for recurrent, dropout in dropouts.items():
            recurrent.dropout = dropout
        for module, mode in modes.items():
            module.training = mode
        for parameter in trained:
            parameter.requires_grad_(True)


@torch.no_grad()
def recalibrate(
    model: nn.Module, batches: Iterable[Batch], run: Callable[[Batch], Any], keep_mode: bool = False
) -> None:
    """Set the running statistics to their plain mean over `batches`, each of which `run` feeds to `model`.

    Every call counts alike, as in training, where a norm is called for each level of a pyramid.
    """
    calls = Counter[str]()

    def weigh(name: str, norm: Any, _: Any) -> None:
        calls[name] += 1
        norm.momentum = 1 / calls[name]

    with frozen(model, batch_statistics=True, keep_mode=keep_mode) as norms:
        momenta = {norm: norm.momentum for norm in norms}
        with watching({str(number): norm for number, norm in enumerate(norms)}, weigh, before=True):
            for count, batch in enumerate(batches if norms else (), 1):
                for norm in norms:  # code that calls its `forward` passes no hook
                    norm.track_running_stats, norm.momentum = True, 1 / count
                run(batch)
        for norm, momentum in momenta.items():
            norm.momentum = momentum
