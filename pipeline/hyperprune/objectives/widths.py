"""Learning from labels at several widths, and what every slimmable task logs."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.config.slimmable import InPlaceConfig, member_name
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import for_weights
from hyperprune.models.widths import Widths
from hyperprune.objectives.accuracy import CLASS_EXAMPLES
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.together import measure_together
from hyperprune.protocols import Batch, Metrics, Objective, Scores, Step, Task
from hyperprune.structure.copying import in_mode
from hyperprune.structure.recalibration import recalibrate

_SOFT_SHARE = {"labels": 0.0, "both": 0.5, "soft": 1.0}


def soft_share(config: InPlaceConfig, epoch: int) -> float:
    return _SOFT_SHARE[config.inplace] if epoch >= config.inplace_from else 0.0


def by_width(widths: Sequence[float], metrics: Sequence[Metrics]) -> Metrics:
    """Names like `width0.5/loss`, where there are several."""
    pairs = zip(widths, metrics, strict=False) if len(widths) > 1 else ()
    named = ((member_name(width), k, v) for width, each in pairs for k, v in each.items())
    return {f"{name}/{k}": v for name, k, v in named if not k.startswith(("examples", CLASS_EXAMPLES))}


def of_width(scores: Scores, width: float) -> Scores:
    """One width's scores under their plain names, from those of what `by_width` named."""
    prefix = f"{member_name(width)}/"
    return {**scores, **{k.removeprefix(prefix): v for k, v in scores.items() if k.startswith(prefix)}}


def mean_of_widths(widths: Sequence[float], each: Sequence[Metrics]) -> Metrics:
    """The accuracies become the widths' mean, for a checkpoint that serves them all."""
    names = [name for name in each[0] if name not in ("loss", "top5")]
    means = {name: torch.stack([sums[name] for sums in each]).mean(0) for name in names}
    return each[0] | by_width(widths, each) | means


def widths_loss(
    widths: Sequence[float], logits: Sequence[Tensor], labels: Tensor, soft: float, objective: Objective
) -> Metrics:
    """The sum over the widths. The narrow ones take the share `soft` from the first one's softmax."""
    each = [objective.loss(lambda given: given, Batch.of(own, labels)) for own in logits]
    target = logits[0].detach().float().softmax(1)
    for metrics, own in zip(each[1:] if soft else (), logits[1:], strict=False):
        metrics["loss"] = soft * F.cross_entropy(own.float(), target) + (1 - soft) * metrics["loss"]
    total = torch.stack([metrics["loss"] for metrics in each]).sum()
    return each[0] | by_width(widths, each) | {"loss": total}


class SlimmableTask(Task):
    """Logs how much gradient each width's part of the weights gets, in the last step of each epoch."""

    objective: Objective = Classification()

    def watch(self, widths: Widths, step_range: StepRange) -> None:
        self.widths, self.step_range, self.index = widths, step_range, 0
        self._norms: dict[str, float] = {}
        self.optimisers["train"].core.register_step_pre_hook(lambda *_: self._measure())

    def _measure(self) -> None:
        if (self.index + 1) % self.step_range.period == 0:
            for number, width in enumerate(self.widths.widths):
                self._norms[f"gradient_norm/{member_name(width)}"] = self.widths.slimmable.gradient_norm(
                    number
                )

    def figures(self) -> dict[str, float]:
        return self._norms


class ClassifyWidths(SlimmableTask):
    """One shared classifier, and the sum of all widths' losses."""

    def __init__(
        self,
        widths: Widths,
        train: TrainConfig,
        config: InPlaceConfig,
        step_range: StepRange,
        objective: Objective,
    ) -> None:
        self.module, self.config, self.objective = widths.train(), config, objective
        self.optimisers = {"train": for_weights(widths, train, step_range.total)}
        self.watch(widths, step_range)

    def step(self, step: Step) -> None:
        self.index = step.index
        step.update("train", self.loss)

    def _logits(self, images: Tensor) -> list[Tensor]:
        return [self.widths.logits(number, images) for number in range(len(self.widths))]

    def loss(self, batch: Batch) -> Metrics:
        logits = self._logits(batch.inputs)
        soft = soft_share(self.config, self.index // self.step_range.period)
        return widths_loss(self.widths.widths, logits, batch.labels, soft, self.objective)

    def calibrate(self, batches: Iterable[Batch]) -> None:
        recalibrate(self.widths, batches, lambda batch: self._logits(batch.inputs))

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        with in_mode(self.widths, False):
            each = measure_together(self.objective, self._logits, len(self.widths), batches)
        return mean_of_widths(self.widths.widths, each)
