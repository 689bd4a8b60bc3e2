"""An exponential moving average of the weights, which is validated and handed on in their place."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hyperprune.protocols import Batch, Replica, Source, Task

_CALIBRATION_BATCHES = 16
_WARM = 10  # the average reaches back about a ninth of the steps so far, until its decay is met


class Latest:
    """No average: the weights stand for themselves."""

    def update(self, done: int) -> None:
        """After so many steps."""

    def adopt(self) -> None:
        """Give the task the weights that are handed on."""

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """Afterwards, training goes on as if nothing had happened."""
        yield

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Average(Latest):
    """The trained weights' BatchNorm statistics do not suit it, so it takes its own from `calibration`."""

    def __init__(self, task: Task, decay: float, calibration: Callable[[], Iterable[Batch]]) -> None:
        self._task, self._decay, self._calibration = task, decay, calibration
        self._weights: list[Tensor] = [each for each in task.module.parameters() if each.requires_grad]
        self._means = [each.detach().clone() for each in self._weights]

    def update(self, done: int) -> None:
        decay = min(self._decay, done / (done + _WARM - 1))
        get_ema_multi_avg_fn(decay)(self._means, self._weights, done)

    def adopt(self) -> None:
        norms = (each for each in self._task.module.modules() if isinstance(each, _BatchNorm))
        _copy(self._weights, self._means)
        with _kept([buffer for norm in norms if not norm.training for buffer in norm.buffers()]):
            self._task.calibrate(self._calibration())

    @contextmanager
    def adopted(self) -> Iterator[None]:
        with _kept([*self._weights, *self._task.module.buffers()]):
            self.adopt()
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _copy(self._means, state["average"])


def average_for(task: Task, data: Source, seed: int, replica: Replica) -> Latest:
    own = task.optimisers.get("train")
    if own is None or not own.ema:
        return Latest()
    size = max(2 * replica.count, own.batch_size // own.accumulate)
    return Average(task, own.ema, lambda: islice(data.feed(size, seed, "calibration"), _CALIBRATION_BATCHES))


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@contextmanager
def _kept(tensors: list[Tensor]) -> Iterator[None]:
    before = [each.detach().clone() for each in tensors]
    yield
    _copy(tensors, before)
