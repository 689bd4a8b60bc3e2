"""Timing networks against each other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from hyperprune.config.schema import LatencyConfig
from hyperprune.models.model import Model
from hyperprune.protocols import Batch
from hyperprune.runtimes.boxes import detects
from hyperprune.runtimes.clock import Call, Varying, in_turns
from hyperprune.runtimes.onnx_file import (
    INPUT,
    call_to_onnx,
    decoding_runner,
    feed_of,
    runner,
    session,
    to_onnx,
    undecoded_to_onnx,
)
from hyperprune.runtimes.quantisation import Quantisation, quantise
from hyperprune.store.onnx_data import Onnx, size_of
from hyperprune.structure import calls
from hyperprune.structure.copying import duplicate

_SLACK = 64  # bytes; the exporter's numbering of tensors may change with the weights
_PICTURES = 4  # that a detector is timed on
# A pruned detector may find more boxes, and gets this share more time to decode, up to this of the whole.
_HEADROOM, _MOST_HEADROOM = 0.5, 0.05


def telling_inputs(model: Model, batches: Callable[[], Iterable[Batch]]) -> Tensor:
    """What its file is checked and timed on: real pictures for a detector, whose suppression costs what it
    finds. Other networks do the same work on any input, so no data is read for them.
    """
    if not detects(model):
        return model.example()
    pictures = next(iter(batches())).inputs
    return pictures[:: max(1, len(pictures) // _PICTURES)][:_PICTURES].contiguous()


def timed_call(
    model: nn.Module, example: Tensor | calls.Call, config: LatencyConfig, onnx: Onnx | None = None
) -> Call:
    """One forward pass on the CPU in the chosen runtime, on a batch of examples like `example`'s first."""
    call = calls.Call.of(model, example)
    if config.runtime == "onnxruntime":
        return runner(onnx or _exported(model, example, checked=False), feed_of(model, call), config)
    plain = _as_loaded(model)
    if detects(model):
        batches = _each_repeated(call.tensors[0], config.batch_size)
        return Varying([partial(lambda x: plain(x).detections(), x) for x in batches])
    batch = call.resized(1).resized(config.batch_size).map(lambda x: x.cpu().contiguous())
    return lambda: batch.on(plain)


def _as_loaded(model: nn.Module) -> nn.Module:
    """In the layout that `hyperprune.load` gives, which is the one that the user will run."""
    plain = duplicate(model).cpu().eval()
    for parameter in plain.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return plain


def _each_repeated(pictures: Tensor, count: int) -> list[Tensor]:
    return [x.cpu().repeat(count, 1, 1, 1).contiguous() for x in pictures]


def _exported(model: nn.Module, example: Tensor | calls.Call, checked: bool) -> Onnx:
    return to_onnx(model, example, checked) if isinstance(example, Tensor) else call_to_onnx(model, example)


def interleaved(timed: Sequence[Call], threads: int, seconds: float = 1.0, rounds: int = 15) -> list[float]:
    """The milliseconds of each call, timed in turns."""
    with limited_threads(threads):
        return in_turns(timed, threads, seconds, rounds)


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Inference mode, on this many of PyTorch's threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(before)


class Bench:
    """Times cut networks beside the dense one. `wrap` adds what is deployed around each."""

    def __init__(
        self,
        dense: nn.Module,
        example: Tensor | calls.Call,
        config: LatencyConfig,
        wrap: Callable[[nn.Module], nn.Module] = lambda net: net,
    ) -> None:
        self.config, self._dense, self._example, self._wrap = config, dense, example, wrap

    def beside_dense(self, net: nn.Module, seconds: float, int8: Quantisation | None = None) -> list[float]:
        """The milliseconds of `net`, quantised if `int8` says how, and of the dense network in float32."""
        return interleaved([self._call(net, int8), self._dense_call], self.config.threads, seconds)

    def size(self, net: nn.Module, int8: Quantisation | None = None) -> int:
        """The most bytes that its file can have, however it is trained."""
        net, generator = duplicate(net).cpu(), torch.Generator().manual_seed(0)
        for tensor in (*net.parameters(), *net.buffers()):  # equal ones are stored once, until trained
            if tensor.is_floating_point():
                tensor.data = tensor.data + 1e-4 * torch.rand(tensor.shape, generator=generator).to(tensor)
        return size_of(self._file(self._wrap(net), int8, checked=True)) + _SLACK

    @cached_property
    def _dense_call(self) -> Call:
        return self._call(self._dense, None)

    def _call(self, net: nn.Module, int8: Quantisation | None) -> Call:
        model = self._wrap(net)
        file = self._file(model, int8, checked=False) if int8 else None
        return timed_call(model, self._example, self.config, file)

    def _file(self, model: nn.Module, int8: Quantisation | None, checked: bool) -> Onnx:
        file = _exported(model, self._example, checked)
        return quantise(file, None, int8) if int8 else file


class _UndecodedBench(Bench):
    """Times detectors up to their raw outputs."""

    _example: Tensor

    def _call(self, net: nn.Module, int8: Quantisation | None) -> Call:
        model, batches = self._wrap(net), _each_repeated(self._example, self.config.batch_size)
        if self.config.runtime != "onnxruntime":
            plain = _as_loaded(model)
            return Varying([partial(plain, batch) for batch in batches])
        file = undecoded_to_onnx(model, batches[0][:1])
        runtime = session(quantise(file, None, int8) if int8 else file, self.config.threads)

        def run(batch: Tensor) -> object:
            return [runtime.run(None, {INPUT: x}) for x in batch.numpy()[:, None]]

        return Varying([partial(run, batch) for batch in batches])


class _DetectorBench(_UndecodedBench):
    """Until it is retrained, a cut detector finds other boxes than it will in the end, or none at all.

    So the decoding of what the dense one finds is added to its time.
    """

    def beside_dense(self, net: nn.Module, seconds: float, int8: Quantisation | None = None) -> list[float]:
        timed = [self._call(net, int8), self._decoding, self._dense_call]
        ms, decoding, dense = interleaved(timed, self.config.threads, seconds)
        decoding *= self.config.batch_size
        return [ms + decoding + min(_HEADROOM * decoding, _MOST_HEADROOM * dense), dense]

    @cached_property
    def _dense_call(self) -> Call:
        return Bench._call(self, self._dense, None)

    @cached_property
    def _decoding(self) -> Call:
        """Of one picture."""
        dense = _as_loaded(self._wrap(self._dense))
        with torch.no_grad():
            raws = [dense(x) for x in _each_repeated(self._example, 1)]
        if self.config.runtime != "onnxruntime":
            return Varying([raw.detections for raw in raws])
        return decoding_runner(raws, self.config.threads)


def bench_for(
    model: Model, config: LatencyConfig, inputs: Tensor | None = None, trained: bool = True
) -> Bench:
    """Times networks as they are deployed, with their normalisation.

    Before it is `trained`, a detector may find boxes everywhere. Suppressing those says nothing of its time.
    """
    bench, inputs = _DetectorBench if detects(model) else Bench, model.example() if inputs is None else inputs
    if detects(model) and not trained:
        with torch.no_grad():
            bench = _UndecodedBench if _as_loaded(model)(inputs.cpu()).detections().scores.numel() else bench
    return bench(model.net, inputs, config, lambda net: Model(net, model.card))
