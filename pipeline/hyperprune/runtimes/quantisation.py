"""INT8 files: making one, and choosing how."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import InputError, gist
from hyperprune.files import read_json, write_json
from hyperprune.runtimes.clock import in_turns
from hyperprune.runtimes.graphs import integer_operators
from hyperprune.runtimes.onnx_file import runner, session
from hyperprune.runtimes.quantiser import Quantisation, Quantiser
from hyperprune.runtimes.ranges import Feed, singly

__all__ = ["QUANTISATION", "Feed", "Quantisation", "Quantised", "quantise", "tune"]
QUANTISATION = "quantisation.json"


@dataclass(frozen=True)
class Quantised:
    file: bytes = field(repr=False)  # empty when loaded
    how: Quantisation
    error: float  # of its outputs, as a share of the spread of the float file's
    speedup: float  # over the float file
    operators: dict[str, int]  # the integer kernels that it runs, by kind

    def save(self, path: Path) -> None:
        """All but the file."""
        write_json(path, {name: value for name, value in asdict(self).items() if name != "file"}, 1)

    @classmethod
    def load(cls, path: Path) -> "Quantised":
        content = read_json(path, 1)
        try:
            how = Quantisation(**content["how"] | {"float_layers": tuple(content["how"]["float_layers"])})
            return cls(b"", how, content["error"], content["speedup"], content["operators"])
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{path}: is no record of a quantisation ({gist(error)}). Make it again."
            ) from None


def quantise(onnx: bytes, feeds: Sequence[Feed], how: Quantisation) -> bytes:
    """The INT8 file, calibrated on `feeds`: batches of training inputs, by the names of the file's."""
    return Quantiser(onnx, feeds)(how)


def tune(
    onnx: bytes,
    feeds: Sequence[Feed],
    latency: LatencyConfig,
    start: Quantisation | None = None,
    speedup: float | None = None,
    size: int | None = None,
    for_size: bool = False,
) -> Quantised:
    how = replace(start or Quantisation(), packed=for_size or size is not None)
    file = quantise(onnx, feeds, how)
    examples = list(singly(session(onnx), feeds))[:32]
    expected, found = (
        np.concatenate([s.run(None, x)[0] for x in examples]) for s in map(session, (onnx, file))
    )
    ms, before = in_turns(
        [runner(each, feeds[0], latency) for each in (file, onnx)], latency.threads, 0.3, 15
    )
    error = float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std())
    return Quantised(file, how, error, before / ms, integer_operators(file))
