"""INT8 files: making one, and choosing how. What does the work is imported late, as ONNX is slow to load."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from hyperprune.config.data import SPATIAL
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.files import read_json, write_json
from hyperprune.store.onnx_data import Onnx, is_whole, parts_of

Feed = Mapping[str, np.ndarray]  # a batch, by the names of a file's inputs
QUANTISATION = "quantisation.json"
_PICTURES, _LEAST, _PIXELS = 64, 16, 2**23  # with masks or boxes: fewer, if they have more pixels in all


@dataclass(frozen=True)
class Quantisation:
    """How to quantise a network. It holds for the same network cut or resized."""

    float_layers: tuple[str, ...] = ()  # the paths of modules that compute in float32
    percentile: float = 99.999  # of a tensor's values that its range holds, at each end
    reduce_range: bool = True  # weights of 7 bits, whose products cannot saturate on a CPU without VNNI
    dynamic: bool = False  # whether matrix products find the range of their input on each call
    packed: bool = False  # whether float layers and embeddings, too, store their weights in INT8
    unpacked: tuple[str, ...] = ()  # the float layers whose weights cannot bear that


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
            names = {key: tuple(content["how"][key]) for key in ("float_layers", "unpacked")}
            how = Quantisation(**content["how"] | names)
            return cls(b"", how, content["error"], content["speedup"], content["operators"])
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{path}: is no record of a quantisation ({gist(error)}). Make it again."
            ) from None


def examples_for(task: str, shape: Sequence[int], usual: int) -> int:
    """To calibrate and tune on. A picture that is judged at each place tells more than one with one label."""
    return min(_PICTURES, max(_LEAST, _PIXELS // math.prod(shape[1:]))) if task in SPATIAL else usual


def quantise(onnx: Onnx, feeds: Sequence[Feed] | None, how: Quantisation) -> bytes:
    """The INT8 file, calibrated on `feeds` of training examples. With None, only its time and size hold."""
    from hyperprune.runtimes.quantiser import Quantiser

    return Quantiser(_in_memory(onnx), feeds)(how)


def tune(
    onnx: Onnx,
    feeds: Sequence[Feed],
    latency: LatencyConfig,
    start: Quantisation | None = None,
    speedup: float | None = None,
    size: int | None = None,
    for_size: bool = False,
) -> Quantised:
    """The INT8 file, with the layers in float that lose too much, or that are no quicker in integers.

    It adds to the float layers of `start` only for accuracy, and only as far as `speedup` over the float file
    and `size` in bytes allow. Where INT8 gains nothing, the result's `speedup` says so. A file whose
    outputs are still far off is refused.
    """
    from hyperprune.runtimes.tuning import Tuner

    tuner, how = Tuner(_in_memory(onnx), feeds, latency), start or Quantisation()
    how = replace(how, packed=how.packed or for_size or size is not None)
    how = how if start else tuner.static_or_dynamic(how)
    how = tuner.calibrated(tuner.accurate(tuner.calibrated(how), speedup, size))
    how = how if start or how.packed else tuner.packable(tuner.quickest(how))
    return tuner.result(how)


def _in_memory(onnx: Onnx) -> bytes:
    if not is_whole(onnx):
        raise HyperpruneError(
            "A network of over 2 GB in float32 cannot be quantised. Leave int8 out of the levers."
        )
    return onnx if isinstance(onnx, bytes) else parts_of(onnx)[0].read_bytes()
