"""Exporting to ONNX, with a free batch dimension and checked against PyTorch, and running the result."""

import contextlib
import io
import warnings
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.models.detection.raw import Detecting, Detections, Raw
from hyperprune.models.model import Model
from hyperprune.protocols import Forward
from hyperprune.runtimes.boxes import Found, detects, finds_boxes, require_same
from hyperprune.runtimes.clock import Varying
from hyperprune.runtimes.probes import lengths, paddings, require_all_courses
from hyperprune.store import onnx_data
from hyperprune.store.onnx_data import ONNX, Onnx, Spilled, packed
from hyperprune.structure.calls import Call, parameters_of, tensors_in
from hyperprune.structure.copying import duplicate
from hyperprune.structure.parallel import one_replica

INPUT, OUTPUT = "input", "logits"
OPSET = 20  # the first with Gelu, and the last that the tracing exporter knows
TOLERANCE = 1e-3  # of an output's scale; the runtime folds norms and orders its sums differently


class _Ports(NamedTuple):
    inputs: Sequence[str] = (INPUT,)
    outputs: Sequence[str] = (OUTPUT,)
    free: Mapping[str, Mapping[int, str]] = {
        INPUT: {0: "batch"},
        OUTPUT: {0: "batch"},
    }  # axes, with their names


_CLASSIFIER = _Ports()
_DETECTOR = _Ports(outputs=Found._fields, free={name: {0: "detections"} for name in Found._fields})


def session(onnx: Onnx, threads: int = 1, profile: Path | None = None, weights: Path | None = None) -> Any:
    """`weights` is the folder in which a graph that is given as bytes has its weights, if it holds none."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    # Otherwise an idle session's threads spin, and slow down the one that is timed beside it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if weights is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    source = onnx.path if isinstance(onnx, Spilled) else onnx
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def optimise(onnx: bytes, path: Path, portable: bool) -> None:
    """Write the graph that the runtime makes of a file: for this machine, or else in ONNX's own operators."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.disable_prepacking", "1")
    if portable:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    left_out = ["MatMulAddFusion", "ConstantSharing"] if portable else []  # they rename what they touch
    onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"], disabled_optimizers=left_out)


def runner(onnx: Onnx, feed: Mapping[str, np.ndarray], config: LatencyConfig) -> Callable[[], object]:
    """One call of the file, to be timed, on a batch of examples like `feed`'s first.

    A detector is timed on each of the pictures, and its batch is so many runs in a row.
    """
    runtime, batch = session(onnx, config.threads), {}
    if finds_boxes(runtime):
        rows = (x[None].repeat(config.batch_size, 0) for x in feed[INPUT])
        return Varying([partial(detect, runtime, pictures) for pictures in rows])
    for port in runtime.get_inputs():
        x = feed[port.name]
        batch[port.name] = x[:1].repeat(config.batch_size, 0) if is_batched(port) else x
    return lambda: runtime.run(None, batch)


def forward_in(runtime: Any, batch_size: int | None = None) -> Forward:
    """A file of one input, as a function of a batch. A detector's gives `Detections`."""

    def forward(inputs: Tensor) -> Any:
        batch = inputs.cpu().contiguous()
        if finds_boxes(runtime):
            found = detect(runtime, batch.numpy())
            return Detections.of([[torch.from_numpy(y).to(inputs.device) for y in each] for each in found])
        parts = batch.split(batch_size or len(batch))
        columns = zip(*(runtime.run(None, {INPUT: part.numpy()}) for part in parts), strict=True)
        outputs = [torch.from_numpy(np.concatenate(each)).to(inputs.device) for each in columns]
        return outputs if len(outputs) > 1 else outputs[0]

    return forward


def detect(runtime: Any, pictures: np.ndarray) -> list[Found]:
    return [Found(*runtime.run(None, {INPUT: picture[None]})) for picture in pictures]


