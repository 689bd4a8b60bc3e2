"""What each task brings to the chain: its objective, how a teacher is followed, and its predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hyperprune.config.training import FEATURES, PYRAMID, TrainConfig
from hyperprune.data import DataInfo
from hyperprune.engine.optimisers import typical_size
from hyperprune.models.detection.raw import Detections, Raw
from hyperprune.objectives.accuracy import TOP1
from hyperprune.objectives.boxes_kept import KeepsBoxes
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.columns import ByColumn
from hyperprune.objectives.detection import Detection
from hyperprune.objectives.distillation import IMITATION, distillation, fidelity, values_in
from hyperprune.objectives.feature_distillation import FindMaps, feature_maps
from hyperprune.objectives.gallery import Scene
from hyperprune.objectives.label_free import Agreement, Fidelity, output_error, output_squares, targets
from hyperprune.objectives.masks_kept import KeepsMasks
from hyperprune.objectives.multilabel import Multilabel, binary_distillation
from hyperprune.objectives.predictions import Listed, save_guesses, save_sheet
from hyperprune.objectives.pyramid import pyramid_maps
from hyperprune.objectives.regression import Regression
from hyperprune.objectives.segmentation import Segmentation, pixel_distillation
from hyperprune.protocols import Batch, Forward, Objective


@dataclass(frozen=True)
class TaskKind(ABC):
    info: DataInfo
    given: Forward  # the network that the run was given, which is opened only if it is called

    features: ClassVar[float] = FEATURES  # the default weight of the teacher's last feature map
    one_head: ClassVar[bool] = True  # whether all outputs come from that map, so that a search may follow it
    defaults: ClassVar[Mapping[str, Any]] = {}  # of the training settings
    new_size: ClassVar[float] = 0  # new layers learn at least at the default rate for weights of this size

    def size_of(self, network: nn.Module) -> float:
        """That of its weights, which the default rate follows."""
        return typical_size(network)

    def new_rate(self, network: nn.Module, given: TrainConfig) -> int:
        """The factor on the rate of layers that come without weights. A rate of the user's holds for all."""
        if not self.new_size or given.lr or given.optimizer not in (None, "adamw"):
            return 1
        return max(1, round(self.new_size / (self.size_of(network) or self.new_size)))

    @property
    def maps(self) -> FindMaps:
        """Finds the features that are distilled."""
        return feature_maps

    @abstractmethod
    def objective(self, train: TrainConfig) -> Objective: ...

    @abstractmethod
    def distance(self, ours: Any, theirs: Any, temperature: float) -> Tensor:
        """From a teacher's outputs, as a mean over the batch."""

    def with_targets(self, batch: Batch) -> Batch:
        return batch._replace(labels=targets(self.given, batch))

    @abstractmethod
    def predictions(self, outputs: Any, labels: Any) -> list[Any]:
        """Plain data for each example of a batch."""

    def scenes(self, outputs: Any, labels: Any) -> Iterable[Scene]:
        """For each picture of a batch, if the report draws such predictions."""
        return ()

    @abstractmethod
    def save(self, folder: Path, listed: Listed, predictions: Sequence[Any]) -> None:
        """Write those of the test split."""


