"""A network together with what it takes to build it again and to feed it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.engine.kernels import sound_kernels
from hyperprune.structure.calls import tensors_in
from hyperprune.structure.recomputation import no_checkpointing

VALUES = "values"


@dataclass(frozen=True)
class Card:
    """Plain data that describes a model. It is the content of a model folder's JSON."""

    name: str  # built-in, torchvision:NAME or timm:NAME; FILE.py:function is only a note
    options: dict[str, Any]  # further arguments of the builder
    classes: list[str]
    input_shape: list[int]  # C, H, W; for video, the frames first; for arrays as they are, their own
    mean: list[float]  # one for each channel of the network, which may be 3 for grey input
    std: list[float]
    preprocess: dict[str, Any]  # how an image file becomes an input
    cuts: list[dict[str, Any]] = field(default_factory=list)  # applied in order to the dense network
    channels_last: bool = True  # false where the network's own code needs the plain layout, as `view` can
    bgr: bool = False  # whether the network reads the channels in reverse; `mean` and `std` are the input's
    # For a network that returns something other than logits: each tensor's name, and one example's shape.
    outputs: dict[str, list[int]] | None = None
    task: str = "classification"  # for multilabel and regression, `classes` are the labels or targets
    units: dict[str, list[float]] | None = None  # the network's outputs are multiplied by "std", plus "mean"
    overwrites: bool = False  # whether its code changes in place what its gradients need, as decoders do

    @property
    def output(self) -> str:
        """The name in the ONNX file of what a network without `outputs` returns."""
        return VALUES if self.task == "regression" else "logits"

    @property
    def detects(self) -> bool:
        """Whether it returns a detector's raw outputs."""
        return self.task == "detection"

    @property
    def as_is(self) -> bool:
        """Whether it takes the user's arrays in their own shape and units, and no pictures."""
        return "values" in self.preprocess


class Model(nn.Module):
    """Takes float32 images in [0, 1], or arrays as they are, and returns logits or its card's `outputs`."""

    mean: Tensor
    std: Tensor
    units_mean: Tensor
    units_std: Tensor

    def __init__(self, net: nn.Module, card: Card) -> None:
        super().__init__()
        self.net, self.card = net, card
        device = next(net.parameters(), torch.empty(0)).device
        for name, values in (("mean", card.mean), ("std", card.std)):
            self.register_buffer(name, self._by_channel(values).to(device), persistent=False)
        for name, values in (card.units or {}).items():
            self.register_buffer(f"units_{name}", torch.tensor(values, device=device), persistent=False)

    def _by_channel(self, values: list[float]) -> Tensor:
        further = len(self.card.input_shape) - 1 if self.card.as_is else 2
        return torch.tensor(values).view(1, -1, *[1] * further)

    def normalise(self, images: Tensor) -> Tensor:
        normalised = (images - self.mean) / self.std
        if self.card.bgr:
            normalised = normalised.flip(-3)
        return (
            normalised if self.card.channels_last else normalised.clone(memory_format=torch.contiguous_format)
        )

    def place(self, device: torch.device) -> Self:
        """Move to `device`, in the layout that trains fastest."""
        # A video network finds out for itself which layout its backbone takes.
        channels_last = self.card.channels_last and getattr(self.net, "channels_last", True)
        for parameter in self.to(device).parameters():
            if parameter.ndim == 4 and channels_last:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return self

    def train(self, mode: bool = True) -> Self:
        """Detectors and the like return other things in training mode, so there only BatchNorm enters it."""
        super().train(mode and self.card.outputs is None)
        self.training = mode
        for module in self.modules() if self.card.outputs is not None else ():
            if isinstance(module, _BatchNorm | nn.RNNBase):  # cuDNN back-propagates the latter only so
                module.train(mode)
        return self

    def forward(self, images: Tensor) -> Any:
        return self.through(self.net, images)

    def through(self, net: Callable[..., Any], images: Tensor) -> Any:
        """With `net` standing in for the network."""
        copies = self.card.overwrites and torch.is_grad_enabled()
        saving = saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x) if copies else nullcontext()
        with sound_kernels(images.device), no_checkpointing(), saving:
            outputs = net(self.normalise(images))
        if (self.card.outputs is None and not self.card.detects) or self.card.units:
            outputs = logits_of(outputs)
            if len(self.card.classes) == 1 and outputs.ndim < 2:  # a single output is often squeezed
                outputs = outputs.reshape(-1, 1)
        return outputs.float() * self.units_std + self.units_mean if self.card.units else outputs

    def example(self, batch: int = 2) -> Tensor:
        """The same random inputs on every call. Arrays are on their channels' own scales."""
        images = torch.rand(batch, *self.card.input_shape, generator=torch.Generator().manual_seed(batch))
        if seen := self.card.preprocess.get("values"):
            low, high, mean, std = (self._by_channel(seen[name]) for name in ("low", "high", "mean", "std"))
            images = low.maximum(mean - 2 * std).lerp(high.minimum(mean + 2 * std), images)
        return images.to(self.mean.device)


def as_in_training(inputs: Tensor) -> Tensor:
    """Batches of images come channels-last."""
    return inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs


def logits_of(outputs: Any) -> Tensor:
    """A network with several outputs gives its logits first, or under "logits"."""
    if isinstance(outputs, Mapping):
        return logits_of(outputs["logits"] if "logits" in outputs else list(outputs.values()))
    return logits_of(outputs[0]) if isinstance(outputs, tuple | list) else outputs


def energy(outputs: Any) -> Tensor:
    """A stand-in for a loss, which reaches every output of floats."""
    means = [x.float().square().mean() for x in tensors_in(outputs) if x.is_floating_point()]
    return torch.stack(means).sum()


def load_state(net: nn.Module, weights: Mapping[str, Any], strict: bool = True) -> None:
    """Load plain `weights` as of the network's own version, which some modules insist on being told."""
    state = net.state_dict()  # for its `_metadata`
    state.clear()
    state.update(weights)
    net.load_state_dict(state, strict=strict)
