"""The `model` section."""

from dataclasses import dataclass

from hyperprune.config.fields import setting

SMALL_IMAGE_MODELS = ("resnet20", "resnet32", "resnet56", "resnet110", "mobilenetv2", "convnet")
BUILT_IN_MODELS = (*SMALL_IMAGE_MODELS, "resnet18", "resnet34", "resnet50")


@dataclass
class ModelConfig:
    name: str = setting(
        "resnet20",
        f"{', '.join(f'`{name}`' for name in BUILT_IN_MODELS)}, `torchvision:NAME`, `timm:NAME`, "
        "or `FILE.py:function` (called with `num_classes`).",
    )
    weights: str | None = setting(None, "`pretrained`, safetensors, a PyTorch checkpoint or a model folder.")
    norm: str = setting(
        "batch",
        "For built-in models: `batch`, or `group` (GroupNorm with one group).",
        choices=("batch", "group"),
    )


def short_name(name: str) -> str:
    """A model's name without the folders of its file."""
    return name.rpartition("/")[2]
