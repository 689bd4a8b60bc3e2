"""Building a network from its name: built-in, `torchvision:NAME`, `timm:NAME` or `FILE.py:function`."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hyperprune.config.data import MAX_SIDE
from hyperprune.config.model import SMALL_IMAGE_MODELS, SPACE_NAMES
from hyperprune.config.paths import split_function
from hyperprune.config.video import is_three_d
from hyperprune.errors import InputError, gist, suggest
from hyperprune.models.builtin import BUILT_IN, NORMS
from hyperprune.models.supernets import build_searchable
from hyperprune.plan.usercode import blame, load_function

Build = Callable[..., nn.Module]
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# Networks whose published weights need `transform_input`, and the names of their auxiliary heads
TRANSFORMING = {"torchvision:googlenet": "aux1.", "torchvision:inception_v3": "AuxLogits."}
_VIT, _VIT_SIZE = "torchvision:vit_", 224  # each is built for one size, by default this


@dataclass(frozen=True)
class PretrainedConfig:
    """What an architecture's published weights were trained on."""

    size: int
    mean: list[float] | None = None
    std: list[float] | None = None


def build_network(name: str, classes: int, options: dict[str, Any]) -> nn.Module:
    """A network with fresh weights, drawn from torch's global generator."""
    if split_function(name):
        function = load_function("model.name", name)
        with blame("model.name", name):
            return call_builder(function, classes)
    if name in SPACE_NAMES:
        return build_searchable(name, classes, options)
    if name in BUILT_IN:
        return BUILT_IN[name](classes, options["channels"], NORMS[options["norm"]])
    library, model = _look_up(name)
    switches = ("transform_input", "aux_logits") if name in TRANSFORMING else ()
    known: dict[str, Any] = {key: bool(options[key]) for key in switches if key in options}
    if name.startswith(_VIT) and "image_size" in options:
        known["image_size"] = min(int(options["image_size"]), MAX_SIDE)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        create = library.create_model if name.startswith("timm:") else library.get_model
        return create(model, num_classes=classes, **known)


def call_builder(build: Build, classes: int) -> nn.Module:
    parameters = inspect.signature(build).parameters
    if "num_classes" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        net = build(num_classes=classes)
    else:
        net = build(classes) if parameters else build()
    if not isinstance(net, nn.Module):
        raise InputError(f"model.name: the function returned {type(net).__name__}. Return an nn.Module.")
    if lazy := [name for name, parameter in net.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise InputError(f"model.name: {lazy[0]} has no size yet. Run the model once before returning it.")
    return net


def pretrained_config(name: str) -> PretrainedConfig:
    if name in SMALL_IMAGE_MODELS or name in SPACE_NAMES:
        return PretrainedConfig(32)
    if name in BUILT_IN or split_function(name):
        return PretrainedConfig(224)
    library, model = _look_up(name)
    if name.startswith("timm:"):
        published = library.get_pretrained_cfg(model)
        return PretrainedConfig(published.input_size[-1], list(published.mean), list(published.std))
    transform = library.get_model_weights(model).DEFAULT.transforms()
    size = _VIT_SIZE if name.startswith(_VIT) else transform.crop_size[0]
    return PretrainedConfig(size, list(transform.mean), list(transform.std))


def options_for(name: str, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The builder's options that these trained weights of a torchvision network need."""
    if name in TRANSFORMING and weights:
        return {"transform_input": True, "aux_logits": any(TRANSFORMING[name] in key for key in weights)}
    positions = [x for key, x in weights.items() if key.endswith("encoder.pos_embedding") and x.ndim == 3]
    if name.startswith(_VIT) and positions:
        return {"image_size": math.isqrt(positions[0].shape[1] - 1) * int(name.rpartition("_")[2])}
    return {}


def published_weights(name: str) -> tuple[dict[str, Tensor], PretrainedConfig]:
    """The library's own trained weights, and what they were trained on."""
    name = f"torchvision:{name}" if name in BUILT_IN else name
    library, model = _look_up(name)
    try:
        if name.startswith("timm:"):
            net = library.create_model(model, pretrained=True)
        else:
            net = library.get_model(model, weights="DEFAULT")
    except Exception as error:
        raise InputError(
            f"model.weights: the pretrained weights of {name} could not be fetched ({gist(error)}).\n"
            "Connect to the internet, or download them elsewhere and set model.weights to the file."
        ) from None
    return net.state_dict(), pretrained_config(name)


def _look_up(name: str) -> tuple[Any, str]:
    """The library and its name for the model. Only registered names pass, never a hub or a folder."""
    source, _, model = name.partition(":")
    if source == "torchvision":
        from torchvision import models

        names, library = [*models.list_models(models), *filter(is_three_d, models.list_models())], models
    elif source == "timm":
        try:
            import timm
        except ImportError:
            raise InputError(f"model.name: {name} needs timm. Install it with `pip install timm`.") from None
        names, library = [*timm.list_models(), *timm.list_models(include_tags=True)], timm
    else:
        raise InputError(f"model.name: {name!r} is not known. {suggest(name, BUILT_IN)}")
    if model not in names:
        raise InputError(f"model.name: {source} has no image classifier {model!r}. {suggest(model, names)}")
    return library, model
