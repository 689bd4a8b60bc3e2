"""Supervised classification, with distillation after Hinton, Vinyals and Dean (2015)."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.config.training import DistillConfig, TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import for_weights
from hyperprune.engine.scores import CLASS_EXAMPLES, CLASS_HITS
from hyperprune.protocols import Batch, Metrics, Step, Task
from hyperprune.structure.recalibration import recalibrate

_SAMPLE = 1024


def supervised(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Metrics:
    loss = F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
    return {"loss": loss, "top1": (logits.argmax(1) == labels).float().mean() * 100}


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """τ² · KL(teacher ‖ student), summed over classes and averaged over the batch."""
    student, teacher = (F.log_softmax(logits.float() / temperature, 1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


@torch.no_grad()
def score(model: Callable[[Tensor], Tensor], batches: Iterable[Batch]) -> Metrics:
    """Sums over the examples, which `engine.scores.pooled` turns into scores.

    They are the loss; top-1, top-5 and "nonfinite" in percent; and the examples and hits of each class.
    An example with a NaN or infinite logit is a miss.
    """
    names = ("loss", "top1", "top5", "nonfinite", "examples")
    sums = {name: torch.zeros((), dtype=torch.float64) for name in names}
    by_class = torch.zeros((), dtype=torch.float64)
    for inputs, labels, _ in batches:
        logits = model(inputs).float()
        finite = logits.isfinite().all(1)
        first = (logits.argmax(1) == labels) & finite
        five = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) & finite
        sums["loss"] = sums["loss"] + F.cross_entropy(logits, labels, reduction="sum")
        for name, which in {"top1": first, "top5": five | first, "nonfinite": ~finite}.items():
            sums[name] = sums[name] + 100 * which.sum()
        sums["examples"] += len(labels)
        members = F.one_hot(labels, logits.shape[1])
        by_class = by_class + torch.stack([members.sum(0), members.mul(first[:, None]).sum(0)], 1).double()
    for index, (examples, hits) in enumerate(by_class.cpu() if by_class.ndim else ()):
        if examples:
            sums |= {f"{CLASS_EXAMPLES}{index}": examples, f"{CLASS_HITS}{index}": hits}
    return sums


def sample_of(counts: dict[str, int]) -> int:
    """How many training examples show whether a network has collapsed, where there is no validation split."""
    return 0 if counts["val"] else min(counts["train"], _SAMPLE)


def epochs_of(config: TrainConfig, examples: int) -> StepRange:
    """The epochs of a resolved `config`, without validation."""
    assert config.batch_size is not None
    period = examples // config.batch_size
    return StepRange(config.epochs * period, period)


def steps_of(config: TrainConfig, counts: dict[str, int], given: bool = False) -> StepRange:
    """The epochs of a resolved `config`, over splits of these sizes. `given` weights are trained already."""
    assert config.batch_size is not None
    return replace(
        epochs_of(config, counts["train"]),
        validate=max(2, min(config.batch_size // config.accumulate, 256)),
        keep_best=config.keep == "best" and counts["val"] > 0,
        guarded=True,
        given=given,
        sample=sample_of(counts),
    )


class Classify(Task):
    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        steps: int,
        teacher: tuple[nn.Module, DistillConfig] | None = None,
    ) -> None:
        self.module, self.config, self.steps, self.teacher = model.train(), config, steps, teacher
        self.optimisers = {"train": for_weights(model, config, steps)}

    def step(self, step: Step) -> None:
        step.update("train", self.loss)

    def loss(self, batch: Batch, stand_in: Callable[[Tensor], Tensor] | None = None) -> Metrics:
        model = self.module if stand_in is None else stand_in
        if self.teacher is None:
            return supervised(model(batch.inputs), batch.labels, self.config.label_smoothing)
        teacher, distill = self.teacher
        with torch.no_grad():
            target = teacher(batch.inputs)
        logits = model(batch.inputs)
        metrics = supervised(logits, batch.labels, self.config.label_smoothing)
        soft = distillation(logits, target, distill.temperature)
        return metrics | {"loss": distill.alpha * soft + (1 - distill.alpha) * metrics["loss"]}

    def calibrate(self, batches: Iterable[Batch]) -> None:
        recalibrate(self.module, batches, lambda batch: self.module(batch.inputs))

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        sums = score(self.module.eval(), batches)
        self.module.train()
        return sums
