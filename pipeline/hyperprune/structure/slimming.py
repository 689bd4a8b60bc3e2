"""One set of weights that runs at several widths, each with its own norm layers.

After Yu et al., Slimmable Neural Networks, ICLR 2019.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from hyperprune.structure.copying import duplicate
from hyperprune.structure.cut import Cut, TensorCut
from hyperprune.structure.selection import Structure
from hyperprune.structure.space import ChannelSpace

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def leading(space: ChannelSpace, width: float) -> Structure:
    """The first units of every group."""
    return Structure({g.name: range(max(1, math.floor(width * g.units + 1e-9))) for g in space.groups})


class _Borrowed:
    """A narrow module's parameter, as a part of the full module's."""

    def __init__(self, home: nn.Module, key: str, whole: Tensor, cut: TensorCut | None) -> None:
        self.home, self.key, self.whole = home, key, whole
        self.kept: dict[int, slice | Tensor] = {
            axis: slice(kept[0], kept[-1] + 1) if kept[-1] - kept[0] < len(kept) else torch.tensor(kept)
            for axis, kept in (cut.kept if cut else {}).items()
        }

    def view(self, part: Tensor) -> Tensor:
        """Of the full parameter, or of its gradient."""
        for axis, kept in self.kept.items():
            part = part[(slice(None),) * axis + (kept,)]
        return part


class Slimmable(nn.Module):
    """Number 0 is `module` itself, and the others are what each of `cuts` leaves of it."""

    def __init__(self, module: nn.Module, cuts: Sequence[Cut]) -> None:
        super().__init__()
        self.sizes = nn.ModuleList([module])
        self._borrowed: list[list[_Borrowed]] = [[]]
        names = {parameter: name for name, parameter in module.named_parameters()}
        for cut in cuts:
            self.sizes.append(skeleton := cut.apply(duplicate(module, share_weights=True)))
            self._borrowed.append([])
            for path, layer in skeleton.named_modules():
                for key, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                    if isinstance(layer, _NORMS):
                        parameter.data = parameter.data.clone()
                        continue
                    whole = getattr(module.get_submodule(path), key)
                    self._borrowed[-1].append(_Borrowed(layer, key, whole, cut.tensors.get(names[whole])))
                    layer._parameters[key] = None

    def separate(self, path: str) -> None:
        """Give each size a copy of its part of this layer, to have as its own."""
        for skeleton, borrowed in zip(self.sizes, self._borrowed, strict=True):
            for each in [each for each in borrowed if each.home is skeleton.get_submodule(path)]:
                each.home._parameters[each.key] = nn.Parameter(each.view(each.whole).detach().clone())
                borrowed.remove(each)

    @contextmanager
    def at(self, number: int) -> Iterator[nn.Module]:
        """That size as an ordinary module, whose weights are views of the shared ones."""
        for each in self._borrowed[number]:
            each.home._parameters[each.key] = each.view(each.whole)  # type: ignore[assignment]
        try:
            yield self.sizes[number]
        finally:
            for each in self._borrowed[number]:
                each.home._parameters[each.key] = None

    def gradient_norm(self, number: int) -> float:
        """The mean, over the kernels and matrices, of the norm of this size's part of their gradient."""
        borrowed = self._borrowed[number] or [
            _Borrowed(self, "", p, None) for p in self.sizes[0].parameters()
        ]
        norms = []
        for each in borrowed:
            if each.whole.ndim > 1 and (gradient := each.whole.grad) is not None:
                norms.append(each.view(gradient).norm())
        return float(torch.stack(norms).mean()) if norms else 0.0
