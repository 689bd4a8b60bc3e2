"""The cuts that led to a model, so that one which is pruned again still leads back to the dense network.

They are kept on the model as text, so they follow it through copies and pickles, and need no class of ours.
"""

import json
from collections.abc import Sequence
from typing import Any

from torch import nn

from hyperprune.structure.copying import named_tensors
from hyperprune.structure.cut import Cut

_HISTORY = "_pruning_history"


def history(model: nn.Module) -> list[dict[str, Any]]:
    """Its cuts in their stored form, earliest first, with those of parts that were pruned on their own."""
    return [
        Cut.from_json(cut).under(path).to_json() if path else cut
        for path, module in model.named_modules()
        for cut in json.loads(vars(module).get(_HISTORY, "[]"))
    ]


def remember(model: nn.Module, cut: Cut) -> nn.Module:
    """Note that `cut` has just been applied to `model`."""
    cuts = [*history(model), cut.to_json()]
    for module in model.modules():
        vars(module).pop(_HISTORY, None)
    vars(model)[_HISTORY] = json.dumps(cuts)
    return model


def catch_up(model: nn.Module, stored: Sequence[dict[str, Any]]) -> nn.Module:
    """Apply in place the cuts that `model` lacks. It is the dense network, or what the first few left."""
    cuts, done = [Cut.from_json(cut) for cut in stored], history(model)
    if done and len(done) < len(cuts) and done == list(stored[: len(done)]):
        start = len(done)
    else:  # a pruned network that was built anew has no history
        start = next((count for count in range(1, len(cuts)) if _has_shapes(model, cuts[:count])), 0)
    for cut in cuts[start:]:
        remember(cut.apply(model), cut)
    return model


def _has_shapes(model: nn.Module, cuts: Sequence[Cut]) -> bool:
    """Whether its tensors are as these cuts leave them."""
    tensors = named_tensors(model)
    shapes = {name: each.shape for cut in cuts for name, each in cut.tensors.items() if name in tensors}
    return bool(shapes) and all(tensors[name].shape == shape for name, shape in shapes.items())
