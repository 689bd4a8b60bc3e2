"""Image, TSM, 3-D and flow weights, and those of our own video folders, under a video network's keys."""

import logging
from pathlib import Path

from torch import Tensor, nn

from hyperprune.errors import InputError, gist
from hyperprune.models.checkpoints import Weights, sets_in
from hyperprune.models.fitting import Fitter
from hyperprune.models.video.inputs import inflated
from hyperprune.models.video.networks import Roles, VideoNetwork
from hyperprune.models.weights import check_values, read_weights, take_weights

log = logging.getLogger("hyperprune")
_OURS = ("backbone.", "busy.", "quiet.", "inputs.", "laterals.", "head.")


def video_weights(
    weights: Weights, net: nn.Module, source: str, same_classes: bool = True, key: str | None = None
) -> Weights:
    """`weights` under the keys of `net`. Every backbone tensor must be there.

    Only our own video networks give a head, if it has the right size and is for the `same_classes`.
    """
    assert isinstance(net, VideoNetwork)
    ours = "head.weight" in weights and all(name.startswith(_OURS) for name in weights) and key is None
    found: Weights = {}
    for name, backbone in net.pathways().items():
        given = weights
        if ours:
            given = _under(name, weights) or _under("backbone", weights) or _under("busy", weights) or weights
        matched = _backbone_weights(given, backbone, net.roles, source, key)
        found |= {f"{name}.{key}": tensor for key, tensor in matched.items()}
    own = net.state_dict()
    for part in ("inputs", "laterals", "head"):
        given, needed = _under(part, weights) if ours else {}, _under(part, own)
        if _shapes(given) == _shapes(needed) and (same_classes or part != "head"):
            found |= {f"{part}.{key}": tensor for key, tensor in given.items()}
    check_values(found, net, f"model.weights: {source}")
    if new := dict.fromkeys(key.partition(".")[0] for key, _ in net.named_parameters() if key not in found):
        log.info("not taken from %s: %s", source, ", ".join(new))
    return found


def _under(prefix: str, weights: Weights) -> Weights:
    return {key.removeprefix(f"{prefix}."): t for key, t in weights.items() if key.startswith(f"{prefix}.")}


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in weights.items()}


def _backbone_weights(
    weights: Weights, backbone: nn.Module, roles: Roles, source: str, key: str | None
) -> Weights:
    stem = f"{roles.stem}.weight"
    channels = backbone.state_dict()[stem].shape[1]

    def adapt(name: str, tensor: Tensor) -> Tensor:
        return inflated(tensor, channels) if name == stem and tensor.ndim > 2 else tensor

    return take_weights(weights, Fitter(backbone, lambda: backbone, roles.head, adapt), source, key)[0]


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
