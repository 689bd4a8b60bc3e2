"""Finding the backbone in a checkpoint of MoCo, SimCLR or SlimCLR."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fractions import Fraction

from torch import Tensor, nn

Weights = dict[str, Tensor]
_WRAPPERS = ("module", "_orig_mod")
_ENCODERS = ("encoder_q.", "base_encoder.", "backbone.")
_HEADS = ("fc.", "head.")
_BLOCK = re.compile(r"layer\d+\.\d+\.")
_SLIM_BLOCK = re.compile(r"features\.(\d+)\.((?:conv|bn|shortcut).*)")
_SWITCHED_NORM = re.compile(r"(.+)\.bn\.(\d+)\.(\w+)")


@dataclass
class Backbone:
    weights: Weights  # the full width, under the network's own names, without the head
    narrow: dict[float, Weights]  # each narrower width's norm tensors, at their narrow sizes
    unknown: list[str] = field(default_factory=list)  # backbone tensors that the network has no place for
    dropped: list[str] = field(default_factory=list)  # projector, key encoder, queue and the like


def bare(key: str) -> str:
    """A key without what DDP and `torch.compile` add."""
    return ".".join(part for part in str(key).split(".") if part not in _WRAPPERS)


def unwrapped(weights: Weights, wanted: Collection[str]) -> Weights:
    """`weights` under bare keys, and out of a training wrapper's attribute, as in Lightning."""
    given = {bare(key): tensor for key, tensor in weights.items()}
    for prefix in ("model.", "net."):
        if given.keys().isdisjoint(wanted):
            given = {key.removeprefix(prefix): tensor for key, tensor in given.items()}
    return given


def backbone_of(weights: Weights, net: nn.Module) -> Backbone | None:
    """The backbone, or None if the weights have none of these layouts. `match_weights` checks its fit."""
    own = {bare(key): key for key in net.state_dict()}
    given = unwrapped(weights, own)
    prefix = next((name for name in _ENCODERS if _any_under(name, given) and not _any_under(name, own)), "")
    blocks = list(dict.fromkeys(found[0] for key in own if (found := _BLOCK.match(key))))
    places = {
        key: (name, 0) if (name := key.removeprefix(prefix)) in own else _translated(name, blocks)
        for key in given
        if key.startswith(prefix)
    }
    if not prefix and all(name == key for key, (name, _) in places.items()):
        return None
    head = _head(net)
    widths: dict[int, Weights] = {0: {}}
    unknown, dropped = [], [key for key in given if key not in places]
    for key, (name, index) in places.items():
        if name.startswith(head) or (name not in own and name.startswith(_HEADS)):
            dropped.append(key)
        elif name in own:
            widths.setdefault(index, {})[own[name]] = given[key]
        else:
            unknown.append(key)
    full = widths.pop(0)
    narrow = {width: norms for _, norms in sorted(widths.items()) if (width := _width(norms, full))}
    return Backbone(full, narrow, unknown, dropped)


def _any_under(prefix: str, keys: Iterable[str]) -> bool:
    return any(key.startswith(prefix) for key in keys)


def _head(net: nn.Module) -> tuple[str, ...]:
    """The prefix of the last layer, if that is linear. Pretraining puts its projector in that place."""
    layers = [(name, layer) for name, layer in net.named_modules() if list(layer.parameters(recurse=False))]
    return tuple(f"{bare(name)}." for name, layer in layers[-1:] if isinstance(layer, nn.Linear))


def _translated(key: str, blocks: list[str]) -> tuple[str, int]:
    """torchvision's name for a tensor of SlimCLR's ResNet, and the index of its width, from the widest."""
    index = 0
    if norm := _SWITCHED_NORM.fullmatch(key):
        key, index = f"{norm[1]}.{norm[3]}", int(norm[2])
    if (block := _SLIM_BLOCK.fullmatch(key)) and int(block[1]) < len(blocks):
        key = blocks[int(block[1])] + block[2].replace("shortcut.", "downsample.")
    return key, index


def _width(norms: Weights, full: Weights) -> float | None:
    """The stem's share of its channels or, if that was rounded down, the shortest decimal that fits all."""
    sizes = [(norms[key].numel(), full[key].numel()) for key in norms if key in full and full[key].ndim]
    if not sizes:
        return None
    stem = Fraction(*min(sizes, key=lambda pair: pair[1]))
    least = max(Fraction(*pair) for pair in sizes)
    decimals = (Fraction(math.ceil(least * 10**digits), 10**digits) for digits in range(1, 5))
    fits = (w for w in (stem, *decimals) if all(max(int(w * whole), 1) == kept for kept, whole in sizes))
    return float(next(fits, stem))