def is_batched(port: Any) -> bool:
    return bool(port.shape) and not isinstance(port.shape[0], int)


def feed_of(model: nn.Module, call: Call) -> dict[str, np.ndarray]:
    """The tensors of `call`, by their names in the file of `call_to_onnx`."""
    arrays = (x.detach().cpu().contiguous().numpy() for x in call.tensors)
    return dict(zip(_input_names(model, call), arrays, strict=True))


def feeds_for(
    onnx: Onnx, model: nn.Module, call: Call, others: Sequence[Call]
) -> list[dict[str, np.ndarray]]:
    """For the file that was exported on `call`, the tensors of those `others` that have all its inputs.

    Where the file fixes a length, they are cropped or repeated to it.
    """
    arguments = dict(zip(_input_names(model, call), _argument_names(model, call), strict=True))
    ports, feeds = session(onnx).get_inputs(), []
    for other in others:
        given = dict(zip(_argument_names(model, other), feed_of(model, other).values(), strict=True))
        feed = {port.name: given.get(arguments[port.name], np.empty(0)) for port in ports}
        if all(feed[port.name].size and feed[port.name].ndim == len(port.shape) for port in ports):
            for port in ports:
                for axis, length in enumerate(port.shape):
                    if isinstance(length, int) and length != feed[port.name].shape[axis]:
                        feed[port.name] = feed[port.name].take(range(length), axis, mode="wrap")
            feeds.append(feed)
    return feeds


@one_replica()
def to_onnx(model: nn.Module, example: Tensor, checked: bool = True) -> Onnx:
    """For a model of one input, which returns logits, boxes, or what its card says."""
    if detects(model):
        return _detector_to_onnx(model, example.cpu().contiguous(), checked)
    if isinstance(model, Model) and model.card.outputs:
        return call_to_onnx(model, Call([example]))
    x, name = example.cpu().contiguous(), model.card.output if isinstance(model, Model) else OUTPUT
    ports = _Ports(outputs=(name,), free={INPUT: {0: "batch"}, name: {0: "batch"}})
    trials = [Call([x[:1]]), Call([torch.cat([x[:2], x.min() + x.max() - x[:1]])])] if checked else []
    return _export(duplicate(model).cpu().eval(), [x[:1].repeat_interleave(2, 0)], trials, ports)


def _detector_to_onnx(model: nn.Module, pictures: Tensor, checked: bool) -> Onnx:
    """With decoding and suppression. It is traced on one picture, and checked on a blank one too."""
    trials = [Call([x[None]]) for x in (*pictures, torch.zeros_like(pictures[0])) if checked]
    return _export(Detecting(duplicate(model).cpu()).eval(), [pictures[:1]], trials, _DETECTOR)


@one_replica()
def undecoded_to_onnx(model: nn.Module, picture: Tensor) -> Onnx:
    """The first part of a detector's file, for timing: from a batch of one picture to its raw outputs."""
    flat = _Flat(duplicate(model).cpu(), Call([picture])).eval()
    return _export(flat, [picture], [], _Ports(outputs=(), free={}))


def decoding_runner(raws: Sequence[Raw], threads: int) -> Varying:
    """The second part, on these outputs for single pictures."""
    tensors = [[x for x in tree_leaves(raw) if isinstance(x, Tensor)] for raw in raws]
    names = [f"{INPUT}_{i}" for i in range(len(tensors[0]))]
    runtime = session(
        _export(_Decoding(raws[0]), tensors[0], [], _Ports(names, [*Found._fields], _DETECTOR.free)), threads
    )
    read = {port.name: names.index(port.name) for port in runtime.get_inputs()}
    feeds = ({name: each[i].contiguous().numpy() for name, i in read.items()} for each in tensors)
    return Varying([partial(runtime.run, None, feed) for feed in feeds])


