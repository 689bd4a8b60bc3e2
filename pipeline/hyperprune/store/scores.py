"""What a search thought of each unit or option, and the generator that it trained. No stage reads them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from hyperprune.config.federated import member_name
from hyperprune.files import write_json
from hyperprune.store.tensors import save_weights

FORMAT = 1
SCORES, ABOUT, SHARED_GENERATOR = "scores.safetensors", "scores.json", "generator.safetensors"


def save_scores(
    folder: Path,
    method: str,
    scores: Mapping[str, Tensor],
    generator: Mapping[str, Tensor] | None = None,
    threshold: float = -math.inf,
    devices: Sequence[Mapping[str, Tensor]] = (),
) -> None:
    """`scores` has a vector for each group, in the order in which the `generator` emits them.

    Higher is better, and the method wants those that reach a finite `threshold`.
    """
    names = [member_name(client) for client in range(len(devices))]
    own = {f"{name}/{k}": v for name, each in zip(names, devices, strict=True) for k, v in each.items()}
    save_weights({name: vector.float() for name, vector in {**scores, **own}.items()}, folder / SCORES)
    if generator is not None:
        save_weights(generator, folder / SHARED_GENERATOR)
    about = {
        "method": method,
        "threshold": threshold if math.isfinite(threshold) else None,
        "groups": [{"name": name, "units": len(vector)} for name, vector in scores.items()],
        "devices": names,
    }
    write_json(folder / ABOUT, about, FORMAT)
