"""The edit that takes a module or tensor of a residual branch out of a model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from inspect import Parameter
from typing import Any, ClassVar, Literal, Self, get_args

from torch import nn

from hyperprune.structure.calls import parameters_of
from hyperprune.structure.edits import joined
from hyperprune.structure.stand_ins import Absent, Removed, Skipped

# A block that passes its input on; a part of a branch; or one of a branch whose ReLU goes with it.
How = Literal["identity", "absent", "rectified"]


@dataclass(frozen=True)
class Removal:
    path: str
    how: How
    kind: ClassVar[str] = "removal"

    def covers(self, path: str) -> bool:
        return f"{path}.".startswith(f"{self.path}.")

    def misfits(self, modules: Mapping[str, nn.Module]) -> list[str]:
        outer, _, name = self.path.rpartition(".")
        if isinstance(modules.get(self.path), Removed | nn.Identity):
            return [f"{self.path}: is removed already"]
        holder = modules.get(outer)
        is_tensor = holder is not None and (name in holder._parameters or name in holder._buffers)
        if self.path in modules or (is_tensor and self.how != "identity"):
            return []
        return [f"{self.path}: nothing of this name to remove"]

    def apply(self, model: nn.Module) -> None:
        *outer, name = self.path.split(".")
        holder: Any = model
        for each in outer:
            if (holder := holder._modules.get(each)) is None:  # an earlier edit took it along
                return
        absent, layer = Absent(self.how == "rectified"), holder._modules.get(name)
        if layer is None:
            holder._parameters.pop(name, None)
            holder._buffers.pop(name, None)
            vars(holder)[name] = absent
        elif self.how == "identity":
            plain = [p.kind for p in parameters_of(layer).values()] == [Parameter.POSITIONAL_OR_KEYWORD]
            holder._modules[name] = (nn.Identity() if plain else Skipped()).train(layer.training)
        elif not isinstance(layer, Removed):  # as it is, under the second name of a shared block
            holder._modules[name] = Removed(layer, absent)

    def under(self, path: str) -> Self:
        return replace(self, path=joined(path, self.path))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        path, how = content["path"], content["how"]
        if not (isinstance(path, str) and path and how in get_args(How)):
            raise ValueError("a removal needs a path, and a known way to do it")
        return cls(path, how)
