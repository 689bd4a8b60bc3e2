"""How well a set of a checkpoint's tensors fits a network, and which of several sets is meant."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError, some, suggest
from hyperprune.models.checkpoints import TensorSet, Weights, bare, sets_in
from hyperprune.models.unpickling import EXTRA_STATE

# Contrastive methods train one encoder, which a second follows. Their heads are projectors.
_FOLLOWERS = {"encoder_k": "encoder_q", "momentum_encoder": "base_encoder", "backbone_momentum": "backbone"}
_PROJECTING = ("encoder_q", "encoder_k", "base_encoder", "momentum_encoder")
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")
_FOR_TRAINING = re.compile(r"loss|criteri|metric|optim|aux", re.IGNORECASE)
_FIX = "Set model.name to the architecture that these weights were saved from."


@dataclass
class Fit:
    source: TensorSet
    weights: Weights  # those that the network takes
    replaced: list[str] = field(default_factory=list)  # a head for another number of classes
    absent: list[str] = field(default_factory=list)  # a head that is not given
    problems: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # layers beside the set that the network lacks


@dataclass
class Fitter:
    net: nn.Module
    wider: Callable[[], nn.Module]  # the same network with one more class; the head is what differs
    removed_head: str | None = None  # of a network that has none
    adapt: Callable[[str, Tensor], Tensor] = lambda key, tensor: tensor

    @cached_property
    def _own(self) -> Weights:
        return self.net.state_dict()

    @cached_property
    def _grown(self) -> Weights:
        """The head's tensors in the wider network."""
        tensors = {k: t for k, t in self.wider().state_dict().items() if k in self._own and _is_sized(k)}
        return {key: tensor for key, tensor in tensors.items() if tensor.shape != self._own[key].shape}

    def choose(self, weights: Weights, source: str, key: str | None) -> Fit:
        """The one set that fits, among those that `key` names. Otherwise an error says what to set."""
        sets = sets_in(weights, self._own)
        if not sets:
            raise InputError(
                f"model.weights: {source} does not fit the model: it matches no backbone key. It holds\n"
                f"{some(weights, 5)}\nand the model needs\n{some(self._own, 5)}\n{_FIX}"
                " If the file holds a whole pickled model, save its state_dict() instead."
            )
        if key is not None:
            key, most = key.rstrip(".") or ".", max(len(each.weights) for each in sets)
            names = [each.name for each in sets if len(each.weights) == most]
            if not (sets := [each for each in sets if f"{each.name}.".startswith(f"{key}.")]):
                raise InputError(f"model.weights_key: {source} has no set {key!r}. {suggest(key, names)}")
        # The head is looked for only if need be, as a function may be unable to build a wider network.
        fits = [self._fit(each, weights) for each in sets if not any(self._lacks(each.weights))]
        if all(fit.problems for fit in fits):
            most = max(len(each.weights) for each in sets)
            fits = [self._fit(each, weights) for each in sets if 4 * len(each.weights) >= most]
        if not (whole := [fit for fit in fits if not fit.problems]):
            closest = max(fits, key=lambda fit: len(fit.weights))
            place = f"{closest.source.name} of {source}" if closest.source.prefix else source
            raise InputError(
                f"model.weights: {place} does not fit the model:\n{some(closest.problems, 20)}\n{_FIX}"
            )
        best = [fit for fit in whole if fit.source.name == key] or _distinct(whole)
        if len(best) == 1 and (key is not None or not best[0].doubts):
            return best[0]
        lines = [
            f"model.weights_key={fit.source.name}"
            + (f"  (leaves out {', '.join(fit.doubts[:8])}: not in the model)" if fit.doubts else "")
            for fit in best
        ]
        advice = (
            "holds several sets of weights that fit the model. Name the one to take:"
            if len(best) > 1
            else f"has layers that the model lacks. {_FIX} If they served only in training, set:"
        )
        raise InputError(f"model.weights: {source} {advice}\n{some(lines, 20)}")

    def _lacks(self, given: Weights) -> tuple[list[str], list[str]]:
        """The keys that are given in another shape, and those that are missing."""
        own = self._own
        misfits = [key for key in given if _is_sized(key) and given[key].shape != own[key].shape]
        tied = {own[key].data_ptr() for key in given if _is_sized(key)}
        return misfits, [k for k in own if k not in given and _needed(k) and own[k].data_ptr() not in tied]

    def _fit(self, found: TensorSet, weights: Weights) -> Fit:
        own = self._own
        given = {key: self.adapt(key, tensor) for key, tensor in found.weights.items()}
        if any(part in _PROJECTING for part in found.prefix.split(".")):
            given = {key: tensor for key, tensor in given.items() if key not in self._grown}
        elif found.prefix and self._lacks(given)[1] and given.keys().isdisjoint(self._grown):
            given |= self._head_beside(found, weights)
        misfits, missing = self._lacks(given)
        head = self._grown if misfits or missing else {}
        fit = Fit(found, {key: tensor for key, tensor in given.items() if key not in misfits})
        fit.replaced = [k for k in misfits if k in head and _other_classes(given[k], own[k], head[k])]
        fit.absent = list(head) if given.keys().isdisjoint(head) else []
        fit.problems = [
            *(
                f"{key}: {list(given[key].shape)} given, {list(own[key].shape)} needed"
                for key in misfits
                if key not in fit.replaced
            ),
            *(f"{key}: missing" for key in missing if key not in fit.absent),
            *_narrow_problems(found),
        ]
        self._judge_rest(fit, found.rest(weights))
        return fit

    def _head_beside(self, found: TensorSet, weights: Weights) -> Weights:
        """A training wrapper may hold the backbone, and next to it the head under the network's own name."""
        outer = "".join(f"{part}." for part in bare(found.name).split(".")[:-1])
        near = {bare(key): tensor for key, tensor in weights.items()}
        head = {key: near[outer + bare(key)] for key in self._grown if outer + bare(key) in near}
        return head if all(k in head and head[k].shape == self._own[k].shape for k in self._grown) else {}

    def _judge_rest(self, fit: Fit, rest: Weights) -> None:
        """Within the network's layers, or numbered like them, an unknown tensor means another network."""
        scope = fit.source.scope
        inner = self.net.get_submodule(scope[:-1])
        layers = {
            bare(name).partition(".")[0].rstrip("0123456789") for name, _ in inner.named_modules() if name
        }
        computed = {bare(name) for name, _ in self.net.named_buffers(remove_duplicate=False)}
        heads = [bare(key).rpartition(".")[0] for key in fit.absent] or [self.removed_head or ""]
        headless = bool(fit.absent or self.removed_head)
        parts: dict[str, Weights] = {}
        for key, tensor in rest.items():
            if (
                _needed(key)
                and key not in computed
                and not key.startswith(tuple(f"{h}." for h in heads if h))
            ):
                parts.setdefault(key.removeprefix(bare(scope)).partition(".")[0], {})[key] = tensor
        parts = {name: part for name, part in parts.items() if not _FOR_TRAINING.search(name)}
        if fit.problems or any(name.rstrip("0123456789") in layers for name in parts):
            fit.problems += [f"{key}: not in the model" for part in parts.values() for key in part]
        shapes = {self._own[key].shape for key in fit.absent}
        for name, part in parts.items():
            depth = max(tensor.ndim for tensor in part.values())
            is_layer = depth > 1 or any(key.endswith((".bias", ".running_var")) for key in part)
            other_head = headless and depth == 2 and shapes.isdisjoint(t.shape for t in part.values())
            if is_layer and not other_head:
                fit.doubts.append(name)


