"""A way round a faulty CPU kernel.

With AVX2, oneDNN (as of torch 2.14) corrupts memory in the backward pass of a strided 1×1 convolution of
fewer than 8 channels in the channels-last layout. Pruning makes such layers out of a ResNet's shortcuts.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_AFFECTED = torch.backends.cpu.get_cpu_capability() == "AVX2"
_LANES = 8


class _Subsampling(TorchFunctionMode):
    """Skips the pixels first and convolves with stride 1, which gives the same."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and len(args) == 7:  # as nn.Conv2d calls it
            x, weight, bias, stride, padding, *rest = args
            narrow = weight.shape[1] < _LANES and weight.shape[2:] == (1, 1)
            if narrow and padding == (0, 0) and isinstance(stride, tuple) and max(stride) > 1:
                args = (x[..., :: stride[0], :: stride[-1]], weight, bias, (1, 1), padding, *rest)
        return func(*args, **(kwargs or {}))


def sound_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """For a forward pass that may be differentiated."""
    exporting = torch.jit.is_tracing() or torch.compiler.is_compiling()
    needed = _AFFECTED and device.type == "cpu" and torch.is_grad_enabled() and not exporting
    return _Subsampling() if needed else nullcontext()
