"""The `search` section, and the settings that each method reads."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from hyperprune.config.budget import LEVERS
from hyperprune.config.fields import setting
from hyperprune.config.nas import GivenConfig, MethodConfig, OneShotConfig, RankedConfig, SupernetConfig
from hyperprune.config.training import USUAL_BATCHES, BatchSizes


@dataclass
class BaselineConfig(MethodConfig):
    align: int | None = setting(
        None,
        "Keep widths at multiples of this. Default: any up to 16, then 4, 8 or 16, by the group's width.",
        least=1,
    )
    per_device: bool = setting(
        True, "In a federated run, give each device its own structure. If false, all get the same one."
    )


@dataclass
class ScoredConfig(BaselineConfig):
    score_batches: int = setting(16, "`taylor` and your own method: the small batches to score on.", least=1)


@dataclass
class StructureConfig(MethodConfig):
    structure: str | None = setting(None, "`given`, to prune: a `structure.json`, or the folder that has it.")


@dataclass
class RateConfig(MethodConfig):
    lr: float | None = setting(
        None, "Adam's rate. Default: 0.001 for the hypernetwork, 0.1 for logits, 0.0003 for `darts`.", above=0
    )


@dataclass
class GeneratorConfig(RateConfig):
    steps: int = setting(
        400, "Updates of the gates' generator. For segmentation and detection, 150.", least=1
    )
    batch_size: int | None = setting(
        None,
        "Global batch. Default: 64, or down to 8 to stay near three epochs of a small data set. "
        "8 for segmentation and detection.",
        least=2,
    )
    resource_weight: float = setting(
        4.0, "Weight λ of the resource loss. A channel search adapts it, from a tenth of this.", least=0
    )
    temperature: float = setting(0.4, "Temperature of the soft gates.", above=0)

    def batch_for(self, examples: int, least: int, usual: BatchSizes = USUAL_BATCHES) -> int:
        return min(
            examples, self.batch_size or max(8, least, min(usual.large // 2, 3 * examples // self.steps))
        )


@dataclass
class LearntConfig(GeneratorConfig, BaselineConfig):
    """Channel gates from a generator."""


@dataclass
class GatesConfig(GeneratorConfig, RankedConfig):
    """Operations from a generator."""


@dataclass
class EpochsConfig(MethodConfig):
    """A method that trains the weights, on one rate schedule with its own short pretraining."""

    epochs: int | None = setting(
        None, "`cotrain`, `darts`: epochs in all. Default: `pretrain.epochs`.", least=1
    )
    start_epoch: int | None = setting(
        None,
        "Of those, the first that train only the weights. Default: `cotrain` a tenth, `darts` none.",
        least=0,
    )


@dataclass
class DartsConfig(EpochsConfig, RateConfig, SupernetConfig):
    unrolled: str = setting(
        "none",
        "`darts`: first order (`none`), or second order: by a finite `difference`, or `exact`.",
        choices=("none", "difference", "exact"),
    )


@dataclass
class FrozenConfig(LearntConfig):
    batch_statistics: bool = setting(True, "Normalise by each batch while searching a frozen network.")
    objective: str | None = setting(
        None,
        "What the gates preserve: the dense network's `features`, or the loss on the `labels`. "
        "Default: `features` for pooled data, if the last layer reads a feature map.",
        choices=("features", "labels"),
    )


@dataclass
class CotrainConfig(EpochsConfig, LearntConfig):
    generator: str = setting("hypernet", "`cotrain`: `hypernet` or `logits`.", choices=("hypernet", "logits"))
    hyper_interval: int | None = setting(
        None,
        "`cotrain`: weight steps between generator blocks. Default: what spreads `steps` evenly.",
        least=1,
    )
    hyper_steps: int | None = setting(
        None, "`cotrain`: generator steps in a block. Default: as above.", least=1
    )
    alternate: bool = setting(
        False, "`cotrain`: train each epoch under one draw, then run a generator block."
    )


METHODS: dict[str, type[BaselineConfig]] = {
    "hypernet": FrozenConfig,
    "logits": FrozenConfig,
    "cotrain": CotrainConfig,
    "magnitude": BaselineConfig,
    "uniform": BaselineConfig,
    "nested": BaselineConfig,
    "taylor": ScoredConfig,
    "random": BaselineConfig,
}
CHANNEL_METHODS: dict[str, type[MethodConfig]] = {**METHODS, "given": StructureConfig}  # it ranks nothing


def settings_class(method: str) -> type[BaselineConfig]:
    """Any method that is not built in is the user's own."""
    return METHODS.get(method, ScoredConfig)


OPERATION_METHODS: dict[str, type[MethodConfig]] = {
    "darts": DartsConfig,
    "oneshot": OneShotConfig,
    "hypernet": GatesConfig,
    "logits": GatesConfig,
    "random": MethodConfig,
    "given": GivenConfig,
}


def _names(methods: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in methods)


@dataclass
class SearchConfig(
    StructureConfig, GivenConfig, DartsConfig, OneShotConfig, ScoredConfig, CotrainConfig, FrozenConfig
):
    methods: list[Any] = setting(
        ["hypernet"],
        f"To prune: {_names(CHANNEL_METHODS)} or [`FILE.py:function`](your-parts.md). "
        f"In a space: {_names(OPERATION_METHODS)}. "
        "An entry may be `{name, label, ...}` with its own values for the method's settings, "
        "and with a list of budgets to `skip`.",
    )
    budgets: list[str] = setting(
        ["macs=50%"],
        "Goals: `speedup=6x`, `size=2MB`. "
        "Ceilings: `macs=50%`, `macs=20M`, `params=30%`, `latency=60%`, `latency=5ms`.",
    )
    levers: list[str] | None = setting(
        None,
        "What may be used to meet them. Default: all that the run allows for a goal, `width` for a ceiling.",
        choices=LEVERS,
    )
    fit_config: bool = setting(
        False,
        "For an `hf:` model: keep to the cuts that its config can describe, so that `from_pretrained` opens "
        "the result. See [Handing back](handing-back.md).",
    )
    exclude: list[str] = setting([], "Glob patterns of layers whose outputs stay whole.")
    recalibrate: int = setting(
        40, "Batches that re-estimate BatchNorm statistics after the cut, or for a path.", least=0
    )
    compensate: bool = setting(
        True, "After the cut, compensate and reconstruct the layers, if that helps on validation data."
    )

    def shared_with(self, method: type[MethodConfig]) -> dict[str, Any]:
        """The values of this section that a method reads."""
        return {entry.name: getattr(self, entry.name) for entry in fields(method)}
