"""A sample of the data, on which ways to feed a trained network are compared."""

import json
import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.data import Data, DataInfo
from hyperprune.models.model import Model
from hyperprune.models.widths import tapping
from hyperprune.objectives.distillation import values_in
from hyperprune.protocols import Batch, Replica, Source

FEW, _ENOUGH = 16, 256  # examples
SURE = 3  # standard errors
_LEAST_GAIN = 0.02  # as a share of the examples


@dataclass(frozen=True)
class Feeding:
    """One way to turn an image in [0, 1] into what the network reads."""

    name: str
    mean: list[float]
    std: list[float]
    bgr: bool = False
    transform_input: bool | None = None  # for the networks that have that argument

    def settings(self) -> str:
        words = [f"data.mean={listed(self.mean)}", f"data.std={listed(self.std)}"]
        words += ["model.bgr=true"] * self.bgr
        if self.transform_input is not None:
            words.append(f"model.transform_input={str(self.transform_input).lower()}")
        return " ".join(words)


def listed(values: list[float], briefly: bool = False) -> str:
    values = values[:1] if briefly and len(values) > 4 and len(set(values)) == 1 else values
    return f"[{','.join(f'{value:.6g}' for value in values)}]"


def classes_setting(names: list[str]) -> str:
    if all(name.replace("_", "").isalnum() for name in names):
        return f"model.classes=[{','.join(names)}]"
    return shlex.quote(f"model.classes={json.dumps(names, ensure_ascii=False)}")


def drawn(folder: Path, info: DataInfo, most: int) -> tuple[Tensor, Tensor]:
    """Examples from all over the validation split, and from the training split if those are too few."""
    source: Callable[[Path, Replica], Source] = Data
    if "video" in info.preprocess:
        from hyperprune.data.video import VideoData

        source = VideoData
    batches: list[Batch] = []
    for split, total in (("val", most), ("train", min(most, _ENOUGH))):
        if info.counts[split] and total > len(batches):
            least = math.ceil(info.counts[split] / (total - len(batches)))
            stride = next(n for n in count(least) if math.gcd(n, len(info.classes) or 1) == 1)
            batches += source(folder, Replica(0, stride)).batches(split, 1)  # every stride-th example
    order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(0)).tolist()
    unused = info.imitates or info.task == "detection"
    labels = torch.empty(0) if unused else torch.cat([batches[i].labels for i in order])
    return torch.cat([batches[i].inputs for i in order]), labels


