"""Timing networks against each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from hyperprune.config.schema import LatencyConfig
from hyperprune.models.classifier import Classifier
from hyperprune.runtimes.clock import Call, in_turns
from hyperprune.runtimes.onnx_file import INPUT, session, to_onnx
from hyperprune.structure.copying import duplicate


def timed_call(model: nn.Module, example: Tensor, config: LatencyConfig, onnx: bytes | None = None) -> Call:
    """One forward pass on the CPU in the chosen runtime, on a batch of examples like `example`'s first."""
    batch = example[:1].cpu().repeat_interleave(config.batch_size, 0).contiguous()
    if config.runtime == "onnxruntime":
        runtime, feed = (
            session(onnx or to_onnx(model, example, checked=False), config.threads),
            {INPUT: batch.numpy()},
        )
        return lambda: runtime.run(None, feed)
    # In the layout that `hyperprune.load` gives, which is the one that the user will run.
    plain = duplicate(model).cpu().eval()
    for parameter in plain.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return lambda: plain(batch)


def interleaved(calls: Sequence[Call], threads: int, seconds: float = 1.0, rounds: int = 15) -> list[float]:
    """The milliseconds of each call, timed in turns."""
    with limited_threads(threads):
        return in_turns(calls, threads, seconds, rounds)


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
        example: Tensor,
        config: LatencyConfig,
        wrap: Callable[[nn.Module], nn.Module] = lambda net: net,
    ) -> None:
        self.config, self._dense, self._example, self._wrap = config, dense, example, wrap

    def beside_dense(self, net: nn.Module, seconds: float) -> list[float]:
        """The milliseconds of `net` and of the dense network."""
        return interleaved([self._call(net), self._dense_call], self.config.threads, seconds)

    @cached_property
    def _dense_call(self) -> Call:
        return self._call(self._dense)

    def _call(self, net: nn.Module) -> Call:
        return timed_call(self._wrap(net), self._example, self.config)


def bench_for(model: Classifier, config: LatencyConfig) -> Bench:
    """Times networks as they are deployed, with their normalisation."""
    return Bench(model.net, model.example(), config, lambda net: Classifier(net, model.card))
