"""Deep copies whose functions point at the copy.

`copy.deepcopy` shares functions, so a lambda, hook or patched `forward` that mentions the model would go on
using the original. Here each function that leads to something copied is made again, and all else is shared.
"""

import copy
import dis
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import WRAPPER_ASSIGNMENTS, cache, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any, TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)
_CODE = (FunctionType, *_BOUND, partial, tuple)  # what deepcopy may share though it holds the model
_LIBRARIES = {"torch", *sys.stdlib_module_names}  # their globals are not the user's


def deep_copy(model: M, given: Mapping[int, Any]) -> M:
    """`given` holds ready copies, by the id of their originals."""
    weak = {id(ref): (ref, module) for module in model.modules() for ref in weakref.getweakrefs(module)}
    given = {**given, **{key: ref for key, (ref, _) in weak.items()}}  # they are turned round afterwards
    memo = dict(given)
    twin = copy.deepcopy(model, memo)
    stale, shared = _survey(memo)
    if stale:
        memo = {**given, **shared}
        _blanks(stale, memo)
        twin = copy.deepcopy(model, memo)

    def copied(thing: Any) -> Any:
        if id(thing) not in weak:
            return copy.deepcopy(thing, memo)
        return (weakref.ref if type(thing) is weakref.ref else weakref.proxy)(memo[id(weak[id(thing)][1])])

    for thing in stale:
        _fill(thing, memo[id(thing)], copied)
    for module in twin.modules() if weak else ():
        vars(module).update({name: copied(held) for name, held in vars(module).items() if id(held) in weak})
    return twin


def _survey(memo: dict[int, Any]) -> tuple[list[Any], dict[int, Any]]:
    """Of what a plain copy shares with its original: the things that lead back into it, and the others."""
    found: dict[int, Any] = {}
    holders = defaultdict(list)
    originals, scanned = memo[id(memo)], 0  # deepcopy lists there what it has copied
    while scanned < len(originals):
        fresh, scanned = originals[scanned:], len(originals)
        waiting = [each for each in (*fresh, *gc.get_referents(*fresh)) if issubclass(type(each), _CODE)]
        while waiting:
            if id(thing := waiting.pop()) in found:
                continue
            found[id(thing)] = thing
            if id(thing) not in memo and issubclass(type(thing), nn.Module):
                if [*thing.parameters(), *thing.buffers()]:  # a parent, or a layer that was never registered
                    copy.deepcopy(thing, memo)
            elif id(thing) not in memo or issubclass(type(thing), _CODE):
                for part in _parts(thing):
                    holders[id(part)].append(id(thing))
                    waiting.append(part)
    reached = [key for key in found if key in memo]
    leading = set(reached)
    for key in reached:
        reached += (new := set(holders[key]) - leading)
        leading |= new
    stale = [
        thing
        for key, thing in found.items()
        if key in leading
        and type(thing) in (FunctionType, CellType, BuiltinMethodType, MethodType)
        and (type(thing) is not MethodType or id(thing.__func__) in leading)
    ]
    return stale, {key: thing for key, thing in found.items() if key not in leading}


def _parts(thing: Any) -> Iterable[Any]:
    """Other objects are not entered: a logger or a trainer may lead to the model, and is no part of it."""
    kind = type(thing)
    if kind is FunctionType:
        held = thing.__defaults__, thing.__kwdefaults__, vars(thing)
        return [*(thing.__closure__ or ()), *held, *_globals(thing).values()]
    if kind in _BOUND:
        return [thing.__self__, getattr(thing, "__func__", None)]
    if issubclass(kind, dict):
        return [*thing, *thing.values()]
    return gc.get_referents(thing) if issubclass(kind, CellType | partial | list | tuple | set) else ()


class _Globals(dict[str, Any]):
    """A few names of its own, in front of a module's."""

    def __init__(self, behind: dict[str, Any]) -> None:
        self.behind: dict[str, Any] = getattr(behind, "behind", behind)
        super().__init__({name: value for name, value in self.behind.items() if name.startswith("__")})

    def __missing__(self, name: str) -> Any:
        return self.behind[name]


def _globals(function: FunctionType) -> dict[str, Any]:
    """Those that it reads. One that also assigns any has to keep its module's."""
    space, found = function.__globals__, dict[str, Any]()
    if str(space.get("__name__")).partition(".")[0] not in _LIBRARIES:
        names = _global_names(function.__code__)
        for name in names["LOAD_GLOBAL"] if not names["STORE_GLOBAL"] else ():
            with suppress(KeyError):
                found[name] = space[name]
    # A plain tensor is likely a feature that another function assigns anew at each pass.
    return {name: value for name, value in found.items() if type(value) is not Tensor}


@cache
def _global_names(code: CodeType) -> dict[str, set[str]]:
    names: dict[str, set[str]] = {"LOAD_GLOBAL": set(), "STORE_GLOBAL": set()}
    for instruction in dis.get_instructions(code):
        if instruction.opname in names:
            names[instruction.opname].add(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            for kind, inner in _global_names(instruction.argval).items():
                names[kind] |= inner
    return names


def _blanks(stale: list[Any], memo: dict[int, Any]) -> None:
    """Stand-ins to fill once the model is copied. A method cannot be filled, so a partial takes its place."""
    memo.update({id(thing): CellType() for thing in stale if type(thing) is CellType})
    for thing in stale:
        if type(thing) is FunctionType:
            cells = tuple(memo[id(cell)] for cell in thing.__closure__ or ())
            own = any(memo.get(id(value), memo) is not value for value in _globals(thing).values())
            space = _Globals(thing.__globals__) if own else thing.__globals__
            memo[id(thing)] = FunctionType(thing.__code__, space, thing.__name__, None, cells)
        elif type(thing) is not CellType:
            memo[id(thing)] = partial(thing)


def _fill(thing: Any, blank: Any, copied: Callable[[Any], Any]) -> None:
    if type(thing) is CellType:
        blank.cell_contents = copied(thing.cell_contents)
    elif type(thing) is FunctionType:
        for label in WRAPPER_ASSIGNMENTS:
            setattr(blank, label, getattr(thing, label))
        blank.__defaults__ = thing.__defaults__ and tuple(map(copied, thing.__defaults__))
        blank.__kwdefaults__ = copied(thing.__kwdefaults__)
        vars(blank).update(copied(vars(thing)))
        for name, value in _globals(thing).items():
            if (twin := copied(value)) is not value:
                blank.__globals__[name] = twin
    elif type(thing) is MethodType:
        blank.__setstate__((copied(thing.__func__), (copied(thing.__self__),), None, None))
    else:
        blank.__setstate__((getattr(copied(thing.__self__), thing.__name__), (), None, None))
