"""Running a model once and writing down its graph.

Under inference mode the dispatcher shows the same whole operations as `torch.export` (conv2d, layer_norm,
scaled_dot_product_attention), for the price of a forward pass. That makes trial cuts affordable.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from hyperprune.accelerators import forked_generators, seed_generators
from hyperprune.errors import HyperpruneError
from hyperprune.structure.calls import Call, tensors_in
from hyperprune.structure.copying import named_tensors
from hyperprune.structure.graph import CallKey, Graph, Node, Scope, Value
from hyperprune.structure.macs import FORMULAS
from hyperprune.structure.ops import OPS
from hyperprune.structure.recomputation import no_checkpointing
from hyperprune.structure.rules import rule_for
from hyperprune.structure.statistics import GATED_FUNCTIONS, CallCounter, adds_tensors

# These leave no node, because whether they run at all depends on strides and sizes.
COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh", "to", "_to_copy", "type_as"}
READERS = {"item", "is_nonzero", "_local_scalar_dense", "equal", "allclose", "tolist", "numpy", "__array__"}
SELECTORS = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "nms"}


class DependsOnData(HyperpruneError):
    """The pass would take another course on other data, so one recording cannot stand for all."""


@contextmanager
def fixed_randomness(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Draw the same numbers on every entry, and leave the caller's generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    with forked_generators(device):
        seed_generators(0, device)
        random.seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def record(model: nn.Module, inputs: Call, strict: bool = True) -> Graph:
    """The graph of `model` on `inputs`, as far as it got. The model gets hooks: pass a disposable copy.

    Without `strict`, branches on data are followed, and layers declared channel-wise are entered.
    """
    inputs = inputs.copy()
    recorder = _Recorder(model, inputs, strict)
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(recorder.enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(recorder.leave)
    try:
        with fixed_randomness(inputs.tensors), torch.inference_mode(), no_checkpointing():
            with _Functions(recorder), _Operations(recorder):
                outputs = inputs.on(model)
            recorder.graph.outputs = recorder.values_of(outputs)
            recorder.graph.stored = [value for value in list(recorder.values.values()) if value.live]
    except Exception as error:
        recorder.graph.error = error.with_traceback(None)
    return recorder.graph


class _Recorder:
    def __init__(self, model: nn.Module, inputs: Call, strict: bool) -> None:
        self.graph = Graph()
        self.strict = strict
        self.paths = {module: path for path, module in model.named_modules()}
        self.counter = CallCounter(self.paths)
        self.stack = [(Scope("", "", []), Counter[str]())]
        self.opaque: nn.Module | None = None  # the channel-wise layer that is running
        self.call: tuple[CallKey, Value | None] | None = None  # the torch function that is running
        self.values = WeakIdKeyDictionary()
        self.bases: dict[Value, Value] = {}  # whose memory a view, or an in-place result, shares
        self.count = 0
        for name, tensor in named_tensors(model).items():
            self.add(tensor, name=name)
        for tensor in inputs.tensors:
            self.add(tensor, live=True)

    def add(self, tensor: Tensor, **facts: Any) -> Value:
        self.count += 1
        self.values[tensor] = value = Value(self.count, tuple(tensor.shape), **facts)
        return value

    def describe(self, argument: Any) -> Any:
        """The argument, with a Value in place of each tensor."""
        if isinstance(argument, list | tuple):
            return [self.describe(item) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        if argument not in self.values:
            self.add(argument, content=repr(argument.tolist()) if argument.numel() <= 16 else None)
        return self.values[argument]

    def values_of(self, thing: Any) -> list[Value]:
        return [self.values[tensor] for tensor in tensors_in(thing) if tensor in self.values]

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.opaque is not None:
            return
        path = self.paths.get(module, "")
        kind = f"{re.sub(r'[0-9]+', '#', path)}:{type(module).__name__}"
        self.graph.scopes.append(
            Scope(path, kind, self.values_of([args, kwargs]), span=slice(len(self.graph.nodes), None))
        )
        self.stack.append((self.graph.scopes[-1], Counter()))
        if self.strict and (rule := rule_for(module)) and rule.channelwise:
            self.opaque = module

    def leave(self, module: nn.Module, _: Any, outputs: Any) -> None:
        scope = self.stack[-1][0]
        if self.opaque is module:
            self.opaque = None
            self.note(
                "channelwise", {"inputs": scope.inputs, "own": self.values_of(named_tensors(module))}, outputs
            )
        if self.opaque is None:
            scope.outputs, scope.returns_tensor = self.values_of(outputs), isinstance(outputs, Tensor)
            scope.span = slice(scope.span.start, len(self.graph.nodes))
            self.stack.pop()

    def note(self, op: str, args: dict[str, Any], outputs: Any) -> Node:
        scope, seen = self.stack[-1]
        node = Node(op, args, [], scope, f"{scope.kind}:{op}:{seen[op]}")
        seen[op] += 1
        inputs = node.inputs
        live = any(value.live for value in inputs)
        node.outputs = [self.add(tensor, live=live) for tensor in tensors_in(outputs)]
        if self.call and inputs and inputs[0] is self.call[1]:
            node.call = self.call[0]
        scope.nodes.append(node)
        self.graph.nodes.append(node)
        return node

    def note_memory(self, node: Node, func: Any) -> None:
        """Data written through a view reaches the tensor behind it too."""
        node.views, node.writes = func.is_view, func._schema.is_mutable
        if node.views or node.writes:
            self.bases.update(dict.fromkeys(node.outputs, node.first))
        if node.writes and node.outputs and node.output.live:
            value = node.output
            while value in self.bases:
                value = self.bases[value]
                value.live = True

    def refuse_if_live(self, op: str, arguments: Any) -> None:
        if self.strict and any(value.live for value in self.values_of(arguments)):
            raise DependsOnData(
                f"{self.stack[-1][0].title} reads a tensor's values ({op}), so its course depends on the data"
            )


class _Functions(TorchFunctionMode):
    """Notes which torch function each operation belongs to. It also turns off attention's fused paths."""

    def __init__(self, recorder: _Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self.recorder, getattr(func, "__name__", "")
        if name in READERS and recorder.opaque is None:
            recorder.refuse_if_live(name, args)
        if name in GATED_FUNCTIONS or adds_tensors(name, args):
            key = recorder.counter.next(name if name in GATED_FUNCTIONS else "add")
            recorder.graph.calls.add(key)
            recorder.call = key, next(iter(recorder.values_of(args[:1])), None)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            recorder.call = None


class _Operations(TorchDispatchMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation spends seconds importing the compiler

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        if recorder.opaque is not None or func.namespace == "profiler":
            return func(*args, **kwargs)
        op, defaults = _schema(func)
        if op == "_cudnn_rnn_flatten_weight":  # CUDA packs a recurrent layer's weights, and anew after a cut
            return args[0][0].new_empty(0)
        if op in READERS or op in SELECTORS:
            recorder.refuse_if_live(op, args)
        elif op == "index":
            recorder.refuse_if_live(
                "a mask as index", [i for i in tensors_in(args[1]) if i.dtype == torch.bool]
            )
        elif op not in OPS and op not in COPIES and op not in FORMULAS:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        described = {name: recorder.describe(argument) for name, argument in given.items()}
        if torch.Tag.nondeterministic_seeded in func.tags:  # no draw may depend on the size of earlier ones
            torch.default_generator.manual_seed(len(recorder.graph.nodes))
        result = func(*args, **kwargs)
        if op in COPIES or (op == "slice" and result.shape == args[0].shape):
            recorder.values[result] = next(iter(described.values()))
        elif op not in READERS:
            recorder.note_memory(recorder.note(op, described, result), func)
        return result


@cache
def _schema(func: Any) -> tuple[str, dict[str, Any]]:
    """The operation's name, and its arguments with their defaults."""
    name = func.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    arguments = {argument.name: argument.default_value for argument in func._schema.arguments}
    if name in ("max", "min") and "other" in arguments:
        name += "imum"
    return "nonzero" if name == "where" and len(arguments) == 1 else name, arguments
