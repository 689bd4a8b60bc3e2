"""Where each unit sits in a model's tensors and attributes, and so what to cut when it goes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from hyperprune.errors import InputError, gist
from hyperprune.structure.attributes import width_attributes
from hyperprune.structure.copying import duplicate, named_tensors
from hyperprune.structure.cut import Cut, TensorCut, is_size
from hyperprune.structure.flow import Flow
from hyperprune.structure.grouping import Grouping
from hyperprune.structure.rules import rule_for

Mask = NDArray[np.bool_]  # for each slot, whether it stays


class Layout:
    def __init__(self, flow: Flow) -> None:
        self.grouping = grouping = Grouping(flow)
        self.attributes = width_attributes(flow, grouping)
        self.tensors = {
            name: {
                axis: slots for axis, ids in enumerate(axes) if (slots := grouping.cuttable(ids)) is not None
            }
            for name, axes in flow.tensors.items()
        }
        self.rules = {
            path: rule.rewrite
            for path, module in flow.modules.items()
            if (rule := rule_for(module)) and rule.rewrite
        }

    def mask(self, kept: Sequence[Sequence[int]]) -> Mask:
        """From the kept units of each group."""
        mask, start = np.zeros(self.grouping.units + 1, bool), 0
        for group, units in zip(self.grouping.groups, kept, strict=True):
            mask[start + np.asarray(units)] = True
            start += group.units
        mask[-1] = True
        return mask

    def cut(self, model: nn.Module, mask: Mask, folded: tuple[str, ...] = ()) -> Cut:
        tensors = {}
        for name, tensor in named_tensors(model).items():
            stays = {axis: mask[slots] for axis, slots in self.tensors.get(name, {}).items()}
            if kept := {axis: tuple(np.flatnonzero(s).tolist()) for axis, s in stays.items() if not s.all()}:
                tensors[name] = TensorCut(tuple(tensor.shape), kept)

        attributes: dict[str, dict[str, Any]] = {}
        for (path, name), entries in self.attributes.items():
            held = getattr(model.get_submodule(path), name)
            old = [held] if isinstance(held, int) else list(held)
            new = [
                n if slots is None else int(mask[slots].sum()) for n, slots in zip(old, entries, strict=True)
            ]
            if new != old:
                attributes.setdefault(path, {})[name] = new[0] if isinstance(held, int) else new
        if self.rules:
            smaller = Cut(tensors, attributes).apply(duplicate(model, share_weights=True))
            self._run_rules(model, smaller, attributes)
        return Cut(tensors, attributes, folded)

    def _run_rules(self, dense: nn.Module, smaller: nn.Module, attributes: dict[str, dict[str, Any]]) -> None:
        """Run users' rules on the layers that shrank, children first. What they set joins `attributes`."""
        for path, rule in reversed(self.rules.items()):
            module = smaller.get_submodule(path)
            if _shapes(module) == _shapes(dense.get_submodule(path)):
                continue
            before = _sizes(module)
            try:
                rule(module)
            except Exception as error:
                name = type(module).__name__
                raise InputError(
                    f"The rule for {name} failed on {path} ({gist(error)}). Correct the rule."
                ) from error
            changed = {name: size for name, size in _sizes(module).items() if before.get(name, size) != size}
            if changed:
                attributes.setdefault(path, {}).update(changed)


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in named_tensors(module).values()]


def _sizes(module: nn.Module) -> dict[str, Any]:
    sizes = {name: held for name, held in vars(module).items() if is_size(held)}
    return {name: list(held) if isinstance(held, list | tuple) else held for name, held in sizes.items()}
