"""Putting a video network together from a backbone and the `video` settings."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd

from hyperprune.config.video import NetworkConfig
from hyperprune.errors import InputError
from hyperprune.models.model import logits_of
from hyperprune.models.video.anatomy import Anatomy, examine
from hyperprune.models.video.busy_quiet import BusyQuiet, laterals_for
from hyperprune.models.video.inputs import CHANNELS, inflated, input_for
from hyperprune.models.video.networks import Roles, SegmentNetwork, VideoNetwork, VolumeNetwork
from hyperprune.models.video.shift import FOLD, shift_input

_DEEP_STAGE = 23  # blocks in the longest stage of ResNet-101


def build_video(
    backbone: Callable[[], nn.Module], classes: int, config: NetworkConfig, shape: list[int]
) -> VideoNetwork:
    """The network for clips of `shape`: frames, C, H, W. `backbone` makes a new classifier on each call."""
    model = config.model or "tsm"
    kind = config.input or ("bandpass" if model.startswith("busy") else "rgb")
    config, size = replace(config, model=model, input=kind), shape[2:]
    inputs = input_for(kind, *size)
    first, anatomy, roles = _pathway(backbone(), config, [config.segments, *size] if model == "3d" else size)
    if model != "busy_quiet":
        network = VolumeNetwork if model == "3d" else SegmentNetwork
        return network(inputs, {"backbone": first}, roles, classes, config)

    both = config.laterals == "both"
    quiet_size = size if both else [max(1, side * 5 // 8) for side in size]
    quiet, anatomy, _ = _pathway(backbone(), config, quiet_size)
    if not (blocks := anatomy.blocks()):
        raise InputError(
            "video.model: busy_quiet joins two backbones after each block, and this one's blocks are not "
            "modules that feed one another directly. Use a ResNet or MobileNetV2, or video.model=busy."
        )
    laterals = laterals_for([block.output.shape[1:] for block in blocks], config.segments, both)
    net = BusyQuiet(inputs, {"busy": first, "quiet": quiet, "laterals": laterals}, roles, classes, config)
    net.blocks, net.quiet_size = [block.path for block in blocks], tuple(quiet_size)
    return net


def _pathway(backbone: nn.Module, config: NetworkConfig, size: list[int]) -> tuple[nn.Module, Anatomy, Roles]:
    """The backbone without its head, inflated and shifting as `config` asks."""
    if type(backbone).__name__ == "S3D" and type(backbone).__module__.startswith("torchvision."):
        backbone = _pooled_s3d(backbone)
    channels = CHANNELS[str(config.input)]
    anatomy = examine(backbone, list(dict.fromkeys([3, channels])), size)
    head, features = _behead(backbone, anatomy)
    if anatomy.calls[0].input.shape[1] != channels:
        _inflate(backbone.get_submodule(anatomy.stem), channels)
    if config.model not in ("tsn", "3d"):
        _add_shifts(backbone, anatomy, config)
    return backbone, anatomy, Roles(anatomy.stem, anatomy.first_norm, head, features, anatomy.channels_last)


def _pooled_s3d(net: Any) -> nn.Module:
    """With global pooling and a linear head. Its own ending, a fixed window, needs frames of 224 pixels."""
    head = net.classifier[1]
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(head.in_channels, head.out_channels))
    return nn.Sequential(
        OrderedDict(features=net.features, pool=nn.AdaptiveAvgPool3d(1), classifier=classifier)
    )


def _behead(backbone: nn.Module, anatomy: Anatomy) -> tuple[str, int]:
    """Remove the last linear layer and the dropout ahead of it. Returns its path and its input's width."""
    logits = logits_of(anatomy.calls[0].output)
    head = next((c for c in anatomy.of_kind(nn.Linear) if c.output is logits and c.input.ndim == 2), None)
    if head is None:
        raise InputError(
            "model.name: a video network replaces the backbone's last linear layer, and this one does not "
            "return the output of one. Use a backbone that does."
        )
    for call in (head, *(c for c in anatomy.of_kind(nn.Dropout) if c.output is head.input)):
        backbone.set_submodule(call.path, nn.Identity())
    return head.path, head.input.shape[1]


def _inflate(stem: nn.Module, channels: int) -> None:
    if not isinstance(stem, _ConvNd) or stem.groups > 1:
        raise InputError(
            f"video.input: has {channels} channels, and the backbone starts with no plain convolution that "
            "could be widened to them. Use `rgb`, or another backbone."
        )
    stem.weight, stem.in_channels = nn.Parameter(inflated(stem.weight.detach(), channels)), channels


def _add_shifts(backbone: nn.Module, anatomy: Anatomy, config: NetworkConfig) -> None:
    if config.segments < 2:
        raise InputError(f"video.segments: {config.model} shifts between segments. Use 2 or more, or `tsn`.")
    stages: dict[str, list[nn.Conv2d]] = {}
    for path, block in anatomy.branches.items():
        layer = backbone.get_submodule(path)
        if isinstance(layer, nn.Conv2d) and layer.in_channels >= FOLD and path != anatomy.stem:
            stages.setdefault(block.path.rpartition(".")[0], []).append(layer)
    if not stages:
        raise InputError(
            f"video.model: {config.model} shifts the input of residual branches, and nothing would shift in "
            f"this backbone. Use one with residual blocks of {FOLD} channels or more, or video.model=tsn."
        )
    deep = config.model != "busy_quiet" and max(map(len, stages.values())) >= _DEEP_STAGE
    for layers in stages.values():
        for layer in layers[:: 2 if deep else 1]:
            shift_input(layer, config.segments)
