"""Seeing, as a network runs, which layers write into a residual sum."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hyperprune.structure.calls import tensors_in

_ADDS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)
_SCALINGS = (torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


class Term(NamedTuple):
    """A layer's output on its way to a sum, with each channel scaled and shifted, and nothing worse."""

    path: str
    order: tuple[int, ...]  # permutes it to the layer's own axes, with the channels last
    gain: Tensor


class Sums(TorchFunctionMode):
    """Follows the outputs that `follow` is given. Only a tensor's first reader counts.

    Where one is added to a tensor of its shape, `told` gets those of the two that are terms, the other
    operand of each, and a function that adds them. It returns the sum.
    """

    def __init__(self, told: Callable[[Sequence[tuple[Term, Tensor]], Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._told, self._terms = told, WeakIdKeyDictionary()

    def follow(self, path: str, layer: nn.Module, _: Any, output: Tensor) -> None:
        axes = list(range(output.ndim))
        axes.append(axes.pop(-1 - len(getattr(layer, "kernel_size", ()))))
        self._terms[output] = Term(path, tuple(axes), output.new_ones(output.shape[axes[-1]]))

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, list(tensors_in(args))
        terms = [self._terms.get(x) for x in given]
        if not any(terms):
            return func(*args, **kwargs)
        if func in _ADDS and not kwargs and len(given) == 2 and given[0].shape == given[1].shape:
            pairs = zip(terms, given[::-1], strict=True)
            result = self._told([(term, other) for term, other in pairs if term], lambda: func(*args))
        else:
            result = func(*args, **kwargs)
        if next(tensors_in(result), None) is not None:  # or else it only asked for a shape
            for x in given:
                self._terms.pop(x, None)
            first, term = next((x, term) for x, term in zip(given, terms, strict=True) if term)
            if isinstance(result, Tensor) and (later := _through(func, args, kwargs, first, term)):
                self._terms[result] = later
        return result


def _through(func: Callable[..., Any], args: Any, kwargs: Any, x: Tensor, term: Term) -> Term | None:
    axis = term.order[-1]
    if func in _DROPOUTS or func is Tensor.contiguous:
        return term
    if func is F.batch_norm and axis == 1 and not kwargs["training"]:
        scale = 1 if kwargs["weight"] is None else kwargs["weight"]
        return term._replace(gain=term.gain * scale * (args[2] + kwargs["eps"]).rsqrt())
    if func in (Tensor.permute, torch.permute) and not kwargs:
        moved = [each % x.ndim for each in (args[1:] if isinstance(args[1], int) else args[1])]
        return term._replace(order=tuple(map(moved.index, term.order)))
    if func in _SCALINGS and len(args) == 2:
        scale = torch.as_tensor(args[1] if args[0] is x else args[0])
        along = scale.shape[axis - x.ndim] if scale.ndim >= x.ndim - axis else 1
        return term._replace(gain=term.gain * scale.flatten()) if scale.numel() == along else None
    return None
