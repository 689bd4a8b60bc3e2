"""Choosing the device and the precision, and setting this process up to be fast."""

import ctypes
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from hyperprune.errors import InputError, gist
from hyperprune.protocols import Replica

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in _DTYPES.items()}
_GRANTS = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The others wait while the first process times or exports networks, and NCCL would allow it ten minutes.
# A process that dies is noticed at once, by torchrun.
_PATIENCE = timedelta(hours=6)
_OTHER_BUILD = (
    "Install a PyTorch that suits the GPU and its driver (docs/gpu.md), "
    "or set engine.device=cpu to train on the CPU."
)


def join(device: str) -> Replica:
    """Take this process's place in the job that torchrun started."""
    local, here = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    chosen = torch.device("cpu")
    if device != "cpu" and not torch.cuda.is_available() and (wanted := _gpus_wanted(device)):
        raise InputError(
            f"engine.device: {wanted}, but CUDA cannot be used: {_why_no_cuda()}. {_OTHER_BUILD}"
        )
    if device != "cpu" and torch.cuda.is_available():
        if (gpus := torch.cuda.device_count()) < here:
            raise InputError(
                f"launch.processes: {here} processes need a GPU each, and {gpus} are visible. "
                "Use fewer processes, or set engine.device=cpu."
            )
        chosen = torch.device("cuda", local)
        _take(chosen)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Replica(device=chosen)
    if chosen.type == "cuda":
        dist.init_process_group("nccl", timeout=_PATIENCE, device_id=chosen)
    else:
        dist.init_process_group("gloo", timeout=_PATIENCE)
    return Replica(dist.get_rank(), dist.get_world_size(), chosen)


def _take(gpu: torch.device) -> None:
    """PyTorch also lists a GPU that it has no kernels for, or that another program has filled."""
    try:
        torch.cuda.set_device(gpu)
        torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        busy = "Free it, or choose another with CUDA_VISIBLE_DEVICES."
        raise InputError(
            f"engine.device: PyTorch {torch.__version__} cannot use the {torch.cuda.get_device_name(gpu)} "
            f"({gist(error)}). {_OTHER_BUILD if 'kernel image' in str(error) else busy}"
        ) from None


def name_of(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def peak_bytes(device: torch.device) -> int | None:
    """The most that PyTorch has reserved on a GPU."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None


def _gpus_wanted(device: str) -> str | None:
    """How this job came by its GPUs. Its launch has put those of the machine into CUDA_VISIBLE_DEVICES."""
    if device == "cuda":
        return "is cuda"
    for name in _GRANTS:
        value = os.environ.get(name, "").strip()
        if value not in ("", "-1", "NoDevFiles") and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"is auto, and this job was granted GPUs ({name}={value})"
    return None


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} was built without it"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return gist(error).rstrip(".")
    return "PyTorch finds no GPU"


def tune(threads: int) -> None:
    """Process-wide settings, so only for processes that are ours."""
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = False  # a GPU that has TF32 trains in bf16, unless fp32 is asked for
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc hands large blocks back to the kernel, so every step would fault its activations in anew.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def be_deterministic() -> None:
    """For CUDA, before its first use. PyTorch warns of each operation that has no repeatable kernel."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.use_deterministic_algorithms(True, warn_only=True)


def release_memory() -> None:
    """Between phases with blocks of other sizes, where what glibc keeps would only add to the peak."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d | nn.Conv3d) and module.groups == module.in_channels > 1


def compute_dtype(precision: str, device: torch.device, network: nn.Module | None = None) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if network is not None and any(map(_is_depthwise, network.modules())):
        return torch.float32  # in bf16, their backward pass on the CPU costs more than all else saves
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32
