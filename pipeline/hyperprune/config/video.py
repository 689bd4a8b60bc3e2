"""The `video` section."""

from dataclasses import dataclass
from typing import Any

from hyperprune.config.fields import setting

MODELS = ("tsn", "tsm", "busy_quiet", "busy", "3d")
# For each kind of input, the frames in a snippet. Those of stored flow are fields with two channels.
SNIPPETS = {"rgb": 1, "bandpass": 3, "difference": 6, "flow": 5, "tvl1": 6, "raft": 6}
_THREE_D = ("r3d_18", "r2plus1d_18", "mc3_18", "s3d")


@dataclass
class ClipConfig:
    """Which frames a network sees."""

    segments: int = setting(8, "Segments of a clip; for a 3-D network, its frames.", least=1, most=512)
    input: str | None = setting(
        None,
        "`rgb`, `difference`, `bandpass`, stored `flow`, or flow computed by `tvl1` or `raft`. "
        "Default: `bandpass` for `busy_quiet` and `busy`, else `rgb`.",
        choices=tuple(SNIPPETS),
    )
    sampling: str = setting(
        "segments", "`segments` span the video; `dense` takes a window of it.", choices=("segments", "dense")
    )

    @property
    def snippet(self) -> int:
        return SNIPPETS[self.input or "rgb"]


@dataclass
class NetworkConfig(ClipConfig):
    """What is built around the backbone."""

    model: str | None = setting(
        None,
        "`tsn`, `tsm`, `busy_quiet`, or its `busy` pathway alone. Default: `tsm`, or `3d` for a 3-D network.",
        choices=MODELS,
    )
    dropout: float = setting(0.5, "Ahead of the classifier.", least=0, below=1)
    partial_bn: bool = setting(False, "Freeze every BatchNorm but the first. It needs `model.weights`.")
    fc_lr5: bool = setting(True, "Train the classifier's weights at 5 times the rate, and its bias at 10.")
    laterals: str = setting(
        "alternating",
        "`busy_quiet`: `alternating`, or `both` ways at every block, with convolutions and equal sizes.",
        choices=("alternating", "both"),
    )


@dataclass
class FilesConfig:
    """Where the videos are."""

    root: str | None = setting(
        None, "Folder that a list file's lines are relative to. Default: the list's own."
    )
    template: str | None = setting(None, "Name of a frame, such as `img_{:05d}.jpg`. Default: found out.")
    recording: str | None = setting(
        None,
        "Regular expression for the part of a name that one recording's clips share, to keep them together. "
        "`none`: each clip is one. Default: read from the names.",
    )


@dataclass
class ViewsConfig:
    """How `evaluate` looks at a video."""

    clips: int = setting(
        1, "Test clips of each video: 1 or 2 of `segments`, or up to 10 `dense` ones.", least=1, most=10
    )
    crops: int = setting(1, "Test crops of each clip: 1, 3, 5 or 10.", least=1, most=10)
    full_resolution: bool = setting(False, "Test crops span the whole shorter side.")


@dataclass
class VideoConfig(ViewsConfig, FilesConfig, NetworkConfig):
    flow_weights: str | None = setting(None, "`raft`: a file with its weights. Default: torchvision's.")
    ensemble: list[Any] = setting(
        [], "Model folders, or `{folder, weight}`, whose mean score is evaluated as the variant `ensemble`."
    )
    softmax: bool = setting(False, "The ensemble averages probabilities, not logits.")


def is_three_d(name: str) -> bool:
    return name.removeprefix("torchvision:") in _THREE_D


def resolve(config: VideoConfig, name: str) -> None:
    """Fill in the model and input that follow from the other settings."""
    config.model = config.model or ("3d" if is_three_d(name) else "tsm")
    config.input = config.input or ("bandpass" if config.model.startswith("busy") else "rgb")
