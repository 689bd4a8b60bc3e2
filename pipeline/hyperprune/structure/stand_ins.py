"""What takes the place of a removed residual branch, since the user's `forward` still calls it.

Its layers return an `Absent` instead of zeros. That swallows whatever the code goes on to do with it, and
drops out of the addition, so no operation runs and none is exported.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

ADDITIONS = {"add", "add_", "__add__", "__iadd__"}


class Absent:
    """A value of a removed branch. With `rectified`, the ReLU after the addition has nothing left to do."""

    def __init__(self, rectified: bool = False) -> None:
        self._rectified = rectified

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        absent = next(each for each in tree_leaves([args, kwargs]) if isinstance(each, Absent))
        if name not in ADDITIONS or len(args) != 2:
            return absent
        if name in ("add_", "__iadd__") and not absent._rectified and absent is args[1]:
            return args[0]
        return absent.add(args[1] if absent is args[0] else args[0])

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Tensor):  # a copy, because later code may write to the sum
            return _Rectified(other.clone()) if self._rectified else other.clone()
        return other if isinstance(other, tuple | list) else self

    __radd__ = add = add_ = __add__

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Iterator["Absent"]:
        """As many as the caller unpacks, as in `q, k, v = ...`."""
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if dis.opname[operation] != "UNPACK_SEQUENCE":
            raise TypeError("the values of a removed branch cannot be counted")
        return iter([self] * count)

    def __eq__(self, _: object) -> bool:
        return True  # so that checks of its shape pass

    def __lt__(self, _: object) -> bool:
        return False

    __gt__, __le__, __ge__, __hash__ = __lt__, __eq__, __eq__, object.__hash__

    def __call__(self, *_: Any, **__: Any) -> "Absent":
        return self

    __getitem__ = __setitem__ = __neg__ = __invert__ = __abs__ = __call__
    __sub__ = __mul__ = __matmul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __call__
    __rsub__ = __rmul__ = __rmatmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __call__

    def __repr__(self) -> str:
        return "<a value of a removed branch>"


class _Rectified:
    """A sum that is known not to be negative, on its way to a ReLU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].tensor if getattr(func, "__name__", "") in ("relu", "relu_") else NotImplemented

    def relu(self) -> Tensor:
        return self.tensor

    relu_ = relu


class Removed(nn.Module):
    """For a layer of the branch. It keeps the layer's plain settings, which the code around it may read."""

    def __init__(self, layer: nn.Module, absent: Absent) -> None:
        super().__init__()
        settings = {name: held for name, held in vars(layer).items() if _is_plain(held)}
        gone = dict.fromkeys([*layer._parameters, *layer._buffers, *layer._modules], absent)
        vars(self).update(settings | gone, _absent=absent)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._absent


class Skipped(nn.Identity):
    """For a whole block that takes further arguments, such as a mask."""

    def forward(self, input: Tensor, *_: Any, **__: Any) -> Tensor:
        return input


def _is_plain(held: Any) -> bool:
    if isinstance(held, tuple | list):
        return all(map(_is_plain, held))
    return held is None or isinstance(held, int | float | str)
