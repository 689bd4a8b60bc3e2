"""A pretend GPU, so that mistakes with devices fail on a machine that has none.

    with pretend_gpu() as device:  # "cuda" works, and the product takes its CUDA branches
        ...

Tensors stay on the CPU. A mark on the storage says that one is on the GPU, and a function mode has `.device`,
`.to`, factories and generators tell that story. It enforces CUDA's rules:

- no operation mixes devices, but for scalars, indices and copies, and none gives NumPy a GPU's tensor;
- a generator is of its tensor's device, and only the CPU's memory can be pinned;
- NCCL takes dense tensors on the GPU (gloo runs underneath), and a pickled one would stay on its sender's;
- cuDNN back-propagates through a recurrent layer only in training mode;
- as before torch 2.14, a padded average pooling in the channels-last layout has no sound gradient.

With `tf32`, float32 convolutions round their inputs unless that is switched off, as on Ampere and later. The
kind "mps" has no float64. None of this can see kernels, streams, memory or speed.
"""

import sys
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

NAME, PEAK_BYTES = "Pretend GPU", 123_000_000
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}
_MAY_MIX |= {"backward", "grad", "is_same_size", "__deepcopy__", "_pack_padded_sequence", "tensor_split"}
_MOVES, _INDEXING = {"to", "cpu", "cuda", "type_as"}, {"__getitem__", "__setitem__", "index_put_"}
_RECURRENT, _CONVOLUTIONS = {"gru", "lstm", "rnn_tanh", "rnn_relu"}, {"conv1d", "conv2d", "conv3d"}
_Generator = torch.Generator
_library = torch.library.Library("aten", "IMPL")  # on CUDA, a recurrent layer with new weights calls this
_library.impl("_cudnn_rnn_flatten_weight", lambda weights, *_: weights[0].new_empty(0), "CPU")


def _tensors(things):
    found = []
    for thing in things:
        if isinstance(thing, Tensor):
            found.append(thing)
        elif isinstance(thing, list | tuple | dict):
            found += _tensors(thing.values() if isinstance(thing, dict) else thing)
    return found


def _marked(tensor, mark="on_gpu"):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), mark, False)


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type in ("cuda", "mps")


def _pinned(tensor):
    if _marked(tensor):
        raise RuntimeError("only dense CPU tensors can be pinned")
    tensor.untyped_storage().pinned = True
    return tensor