def _distinct(fits: list[Fit]) -> list[Fit]:
    """Without copies, an encoder's follower and, where a set has a head that fits, those that have none."""
    names = {fit.source.name for fit in fits}
    fits = [fit for fit in fits if not (fit.replaced or fit.absent)] or fits
    kept: list[Fit] = []
    for fit in sorted(fits, key=lambda fit: len(fit.doubts)):
        leader = ".".join(_FOLLOWERS.get(part, part) for part in fit.source.name.split("."))
        if (leader == fit.source.name or leader not in names) and not any(_same(fit, each) for each in kept):
            kept.append(fit)
    return kept


def _same(first: Fit, second: Fit) -> bool:
    a, b = ({key: t for key, t in fit.weights.items() if _needed(key)} for fit in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def _is_sized(key: str) -> bool:
    return not key.endswith(EXTRA_STATE)


def _needed(key: str) -> bool:
    return not key.endswith((*_COUNTERS, EXTRA_STATE))


def _narrow_problems(found: TensorSet) -> list[str]:
    """Every narrow width needs all the tensors of each layer that any width has for itself."""
    narrow = found.narrow
    layers = {key.rpartition(".")[0] for own in (found.heads, *narrow.values()) for key in own}
    keys = [key for key in found.weights if key.rpartition(".")[0] in layers and _needed(key)]
    return [f"{k} at width {width:g}: missing" for width in narrow for k in keys if k not in narrow[width]]


def _other_classes(given: Tensor, own: Tensor, grown: Tensor) -> bool:
    sizes = zip(given.shape, own.shape, grown.shape, strict=False)
    return given.ndim == own.ndim and all(a == b or b != c for a, b, c in sizes)
