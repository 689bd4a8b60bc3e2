"""Building a network from its name: built-in, `torchvision:NAME`, `timm:NAME`, `hf:NAME` or a function."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor, nn

from hyperprune.config.data import MAX_SIDE
from hyperprune.config.hf import spelling_hint
from hyperprune.config.model import ON_BACKBONE, SMALL_IMAGE_MODELS, SPACE_NAMES
from hyperprune.config.paths import HF, split_function
from hyperprune.config.video import is_three_d
from hyperprune.data.framing import Size, Transform
from hyperprune.errors import InputError, gist, suggest
from hyperprune.models.builtin import BUILT_IN, NORMS
from hyperprune.models.detection import published as detectors
from hyperprune.models.detection.fcos import Fcos
from hyperprune.models.hf import network as hf
from hyperprune.models.hf.pretrained import Pretrained
from hyperprune.models.segmentation import torchvision as segmenters
from hyperprune.models.segmentation.unet import Unet
from hyperprune.models.supernets import build_searchable
from hyperprune.plan.usercode import blame, load_function

Build = Callable[..., nn.Module]
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# Networks whose published weights need `transform_input`, and the names of their auxiliary heads
TRANSFORMING = {"torchvision:googlenet": "aux1.", "torchvision:inception_v3": "AuxLogits."}
_VIT = "torchvision:vit_"  # each is built for one size, by default the usual one
_USUAL = 224, 224
LOGITS = "logits"  # among the options: the head's outputs, where one stands for two classes
# Those of `config.model.ON_BACKBONE`. Each is given the classes and the options, and holds one `Backbone`.
BACKBONE_NETWORKS: dict[str, Callable[[int, dict[str, Any]], nn.Module]] = {
    "unet": Unet,
    "fcos": Fcos,
}


@dataclass(frozen=True)
class PretrainedConfig:
    """What an architecture's published weights were trained on."""

    size: Size
    mean: list[float] | None = None
    std: list[float] | None = None
    transform: Transform | None = None
    classes: list[str] | None = None


class Provider(Protocol):
    """Where networks come from. `name` is the whole of `model.name`."""

    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module: ...

    def config(self, name: str) -> PretrainedConfig: ...

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]: ...


class _BuiltIn:
    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module:
        if name in SPACE_NAMES:
            return build_searchable(name, classes, options)
        if name in ON_BACKBONE:
            return BACKBONE_NETWORKS[name](classes, options)
        return BUILT_IN[name](classes, options["channels"], NORMS[options["norm"]])

    def config(self, name: str) -> PretrainedConfig:
        return PretrainedConfig((32, 32) if name in (*SMALL_IMAGE_MODELS, *SPACE_NAMES) else _USUAL)

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
        return published_weights(f"torchvision:{name}")


class _Function:
    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module:
        function = load_function("model.name", name)
        with blame("model.name", name):
            return call_builder(function, classes)

    def config(self, name: str) -> PretrainedConfig:
        return PretrainedConfig(_USUAL)

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
        raise InputError(f"model.weights: {name} has no published weights. Give a file.")


class _Torchvision:
    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module:
        models, model = self._look_up(name)
        switches = ("transform_input", "aux_logits") if name in TRANSFORMING else ()
        known: dict[str, Any] = {key: bool(options[key]) for key in switches if key in options}
        if name.startswith(_VIT) and "image_size" in options:
            known["image_size"] = min(int(options["image_size"]), MAX_SIDE)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return models.get_model(model, num_classes=classes, **known)

    def config(self, name: str) -> PretrainedConfig:
        models, model = self._look_up(name)
        own = models.get_model_weights(model).DEFAULT.transforms()
        size = (own.crop_size[0],) * 2
        share = size[0] / (own.resize_size[0] + 1e-6)  # so that rounding down gives that size again
        transform = Transform(size, share, "center", own.interpolation.value)
        return PretrainedConfig(_USUAL if name.startswith(_VIT) else size, [*own.mean], [*own.std], transform)

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
        models, model = self._look_up(name)
        config = replace(
            self.config(name), classes=models.get_model_weights(model).DEFAULT.meta["categories"]
        )
        return _fetched(name, lambda: models.get_model(model, weights="DEFAULT")), config

    def _look_up(self, name: str) -> tuple[Any, str]:
        from torchvision import models

        return models, _among(name, [*models.list_models(models), *filter(is_three_d, models.list_models())])


class _TorchvisionSegmenter:
    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module:
        return segmenters.build(name, classes)

    def config(self, name: str) -> PretrainedConfig:
        own = segmenters.published(name).transforms()
        return PretrainedConfig(_USUAL, [*own.mean], [*own.std])

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
        from torchvision.models import get_model

        classes = [each.strip("_") for each in segmenters.published(name).meta["categories"]]
        weights = _fetched(name, lambda: get_model(name.partition(":")[2], weights="DEFAULT"))
        return weights, replace(self.config(name), classes=classes)


class _TorchvisionDetector:
    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module:
        return detectors.build_detector(name, classes, options)

    def config(self, name: str) -> PretrainedConfig:
        return PretrainedConfig(_USUAL)  # each network's own transform says more

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
        from torchvision.models import get_model

        return _fetched(name, lambda: get_model(name.partition(":")[2], weights="DEFAULT")), self.config(name)