def _rounded(x):
    """To TF32's ten bits, with the gradient of `x`."""
    return x + (((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) - x.detach())


def _refuse(reason, _):
    raise RuntimeError(reason)


class _Mode(TorchFunctionMode):
    def __init__(self, device, tf32):
        self.device, self.tf32 = device, tf32
        self.facts = {"device": device, f"is_{device.type}": True, "is_cpu": False}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            if not _marked(args[0]):
                return func(*args)
            return self.facts[key] if (key := func.__self__.__name__) in self.facts else self.put(func(*args))
        if name == "_parse_to" or func is torch.device:
            return func(*args, **kwargs)
        if name in _MOVES:
            return self.moved(name, args, kwargs)
        if name in ("pin_memory", "is_pinned"):
            if name == "is_pinned":
                return _marked(args[0], "pinned")
            return _pinned(args[0] if _marked(args[0]) else args[0].clone())
        if name in ("numpy", "__array__", "get_device", "record_stream") and _marked(args[0]):
            if name in ("get_device", "record_stream"):
                return 0
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."
            )

        there = self.place_of(name, args, kwargs)
        if kwargs.get("device") is not None and there:
            kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor", "asarray") and isinstance(args[0], Tensor):
            args = (args[0] if there == _marked(args[0]) else args[0].clone(), *args[1:])
        if (generator := kwargs.get("generator")) is not None and there != _is_gpu(generator.device):
            raise RuntimeError(f"Expected a generator of the tensor's device ({name})")
        if kwargs.pop("pin_memory", False):
            result = func(*args, **kwargs)
            return _pinned(self.put(result) if there else result)
        return self.put(self.run(name, func, args, kwargs)) if there else func(*args, **kwargs)

    def place_of(self, name, args, kwargs):
        """Whether the result is on the GPU. Raises where CUDA would refuse the mix."""
        if kwargs.get("device") is not None:
            return _is_gpu(kwargs["device"])
        given = _tensors((*args, *kwargs.values()))
        if name in _INDEXING:
            indices = [index for index in _tensors(args[1:2]) if index.ndim]
            if not _marked(args[0]) and any(map(_marked, indices)):
                raise RuntimeError("indices should be either on cpu or on the device of the indexed tensor")
            given = _tensors([args[0], *(args[2:] if indices else ())])
        there = [_marked(tensor) for tensor in given]
        if name in _MAY_MIX or name.startswith("new_"):
            return any(there[:1])
        if any(there) and not all(there):
            written = name.endswith("_") and not name.endswith("__") and not there[0]
            scalars = not any(x.ndim for x, on in zip(given, there, strict=True) if not on)
            if written or not scalars or name in ("stack", "cat"):
                raise RuntimeError(
                    f"Expected all tensors on one device, but found {self.device} and cpu ({name})"
                )
        return any(there)

    def run(self, name, func, args, kwargs):
        if self.device.type != "cuda":
            return func(*args, **kwargs)
        if self.tf32 and name in _CONVOLUTIONS and args[0].dtype == torch.float32:
            recorded = torch.is_inference_mode_enabled()  # a trace is not to see the rounding
            if torch.backends.cudnn.conv.fp32_precision == "tf32" and not recorded:
                args = (_rounded(args[0]), _rounded(args[1]), *args[2:])
        result = func(*args, **kwargs)
        if name in _RECURRENT and result[0].requires_grad:
            packed = not isinstance(args[3], bool)
            if not args[7 if packed else 6]:
                result[0].register_hook(partial(_refuse, "cudnn RNN backward needs training mode"))
        if name in ("avg_pool1d", "avg_pool2d") and result.requires_grad:
            padding = torch.tensor(args[3] if len(args) > 3 else kwargs.get("padding", 0))
            x = args[0] if args else kwargs["input"]
            x = x.unsqueeze(-2) if name == "avg_pool1d" else x
            if padding.any() and torch._prims_common.suggest_memory_format(x) == torch.channels_last:
                result.register_hook(partial(_refuse, "a padded channels-last pooling has wrong gradients"))
        return result

    def put(self, result):
        for tensor in _tensors([result]):
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            if not tensor.is_meta:
                tensor.untyped_storage().on_gpu = True
        return result

    def moved(self, name, args, kwargs):
        x, options = args[0], {"copy": kwargs.pop("copy", False)}
        if name in ("cpu", "cuda"):
            there = name == "cuda"
        elif len(args) > 1 and isinstance(args[1], Tensor):
            there, options["dtype"] = _marked(args[1]), args[1].dtype
        else:
            device, options["dtype"], _, options["memory_format"] = torch._C._nn._parse_to(
                *args[1:], **kwargs
            )
            there = _marked(x) if device is None else _is_gpu(device)
            options["device"] = device if device is not None and device.type == "meta" else None
        if _marked(x) and options.get("dtype") == torch.float64:
            self.put(torch.empty(0, dtype=torch.float64))  # MPS converts before it copies
        options["copy"] |= there != _marked(x)
        result = x.to(**{key: value for key, value in options.items() if value is not None})
        return self.put(result) if there else result


def _generators(gpu):
    class OnGpu(_Generator):
        device = gpu

    class Either(type):
        def __call__(cls, device="cpu"):
            return OnGpu() if _is_gpu(device) else _Generator()

        def __instancecheck__(cls, thing):
            return isinstance(thing, _Generator)

    return Either("Generator", (), {})


