"""How quickly this machine works on a run's network and data. `prepare` measures it, for the estimate."""

from dataclasses import dataclass
from pathlib import Path

from hyperprune.files import read_json, write_json

PACE, _FORMAT = "pace.json", 1


@dataclass(frozen=True)
class Pace:
    device: str
    threads: int
    start: float  # seconds until a process has its imports, as are the next five
    step: float  # of a forward and backward pass, whatever its batch
    trained: float  # and for each example in it
    call: float  # of a forward pass alone
    scored: float  # and for each example in it
    export: float  # to ONNX
    dense: dict[str, float]  # the network's "macs", "params" and "size"
    int8_gain: float  # 1 where it is not known
    counts: dict[str, int]  # examples by split, and those of a "trial" and of a batch for "inference"
    clients: int
    decoded: float = 0.0  # seconds of one thread for each picture, where jobs read the pictures' own files
    as_given: bool = False  # the model is trained for the data, and no fine-tuning was asked for

    def save(self, folder: Path) -> None:
        write_json(folder / PACE, vars(self), _FORMAT)

    @classmethod
    def load(cls, folder: Path) -> "Pace":
        content = read_json(folder / PACE, _FORMAT)
        del content["format"]
        return cls(**content)
