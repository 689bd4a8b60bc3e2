"""`widths.safetensors`: beside a slimmable network's weights, the norms and heads of its narrow widths."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from hyperprune.store.tensors import save_weights, stored_weights

NORMS = "widths.safetensors"  # keys are like 0.5/bn1.weight; the folder's model.json has the format's version


def save_norms(norms: Mapping[float, Mapping[str, Tensor]], folder: Path) -> None:
    if norms:
        save_weights(
            {f"{w!r}/{name}": x for w, own in norms.items() for name, x in own.items()}, folder / NORMS
        )


def read_norms(folder: Path) -> dict[float, dict[str, Tensor]]:
    norms: dict[float, dict[str, Tensor]] = {}
    for key, tensor in stored_weights(folder / NORMS).items() if (folder / NORMS).exists() else ():
        width, _, name = key.partition("/")
        norms.setdefault(float(width), {})[name] = tensor
    return norms
