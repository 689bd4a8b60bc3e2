"""The edit that adds a constant to each logit, for a model with no bias that could take it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from hyperprune.structure.calls import map_tensors
from hyperprune.structure.edits import joined


@dataclass(frozen=True)
class Offset:
    """It is its own forward hook."""

    values: tuple[float, ...]
    path: str = ""  # of the module that returns the logits
    kind: ClassVar[str] = "offset"

    def __call__(self, _: nn.Module, __: Any, outputs: Any) -> Any:
        def moved(x: Tensor) -> Tensor:
            logits = x.is_floating_point() and x.shape[1:] == (len(self.values),)
            return x + x.new_tensor(self.values) if logits else x

        if isinstance(outputs, Tensor) and outputs.ndim == 4:  # a segmenter's
            return outputs + outputs.new_tensor(self.values).view(-1, 1, 1)
        return map_tensors(moved, outputs)

    def misfits(self, modules: Mapping[str, nn.Module]) -> list[str]:
        return [] if self.path in modules else [f"{self.path}: no such module"]

    def apply(self, model: nn.Module) -> None:
        hooks = model.get_submodule(self.path)._forward_hooks
        hooks[-1 - len(hooks)] = self  # torch numbers its own from 0 in each process

    def under(self, path: str) -> Self:
        return replace(self, path=joined(path, self.path))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(tuple(map(float, content["values"])), str(content["path"]))
