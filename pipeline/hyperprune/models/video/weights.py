"""Image, TSM, 3-D and flow weights, and those of our own video folders, under a video network's keys."""

import logging
from pathlib import Path

from torch import nn

from hyperprune.errors import InputError, gist, some
from hyperprune.models.checkpoints import Weights, unwrapped
from hyperprune.models.video.inputs import inflated
from hyperprune.models.video.networks import Roles, VideoNetwork
from hyperprune.models.weights import match_weights, read_weights

log = logging.getLogger("hyperprune")
_OURS = ("backbone.", "busy.", "quiet.", "inputs.", "laterals.", "head.")


def video_weights(weights: Weights, net: nn.Module, source: str, same_classes: bool = True) -> Weights:
    """`weights` under the keys of `net`. Every backbone tensor must be there.

    Only our own video networks give a head, if it has the right size and is for the `same_classes`.
    """
    assert isinstance(net, VideoNetwork)
    ours = "head.weight" in weights and all(key.startswith(_OURS) for key in weights)
    found: Weights = {}
    for name, backbone in net.pathways().items():
        given = weights
        if ours:
            given = _under(name, weights) or _under("backbone", weights) or _under("busy", weights) or weights
        matched = _backbone_weights(given, backbone, net.roles, source)
        found |= {f"{name}.{key}": tensor for key, tensor in matched.items()}
    own = net.state_dict()
    for part in ("inputs", "laterals", "head"):
        given, needed = _under(part, weights) if ours else {}, _under(part, own)
        if _shapes(given) == _shapes(needed) and (same_classes or part != "head"):
            found |= {f"{part}.{key}": tensor for key, tensor in given.items()}
    if new := dict.fromkeys(key.partition(".")[0] for key, _ in net.named_parameters() if key not in found):
        log.info("not taken from %s: %s", source, ", ".join(new))
    return found


def _under(prefix: str, weights: Weights) -> Weights:
    return {key.removeprefix(f"{prefix}."): t for key, t in weights.items() if key.startswith(f"{prefix}.")}


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in weights.items()}


def _backbone_weights(weights: Weights, backbone: nn.Module, roles: Roles, source: str) -> Weights:
    own, given = backbone.state_dict(), {}
    for key, tensor in unwrapped(weights, own).items():
        if key not in own:  # TSM's code wraps the backbone, and each convolution that it shifts
            key = key.removeprefix("base_model.").replace(".net.", ".")
        if key in own or not key.startswith((f"{roles.head}.", "new_fc.")):
            given[key] = tensor
    stem = f"{roles.stem}.weight"
    stems = [key for key in given if f".{key}".endswith(f".{stem}") and given[key].ndim > 2]
    for key in stems:  # a contrastive checkpoint holds it under a prefix, and blocks may share its name
        if key.count(".") == min(other.count(".") for other in stems):
            given[key] = inflated(given[key], own[stem].shape[1])
    return match_weights(given, backbone, lambda: backbone, source)


def flow_weights(net: nn.Module, file: str | None) -> Weights:
    """RAFT's trained weights under the keys of `net`: those in `file`, or else torchvision's."""
    needed = net.get_submodule("inputs.raft").state_dict()
    given = unwrapped(read_weights(Path(file)) if file else _published_raft(), needed)
    if misfits := [key for key in needed if key not in given or given[key].shape != needed[key].shape]:
        raise InputError(
            f"video.flow_weights: {file} lacks these tensors, or their shapes differ:\n{some(misfits, 5)}\n"
            "Give the state dict of torchvision's raft_small."
        )
    return {f"inputs.raft.{key}": given[key] for key in needed}


def _published_raft() -> Weights:
    from torchvision.models.optical_flow import Raft_Small_Weights

    try:
        return dict(Raft_Small_Weights.DEFAULT.get_state_dict(progress=False, check_hash=True))
    except Exception as error:
        raise InputError(
            f"video.input: raft needs trained weights, and they could not be fetched ({gist(error)}).\n"
            f"Download {Raft_Small_Weights.DEFAULT.url} and set video.flow_weights to the file."
        ) from None
