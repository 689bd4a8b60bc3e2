"""Switching units off without cutting: gates scale the weights that read them, and weigh statistics.

The gate of a residual branch scales it at its addition.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyperprune.structure.branches import Branch
from hyperprune.structure.flow import Flow
from hyperprune.structure.graph import CallKey
from hyperprune.structure.grouping import Grouping
from hyperprune.structure.hooks import around_calls
from hyperprune.structure.parallel import one_replica
from hyperprune.structure.recomputation import differentiated, no_checkpointing
from hyperprune.structure.statistics import GATED_FUNCTIONS, CallCounter, GatedCall, Reduction, adds_tensors
from hyperprune.structure.ties import Ids

Reductions = Mapping[CallKey, tuple[Reduction, Tensor]]
Additions = Mapping[CallKey, tuple[int, Tensor]]  # the operand to scale, and its gate


class Gating:
    def __init__(self, model: nn.Module, flow: Flow, grouping: Grouping, branches: Sequence[Branch]) -> None:
        distinct: dict[bytes, tuple[int, Ids]] = {}  # many layers read the same channels

        def number(slots: Ids) -> int:
            return distinct.setdefault(slots.tobytes(), (len(distinct), slots))[0]

        self._columns: dict[str, list[tuple[int, int]]] = {}
        for name, axis in sorted(flow.columns):
            if (slots := grouping.cuttable(flow.tensors[name][axis])) is not None:
                self._columns.setdefault(name, []).append((axis, number(slots)))
        self._reductions = {
            key: (uses[0][0], number(slots))
            for key, uses in flow.reductions.items()
            if (slots := grouping.cuttable(uses[0][1])) is not None
        }
        self._lengths = [len(slots) for _, slots in distinct.values()]
        self._slots = torch.tensor([slot for _, slots in distinct.values() for slot in slots.tolist()]).long()
        self._homes = _homes(model)
        self._additions = {
            key: (side, group)
            for group, branch in enumerate(branches, len(grouping.groups))
            for key, side in branch.sides.items()
        }
        self._channel_groups = len(grouping.groups)

    def _spread(self, gates: Sequence[Tensor]) -> Sequence[Tensor]:
        """From a gate for each unit to a gate for each position of each gated axis."""
        if not self._lengths:
            return []
        flat = torch.cat([*gates[: self._channel_groups], gates[0].new_ones(1)])
        if self._slots.device != flat.device:
            with torch.inference_mode(False):  # a later backward pass has to keep it
                self._slots = self._slots.to(flat.device)
        return flat.index_select(0, self._slots).split(self._lengths)

    def _scaled(self, name: str, weight: Tensor, spread: Sequence[Tensor]) -> Tensor:
        for axis, number in self._columns[name]:
            weight = weight * spread[number].to(weight).view(-1, *[1] * (weight.ndim - axis - 1))
        return weight

    def _calls(
        self, model: nn.Module, gates: Sequence[Tensor], spread: Sequence[Tensor], entry: str = ""
    ) -> "_GatedCalls":
        reductions = {
            key: (reduction, spread[number]) for key, (reduction, number) in self._reductions.items()
        }
        additions = {key: (side, gates[group]) for key, (side, group) in self._additions.items()}
        inside = set(model.get_submodule(entry).modules())
        paths = {module: path for path, module in model.named_modules() if module in inside}
        return _GatedCalls(CallCounter(paths, entry), reductions, additions)

    def inputs(self, name: str, gates: Sequence[Tensor]) -> Tensor | None:
        """The gate of each input that the weight `name` reads, if it has any."""
        number = dict(self._columns.get(name, ())).get(1)
        return None if number is None else self._spread(gates)[number]

    @contextmanager
    def applied(self, model: nn.Module, gates: Sequence[Tensor], entries: Sequence[str]) -> Iterator[None]:
        """Meanwhile `model` is under `gates`: its weights are swapped for scaled ones."""
        spread = self._spread(gates)
        swapped = []
        try:
            for name in self._columns:
                homes = [(_store(model, path, key), key) for path, key in self._homes[name]]
                weight = homes[0][0][homes[0][1]]
                scaled = self._scaled(name, weight, spread)
                for store, key in homes:
                    swapped.append((store, key, weight))
                    store[key] = scaled
            layers = {
                path: model.get_submodule(path) for name in self._columns for path, _ in self._homes[name]
            }
            with no_checkpointing(), one_replica(), differentiated(layers), ExitStack() as stack:
                for entry in entries if self._reductions or self._additions else ():
                    calls = self._calls(model, gates, spread, entry)
                    stack.enter_context(around_calls(model.get_submodule(entry), calls.running))
                yield
        finally:
            for store, key, weight in swapped:
                store[key] = weight

    @torch.no_grad()
    def fix(self, model: nn.Module, gates: Sequence[Tensor]) -> nn.Module:
        """Build hard `gates` into `model` for good."""
        spread = self._spread(gates)
        for name in self._columns:
            path, key = self._homes[name][0]
            weight = _store(model, path, key)[key]
            weight.copy_(self._scaled(name, weight, spread))
        if self._reductions or self._additions:
            calls = self._calls(model, gates, spread)
            model.register_forward_pre_hook(calls.start, prepend=True)
            model.register_forward_hook(calls.stop, always_call=True)
        return model


@dataclass(frozen=True)
class Gated:
    """A model under some gates, to call as the model is called."""

    gating: Gating
    model: nn.Module
    gates: Sequence[Tensor]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.applied_to(self.model):
            return self.model(*args, **kwargs)

    def applied_to(self, model: nn.Module, entries: Sequence[str] = ("",)) -> AbstractContextManager[None]:
        """Put the same gates on a copy of the model, whoever calls its modules at `entries`."""
        return self.gating.applied(model, self.gates, entries)


class _GatedCalls(TorchFunctionMode):
    """Replaces the calls that combine channels, or add a branch, by their gate-weighted forms."""

    def __init__(self, counter: CallCounter, reductions: Reductions, additions: Additions) -> None:
        self.counter, self.reductions, self.additions = counter, reductions, additions
        self.functions = {function for _, function, _ in reductions}
        self.stack = ExitStack()

    @contextmanager
    def running(self, *_: Any) -> Iterator[None]:
        """For one forward pass."""
        self.counter.seen.clear()
        with self, no_checkpointing(), one_replica():
            yield

    def start(self, *_: Any) -> None:
        self.stack.enter_context(self.running())

    def stop(self, *_: Any) -> None:
        self.stack.close()

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (
            self.additions
            and adds_tensors(name, args)
            and (key := self.counter.next("add")) in self.additions
        ):
            side, gate = self.additions[key]
            args, gate = list(args), gate.to(args[side].device).view(())
            in_place = side == 0 and name in ("add_", "__iadd__")
            args[side] = args[side].mul_(gate) if in_place else args[side] * gate
        if name not in self.functions or (key := self.counter.next(name)) not in self.reductions:
            return func(*args, **kwargs)
        (reduction, gates), x = self.reductions[key], args[0]
        gates = gates.to(x.device, torch.promote_types(x.dtype, torch.float32))
        call = GatedCall(x, gates.view(-1, *[1] * (-reduction.axis - 1)), reduction, func)
        return GATED_FUNCTIONS[name](call, *args[1:], **kwargs)


def _homes(model: nn.Module) -> dict[str, list[tuple[str, str]]]:
    """For each tensor, the modules that hold it and their names for it. A tied one has several."""
    homes: dict[int, list[tuple[str, str]]] = {}
    for path, module in model.named_modules():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                homes.setdefault(id(tensor), []).append((path, key))
    return {".".join(filter(None, found[0])): found for found in homes.values()}


def _store(model: nn.Module, path: str, key: str) -> dict[str, Any]:
    module = model.get_submodule(path)
    return module._parameters if key in module._parameters else module._buffers
