"""Running a model once and writing down its graph.

Under inference mode the dispatcher shows the same whole operations as `torch.export` (conv2d, layer_norm,
scaled_dot_product_attention), for the price of a forward pass. That makes trial cuts affordable.
"""

import io
import logging
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import cache
from itertools import islice
from types import FrameType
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
from hyperprune.structure.graph import Answer, CallKey, Check, Graph, Node, Scope, Site, Value
from hyperprune.structure.macs import FORMULAS
from hyperprune.structure.ops import OPS
from hyperprune.structure.parallel import one_replica
from hyperprune.structure.proposals import proposes
from hyperprune.structure.quantisers import QUANTISERS, ranges_of
from hyperprune.structure.recomputation import no_checkpointing
from hyperprune.structure.rules import rule_for
from hyperprune.structure.statistics import GATED_FUNCTIONS, CallCounter, adds_tensors

# These leave no node, because whether they run at all depends on strides and sizes.
COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh", "to", "_to_copy", "type_as"}
READERS = {"item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"}
BULK_READERS = {"tolist", "numpy", "__array__"}
SELECTORS = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "nms"}
FINITENESS = {"isfinite", "isinf", "isnan", "isposinf", "isneginf"}
_MOST_FORCED = 16  # answers at one site in one call of a module, so that a `while` ends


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


