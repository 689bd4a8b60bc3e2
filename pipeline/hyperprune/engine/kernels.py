"""Ways round two faulty kernels.

With AVX2, oneDNN (as of torch 2.14) corrupts memory in the backward pass of a strided 1×1 convolution of
fewer than 8 channels in the channels-last layout. Pruning makes such layers out of a ResNet's shortcuts.

Before torch 2.14, CUDA's average pooling has wrong gradients if it is padded and channels-last, and gives no
error: https://github.com/pytorch/pytorch/issues/188344. DARTS's cells and Inception have such layers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion

_AFFECTED = torch.backends.cpu.get_cpu_capability() == "AVX2"
_POOLING_AFFECTED = TorchVersion(torch.__version__) < "2.14"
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


class _PlainPooling(TorchFunctionMode):
    """Pools in the plain layout. The 1-D pooling runs on the 2-D kernel."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.avg_pool2d and func is not F.avg_pool1d:
            return func(*args, **kwargs)
        named = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False)) | kwargs
        x, padding = named["input"], named.get("padding", 0)
        if not any(padding if isinstance(padding, tuple | list) else [padding]):
            return func(*args, **kwargs)
        plain = x.clone(memory_format=torch.contiguous_format)  # `contiguous` leaves one channel's strides
        pooled = func(plain, *args[1:], **kwargs) if args else func(**kwargs | {"input": plain})
        return pooled.contiguous(memory_format=torch.channels_last) if _is_channels_last(x) else pooled


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def sound_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """For a forward pass that may be differentiated."""
    if torch.is_grad_enabled() and not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        if _AFFECTED and device.type == "cpu":
            return _Subsampling()
        if _POOLING_AFFECTED and device.type == "cuda":
            return _PlainPooling()
    return nullcontext()
