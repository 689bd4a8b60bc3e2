"""Proving a description: the model that it builds, with the cut model's weights, gives the same outputs.

Shapes do not show a head's size, the scale of attention, or what a layer makes of its number.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.accelerators import no_tf32
from hyperprune.errors import gist
from hyperprune.structure.calls import Call, parameters_of, tensors_in
from hyperprune.structure.copying import duplicate
from hyperprune.structure.hooks import READOUT
from hyperprune.structure.pretrained.building import apart, built, config_from
from hyperprune.structure.pretrained.describing import Description, Undescribed, describe
from hyperprune.structure.recording import fixed_randomness, record

_SIDE, _TOKENS, _SAMPLES = 224, 8, 4000  # of a made-up picture, text and sound


def proved(net: Any) -> Description:
    """Raises Undescribed, unless the class's own model of that description computes what `net` does."""
    try:
        found, own = describe(net, partial(unread, net)), _stirred(net)
        call, expected = _first_that_runs(own)
        outputs = _outputs(plain(own, found).eval(), call)
    except Undescribed:
        raise
    except Exception as error:  # in the model's own code, which must not cost anyone a finished cut
        raise Undescribed(f"{type(net).__name__} fails when built from a config ({gist(error)})") from None
    if len(outputs) != len(expected) or not all(map(_agree, outputs, expected)):
        raise Undescribed("the model of the config with its shapes gives other outputs")
    return found


def plain(net: Any, found: Description) -> Any:
    """The model that `from_pretrained` would build, sharing the weights of `net`."""
    attention = net.config._attn_implementation
    config = config_from(type(net.config), found.values, attention if attention == "eager" else None)
    twin = built(type(net), config, "cpu", found.absent)
    twin.load_state_dict(weights_for(net.state_dict(), found), assign=True)
    return twin.to(net.device)


def weights_for(state: Mapping[str, Tensor], found: Description) -> dict[str, Tensor]:
    return {
        found.renamed(name): tensor.new_zeros(found.idle[name]) if name in found.idle else tensor
        for name, tensor in state.items()
    }


def unread(net: Any) -> set[str]:
    """The weights that a pass does not read, such as a token for masked training."""
    own = duplicate(net, share_weights=True).eval()
    call, _ = _first_that_runs(own)
    with apart():
        graph = record(own, call, strict=False)
    read = {value.name for node in graph.nodes for value in node.inputs}
    return set() if graph.error else {name for name, _ in own.named_parameters()} - read


def _stirred(net: Any) -> Any:
    """A copy without constant weights, since a branch that is scaled by zero would prove nothing."""
    own, generator = duplicate(net, share_weights=True).eval(), torch.Generator().manual_seed(0)
    own._forward_hooks.pop(READOUT, None)  # no part of the model that is handed back
    for weight in own.parameters():
        if weight.ndim == 1 and weight.is_floating_point():
            weight.data = weight.data + 0.1 * torch.randn(weight.shape, generator=generator).to(weight)
    return own


def _first_that_runs(net: Any) -> tuple[Call, list[Tensor]]:
    for inputs in _examples(net):
        call = Call((), inputs).map(lambda x: x.to(net.device, net.dtype if x.is_floating_point() else None))
        with suppress(Exception):
            if outputs := _outputs(net, call):
                return call, outputs
    raise Undescribed("it runs on no made-up picture, text or sound, by which a config could be checked")


def _examples(net: Any) -> Iterator[dict[str, Tensor]]:
    """All the usual inputs that it takes, then its main one alone; and first with a picture that is quick."""
    config, generator = net.config, torch.Generator().manual_seed(0)
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]

    def setting(name: str, default: Any) -> Any:
        return next(filter(None, (getattr(each, name, None) for each in configs)), default)

    noise, size = partial(torch.randn, generator=generator), setting("image_size", _SIDE)
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    frames = [setting("num_frames", 0)] if setting("num_frames", 0) else []
    ids = torch.randint(min(setting("vocab_size", 2), 1000), (1, _TOKENS), generator=generator)
    for each in dict.fromkeys([tuple(min(side, _SIDE) for side in sides), sides]):
        inputs = {
            "pixel_values": noise(1, *frames, setting("num_channels", 3), *each),
            "input_ids": ids,
            "input_values": noise(1, _SAMPLES),
            "input_features": noise(1, setting("num_mel_bins", 1), 2 * setting("max_source_positions", 1)),
            "decoder_input_ids": ids,
        }
        yield {name: x for name, x in inputs.items() if name in parameters_of(net)}
        yield {name: x for name, x in inputs.items() if name == net.main_input_name}
    yield net.dummy_inputs


@torch.no_grad()
@no_tf32()
def _outputs(net: nn.Module, call: Call) -> list[Tensor]:
    with apart(), fixed_randomness(call.tensors):
        return list(tensors_in(call.copy().on(net)))


def _agree(found: Tensor, expected: Tensor) -> bool:
    """The same operations run on the same weights, so little is left to rounding."""
    if found.shape != expected.shape or not (expected.is_floating_point() and expected.numel()):
        return torch.equal(found, expected)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, 0, scale * max(1e-5, 4 * torch.finfo(expected.dtype).eps))
