"""What a cut may do beyond slicing tensors."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, Self

from torch import nn


class Edit(Protocol):
    """Plain data. It is applied after the cut's tensors have been sliced and its sizes rewritten."""

    kind: ClassVar[str]  # its name in files

    def misfits(self, modules: Mapping[str, nn.Module]) -> list[str]:
        """Why the uncut model with these modules cannot take it."""

    def apply(self, model: nn.Module) -> None: ...

    def under(self, path: str) -> Self:
        """The same edit, of a model that holds this one at `path`."""

    def to_json(self) -> dict[str, Any]: ...

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Raises LookupError, TypeError or ValueError if `content` is damaged."""


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))
