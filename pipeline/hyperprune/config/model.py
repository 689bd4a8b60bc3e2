"""The `model` section."""

from dataclasses import dataclass

from hyperprune.config.fields import setting
from hyperprune.config.paths import HF, split_function

SMALL_IMAGE_MODELS = ("resnet20", "resnet32", "resnet56", "resnet110", "mobilenetv2", "convnet", "tinynet")
BUILT_IN_MODELS = (*SMALL_IMAGE_MODELS, "resnet18", "resnet34", "resnet50")


ON_BACKBONE = {"unet": "segmentation", "fcos": "detection"}  # built in, each with its task
BACKBONE = "timm:resnet18.a1_in1k"
SPACE_NAMES = ("darts", "nb201", "mobile")
_SPACE_SIZES = {"darts": (36, 20), "nb201": (16, 5), "mobile": (32, 0)}


@dataclass
class SpaceConfig:
    width: int | None = setting(
        None,
        "Channels of the first cells, or of `mobile`'s stem. Default: `darts` 36, `nb201` 16, `mobile` 32.",
        least=2,
        most=4096,
    )
    depth: int | None = setting(
        None, "Cells of `darts` (default 20), or of each stage of `nb201` (default 5).", least=1, most=200
    )
    stage_widths: list[int] = setting(
        [64, 128, 256], "`mobile`: each stage halves the resolution.", least=1, most=8192
    )
    stage_depths: list[int] = setting([2, 3, 3], "`mobile`: layers of each stage.", least=1, most=100)
    head: int = setting(1280, "`mobile`: channels ahead of the classifier.", least=1, most=16384)
    blocks: list[str] = setting(
        ["skip", "mb3_k3", "mb6_k5"], "`mobile`: `skip`, or `mbT_kK` with expansion T and an odd kernel K."
    )

    def size(self, space: str) -> tuple[int, int]:
        width, depth = _SPACE_SIZES[space]
        return self.width or width, self.depth or depth


@dataclass
class ModelConfig:
    name: str = setting(
        "resnet20",
        f"{', '.join(f'`{name}`' for name in BUILT_IN_MODELS)}, `torchvision:NAME`, `timm:NAME`, "
        "`hf:FOLDER_OR_NAME`, `FILE.py:function` (called with `num_classes`), or a space to search: "
        "`darts`, `nb201`, `mobile`. Segmentation defaults to `unet`, and detection to `fcos`.",
    )
    weights: str | None = setting(
        None,
        "`pretrained`, safetensors, a PyTorch checkpoint or a model folder. An `hf:` model brings its own. "
        "For `unet` and `fcos`, `pretrained` means the backbone's.",
    )
    weights_key: str | None = setting(
        None, "Which set of a checkpoint's tensors to take, such as `state_dict_ema`, where several fit."
    )
    norm: str = setting(
        "batch",
        "For built-in models: `batch`, or `group` (GroupNorm with one group).",
        choices=("batch", "group"),
    )
    space: SpaceConfig = setting(SpaceConfig(), "The size at which a network from a space is retrained.")
    backbone: str | None = setting(None, f"Of `unet` and `fcos`: `timm:NAME`. Default: `{BACKBONE}`.")
    supernet: bool | None = setting(
        None,
        "Whether `FILE.py:function` makes a supernet to search. "
        "Default: true if that file, or one of yours that it imports, uses `hyperprune.Choice`.",
    )
    head: str = setting(
        "auto",
        "The trained weights' last layer: `auto` checks that it is for the data's classes, `keep` takes it "
        "by position unchecked, and `new` replaces it.",
        choices=("auto", "keep", "new"),
    )
    classes: list[str] | None = setting(
        None,
        "The classes of the trained head, in its order. "
        "Default: a model folder's or an `hf:` model's own, else the data's.",
    )
    finetune: bool | None = setting(
        None,
        "Whether `pretrain` trains an `hf:` model whose head is for the data's classes already. "
        "Default: only if `pretrain.epochs` is given, or in a federation.",
    )
    bgr: bool | None = setting(
        None,
        "Whether the network reads blue, green, red. Default: as the weights are known to, else false.",
    )
    transform_input: bool | None = setting(
        None, "That argument of torchvision's GoogLeNet and Inception. Default: true with given weights."
    )

    @property
    def may_be_trained(self) -> bool:
        """A function may load weights of its own."""
        return bool(self.weights or split_function(self.name)) or self.name.startswith(HF)


def short_name(name: str) -> str:
    """A model's name without the folders of its file."""
    return HF * (name.startswith(HF) and "/" in name) + name.rpartition("/")[2]
