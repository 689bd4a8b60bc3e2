"""What each task brings to the chain: its objective, how a teacher is followed, and its predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from hyperprune.config.training import FEATURES, TrainConfig
from hyperprune.data import DataInfo
from hyperprune.objectives.accuracy import TOP1
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.distillation import IMITATION, distillation, fidelity, values_in
from hyperprune.objectives.label_free import Agreement, Fidelity, output_error, output_squares, targets
from hyperprune.objectives.predictions import save_guesses, save_sheet
from hyperprune.protocols import Batch, Forward, Objective


@dataclass(frozen=True)
class TaskKind(ABC):
    info: DataInfo
    given: Forward  # the network that the run was given, which is opened only if it is called

    features: ClassVar[float] = FEATURES  # the default weight of the teacher's last feature map
    one_head: ClassVar[bool] = True  # whether all outputs come from that map, so that a search may follow it
    defaults: ClassVar[Mapping[str, Any]] = {}  # of the training settings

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

    @abstractmethod
    def save(self, folder: Path, names: Sequence[str], predictions: Sequence[Any]) -> None:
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

    def save(self, folder: Path, names: Sequence[str], predictions: Sequence[Any]) -> None:
        truth = "label" if self.info.labelled else "dense"
        save_guesses(folder, (self.info.noun, truth), names, predictions, self.info.classes)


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

    def save(self, folder: Path, names: Sequence[str], predictions: Sequence[Any]) -> None:
        save_sheet(folder, (self.info.noun, "fidelity"), zip(names, predictions, strict=True))


TASKS: dict[str, Callable[[DataInfo, Forward], TaskKind]] = {
    "classification": _Classification,
    "agreement": _Agreement,  # classification without labels
    "imitation": _Imitation,
}
