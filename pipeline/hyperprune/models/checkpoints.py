"""Finding the sets of a checkpoint's tensors that are named as a network's are, behind any prefix."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fractions import Fraction

from torch import Tensor

Weights = dict[str, Tensor]
# What torch's own wrappers add to a key, at any depth.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_STARTS = re.compile(r"^|(?<=[._/:])")
_RESPELT = (
    (re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)"), r"\1"),  # the published DenseNets
    (re.compile(r"\.mlp\.linear_1\."), ".mlp.0."),  # and ViTs
    (re.compile(r"\.mlp\.linear_2\."), ".mlp.3."),
    (re.compile(r"\.net\."), "."),  # TSM's code wraps whatever it shifts
)
_BLOCK = re.compile(r"layer\d+\.\d+\.")
_SLIM_BLOCK = re.compile(r"features\.(\d+)\.((?:conv|bn|shortcut).*)")
_SWITCHED = re.compile(r"(.+)\.(?:bn|linears)\.(\d+)\.(\w+)")  # a norm layer or a head for each width


@dataclass
class TensorSet:
    prefix: str  # of its keys in the checkpoint
    scope: str  # what the network's keys begin with, and the checkpoint's leave out
    # Under the network's keys. Only SlimCLR has more than the first: what narrower widths have of their own.
    widths: dict[int, Weights] = field(default_factory=lambda: {0: {}})
    taken: set[str] = field(default_factory=set)  # the checkpoint's keys
    heads: set[str] = field(
        default_factory=set
    )  # the network's keys of a head that each width has for itself

    @property
    def name(self) -> str:
        return self.prefix[:-1] or "."

    @property
    def weights(self) -> Weights:
        return self.widths[0]

    @property
    def narrow(self) -> dict[float, Weights]:
        """Each narrower width's norm tensors and any head, at their narrow sizes."""
        others = [own for index, own in sorted(self.widths.items()) if index]
        backbone = {key: tensor for key, tensor in self.weights.items() if key not in self.heads}
        return {width: own for own in others if (width := _width(own, backbone))}

    def rest(self, weights: Weights) -> Weights:
        """What else lies behind the prefix, under the bare keys that it would have in the network."""
        keys = [key for key in weights if key.startswith(self.prefix) and key not in self.taken]
        return {bare(self.scope + key.removeprefix(self.prefix)): weights[key] for key in keys}


def bare(key: str) -> str:
    """A key without what DDP, `torch.compile` and the like add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def sets_in(weights: Weights, keys: Collection[str]) -> list[TensorSet]:
    """One for each prefix that any of a network's `keys` has in `weights`. Most will be far from complete."""
    sets = _sets(weights, keys, "")
    first = next(iter(keys), "")
    scopes = (first[: dot.end()] for dot in re.finditer(r"\.", first))  # the network may be the wrapped one
    for scope in (scope for scope in scopes if all(key.startswith(scope) for key in keys)):
        known = [each.taken for each in sets]
        sets += [each for each in _sets(weights, keys, scope) if each.taken not in known]
    return sets


def _sets(weights: Weights, keys: Collection[str], scope: str) -> list[TensorSet]:
    exact = {key.removeprefix(scope): key for key in keys}
    own = {bare(name): key for name, key in exact.items()} | exact
    blocks = list(dict.fromkeys(found[0] for name in own if (found := _BLOCK.match(name))))
    sets: dict[str, TensorSet] = {}
    for key, tensor in weights.items():
        for start in _STARTS.finditer(key):
            prefix, name, index = key[: start.start()], key[start.start() :], 0
            if name not in own and name.partition(".")[0] not in _WRAPPERS:
                name = bare(name)
                name, index = (name, 0) if name in own else _translated(name, blocks)
            if name in own:
                found_set = sets.setdefault(prefix, TensorSet(prefix, scope))
                found_set.widths.setdefault(index, {})[own[name]] = tensor
                found_set.taken.add(key)
                if ".linears." in key[start.start() :] and ".linears." not in name:
                    found_set.heads.add(own[name])
    return list(sets.values())


def _translated(key: str, blocks: list[str]) -> tuple[str, int]:
    """torchvision's name for a tensor and, in SlimCLR's ResNet, the index of its width, from the widest."""
    index = 0
    for old, new in _RESPELT:
        key = old.sub(new, key)
    if switched := _SWITCHED.fullmatch(key):
        key, index = f"{switched[1]}.{switched[3]}", int(switched[2])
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
