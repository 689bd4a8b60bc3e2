"""Image, TSM, 3-D and flow weights, and those of our own video folders, under a video network's keys."""

import logging
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError, gist
from hyperprune.models.checkpoints import TensorSet, Weights, bare, sets_in
from hyperprune.models.fitting import Fitter
from hyperprune.models.video.inputs import inflated
from hyperprune.models.video.networks import Roles, VideoNetwork
from hyperprune.models.video.shift import TemporalShift
from hyperprune.models.weights import check_values, read_weights, take_weights

log = logging.getLogger("hyperprune")
_OURS = ("backbone.", "busy.", "quiet.", "inputs.", "laterals.", "head.")
_BESIDE = ("new_fc", "head")  # what TSM's and TSN's code calls the head, and what we do


class Unlike(NamedTuple):
    """How the network that a head was trained in differs from the one that is built."""

    cause: str
    fix: str


class Taken(NamedTuple):
    weights: Weights
    unlike: Unlike | None  # if they have a head of the right size


def video_weights(
    weights: Weights, net: nn.Module, source: str, any_head: bool = False, key: str | None = None
) -> Taken:
    """`weights` under the keys of `net`. Every backbone tensor must be there.

    A head of the right size is taken if it was trained for such a network, or `any_head` is wanted.
    """
    assert isinstance(net, VideoNetwork)
    ours = "head.weight" in weights and all(name.startswith(_OURS) for name in weights) and key is None
    found: Weights = {}
    for name, backbone in net.pathways().items():
        given = weights
        if ours:
            given = _under(name, weights) or _under("backbone", weights) or _under("busy", weights) or weights
        fitter = _fitter(backbone, net.roles)
        saved = fitter.choose(given, source, key).source
        head = _head_of(saved, given, net.roles)
        matched, _ = take_weights({k: t for k, t in given.items() if k not in head}, fitter, source, key)
        found |= {f"{name}.{key}": tensor for key, tensor in matched.items()}
    own = net.state_dict()
    for part in ("inputs", "laterals") if ours else ():
        if _shapes(given := _under(part, weights)) == _shapes(_under(part, own)):
            found |= {f"{part}.{key}": tensor for key, tensor in given.items()}

    head, unlike = _under("head", weights) if ours else head, None
    layer = {
        f"head.{name.rpartition('.')[2]}": tensor.to(net.head.weight.dtype) for name, tensor in head.items()
    }
    if layer and layer["head.weight"].squeeze().shape != net.head.weight.squeeze().shape:
        log.warning("the weights' head has another size, so it is replaced by a new one: %s", ", ".join(head))
    elif layer:
        unlike = None if ours else _unlike(net, saved, weights)
        if unlike and not any_head:
            log.info("the weights' head is replaced by a new one, as %s", unlike.cause)
        else:  # it may have no bias, or be a 1×1 convolution
            found["head.weight"] = layer["head.weight"].reshape(net.head.weight.shape)
            found["head.bias"] = layer.get("head.bias", torch.zeros_like(net.head.bias))
    check_values(found, net, f"model.weights: {source}")
    if new := dict.fromkeys(key.partition(".")[0] for key, _ in net.named_parameters() if key not in found):
        log.info("not taken from %s: %s", source, ", ".join(new))
    return Taken(found, unlike)


def _head_of(saved: TensorSet, weights: Weights, roles: Roles) -> Weights:
    """Under the checkpoint's keys. It lies beside the backbone, or else is that network's own last layer."""
    keys = {bare(key): key for key in weights}
    outer = bare(saved.name).split(".")[:-1]
    inner = bare(saved.prefix + roles.head.removeprefix(saved.scope))
    for path in (*(".".join([*outer, name]) for name in _BESIDE), inner):
        names = [keys.get(f"{path}.{name}") for name in ("weight", "bias")]
        if names[0] and names[0] not in saved.taken:
            return {name: weights[name] for name in names if name}
    return {}


def _unlike(net: VideoNetwork, saved: TensorSet, weights: Weights) -> Unlike | None:
    """The keys show where TSM's code shifted, since it wraps those layers."""
    if net.config.input == "bandpass":
        return Unlike(
            "its network read no band-passed frames", "Set video.model and video.input to that network's"
        )
    backbone = net.get_submodule("backbone")
    own, stem = backbone.state_dict(), f"{net.roles.stem}.weight"
    if (channels := saved.weights[stem].shape[1]) != own[stem].shape[1]:
        return Unlike(f"its network read {channels} channels", "Set video.input to that network's")
    kernels = {
        bare(saved.scope + key.removeprefix(saved.prefix)) for key in saved.taken if weights[key].ndim == 4
    }
    theirs = {key.replace(".net.", ".") for key in kernels - set(map(bare, own)) if ".net." in key}
    shifts = (path for path, each in backbone.named_modules() if isinstance(each, TemporalShift))
    if theirs == (ours := {bare(path).removesuffix("shift") + "weight" for path in shifts}):
        return None
    if theirs and ours:
        return Unlike(
            "its network shifted other layers", "Give a checkpoint that shifts inside residual branches"
        )
    if theirs:
        return Unlike("its network had temporal shifts", "Set video.model=tsm")
    return Unlike("its network had no temporal shifts", "Set video.model=tsn")


def _under(prefix: str, weights: Weights) -> Weights:
    return {key.removeprefix(f"{prefix}."): t for key, t in weights.items() if key.startswith(f"{prefix}.")}


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in weights.items()}


def _fitter(backbone: nn.Module, roles: Roles) -> Fitter:
    stem = f"{roles.stem}.weight"
    channels = backbone.state_dict()[stem].shape[1]

    def adapt(name: str, tensor: Tensor) -> Tensor:
        return inflated(tensor, channels) if name == stem and tensor.ndim > 2 else tensor

    return Fitter(backbone, lambda: backbone, roles.head, adapt)


def flow_weights(net: nn.Module, file: str | None) -> Weights:
    """RAFT's trained weights under the keys of `net`: those in `file`, or else torchvision's."""
    raft = net.get_submodule("inputs.raft")
    needed = {key: tensor.shape for key, tensor in raft.state_dict().items()}
    sets = sets_in(read_weights(Path(file)) if file else _published_raft(), needed)
    whole = [each.weights for each in sets if _shapes(each.weights) == needed]
    if len(whole) != 1:
        raise InputError(
            f"video.flow_weights: {file} holds {len(whole) or 'no'} sets with RAFT's keys and shapes. "
            "Give the state dict of torchvision's raft_small."
        )
    check_values(whole[0], raft, f"video.flow_weights: {file}")
    return {f"inputs.raft.{key}": tensor for key, tensor in whole[0].items()}


def _published_raft() -> Weights:
    from torchvision.models.optical_flow import Raft_Small_Weights

    try:
        return dict(Raft_Small_Weights.DEFAULT.get_state_dict(progress=False, check_hash=True))
    except Exception as error:
        raise InputError(
            f"video.input: raft needs trained weights, and they could not be fetched ({gist(error)}).\n"
            f"Download {Raft_Small_Weights.DEFAULT.url} and set video.flow_weights to the file."
        ) from None
