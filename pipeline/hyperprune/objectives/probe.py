"""The linear probe: heads on frozen features, for all widths in one job."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.config.slimmable import ProbeConfig, member_name
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import for_weights
from hyperprune.objectives.features import Backbones
from hyperprune.objectives.together import measure_together
from hyperprune.objectives.widths import mean_of_widths, of_width, soft_share, widths_loss
from hyperprune.protocols import Batch, Metrics, Objective, Step, Task

_LARS_BIAS_RATE = 0.02


class _Heads(nn.Module):
    """They may read standardised features, whose scale would otherwise decide the rate."""

    mean: Tensor
    std: Tensor
    best: Tensor

    def __init__(
        self, sample: Tensor, columns: Sequence[list[int]], classes: int, config: ProbeConfig
    ) -> None:
        super().__init__()
        shared = config.head == "slimmable"
        self.sizes = [len(each) for each in columns]
        self.columns = [torch.tensor(each, device=sample.device) for each in columns] if shared else None
        self.layers = nn.ModuleList(nn.Linear(size, classes) for size in self.sizes[: 1 if shared else None])
        for name, parameter in self.layers.named_parameters():
            parameter.data.normal_(0, 0.01).mul_(name.endswith("weight"))
        std = sample.std(0)
        std += 0.01 * std.mean() + 1e-12  # a feature that never fired must not blow up
        self.register_buffer("mean", sample.mean(0) if config.standardise else torch.zeros_like(std))
        self.register_buffer("std", std if config.standardise else torch.ones_like(std))
        self.register_buffer("best", torch.zeros(len(self.layers), 2, dtype=torch.float64))  # merit and epoch
        self.kept = nn.ModuleList(
            nn.Linear(size, classes) for size in self.sizes[: len(self.layers)]
        ).requires_grad_(False)

    def head(self, number: int, layers: nn.ModuleList) -> tuple[Tensor, Tensor]:
        layer = layers[number if self.columns is None else 0]
        weight = layer.get_parameter("weight")
        return weight if self.columns is None else weight[:, self.columns[number]], layer.get_parameter(
            "bias"
        )

    def forward(self, features: Tensor) -> list[Tensor]:
        blocks = ((features - self.mean) / self.std).split(self.sizes, 1)
        return [F.linear(block, *self.head(number, self.layers)) for number, block in enumerate(blocks)]


class Probe(Task):
    """Batches hold features. `columns` says which of the full width's each width's stand for."""

    def __init__(
        self,
        backbones: Backbones,
        widths: Sequence[float],
        columns: Sequence[list[int]],
        sample: Tensor,
        train: TrainConfig,
        config: ProbeConfig,
        step_range: StepRange,
        objective: Objective,
    ) -> None:
        self.backbones, self.widths, self.objective = backbones, widths, objective
        self.train, self.config, self.step_range = train, config, step_range
        classes = len(backbones.models[0].card.classes)
        self.module = self.heads = _Heads(sample, columns, classes, config).to(sample.device)
        self.optimisers = {"train": for_weights(self.heads, train, step_range.total)}
        # LARS does not scale the biases' steps, and our rate for it is too high for them.
        if train.optimizer == "lars" and config.standardise:
            self.optimisers["train"].core.param_groups[-1]["lr"] *= _LARS_BIAS_RATE
        self.optimisers["train"].core.register_step_pre_hook(lambda *_: self._measure())
        self._index, self._norm = 0, 0.0

    def _measure(self) -> None:
        if (self._index + 1) % self.step_range.period == 0:
            gradients = [p.grad for p in self.heads.parameters() if p.grad is not None]
            self._norm = float(nn.utils.get_total_norm(gradients))

    def step(self, step: Step) -> None:
        self._index = step.index
        step.update("train", self.loss)

    def loss(self, batch: Batch) -> Metrics:
        soft = soft_share(self.config, self._index // self.step_range.period)
        return widths_loss(self.widths, self.heads(batch.inputs), batch.labels, soft, self.objective)

    def figures(self) -> dict[str, float]:
        self.backbones.require_unchanged()
        return {"gradient_norm": self._norm}

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        sums = measure_together(self.objective, self.heads, len(self.widths), batches)
        return mean_of_widths(self.widths, sums)

    def validated(self, scores: dict[str, float]) -> None:
        """Each switchable head keeps its own best epoch, and a shared one that of the widths' mean."""
        heads = self.heads
        each = [of_width(scores, width) for width in self.widths] if heads.columns is None else [scores]
        for number, value in enumerate(map(self.objective.metric.merit, each)):
            if self.train.keep == "best" and value >= heads.best[number, 0]:
                heads.best[number, 0], heads.best[number, 1] = (
                    value,
                    (self._index + 1) / self.step_range.period,
                )
                heads.kept[number].load_state_dict(heads.layers[number].state_dict())

    @torch.no_grad()
    def copy_to(self, backbones: Backbones, best: bool = False) -> None:
        """Give them the heads of this epoch, or of the `best`, with the standardisation folded in."""
        heads = self.heads
        layers = heads.kept if best else heads.layers
        blocks = zip(heads.mean.split(heads.sizes), heads.std.split(heads.sizes), strict=True)
        for number, (mean, std) in enumerate(blocks):
            weight, bias = heads.head(number, layers)
            backbones.set_head(number, weight / std, bias - (weight / std) @ mean)

    def install(self) -> dict[str, float]:
        """Put the heads that are kept into the backbones. Returns their epochs."""
        self.copy_to(self.backbones, best=bool(self.heads.best.any()))
        epochs = self.heads.best[:, 1].expand(len(self.widths)).tolist()
        return {
            f"best_epoch/{member_name(w)}": epoch
            for w, epoch in zip(self.widths, epochs, strict=True)
            if epoch
        }
