"""How the processes of a job agree: gradients, sums, buffers and batch statistics."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyperprune.engine.scores import scored
from hyperprune.protocols import Metrics, Objective, Replica

K = TypeVar("K")
T = TypeVar("T")


class ReplicatedLoss(nn.Module):
    """Any loss as a module of one optimiser's parameters, which is the form that DDP can wrap."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, loss: Callable[[], Metrics]) -> Metrics:
        return loss()


def add_up(sums: Metrics, replica: Replica) -> dict[str, float]:
    """Each sum over all processes, which must give the same names."""
    if not sums:
        return {}
    names = sorted(sums)
    flat = torch.stack([sums[name].cpu().double() for name in names])
    if replica.count > 1:
        dist.all_reduce(flat := flat.to(replica.device))
    return dict(zip(names, flat.tolist(), strict=True))


def summed(tensors: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Each of `tensors` times this process's `factor`, added up over the processes in one exchange."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) * factor
    dist.all_reduce(flat)
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def scored_by_all(objective: Objective, statistics: Metrics, replica: Replica) -> dict[str, float]:
    """The scores over all processes' examples, from each one's statistics."""
    return scored(objective, all_gather(statistics, replica))


def all_gather(own: T, replica: Replica) -> list[T]:
    """What each process gives, by rank. For small things that differ in kind, and are needed seldom."""
    if replica.count == 1:
        return [own]
    gathered: list[Any] = [None] * replica.count
    dist.all_gather_object(gathered, own)
    return gathered


def merged(own: dict[K, T], replica: Replica) -> dict[K, T]:
    """The entries of all processes, in the order of their keys."""
    return dict(
        sorted((item for each in all_gather(own, replica) for item in each.items()), key=itemgetter(0))
    )


def share_buffers(module: nn.Module, replica: Replica) -> None:
    """Give every process the first one's running statistics: those are the ones that are saved."""
    if replica.count > 1:
        for buffer in module.buffers():
            shared = buffer.contiguous()
            dist.broadcast(shared, 0)
            buffer.copy_(shared)


class Sum(torch.autograd.Function):
    """Over all processes, and so is its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return Sum.apply(gradients[0])


class SyncBatchNorm(TorchFunctionMode):
    """Within it, batch statistics span all processes.

    `nn.SyncBatchNorm` needs CUDA and replaces modules. This also runs on the CPU, and leaves the model's
    classes alone.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    var, mean = (moment.double() for moment in torch.var_mean(x, axes, correction=0))
    local = torch.stack([torch.ones_like(mean), mean, var + mean**2]) * (x.numel() // x.shape[1])
    count, first, second = Sum.apply(local)
    mean = first / count
    var = second / count - mean**2
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape)).to(input.dtype)