class _Decoding(nn.Module):
    def __init__(self, like: Raw) -> None:
        super().__init__()
        self.like = like

    def forward(self, *tensors: Tensor) -> Detections:
        given = iter(tensors)
        raw: Raw = tree_map_only(Tensor, lambda _: next(given), self.like)
        return raw.found(0)


@one_replica()
def call_to_onnx(model: nn.Module, call: Call, free_batch: bool = True) -> Onnx:
    """For any model. Each tensor in `call` is an input, its other arguments are fixed, and each tensor that
    the model returns is an output. The file is checked on other examples of `call` than it is traced on,
    with and without padding. Sequences of tokens have a free length where the file passes with one.
    """
    call, model = call.map(lambda x: x.cpu().contiguous()), duplicate(model).cpu().eval()
    other = call.map(lambda x: x.flip(0) if x.shape[:1] == (call.batch,) else x)
    given = call.resized(1).resized(2) if free_batch else call
    trials = [other.resized(1), other.resized(3)] if free_batch else [other]
    try:
        with torch.no_grad():
            returned, again = (each.copy().on(model) for each in (given, trials[-1]))
    except Exception as error:
        if free_batch:  # its first axis has one length only
            return call_to_onnx(model, call, free_batch=False)
        raise HyperpruneError(
            f"the model cannot be exported to ONNX, as it fails in eval mode on the CPU ({gist(error)})."
        ) from error
    if (found := list(tensors_in(returned))) and not any(x.ndim for x in found):
        raise InputError(
            "example_input: called like this, the model returns only a number, such as its loss. "
            "Give it the inputs for which the model returns predictions."
        )
    if free_batch and len(_named("", returned)) != len(_named("", again)):  # outputs of each example's own
        return call_to_onnx(model, call.resized(1), free_batch=False)
    inputs = _input_names(model, call)
    outputs = output_names(returned, inputs)

    def changing(*others: Any) -> dict[str, list[int]]:
        """The axes of each port that are of another length in these inputs and outputs."""
        ports = zip(inputs + outputs, tensors_in([given, returned]), tensors_in(others), strict=False)
        return {
            name: [i for i, n in enumerate(a.shape) if b.shape[i : i + 1] != (n,)] for name, a, b in ports
        }

    free = {name: {0: "batch"} for name, axes in changing(trials[-1], again).items() if 0 in axes}
    traced = [*paddings(model, given), given][0]  # a shortcut for full masks must not get into the file
    resized = lengths(model, trials[-1]) if free_batch else []
    trials += paddings(model, trials[-1])
    require_all_courses(model, traced, trials)
    export = partial(_export, _Flat(model, call).eval(), traced.tensors)
    if resized:
        with contextlib.suppress(HyperpruneError), torch.no_grad():
            freer = {
                name: {i: f"{name}_length{i if i > 1 else ''}" for i in axes} | free.get(name, {})
                for name, axes in changing(resized[-1], resized[-1].copy().on(model)).items()
            }
            more = [each for other in resized for each in paddings(model, other)]
            return export(trials + more, _Ports(inputs, outputs, freer))
    return export(trials, _Ports(inputs, outputs, free))


def output_names(returned: Any, inputs: Sequence[str] = (INPUT,)) -> list[str]:
    """In the file of `call_to_onnx`, which has these `inputs`."""
    names = [f"output_{name}" if name in inputs or name.isdigit() else name for name in _named("", returned)]
    return names if len(names) > 1 else ["output"]


def _input_names(model: nn.Module, call: Call) -> list[str]:
    return given if len(given := _argument_names(model, call)) > 1 else [INPUT]


def _argument_names(model: nn.Module, call: Call) -> list[str]:
    positions = chain(parameters_of(model), (f"{INPUT}_{i}" for i in count()))
    return _named("", {**dict(zip(positions, call.args, strict=False)), **call.kwargs})


