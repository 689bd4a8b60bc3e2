"""Building a transformers network from its config as plain data, which can neither fetch nor run anything."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

from hyperprune.errors import HyperpruneError, InputError, gist

Settings = dict[str, Any]  # as in config.json
# These choose code to import, a way to load or further outputs. None changes what the network computes.
_DROPPED = (
    *("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation", "kernel_config"),
    *("fusion_config", "name_or_path", "dtype", "torch_dtype", "torchscript", "return_dict"),
    *("output_hidden_states", "output_attentions", "use_pretrained_backbone", "label2id"),
)
PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}  # by task
POOLER = "add_pooling_layer"  # a backbone's argument, which the settings note where it was saved without one
_LABELLING = ("id2label", "label_names", "label_descriptions", "num_labels", "num_classes")
_TIMM_LOADS = ("pretrained", "checkpoint_path", "cache_dir")  # how its arguments that read files begin


def library(name: str = "transformers") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            f"This model needs {name}. Install it with `pip install 'hyperprune[hf]'`."
        ) from None


@contextmanager
def offline() -> Iterator[None]:
    """The hub's client refuses every request."""
    with patch.object(library("huggingface_hub.constants"), "HF_HUB_OFFLINE", True):
        yield


def harmless(settings: Mapping[str, Any]) -> Settings:
    """A copy without what is dropped, at any depth. What cannot be dropped is a `ValueError`."""
    if settings.get("quantization_config"):
        raise ValueError("`quantization_config` says that it is quantised, and only floats can be pruned")
    for key in ("backbone", "architecture"):
        if isinstance(name := settings.get(key), str) and {"/", ":"} & set(name):
            raise ValueError(f"`{key}` names {name!r}, which would have to be fetched")
    for key in ("model_args", "backbone_kwargs"):
        if loads := [name for name in settings.get(key) or () if name.startswith(_TIMM_LOADS)]:
            raise ValueError(f"`{key}` has `{loads[0]}`, which would read other weights")
    return {
        key: harmless(value) if isinstance(value, Mapping) and key not in _LABELLING else value
        for key, value in settings.items()
        if not (key.startswith("_") or key in _DROPPED or (isinstance(value, str) and value.startswith("/")))
    }


def labels_of(settings: Mapping[str, Any]) -> list[str]:
    names = settings.get("id2label") or {}
    return [names[str(index)] for index in range(len(names))]


def labelled(settings: Mapping[str, Any], labels: Sequence[str]) -> Settings:
    rest = {key: value for key, value in settings.items() if key not in _LABELLING}
    if rest.get("model_args"):  # timm notes the number there too, and transformers would give it twice
        rest["model_args"] = {key: value for key, value in rest["model_args"].items() if key != "num_classes"}
    return rest | {"id2label": {str(index): label for index, label in enumerate(labels)}}


def task_of(settings: Mapping[str, Any]) -> str | None:
    """What its head was trained for, if the config says."""
    tasks = {kind: task for task, kind in PROBLEM_TYPES.items()}
    return tasks.get(kind, "classification") if (kind := settings.get("problem_type")) else None


def require_head(settings: Mapping[str, Any], task: str | None, place: str) -> None:
    """Training for a softmax keeps only the differences between outputs, which other heads cannot afford."""
    own = task_of(settings) or ("regression" if len(labels_of(settings)) == 1 else None)
    if task == "classification" and own in PROBLEM_TYPES:
        raise InputError(
            f"{place}: its head does not choose one class "
            f"({settings.get('problem_type') or 'it has one output'}). "
            f"Set task={own}, or without labels task=imitation, to keep it, or model.head=new to replace it."
        )


def config_of(settings: Mapping[str, Any]) -> Any:
    places = {label: index for index, label in enumerate(labels_of(settings))}
    with offline():
        return library().CONFIG_MAPPING[settings["model_type"]](**harmless(settings), label2id=places)


def stock_class(config: Any) -> Any:
    """The class in `architectures`, if it is transformers' own."""
    transformers = library()
    found = getattr(transformers, (config.architectures or ["?"])[0], None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def named_class(config: Any) -> Any:
    """That class, if it takes pictures."""
    return found if takes_pictures(found := stock_class(config)) else None


def takes_pictures(kind: Any) -> bool:
    return getattr(kind, "main_input_name", None) in ("pixel_values", "inputs")


def classifier_class(config: Any, task: str | None = None) -> Any:
    """Of those for this kind of config, the one that it names, or else the first. None if there is none."""
    kind = "SEMANTIC_SEGMENTATION" if task == "segmentation" else "IMAGE_CLASSIFICATION"
    found = getattr(library(), f"MODEL_FOR_{kind}_MAPPING").get(type(config), None)
    classes = found if isinstance(found, tuple | list) else [found]
    return named_class(config) if named_class(config) in classes else classes[0]


def build(settings: Mapping[str, Any], classes: int, task: str | None = None) -> nn.Module:
    """A classifier or segmenter with fresh weights or, for no `classes`, the class that the config names."""
    if classes and classes != len(labels_of(settings)):
        settings = labelled(settings, [f"LABEL_{index}" for index in range(classes)])
    try:
        config = config_of(settings)
        options = {POOLER: False} if settings.get(POOLER) is False and not classes else {}
        with offline():
            return (classifier_class(config, task) if classes else named_class(config))(config, **options)
    except HyperpruneError:
        raise
    except ImportError as error:
        raise InputError(f"This model needs another package ({gist(error)}). Install it.") from None
    except Exception as error:  # transformers checks configs with exceptions of its own
        raise ValueError(" ".join(str(error).split()) or type(error).__name__) from None
