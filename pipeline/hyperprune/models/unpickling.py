"""Reading the tensors of a PyTorch checkpoint. Nothing that its pickle names is imported or called."""

import pickle
import warnings
from collections import OrderedDict, deque
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import _weights_only_unpickler, serialization
from torch.utils import _pytree

EXTRA_STATE = "_extra_state"
_DEEPEST = 32


class _Inert(dict[Any, Any]):
    """Stands in for every class and function but torch's own for tensors. It only holds what it is given."""

    dump_patches = False  # torch asks this of a module in the format before 1.6
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict) and "_modules" not in state:
            self.update(state)

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if name == "_rebuild_from_type_v2":  # a tensor with attributes, or of a subclass
            return partial(lambda rebuild, kind, arguments, state: rebuild(*arguments))
        allowed = _weights_only_unpickler._get_allowed_globals() if module.startswith("torch") else {}
        found = allowed.get(f"{module}.{name}", _Inert)
        # A pickle can set attributes on what it is handed, so it never gets a function itself.
        return partial(found) if callable(found) and not isinstance(found, type) else found


_PICKLE = SimpleNamespace(Unpickler=_Unpickler, load=lambda file, **how: _Unpickler(file, **how).load())


def tensors_in(file: IO[bytes]) -> dict[str, Any]:
    """Every tensor by its dotted path, and any module's extra state that is plain data."""
    # `torch.load` would either refuse unknown objects or hand a TorchScript archive to its interpreter.
    with warnings.catch_warnings(action="ignore"):
        if serialization._is_zipfile(file):
            with serialization._open_zipfile_reader(file) as archive:
                return _flat(serialization._load(archive, "cpu", _PICKLE, encoding="latin1"))
        return _flat(serialization._legacy_load(file, "cpu", _PICKLE, encoding="latin1"))


def _flat(content: Any) -> dict[str, Any]:
    found, seen, queue = {}, set(), deque([("", content, 0)])
    while queue:
        path, item, depth = queue.popleft()
        if torch.is_tensor(item):
            if item.layout == torch.strided and not (item.is_meta or item.is_quantized):
                found[path] = item.detach()
        elif path.endswith(EXTRA_STATE):
            if _is_plain(item):
                found[path] = item
        elif isinstance(item, dict | list | tuple) and id(item) not in seen and depth < _DEEPEST:
            seen.add(id(item))
            for key, value in dict.items(item) if isinstance(item, dict) else enumerate(item):
                name = key if isinstance(key, str | int) else "?"
                queue.append((f"{path}.{name}" if depth else str(name), value, depth + 1))
    return found


def _is_plain(state: Any) -> bool:
    kinds = (torch.Tensor, str, int, float, type(None))
    return all(isinstance(leaf, kinds) for leaf in _pytree.tree_leaves(state))