def _named(name: str, thing: Any) -> list[str]:
    """A name for each tensor in `thing`, from its keys and positions."""
    if isinstance(thing, Mapping):
        return [*chain(*(_named(f"{name}_{key}".lstrip("_"), each) for key, each in thing.items()))]
    if isinstance(thing, list | tuple):
        places = getattr(thing, "_fields", range(len(thing)))
        return _named(name, thing[0] if len(thing) == 1 else dict(zip(places, thing, strict=True)))
    number = len(list(tensors_in(thing)))
    return [name] if number == 1 else _named(name, dict(enumerate(tensors_in(thing))))


class _Flat(nn.Module):
    """Takes the tensors of a call, and returns a tuple of tensors."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        call = self.call.map(lambda _: next(given))
        if next(given, None) is not None:
            raise TypeError("its inputs are in an object other than a list, a tuple or a dict")
        return tuple(tensors_in(call.on(self.model)))


def _export(model: nn.Module, example: list[Tensor], trials: list[Call], ports: _Ports) -> Onnx:
    """With the quick tracing exporter, or with `torch.export` where that fails its check."""
    failures = []
    for exporter in (_by_tracing, _by_export):
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                onnx = exporter(model, *example, ports=ports)
            if trials:
                _check(onnx, model, trials, ports)
        except Exception as error:
            failures.append(gist(error))
        else:
            return onnx
    raise HyperpruneError(f"the model cannot be exported to ONNX ({'; '.join(failures)}).")


def _by_tracing(model: nn.Module, *example: Tensor, ports: _Ports = _CLASSIFIER) -> Onnx:
    names: Any = {"input_names": ports.inputs, "output_names": ports.outputs}
    with TemporaryDirectory() as scratch:  # where it gives each tensor of a large model a file
        file = Path(scratch, ONNX)
        torch.onnx.export(
            model, example, str(file), **names, dynamic_axes=ports.free, opset_version=OPSET, dynamo=False
        )
        if sum(path.stat().st_size for path in file.parent.iterdir()) <= onnx_data.LIMIT:
            return file.read_bytes()
        import onnx

        return packed(onnx.load(file))


def _by_export(model: nn.Module, *example: Tensor, ports: _Ports = _CLASSIFIER) -> Onnx:
    batch, length = torch.export.Dim("batch"), torch.export.Dim.DYNAMIC
    shapes: Any = tuple(
        {axis: length if axis else batch for axis in ports.free.get(name, ())} or None
        for name in ports.inputs
    )
    shapes = (shapes,) if isinstance(model, _Flat) else shapes
    names: Any = {"input_names": ports.inputs, "output_names": ports.outputs}
    program = torch.onnx.export(
        model, example, **names, dynamic_shapes=shapes, opset_version=OPSET, verbose=False
    )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        notes = {note.key: note.value for note in node.metadata_props}
        modules = literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        node.name = "/".join(["", *modules[-1:], node.name])  # by its module, as the other exporter does
        del node.metadata_props[:]  # they hold local source paths
    return packed(proto)


@torch.no_grad()
def _check(onnx: Onnx, model: nn.Module, trials: list[Call], ports: _Ports) -> None:
    runtime = session(onnx)
    if ports is _DETECTOR:
        pictures = torch.cat([each.tensors[0] for each in trials])
        wanted = [Found(*(y.numpy() for y in tensors_in(model(x[None])))) for x in pictures]
        require_same(detect(runtime, pictures.numpy()), wanted, max(pictures.shape[2:]))
        return
    read = {each.name for each in runtime.get_inputs()}  # an unused one is left out
    for inputs in (each.tensors for each in trials):
        feed = {name: x.numpy() for name, x in zip(ports.inputs, inputs, strict=True) if name in read}
        outputs = runtime.run(None, feed)
        for found, expected in zip(outputs, tensors_in(model(*map(torch.clone, inputs))), strict=True):
            scale = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
            tolerance = TOLERANCE * max(1.0, scale) * expected.is_floating_point()
            torch.testing.assert_close(torch.from_numpy(found), expected, rtol=0, atol=tolerance)
