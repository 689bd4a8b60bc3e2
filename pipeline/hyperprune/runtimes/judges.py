"""How far a quantised file's outputs are from the float file's, for each kind of output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyperprune.models.model import VALUES
from hyperprune.runtimes.boxes import Found, disagreement, finds_boxes
from hyperprune.runtimes.quantisation import Feed

_COMPARED = 2**14  # numbers of each output for one example
_PIXELS = 2**11  # of each picture


class Judge:
    """The root mean square of the difference over the standard deviation, for the worst output."""

    few = 8  # examples that rank the layers

    def __init__(self, runtime: Any, examples: Sequence[Feed]) -> None:
        self._examples = examples
        self._expected = [self._kept(runtime.run(None, x)) for x in examples]

    def error(self, runtime: Any, quickly: bool = False) -> float:
        every = max(1, len(self._examples) // self.few) if quickly else 1
        found = [self._kept(runtime.run(None, x)) for x in self._examples[::every]]
        return self._between(found, self._expected[::every])

    def _kept(self, outputs: list[np.ndarray]) -> Any:
        return [y.ravel()[:: y.size // _COMPARED | 1].copy() for y in outputs]

    def _between(self, found: list[Any], expected: list[Any]) -> float:
        errors = [0.0]
        for ours, theirs in zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True):
            # An output's length may depend on the input.
            pairs = [(a[: b.size], b[: a.size]) for a, b in zip(ours, theirs, strict=True)]
            a, b = (np.concatenate(side) for side in zip(*pairs, strict=True))
            a, b = a[np.isfinite(b)], b[np.isfinite(b)]  # minus infinity may mask some logits
            if b.size and b.dtype.kind != "f":
                errors.append(float(np.mean(a != b)))
            elif b.size:
                gap = np.sqrt(np.mean(np.square(np.nan_to_num(a).astype(np.float64) - b)))
                errors.append(float(gap / (b.std() or np.abs(b).max() or 1)))
        return max(errors)


class _Values(Judge):
    """Each has its own unit, and a mean that is no part of its spread."""

    def _between(self, found: list[Any], expected: list[Any]) -> float:
        ours, theirs, every = (np.array(each, np.float64)[:, 0] for each in (found, expected, self._expected))
        spread = np.where(every.std(0) > 0, every.std(0), np.inf)
        return float(np.sqrt(np.mean(np.square((np.nan_to_num(ours) - theirs) / spread))))


class _Masks(Judge):
    """All the logits of pixels that are drawn at random, since a regular stride may meet only some columns.

    What a pixel's logits share changes no probability, so it counts neither as error nor as spread.
    """

    few = 3

    def _kept(self, outputs: list[np.ndarray]) -> Any:
        logits = outputs[0].reshape(outputs[0].shape[1], -1)
        drawn = logits[:, np.random.default_rng(0).permutation(logits.shape[1])[:_PIXELS]]
        return [(drawn - drawn.mean(0)).ravel()]


class _Boxes(Judge):
    few = 4

    def _kept(self, outputs: list[np.ndarray]) -> Any:
        return Found(*outputs)

    def _between(self, found: list[Any], expected: list[Any]) -> float:
        return disagreement(found, expected)


def judge_for(runtime: Any, examples: Sequence[Feed]) -> Judge:
    """For the float file's session, by what it returns. `examples` are single ones."""
    ports = [(port.name, len(port.shape)) for port in runtime.get_outputs()]
    kinds = {
        _Boxes: finds_boxes(runtime),
        _Masks: ports == [("logits", 4)],
        _Values: [name for name, _ in ports] == [VALUES],
    }
    return next(filter(kinds.__getitem__, kinds), Judge)(runtime, examples)
