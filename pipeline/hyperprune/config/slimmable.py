"""The `slimmable`, `contrastive` and `probe` sections."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hyperprune.config.fields import setting

_INPLACE = ("both", "soft", "labels")
_SMALL_SIDE = 64
_PAPERS: dict[str, dict[str, Any]] = {
    "mocov2": {
        "temperature": 0.2,
        "output": 128,
        "momentum": 0.999,
        "min_area": 0.2,
        "distill_temperature": 5,
    },
    "mocov3": {
        "temperature": 1.0,
        "output": 256,
        "momentum": 0.99,
        "min_area": 0.2,
        "distill_temperature": 1,
    },
    "simclr": {"temperature": 0.1, "output": 128, "min_area": 0.08, "distill_temperature": 5},
}
_HIDDEN = {"mocov3": 4096, "simclr": 2048}
_JITTER = {"mocov2": [0.4, 0.4, 0.4, 0.1], "mocov3": [0.4, 0.4, 0.2, 0.1], "simclr": [0.8, 0.8, 0.8, 0.2]}
CONTRASTIVE = tuple(_PAPERS)


@dataclass
class InPlaceConfig:
    inplace: str = setting(
        "both",
        "With labels, narrow widths learn from the `labels`, the full width's `soft` outputs, or `both`.",
        choices=_INPLACE,
    )
    inplace_from: int = setting(0, "Epochs in which they learn from the labels alone.", least=0)


@dataclass
class MeasuresConfig:
    slow_start: float = setting(
        0.5, "Contrastive: share of the run that trains the full width alone.", least=0, below=1
    )
    distill: float = setting(
        0.5, "Contrastive: weight α of imitating the full width's similarities.", least=0, most=1
    )
    reweight: bool = setting(
        True, "Contrastive: the full width's loss counts 1 plus the sum of the other widths."
    )
    joined_lr: float | None = setting(None, "Peak rate once slow start ends. Default: unchanged.", above=0)


@dataclass
class SlimmableConfig(InPlaceConfig, MeasuresConfig):
    widths: list[float] = setting(
        [1, 0.75, 0.5, 0.25], "Shares of each group's channels. 1 is always there.", above=0, most=1
    )

    def narrow(self) -> list[float]:
        return sorted(set(self.widths) - {1}, reverse=True)


@dataclass
class ContrastiveConfig:
    temperature: float | None = setting(None, "Default: `mocov2` 0.2, `mocov3` 1, `simclr` 0.1.", above=0)
    hidden: int | None = setting(
        None, "Of the projector. Default: the features' size, 4096 and 2048.", least=2, most=65536
    )
    output: int | None = setting(None, "Of the projector. Default: 128, 256 and 128.", least=2, most=65536)
    momentum: float | None = setting(None, "Of the key encoder. Default: 0.999 and 0.99.", least=0, most=1)
    queue: int | None = setting(
        None, "`mocov2`. Default: 65,536, or a quarter of the images.", least=1, most=2**22
    )
    distill_temperature: float | None = setting(None, "Default: 5, 1 and 5.", above=0)
    min_area: float | None = setting(
        None,
        "Least share of an image that a view keeps. Default: 0.2, 0.2 and 0.08; 0.4 up to 64 pixels.",
        above=0,
        most=1,
    )
    jitter: list[float] | None = setting(
        None, "Brightness, contrast, saturation and hue. Default: the method's.", least=0, most=1
    )
    blur: bool | None = setting(None, "Blur, and for `mocov3` solarise. Default: above 64 pixels.")
    knn_examples: int = setting(
        10_000, "Labelled images that the k-NN monitor votes among. 0 turns it off.", least=0
    )

    def resolved(self, method: str, features: int, side: int, examples: int) -> Self:
        """A copy without nulls."""
        defaults: dict[str, Any] = _PAPERS[method] | {
            "hidden": _HIDDEN.get(method, features),
            "queue": min(65_536, max(1, examples // 4)),
            "jitter": _JITTER[method],
            "blur": side > _SMALL_SIDE,
        }
        defaults |= {"min_area": 0.4} if side <= _SMALL_SIDE else {}
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )


@dataclass
class ProbeConfig(InPlaceConfig):
    solver: str = setting(
        "descent",
        "`descent` with the settings of `retrain`, or `closed_form`.",
        choices=("descent", "closed_form"),
    )
    head: str = setting(
        "switchable",
        "A `switchable` head for each width, or one `slimmable` matrix.",
        choices=("switchable", "slimmable"),
    )
    base_lr: float | None = setting(
        None,
        "Rate for a batch of 256, unless `retrain.lr` is set. Default: SGD 0.1, LARS 5, AdamW 0.01.",
        above=0,
    )
    standardise: bool = setting(
        True, "Standardise the features for `descent`. Published rates are for raw ones, so need it off."
    )
    augment: bool = setting(
        False, "Augment, and so run the backbone in every epoch. Otherwise features are cached."
    )
    cache_mb: int = setting(4096, "Features beyond this size are computed anew in every epoch.", least=0)


def member_name(width: float) -> str:
    return f"width{width:g}"
