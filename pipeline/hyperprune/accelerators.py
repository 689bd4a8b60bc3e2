"""Where a GPU differs from the CPU: rounding, generators, queued work, and the lack of float64."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor


@contextmanager
def no_tf32() -> Iterator[None]:
    """Within it, float32 is float32. By default, NVIDIA's convolutions keep only ten bits of their inputs.

    PyTorch has old switches and new ones, and refuses to read an old one that a new one contradicts.
    """
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restore:
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                restore.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        for kernels in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
            if kernels.fp32_precision == "tf32":
                restore.callback(setattr, kernels, "fp32_precision", "tf32")
                kernels.fp32_precision = "ieee"
        yield


def for_float64(x: Tensor) -> Tensor:
    """`x` where it can become float64, which Apple's GPUs lack."""
    return x.cpu() if x.device.type == "mps" else x


def double(x: Tensor) -> Tensor:
    """In float64, and so perhaps on the CPU."""
    return for_float64(x).double()


def seed_generators(seed: int, device: torch.device) -> None:
    """The CPU's and that of `device`, but no other GPU's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards, the generators of the CPU and of `device` are as they were."""
    if device.type in ("cuda", "mps"):
        return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([])


def synchronise(device: torch.device) -> None:
    """Wait for the work that is queued, so that a clock sees it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The global generators of torch, NumPy and Python, for the user's code. Afterwards they are restored."""
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        with forked_generators(device):
            seed_generators(seed, device)
            np.random.seed(divmod(seed, 2**32))
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)
