"""Models inside DataParallel or DistributedDataParallel."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def undistributed(model: nn.Module) -> nn.Module:
    """A copy of DistributedDataParallel would wait for the other processes, and its buckets fit no cut."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def was_parallel(names: Iterable[str]) -> bool:
    """Whether these are the names of tensors in such a wrapper."""
    return {name.partition(".")[0] for name in names} == {"module"}


@contextmanager
def one_replica() -> Iterator[None]:
    """DataParallel just calls its module. Its threads would run without the gates, and unrecorded."""

    def forward(self: nn.DataParallel[Any], *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)

    wrapper: Any = nn.DataParallel
    before, wrapper.forward = wrapper.forward, forward
    try:
        yield
    finally:
        wrapper.forward = before
