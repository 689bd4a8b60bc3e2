"""The submodules of a model that are pruned under one budget, as one module that can be traced."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hyperprune.structure.calls import Call
from hyperprune.structure.edits import joined


@dataclass(frozen=True)
class Parts:
    root: str  # the module from which the names of groups and cuts start
    entries: Sequence[str] = ("",)  # the modules in it that are pruned; by default, all of it

    @property
    def paths(self) -> list[str]:
        return [joined(self.root, entry) for entry in self.entries]

    def traced(self, model: nn.Module) -> nn.Module:
        """It shares its layers with `model`."""
        root = model.get_submodule(self.root)
        return _Together(root, self.entries) if any(self.entries) else root

    def call(self, calls: Sequence[Call]) -> Call:
        """The arguments of `traced`, from those of each part."""
        if not any(self.entries):
            return calls[0]
        batch = min(call.batch for call in calls)
        calls = [_by_example(call, batch) for call in calls]
        keywords = {f"{i}:{name}": each for i, call in enumerate(calls) for name, each in call.kwargs.items()}
        return Call([call.args for call in calls], keywords)


class _Rows(NamedTuple):
    """Several rows for each example, as a detector's box head gets."""

    tensor: Tensor


def _by_example(call: Call, batch: int) -> Call:
    if call.batch == batch:
        return call
    rows = call.batch // batch * batch

    def split(x: Tensor) -> Any:
        return _Rows(x.unflatten(0, (batch, -1))) if x.shape[:1] == (rows,) else x

    return call.resized(rows).map(split)


class _Together(nn.Module):
    """Holds each part at its own path, and runs each on its own arguments."""

    def __init__(self, model: nn.Module, paths: Sequence[str]) -> None:
        super().__init__()
        self._paths = paths
        for path in paths:
            *outer, name = path.split(".")
            holder: Any = self
            for each in outer:
                holder = holder._modules.setdefault(each, nn.Module())
            holder._modules[name] = model.get_submodule(path)

    def forward(self, *args: Any, **kwargs: Any) -> list[Any]:
        args, kwargs = tree_map_only(
            _Rows, lambda x: x.tensor.flatten(0, 1), (args, kwargs), is_leaf=lambda x: isinstance(x, _Rows)
        )
        outputs = []
        for i, path in enumerate(self._paths):
            own = {key.partition(":")[2]: each for key, each in kwargs.items() if key.startswith(f"{i}:")}
            outputs.append(self.get_submodule(path)(*args[i], **own))
        return outputs
