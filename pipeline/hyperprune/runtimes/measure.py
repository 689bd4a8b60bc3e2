"""Timing networks against each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from hyperprune.config.schema import LatencyConfig
from hyperprune.models.model import Model
from hyperprune.runtimes.clock import Call, in_turns
from hyperprune.runtimes.onnx_file import call_to_onnx, feed_of, runner, to_onnx
from hyperprune.runtimes.quantisation import Quantisation, quantise
from hyperprune.store.onnx_data import Onnx, size_of
from hyperprune.structure import calls
from hyperprune.structure.copying import duplicate

_SLACK = 64  # bytes; the exporter's numbering of tensors may change with the weights


def timed_call(
    model: nn.Module, example: Tensor | calls.Call, config: LatencyConfig, onnx: Onnx | None = None
) -> Call:
    """One forward pass on the CPU in the chosen runtime, on a batch of examples like `example`'s first."""
    call = calls.Call.of(model, example)
    if config.runtime == "onnxruntime":
        return runner(onnx or _exported(model, example, checked=False), feed_of(model, call), config)
    batch = call.resized(1).resized(config.batch_size).map(lambda x: x.cpu().contiguous())
    # In the layout that `hyperprune.load` gives, which is the one that the user will run.
    plain = duplicate(model).cpu().eval()
    for parameter in plain.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return lambda: batch.on(plain)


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


def bench_for(model: Model, config: LatencyConfig) -> Bench:
    """Times networks as they are deployed, with their normalisation."""
    return Bench(model.net, model.example(), config, lambda net: Model(net, model.card))
