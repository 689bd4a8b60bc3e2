"""A timm network as the backbone of a segmenter or a detector: its feature maps, and its weights."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from hyperprune.config.data import MAX_SIDE
from hyperprune.config.model import BACKBONE
from hyperprune.errors import InputError, gist, suggest
from hyperprune.models.checkpoints import Weights
from hyperprune.models.fitting import Fitter
from hyperprune.models.model import load_state

STRIDES = 2, 4, 8, 16, 32


def in_timm(backbone: str) -> tuple[Any, str]:
    """The library, and its name for `model.backbone`. Only registered names pass, never a hub or a folder."""
    try:
        import timm
    except ImportError:
        raise InputError("model.backbone: needs timm. Install it with `pip install timm`.") from None
    name, names = backbone.removeprefix("timm:"), [*timm.list_models(), *timm.list_models(include_tags=True)]
    if name not in names:
        raise InputError(f"model.backbone: timm has no model {name!r}. {suggest(name, names)}")
    return timm, name


def backbone_options(backbone: str, channels: int, size: Collection[int]) -> dict[str, Any]:
    """What `Backbone` is built from. Only one that is made for a single size is told the input's."""
    timm, name = in_timm(backbone)
    fixed = timm.get_pretrained_cfg(name).fixed_input_size
    return {"backbone": backbone, "channels": channels} | ({"size": list(size)} if fixed else {})


class Backbone(nn.Module):
    """Gives an N×C×H×W map for each of its `strides`, which are those of `wanted` that the network has.

    `channels` are the dense network's. The weights are drawn: nothing is downloaded.
    """

    def __init__(self, options: Mapping[str, Any], wanted: Collection[int] = STRIDES) -> None:
        super().__init__()
        self.name = options.get("backbone", BACKBONE)
        self._arguments: dict[str, Any] = {"features_only": True, "in_chans": options["channels"]}
        if "size" in options:
            self._arguments["img_size"] = tuple(min(int(side), MAX_SIDE) for side in options["size"])
        self.model = self._created()
        stages = self.model.feature_info
        last = {stride: place for place, stride in enumerate(stages.reduction()) if stride in wanted}
        if len(last) < 2:
            raise InputError(
                f"model.backbone: {self.name} has no pyramid of feature maps, only strides "
                f"{sorted(set(stages.reduction()))}. Use one that has, such as a ResNet, ConvNeXt or Swin."
            )
        self.strides, self._places = list(last), list(last.values())
        self.channels = [stages.channels()[place] for place in self._places]
        self._channels_last = getattr(self.model, "output_fmt", None) == "NHWC"

    def _created(self, **more: Any) -> Any:
        timm, name = in_timm(self.name)
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                return timm.create_model(name, **self._arguments, **more)
        except (RuntimeError, AssertionError, TypeError, AttributeError) as error:
            raise InputError(
                f"model.backbone: timm gives no feature maps of {self.name} for this input ({gist(error)}). "
                "Use another backbone"
                + ", or another data.image_size" * ("img_size" in self._arguments)
                + "."
            ) from None

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.model(images)
        return [maps[i].permute(0, 3, 1, 2) if self._channels_last else maps[i] for i in self._places]

    def weights_among(self, given: Weights, source: str, key: str | None) -> Weights:
        """Under its own keys, those of a checkpoint of the classifier, or of the feature extractor alone."""
        timm, name = in_timm(self.name)
        channels = stem_channels(self.name, given) or 3
        classifier = timm.create_model(name, in_chans=channels)

        def wider() -> nn.Module:
            return timm.create_model(name, in_chans=channels, num_classes=classifier.num_classes + 1)

        try:
            found = Fitter(classifier, wider).choose(given, source, key).weights
        except InputError as error:
            try:
                return Fitter(self, lambda: self).choose(given, source, key).weights
            except InputError:
                raise InputError(str(error).replace("model.name", "model.backbone")) from None
        # timm renames them, and adapts them to other channels and sizes.
        load_state(classifier, found, strict=False)
        size = channels, *classifier.pretrained_cfg["input_size"][1:]
        overlay = {"state_dict": classifier.state_dict(), "input_size": size}
        adapted = self._created(pretrained=True, pretrained_cfg_overlay=overlay)
        return {f"model.{key}": value for key, value in adapted.state_dict().items()}


def stem_channels(backbone: str, weights: Weights) -> int | None:
    """The input channels that these weights of the backbone, or of a network on it, are for."""
    timm, name = in_timm(backbone)
    stem = timm.get_pretrained_cfg(name).first_conv or ""
    ending = re.compile((stem if isinstance(stem, str) else stem[0]).replace(".", "[._]") + r"\.weight$")
    counts = [value.shape[1] for key, value in weights.items() if ending.search(key) and value.ndim == 4]
    return 3 if 3 in counts or name.startswith("tresnet") else min(counts, default=None)  # it folds pixels


def backbone_in(net: nn.Module) -> tuple[str, Backbone]:
    """With its path."""
    return next((path, each) for path, each in net.named_modules() if isinstance(each, Backbone))