class _Timm:
    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module:
        timm, model = self._look_up(name)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return timm.create_model(model, num_classes=classes)

    def config(self, name: str) -> PretrainedConfig:
        timm, model = self._look_up(name)
        own = timm.get_pretrained_cfg(model)
        size = own.input_size[1:]
        fill = [round(255 * value) for value in own.mean] if own.crop_mode == "border" else [0]
        transform = Transform(size, own.crop_pct, own.crop_mode, own.interpolation, fill)
        return PretrainedConfig(size, [*own.mean], [*own.std], transform)

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
        timm, model = self._look_up(name)
        subset = timm.data.infer_imagenet_subset(timm.get_pretrained_cfg(model).to_dict())
        classes = timm.data.ImageNetInfo(subset).label_descriptions() if subset else None
        weights = _fetched(name, lambda: timm.create_model(model, pretrained=True))
        return weights, replace(self.config(name), classes=classes)

    def _look_up(self, name: str) -> tuple[Any, str]:
        try:
            import timm
        except ImportError:
            raise InputError(f"model.name: {name} needs timm. Install it with `pip install timm`.") from None
        return timm, _among(name, [*timm.list_models(), *timm.list_models(include_tags=True)])


class _HuggingFace:
    def build(self, name: str, classes: int, options: dict[str, Any]) -> nn.Module:
        return hf.build(options["hf"]["config"], classes, options.get("task"))

    def config(self, name: str) -> PretrainedConfig:
        return self._config(Pretrained(name, classifies=False))

    def weights(self, name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
        saved = Pretrained(name)
        return saved.load()[0], self._config(saved)

    def _config(self, saved: Pretrained) -> PretrainedConfig:
        return PretrainedConfig(saved.size, *(saved.feed[1:3] if saved.feed else (None, None)))


# By the prefix of `model.name`. Built-in networks have none, and the user's own have their file's name.
PROVIDERS: dict[str, Provider] = {
    "": _BuiltIn(),
    "torchvision:": _Torchvision(),
    "timm:": _Timm(),
    HF: _HuggingFace(),
    "FILE.py:": _Function(),
}


def provider_of(name: str) -> Provider:
    if segmenters.is_segmenter(name):
        return _TorchvisionSegmenter()
    if detectors.is_detector(name):
        return _TorchvisionDetector()
    prefix = "FILE.py:" if split_function(name) else name[: name.find(":") + 1]
    if prefix not in PROVIDERS or not (prefix or name in (*BUILT_IN, *ON_BACKBONE, *SPACE_NAMES)):
        raise InputError(
            f"model.name: {name!r} is not known. {spelling_hint(name) or suggest(name, BUILT_IN)}"
        )
    return PROVIDERS[prefix]


def build_network(name: str, classes: int, options: dict[str, Any]) -> nn.Module:
    """A network with fresh weights, drawn from torch's global generator."""
    return provider_of(name).build(name, options.get(LOGITS, classes), options)


def builder(name: str) -> Build:
    """Of `FILE.py:function`, which is run only where a setting names it."""
    return lambda num_classes: build_network(name, num_classes, {})


def pretrained_config(name: str) -> PretrainedConfig:
    return provider_of(name).config(name)


def published_weights(name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
    """The library's own trained weights, and what they were trained on."""
    return provider_of(name).weights(name)


def call_builder(build: Build, classes: int) -> nn.Module:
    parameters = inspect.signature(build).parameters
    if not classes and all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters.values()):
        net = build()  # with whatever outputs it has
    elif "num_classes" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        net = build(num_classes=classes)
    else:
        net = build(classes) if parameters else build()
    if not isinstance(net, nn.Module):
        raise InputError(f"model.name: the function returned {type(net).__name__}. Return an nn.Module.")
    if lazy := [name for name, parameter in net.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise InputError(f"model.name: {lazy[0]} has no size yet. Run the model once before returning it.")
    return net


def options_for(name: str, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The builder's options that these trained weights of a torchvision network need."""
    if name in TRANSFORMING and weights:
        return {"transform_input": True, "aux_logits": any(TRANSFORMING[name] in key for key in weights)}
    positions = [x for key, x in weights.items() if key.endswith("encoder.pos_embedding") and x.ndim == 3]
    if name.startswith(_VIT) and positions:
        return {"image_size": math.isqrt(positions[0].shape[1] - 1) * int(name.rpartition("_")[2])}
    return {}


def _fetched(name: str, fetch: Callable[[], nn.Module]) -> dict[str, Tensor]:
    try:
        return fetch().state_dict()
    except Exception as error:
        raise InputError(
            f"model.weights: the pretrained weights of {name} could not be fetched ({gist(error)}).\n"
            "Connect to the internet, or download them elsewhere and set model.weights to the file."
        ) from None


def _among(name: str, names: list[str]) -> str:
    """The library's name for the model. Only registered names pass, never a hub or a folder."""
    source, _, model = name.partition(":")
    if model not in names:
        raise InputError(f"model.name: {source} has no image classifier {model!r}. {suggest(model, names)}")
    return model
