"""A cut as plain data, which can be stored and applied to a fresh dense model without tracing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError, gist, some
from hyperprune.structure.copying import fold
from hyperprune.structure.edits import Edit, joined
from hyperprune.structure.offset import Offset
from hyperprune.structure.quantisers import unsized_ranges
from hyperprune.structure.removal import Removal
from hyperprune.structure.resize import Resize

FORMAT = 2  # written only for a cut with edits
_EDITS: dict[str, type[Edit]] = {Removal.kind: Removal, Resize.kind: Resize, Offset.kind: Offset}


@dataclass(frozen=True)
class TensorCut:
    dense: tuple[int, ...]  # the shape before the cut
    kept: Mapping[int, tuple[int, ...]]  # for each axis that shrinks, the indices that stay

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.kept[axis]) if axis in self.kept else n for axis, n in enumerate(self.dense))

    def apply(self, tensor: Tensor) -> Tensor:
        smaller = tensor.detach()
        for axis, indices in self.kept.items():
            smaller = smaller.index_select(axis, torch.tensor(indices, device=tensor.device))
        if (
            tensor.ndim == 4
            and not tensor.is_contiguous()
            and tensor.is_contiguous(memory_format=torch.channels_last)
        ):
            smaller = smaller.contiguous(memory_format=torch.channels_last)
        return nn.Parameter(smaller, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else smaller


@dataclass(frozen=True)
class Cut:
    tensors: Mapping[str, TensorCut]  # parameters and buffers that shrink, by name
    attributes: Mapping[str, Mapping[str, Any]]  # new numbers or lists of numbers, by module path and name
    folded: tuple[str, ...] = ()  # modules whose parametrisations become plain weights first
    edits: tuple[Edit, ...] = ()

    def apply(self, model: nn.Module) -> nn.Module:
        """Cut a dense `model` in place, and return it. One that does not fit is refused uncut."""
        modules = dict(model.named_modules(remove_duplicate=False))
        _refuse(
            [f"{path}: no such module" for path in (*self.folded, *self.attributes) if path not in modules]
        )
        for path in self.folded:
            fold(modules[path])
        tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        tensors.update(model.named_buffers(remove_duplicate=False))
        unsized = unsized_ranges(model)
        cuts = {name: cut for name, cut in self.tensors.items() if name not in unsized}
        _refuse(replace(self, tensors=cuts)._misfits(modules, tensors))

        smaller = {id(tensors[name]): cut.apply(tensors[name]) for name, cut in cuts.items()}
        for name, tensor in tensors.items():  # under all of its names, so that what was tied stays tied
            if id(tensor) in smaller:
                path, _, attribute = name.rpartition(".")
                setattr(modules[path], attribute, smaller[id(tensor)])
        for path, attributes in self.attributes.items():
            held = vars(modules[path])
            for name, value in attributes.items():
                held[name] = tuple(value) if isinstance(held[name], tuple) else _plain(value)
        for edit in self.edits:
            edit.apply(model)
        return model

    def removes(self, path: str) -> bool:
        """Whether the module or tensor at `path` goes with a residual branch."""
        return any(isinstance(edit, Removal) and edit.covers(path) for edit in self.edits)

    def within(self, outer: "Cut") -> "Cut":
        """The cut that leads to the same network from what `outer` leaves, which must hold all of it."""
        tensors = {}
        for name, cut in self.tensors.items():
            before = outer.tensors.get(name, TensorCut(cut.dense, {}))
            kept = {}
            for axis, indices in cut.kept.items():
                places = {index: i for i, index in enumerate(before.kept.get(axis, range(cut.dense[axis])))}
                if len(indices) < len(places):
                    kept[axis] = tuple(places[index] for index in indices)
            if kept and not outer.removes(name):
                tensors[name] = TensorCut(before.shape, kept)
        edits = tuple(edit for edit in self.edits if edit not in outer.edits)
        attributes = {path: held for path, held in self.attributes.items() if not outer.removes(path)}
        return Cut(tensors, attributes, (), edits)

    def then(self, later: "Cut") -> "Cut":
        """This cut, and a `later` one of what it leaves, as one."""
        tensors = dict(self.tensors)
        for name, cut in later.tensors.items():
            first = tensors.get(name, TensorCut(cut.dense, {}))
            kept = {
                axis: tuple(first.kept.get(axis, range(cut.dense[axis]))[i] for i in indices)
                for axis, indices in cut.kept.items()
            }
            tensors[name] = TensorCut(first.dense, {**first.kept, **kept})
        attributes = {
            path: {**self.attributes.get(path, {}), **later.attributes.get(path, {})}
            for path in {**self.attributes, **later.attributes}
        }
        return Cut(tensors, attributes, self.folded + later.folded, self.edits + later.edits)

    def under(self, path: str) -> "Cut":
        """The cut of a submodule, as one of the model that holds it at `path`."""
        return Cut(
            {joined(path, name): each for name, each in self.tensors.items()},
            {joined(path, name): each for name, each in self.attributes.items()},
            tuple(joined(path, name) for name in self.folded),
            tuple(edit.under(path) for edit in self.edits),
        )

    def _misfits(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, Tensor]) -> list[str]:
        misfits = []
        for name, cut in self.tensors.items():
            if name not in tensors:
                misfits.append(f"{name}: no such tensor")
            elif tensors[name].shape != cut.dense:
                misfits.append(f"{name}: has shape {list(tensors[name].shape)}, not {list(cut.dense)}")
        for path, attributes in self.attributes.items():
            held = vars(modules[path])
            misfits += [f"{path}.{name}: no such size" for name in attributes if not is_size(held.get(name))]
        return misfits + [misfit for edit in self.edits for misfit in edit.misfits(modules)]

    def to_json(self) -> dict[str, Any]:
        """Many tensors keep the same indices, so each list is written once and referred to by position."""
        lists = dict.fromkeys(indices for cut in self.tensors.values() for indices in cut.kept.values())
        position = {indices: i for i, indices in enumerate(lists)}
        return {
            "format": FORMAT if self.edits else 1,
            "folded": list(self.folded),
            "attributes": {
                path: {k: _plain(v) for k, v in held.items()} for path, held in self.attributes.items()
            },
            "tensors": {
                name: {
                    "dense": list(cut.dense),
                    "shape": list(cut.shape),
                    "kept": {str(axis): position[indices] for axis, indices in cut.kept.items()},
                }
                for name, cut in self.tensors.items()
            },
            "indices": [list(indices) for indices in lists],
        } | ({"edits": [{"kind": edit.kind, **edit.to_json()} for edit in self.edits]} if self.edits else {})

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Cut":
        try:
            if content["format"] > FORMAT:
                raise InputError(
                    f"The cut has format {content['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade hyperprune."
                )
            lists = [tuple(indices) for indices in content["indices"]]
            tensors = {name: _read_tensor(name, entry, lists) for name, entry in content["tensors"].items()}
            attributes = {path: dict(held) for path, held in content["attributes"].items()}
            if not all(is_size(value) for held in attributes.values() for value in held.values()):
                raise ValueError("an attribute is neither a number nor a list of numbers")
            edits = tuple(_EDITS[each["kind"]].from_json(each) for each in content.get("edits", ()))
            return cls(tensors, attributes, tuple(map(str, content["folded"])), edits)
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"The cut is damaged ({gist(error)}). Restore it, or export again.") from None


def is_size(value: Any) -> bool:
    """Whether `value` is something that a cut may rewrite: a number, or a list of numbers."""
    return all(type(item) in (int, float) for item in (value if isinstance(value, list | tuple) else [value]))


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value


def _read_tensor(name: str, entry: Mapping[str, Any], lists: list[tuple[int, ...]]) -> TensorCut:
    cut = TensorCut(tuple(entry["dense"]), {int(axis): lists[i] for axis, i in entry["kept"].items()})
    for axis, indices in cut.kept.items():
        ordered = all(type(i) is int for i in indices) and list(indices) == sorted(set(indices))
        if not (ordered and axis >= 0 and indices[0] >= 0 and indices[-1] < cut.dense[axis]):
            raise ValueError(f"the kept indices of {name} are out of range or out of order")
    if list(cut.shape) != entry["shape"]:
        raise ValueError(f"the kept indices of {name} do not give its shape")
    return cut


def _refuse(misfits: list[str]) -> None:
    if misfits:
        raise InputError(
            f"The model does not fit the cut:\n{some(misfits)}\n"
            "Pass a fresh, uncut instance of the model that was pruned."
        )
