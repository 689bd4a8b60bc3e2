"""Distilling the last feature map, after the hints of Romero et al., FitNets, ICLR 2015.

A cut network's channels are some of its teacher's, so they are compared as they are, with no layer between.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from hyperprune.models.classifier import Classifier
from hyperprune.objectives.classification import distillation, supervised
from hyperprune.protocols import Batch, Metrics
from hyperprune.structure import Cut
from hyperprune.structure.copying import in_mode
from hyperprune.structure.gating import Gated
from hyperprune.structure.hooks import watching

_FAR = 2.0
_FEATURES, _LOGITS, _TEMPERATURE = 3.0, 0.03, 4.0  # in a search; much more would outweigh the budget


@dataclass(frozen=True)
class FeatureDistillation:
    """Where two networks' features answer to each other."""

    ours: nn.Module
    theirs: nn.Module
    reader: str  # the weight that takes the map in, perhaps pooled or flattened
    final: bool  # whether that weight is the network's last
    axis: int = 1
    kept: Tensor | None = None  # the teacher's channels that the student still has, if not all

    @contextmanager
    def recording(self) -> Iterator[dict[str, Tensor]]:
        """Run both networks inside this, and pass what it yields to `error`."""
        maps: dict[str, Tensor] = {}
        layers = {"ours": self.ours, "theirs": self.theirs}
        with watching(layers, lambda name, _, __, output: maps.update({name: output})):
            yield maps

    def error(self, maps: dict[str, Tensor]) -> Tensor:
        """The mean over examples of ‖ours − theirs‖² / ‖theirs‖², which grows by its logarithm from 2."""
        theirs = maps["theirs"] if self.kept is None else maps["theirs"].index_select(self.axis, self.kept)
        theirs, axes = theirs.float(), list(range(1, theirs.ndim))
        sizes = theirs.square().sum(axes)
        errors = (maps["ours"].float() - theirs).square().sum(axes)
        errors = errors / torch.where(sizes > 0, sizes, torch.inf)
        # A teacher with stale BatchNorm statistics can be a thousandfold off, and must not blow a step up.
        return (errors.clamp(max=_FAR) + _FAR * (errors.clamp(min=_FAR) / _FAR).log()).mean()


def imitation(dense: Classifier, hint: FeatureDistillation, net: Gated, batch: Batch) -> Metrics:
    """How far `net`, a gated copy of `dense.net`, is from it."""
    with hint.recording() as maps:
        with torch.no_grad():
            target = dense(batch.inputs)
        logits = dense.through(net, batch.inputs)
    # Gates act on the layers that read a channel. The map's own would go unseen, and be the first to close.
    if (gates := net.gating.inputs(hint.reader, net.gates)) is not None:
        maps["ours"] = _under(gates, maps["ours"])
    error, soft = hint.error(maps), distillation(logits, target, _TEMPERATURE)
    loss = _FEATURES * error + _LOGITS * soft
    return supervised(logits, batch.labels) | {"loss": loss, "feature_error": error}


def _under(gates: Tensor, features: Tensor) -> Tensor:
    """Channels come first or last. A reader of the flattened map has a gate for each entry."""
    if features.shape[1] == len(gates):
        return features * gates.view(-1, *[1] * (features.ndim - 2))
    if features.shape[-1] == len(gates):
        return features * gates
    return features * gates.view(features.shape[1:]) if features[0].numel() == len(gates) else features


def feature_distillation_for(student: Classifier, teacher: Classifier) -> FeatureDistillation | None:
    """None unless the student is a cut of the teacher's architecture, with a feature map to compare."""
    ours, theirs, shared = student.card, teacher.card, len(teacher.card.cuts)
    if (ours.name, ours.options, ours.input_shape) != (theirs.name, theirs.options, theirs.input_shape):
        return None
    if ours.cuts[:shared] != theirs.cuts:
        return None
    calls, layers = _calls(teacher), dict(student.net.named_modules())
    weighted = [i for i, (path, _) in enumerate(calls) if _mixes(teacher.net.get_submodule(path))]
    maps = [i for i in range(max(weighted, default=0)) if sum(size > 1 for size in calls[i][1][1:]) > 1]
    if not maps:
        return None
    last = maps[-1]
    path, whole = calls[last]
    shape = dict(_calls(student)).get(path, ())
    if dict(calls)[path] != whole or len(shape) != len(whole):
        return None
    reader, *later = (f"{calls[i][0]}.weight" for i in weighted if i > last)
    hint = FeatureDistillation(layers[path], teacher.net.get_submodule(path), reader, not later)
    if shape == whole:
        return hint
    axis, *others = (axis for axis, size in enumerate(shape) if size != whole[axis])
    # The layer that reads the map knows its channels, or else the one that wrote it.
    writer = [(f"{calls[i][0]}.weight", 0) for i in weighted if i <= last][-1:]
    cuts = [Cut.from_json(cut) for cut in ours.cuts[shared:]]
    for weight, side in [] if others else [(reader, 1), *writer]:
        width, kept = _kept(cuts, weight, side)
        if (width, len(kept)) == (whole[axis], shape[axis]):
            return replace(hint, axis=axis, kept=torch.tensor(kept, device=student.mean.device))
    return None


def _mixes(layer: nn.Module) -> bool:
    """Whether it has a kernel or a matrix, and not just a scale."""
    return isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.ndim > 1


@torch.no_grad()
def _calls(model: Classifier) -> list[tuple[str, tuple[int, ...]]]:
    """The modules in the order in which they return, with the shapes that they give."""
    calls = []

    def note(path: str, _: nn.Module, __: Any, output: Any) -> None:
        calls.append((path, tuple(output.shape) if isinstance(output, Tensor) else ()))

    passed_over = (torch.jit.ScriptModule, _DropoutNd)  # the one takes no hooks, and the other adds noise
    layers = {path: each for path, each in model.net.named_modules() if not isinstance(each, passed_over)}
    with in_mode(model, False), watching(layers, note):
        model(model.example())
    return calls


def _kept(cuts: list[Cut], name: str, axis: int) -> tuple[int, list[int]]:
    """An axis's length before `cuts`, and the indices that outlast them all. Nothing, if none touches it."""
    steps = [each for cut in cuts if (each := cut.tensors.get(name)) and axis in each.kept]
    width = steps[0].dense[axis] if steps else 0
    kept = list(range(width))
    for step in steps:
        kept = [kept[index] for index in step.kept[axis]]
    return width, kept