def record(
    model: nn.Module, inputs: Call, answers: Mapping[Site, Answer] | None = None, strict: bool = True
) -> Graph:
    """The graph of `model` on `inputs`, as far as it got. The model gets hooks: pass a disposable copy.

    Value checks at the sites of `answers` get those, whatever the data. Without `strict`, checks are not
    noted, layers declared channel-wise are entered, and operations that change nothing leave nodes.
    """
    inputs = inputs.copy()
    recorder = _Recorder(model, inputs, answers or {}, strict)
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(recorder.enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(recorder.leave)
    try:
        with fixed_randomness(inputs.tensors), torch.inference_mode(), no_checkpointing(), one_replica():
            with _unheard() if answers else nullcontext(), _Functions(recorder), _Operations(recorder):
                outputs = inputs.on(model)
            recorder.graph.outputs = recorder.values_of(outputs)
            recorder.graph.stored = [value for value in list(recorder.values.values()) if value.live]
    except Exception as error:
        recorder.graph.error = error.with_traceback(None)
    return recorder.graph


@contextmanager
def _unheard() -> Iterator[None]:
    """After a forced answer, code may report a fault that is not there, or exit for it."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    except SystemExit as stop:
        raise RuntimeError("the model exits") from stop
    finally:
        logging.disable(level)


class _Recorder:
    def __init__(self, model: nn.Module, inputs: Call, answers: Mapping[Site, Answer], strict: bool) -> None:
        self.graph = Graph()
        self.answers, self.strict = answers, strict
        self.asked = Counter[tuple[Scope, Site]]()
        self.finiteness: set[Value] = set()  # computed from whether other values are finite
        self.paths = {module: path for path, module in model.named_modules()}
        self.counter = CallCounter(self.paths)
        self.stack = [(Scope("", "", []), Counter[str]())]
        self.opaque: nn.Module | None = None  # the declared layer or quantiser that is running
        self.call: tuple[CallKey, Value | None] | None = None  # the torch function that is running
        self.values = WeakIdKeyDictionary()
        self.bases: dict[Value, Value] = {}  # whose memory a view, or an in-place result, shares
        self.count = 0
        for name, tensor in named_tensors(model).items():
            self.add(tensor, name=name, learnt=tensor.is_floating_point())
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
        declared = proposes(module) or ((rule := rule_for(module)) and rule.channelwise)
        if isinstance(module, QUANTISERS) or (self.strict and declared):
            self.opaque = module

    def leave(self, module: nn.Module, _: Any, outputs: Any) -> None:
        scope = self.stack[-1][0]
        if self.opaque is module:
            self.opaque = None
            if isinstance(module, QUANTISERS):
                ranges, axis = self.values_of(ranges_of(module)), getattr(module, "ch_axis", None)
                self.note("quantiser", {"inputs": scope.inputs, "ranges": ranges, "axis": axis}, outputs)
            elif proposes(module):
                self.note("proposals", {"inputs": scope.inputs}, outputs)
            else:
                own = self.values_of(named_tensors(module))
                self.note("channelwise", {"inputs": scope.inputs, "own": own}, outputs)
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
        # No cut makes a value infinite, and a `new_ones` takes only the type of its tensor.
        learnt = any(value.learnt for value in inputs) and op not in FINITENESS and not op.startswith("new_")
        node.outputs = [self.add(tensor, live=live, learnt=learnt) for tensor in tensors_in(outputs)]
        if op in FINITENESS or (not learnt and not self.finiteness.isdisjoint(inputs)):
            self.finiteness.update(node.outputs)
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
        if node.writes and node.outputs:
            value = node.output
            while value in self.bases:
                value = self.bases[value]
                value.live |= node.output.live
                value.learnt |= node.output.learnt

    def reading(self, op: str) -> str:
        return f"{self.stack[-1][0].title} reads a tensor's values ({op})"

    def depend(self, op: str, arguments: Any) -> None:
        if self.strict and not self.graph.dependence and any(x.live for x in self.values_of(arguments)):
            self.graph.dependence = f"{self.reading(op)}, so its course depends on the data"

    def check(self, op: str, arguments: Any, answer: Any = None) -> Any:
        """Note that the code reads `answer` from these tensors. Returns what it is to be told."""
        values, scope = self.values_of(arguments), self.stack[-1][0]
        if not (self.strict and any(value.live for value in values)):
            return answer
        learnt = any(value.learnt for value in values)
        if learnt and not isinstance(answer, bool):
            self.depend(op, arguments)
            return answer
        site = scope.kind, _callers(), learnt
        kept = answer if isinstance(answer, Answer) else None
        check = Check(self.reading(op), kept, learnt, self.finiteness.issuperset(values))
        self.graph.checks.setdefault(site, check)
        self.asked[scope, site] += 1
        return self.answers.get(site, answer) if self.asked[scope, site] <= _MOST_FORCED else answer


def _callers() -> frozenset[Site]:
    """The places in the code that lead from the running module's call to here, but for our own."""
    places = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_call_impl":
        if not str(frame.f_globals.get("__name__")).startswith(("hyperprune.structure", "torch.overrides")):
            # By line and column, as the instruction's number changes once Python has specialised the code.
            position = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
            places.add((frame.f_code.co_filename, position))
        frame = frame.f_back
    return frozenset(places)


class _Functions(TorchFunctionMode):
    """Notes which torch function each operation belongs to. It also turns off attention's fused paths."""

    def __init__(self, recorder: _Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self.recorder, getattr(func, "__name__", "")
        if name in BULK_READERS and recorder.opaque is None:
            recorder.check(name, args)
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
        if op in READERS:
            return recorder.check(op, args, func(*args, **kwargs))
        if op in SELECTORS:
            recorder.depend(op, args)
        elif op == "index":
            recorder.depend("a mask as index", [i for i in tensors_in(args[1]) if i.dtype == torch.bool])
        elif op not in OPS and op not in COPIES and op not in FORMULAS:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        described = {name: recorder.describe(argument) for name, argument in given.items()}
        if torch.Tag.nondeterministic_seeded in func.tags:  # no draw may depend on the size of earlier ones
            torch.default_generator.manual_seed(len(recorder.graph.nodes))
        recorder.graph.operation_failed = True
        result = func(*args, **kwargs)
        recorder.graph.operation_failed = False
        idle = op == "slice" or (recorder.strict and _only_resizes(op, given))
        if op in COPIES or (idle and result.shape == args[0].shape):
            recorder.values[result] = next(iter(described.values()))
        else:
            recorder.note_memory(recorder.note(op, described, result), func)
        return result


def _only_resizes(op: str, arguments: Mapping[str, Any]) -> bool:
    """Whether it changes nothing if it keeps the shape. Code runs it `if x.shape != skip.shape`."""
    if op in ("pad", "constant_pad_nd"):
        return not any(arguments["pad"])
    return "upsample" in op and not any(value for name, value in arguments.items() if "scale" in name)


@cache
def _schema(func: Any) -> tuple[str, dict[str, Any]]:
    """The operation's name, and its arguments with their defaults."""
    name = func.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    arguments = {argument.name: argument.default_value for argument in func._schema.arguments}
    if name in ("max", "min") and "other" in arguments:
        name += "imum"
    return "nonzero" if name == "where" and len(arguments) == 1 else name, arguments