class Sample:
    """The network's answers on a sample, under any feeding."""

    def __init__(self, model: Model, inputs: Tensor, labels: Tensor) -> None:
        self.model, self.inputs, self.labels = model.eval(), inputs, labels

    def logits(self, feeding: Feeding, most: int | None = None) -> Tensor:
        size = min(max(2, 2**20 // self.inputs[0].numel()), 64)
        return torch.cat([_flat(each) for each in self.outputs(feeding, size, most)])

    @torch.no_grad()
    def outputs(self, feeding: Feeding, size: int, most: int | None = None) -> Iterator[Any]:
        """For `size` examples at a time."""
        net = self.model.net
        card = replace(self.model.card, mean=feeding.mean, std=feeding.std, bgr=feeding.bgr)
        fed = Model(net, card)
        _set_transform(net, feeding.transform_input)
        try:
            yield from map(fed, self.inputs[:most].split(size))
        finally:
            _set_transform(net, card.options.get("transform_input"))

    def surprise(self, feeding: Feeding) -> float | None:
        """How far the first BatchNorm's input is from the statistics that it stored in training."""
        norms = (m for m in self.model.net.modules() if isinstance(m, _BatchNorm))
        if (norm := next(norms, None)) is None or norm.running_mean is None or norm.running_var is None:
            return None
        with tapping(norm) as seen:
            self.logits(feeding, 4 * FEW)
        if not seen:
            return None
        variance, mean = torch.var_mean(torch.cat([x.transpose(0, 1).flatten(1) for x in seen], 1), 1)
        variance, stored = variance + norm.eps, norm.running_var + norm.eps
        gap = (mean - norm.running_mean).square()
        return float(((variance + gap) / stored + (stored + gap) / variance).log().mean())

    def probed(self, feeding: Feeding, head: nn.Module) -> Tensor:
        """The guesses of a ridge regression on the features, each by one that was fitted without it."""
        with tapping(head) as seen:
            self.logits(feeding)
        features = torch.cat(seen).double().nan_to_num(0, 0, 0)
        features = features.reshape(len(self.labels), -1, features.shape[-1]).mean(1)
        features = (features - features.mean(0)) / features.std(0).mean().clamp_min(1e-30)
        gram = features @ features.T / features.shape[1] + 1
        inverse = torch.linalg.inv(gram + 0.1 * torch.eye(len(gram)))
        targets = F.one_hot(self.labels).double()
        return (targets - inverse @ targets / inverse.diagonal()[:, None]).argmax(1)

    def top1(self, guesses: Tensor) -> float:
        return 100 * float((guesses == self.labels).double().mean())

    def beats(self, guesses: Tensor, others: Tensor, gain: float = _LEAST_GAIN) -> bool:
        """By more than luck explains: a sign test on the examples that only one of them gets right."""
        differences = (guesses == self.labels).int() - (others == self.labels).int()
        lead = int(differences.sum())
        return lead > SURE * math.sqrt(differences.abs().sum()) and lead >= gain * len(self.labels)

    def near_chance(self, guesses: Tensor) -> bool:
        """By the mean over classes, so that always naming the commonest counts as chance."""
        sizes = self.labels.bincount().double()
        hits = self.labels[guesses == self.labels].bincount(minlength=len(sizes))[sizes > 0]
        sizes, chance = sizes[sizes > 0], 1 / int((sizes > 0).sum())
        error = chance * math.sqrt(chance * (1 - chance) * (1 / sizes).sum())
        margin = min(max(SURE * error, min(2 * chance, (1 - chance) / 6)), (1 - chance) / 4)
        return len(self.labels) >= FEW and float((hits / sizes).mean()) < chance + margin

    def reordered(self, guesses: Tensor, least: float) -> tuple[list[int], Tensor]:
        """The class that each output stands for, if not its own, and the guesses when read that way.

        That is the names' order as text, or else what the guesses show. Then each half of the sample is read
        as the other half suggests, so that the fit itself gains nothing, and must get at `least` that share
        of the way from chance to perfect.
        """
        classes = self.model.card.classes
        as_text = sorted(range(len(classes)), key=classes.__getitem__)
        read, fitted = torch.tensor(as_text)[guesses], torch.empty_like(guesses)
        for half in (0, 1):
            order = _assignment(guesses[half::2], self.labels[half::2], len(classes))
            fitted[1 - half :: 2] = torch.tensor(order)[guesses[1 - half :: 2]]
        if self.beats(fitted, read) and self.top1(fitted) > 100 * (least + (1 - least) / len(classes)):
            return _assignment(guesses, self.labels, len(classes)), fitted
        return as_text, read


def _flat(outputs: Any) -> Tensor:
    """A row for each example, which for a classifier is its logits."""
    return torch.cat([x.reshape(len(x), -1) for x in values_in(outputs)], 1)


def _assignment(guesses: Tensor, labels: Tensor, classes: int) -> list[int]:
    """For each output a class of its own, taking the commonest pairs first."""
    pairs, counts = (guesses * classes + labels).unique(return_counts=True)
    seen = [divmod(pair, classes) for pair in pairs[counts.argsort(descending=True, stable=True)].tolist()]
    order: dict[int, int] = {}
    free = dict.fromkeys(range(classes))
    for output, label in (*seen, *zip(range(classes), range(classes), strict=True)):
        if output not in order and label in free:
            order[output] = label
            del free[label]
    rest = iter(free)
    return [order[output] if output in order else next(rest) for output in range(classes)]


def _set_transform(net: nn.Module, value: bool | None) -> None:
    for module in net.modules() if value is not None else ():
        if hasattr(module, "transform_input"):
            module.transform_input = value  # type: ignore[assignment]