class _Classification(TaskKind):
    def objective(self, train: TrainConfig) -> Objective:
        balance = self.info.balance
        metric = replace(TOP1, by_class=balance.wanted)
        return Classification(train.label_smoothing, metric, balance.offsets())

    def distance(self, ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
        return distillation(ours, theirs, temperature)

    def predictions(self, outputs: Tensor, labels: Tensor) -> list[Any]:
        return list(zip(labels.tolist(), outputs.argmax(1).tolist(), strict=True))

    def save(self, folder: Path, listed: Listed, predictions: Sequence[Any]) -> None:
        truth = "label" if self.info.labelled else "dense"
        save_guesses(folder, (self.info.noun, truth), listed.names, predictions, self.info.classes)


class _Agreement(_Classification):
    def objective(self, train: TrainConfig) -> Objective:
        return Agreement(self.given)

    def predictions(self, outputs: Tensor, labels: Tensor) -> list[Any]:
        return super().predictions(outputs, labels.argmax(1))


class _Imitation(TaskKind):
    features, one_head = IMITATION, False
    defaults: ClassVar = {"optimizer": "adamw"}  # its steps do not depend on the size of the error

    def objective(self, train: TrainConfig) -> Objective:
        return Fidelity(self.given)

    def distance(self, ours: Any, theirs: Any, temperature: float) -> Tensor:
        return output_error(ours, theirs)

    def predictions(self, outputs: Any, labels: Any) -> list[Any]:
        ours, theirs = (zip(*values_in(each), strict=True) for each in (outputs, labels))
        examples = ([[x[None] for x in each] for each in pair] for pair in zip(ours, theirs, strict=True))
        return [round(fidelity(output_squares(*pair)), 4) for pair in examples]

    def save(self, folder: Path, listed: Listed, predictions: Sequence[Any]) -> None:
        save_sheet(folder, (self.info.noun, "fidelity"), zip(listed.names, predictions, strict=True))


class _ByColumn(TaskKind):
    defaults: ClassVar = {"optimizer": "adamw"}  # neither outliers nor many labels make its steps longer
    answer: ClassVar[str]  # what predictions.csv calls an output

    @abstractmethod
    def objective(self, train: TrainConfig) -> ByColumn: ...

    def predictions(self, outputs: Tensor, labels: Tensor) -> list[Any]:
        return list(zip(labels.tolist(), outputs.float().tolist(), strict=True))

    def save(self, folder: Path, listed: Listed, predictions: Sequence[Any]) -> None:
        labels, outputs = (torch.tensor(each, dtype=torch.float64) for each in zip(*predictions, strict=True))
        classes, objective = self.info.classes, self.objective(TrainConfig())
        headings = [
            self.info.noun,
            *(f"{name} {part}" for name in classes for part in ("label", self.answer)),
        ]
        rows = (
            [
                name,
                *(
                    cell
                    for label, output in zip(*pair, strict=True)
                    for cell in (label, float(f"{output:.9g}"))
                ),
            ]
            for name, pair in zip(listed.names, predictions, strict=True)
        )
        save_sheet(folder, headings, rows)
        found = map(objective.column, outputs.T, labels.T)
        scores = ["" if each is None else round(100 * float(each[0]), 4) for each in found]
        save_sheet(folder, ("label", "score"), zip(classes, scores, strict=True), "labels.csv")


class _Multilabel(_ByColumn):
    answer = "logit"

    def objective(self, train: TrainConfig) -> ByColumn:
        return Multilabel(train.label_smoothing)

    def distance(self, ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
        return binary_distillation(ours, theirs, temperature)


class _Regression(_ByColumn):
    answer = "prediction"

    @cached_property
    def _objective(self) -> Regression:
        assert self.info.units is not None
        return Regression(self.info.units["mean"], self.info.units["std"])

    def objective(self, train: TrainConfig) -> ByColumn:
        return self._objective

    def distance(self, ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
        return self._objective.losses(*self._objective.pair(ours, theirs)).mean()


class _Spatial(TaskKind):
    features, one_head, new_size = PYRAMID, False, 0.7
    defaults: ClassVar = {"optimizer": "adamw"}

    @property
    def maps(self) -> FindMaps:
        return pyramid_maps


class _Segmentation(KeepsMasks, _Spatial):
    def objective(self, train: TrainConfig) -> Objective:
        return Segmentation(train.label_smoothing)

    def distance(self, ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
        return pixel_distillation(ours, theirs, temperature)


class _Detection(KeepsBoxes, _Spatial):
    def size_of(self, network: nn.Module) -> float:
        """The heads start from tiny weights, in more layers than the backbone has."""
        return typical_size(network, largest=7)

    def objective(self, train: TrainConfig) -> Objective:
        return Detection()

    def distance(self, ours: Raw, theirs: Raw | Detections, temperature: float) -> Tensor:
        return ours.distance(theirs, temperature)


TASKS: dict[str, Callable[[DataInfo, Forward], TaskKind]] = {
    "classification": _Classification,
    "agreement": _Agreement,  # classification without labels
    "multilabel": _Multilabel,
    "regression": _Regression,
    "segmentation": _Segmentation,
    "detection": _Detection,
    "imitation": _Imitation,
}