def _nccl():
    """It stands in only for a group that is started as NCCL's."""
    start, wrap = dist.init_process_group, torch.nn.parallel.DistributedDataParallel.__init__
    gather, backends = dist.all_gather_object, []

    def init_process_group(backend, device_id=None, **more):
        backends[:] = [backend]
        start("gloo", **more)

    def checked(collective):
        def call(tensor, *args, **kwargs):
            watched = torch._C._len_torch_function_stack()  # no mode sees what a backward pass makes
            if "nccl" in backends and watched and not _marked(tensor):
                raise RuntimeError("No backend type associated with device type cpu")
            with torch._C.DisableTorchFunction():
                if torch.empty_like(tensor).stride() != tensor.stride() and not tensor.is_contiguous():
                    raise ValueError("Tensors must be contiguous")
                return collective(tensor, *args, **kwargs)

        return call

    def all_gather_object(gathered, own):
        if any(map(_marked, _tensors([own]))):
            raise RuntimeError("a pickled tensor would arrive on its sender's GPU")
        gather(gathered, own)

    def init_ddp(self, module, **more):
        assert all(map(_marked, module.parameters())), "DDP over NCCL was given parameters on the CPU"
        with torch._C.DisableTorchFunction():
            wrap(self, module, **more)

    return {
        "torch.distributed.init_process_group": init_process_group,
        "torch.distributed.all_reduce": checked(dist.all_reduce),
        "torch.distributed.broadcast": checked(dist.broadcast),
        "torch.distributed.all_gather_object": all_gather_object,
        "torch.nn.parallel.DistributedDataParallel.__init__": init_ddp,
    }


def _is_available():
    """PyTorch's own code is not told, or it would call the driver."""
    return sys._getframe(1).f_globals["__name__"].partition(".")[0] not in ("torch", "torchvision")


@contextmanager
def pretend_gpu(kind="cuda", tf32=False):
    device = torch.device(kind, 0)
    autocast, scaler, start = torch.autocast.__init__, torch.GradScaler.__init__, threading.Thread.start

    def start_thread(thread):
        """A function mode holds only for the thread that entered it."""

        def run(own=thread.run):
            with _Mode(device, tf32):
                own()

        thread.run = run
        start(thread)

    fakes = {
        "threading.Thread.start": start_thread,
        "torch.Generator": _generators(device),
        "torch.autocast.__init__": lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k),
        "torch.GradScaler.__init__": lambda self, device="cuda", *a, **k: scaler(self, "cpu", *a, **k),
        # All numbers come from the CPU's generator.
        f"torch.{kind}.manual_seed": lambda seed: None,
        f"torch.{kind}.get_rng_state": lambda device=None: torch.empty(0, dtype=torch.uint8),
        f"torch.{kind}.set_rng_state": lambda state, device=None: None,
        f"torch.{kind}.synchronize": lambda device=None: None,
    }
    if kind == "cuda":
        fakes |= _nccl() | {
            "hyperprune.engine.kernels._POOLING_AFFECTED": True,
            "torch.cuda.is_available": _is_available,
            "torch.cuda.device_count": lambda: 2,
            "torch.cuda.set_device": lambda device: None,
            "torch.cuda.get_device_name": lambda device=None: NAME,
            "torch.cuda.get_device_capability": lambda device=None: (8, 0),
            "torch.cuda.get_arch_list": lambda: ["sm_75", "sm_80"],
            "torch.cuda.is_bf16_supported": lambda including_emulation=True: True,
            "torch.cuda.max_memory_reserved": lambda device=None: PEAK_BYTES,
            "torch.backends.cudnn.is_acceptable": lambda tensor: True,
            "torch._use_cudnn_rnn_flatten_weight": lambda: True,
        }
        for name in ("device", "device_of", "stream"):
            fakes[f"torch.cuda.{name}"] = type(name, (nullcontext,), {})
        for name in ("Event", "Stream", "current_stream"):  # all work is done as it is asked for
            fakes[f"torch.cuda.{name}"] = MagicMock
    with ExitStack() as stack:
        for target, fake in fakes.items():
            stack.enter_context(patch(target, fake))
        stack.enter_context(_Mode(device, tf32))
        yield device
