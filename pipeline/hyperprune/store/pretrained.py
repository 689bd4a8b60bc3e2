"""A transformers model in a folder of `result.save`: the dense config, from which `load` builds it again."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.models.hf.network import config_of, harmless, stock_class
from hyperprune.store.cards import damaged
from hyperprune.structure import Cut
from hyperprune.structure.pretrained.building import absent_from, built, is_transformers, shapes_of
from hyperprune.structure.pretrained.saving import uncut_values

ENTRY = "transformers"  # its key in the folder's JSON
_OUTPUTS = ("return_dict", "output_hidden_states")
_DTYPES = {str(each): each for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def entry_for(net: Any, cuts: list[dict[str, Any]]) -> dict[str, Any]:
    """For the JSON. Empty unless one of transformers' own classes, built and cut, has the shapes of `net`."""
    if not is_transformers(net):
        return {}
    try:
        values = json.loads(json.dumps(uncut_values(net) | {"architectures": [type(net).__name__]}))
        entry: dict[str, Any] = {"config": harmless(values), "absent": [], "dtype": str(net.dtype)}
        entry |= {name: bool(values.get(name)) for name in _OUTPUTS}
        entry["absent"] = absent_from(net, _dense(entry))
        again = _dense(entry)
        for cut in cuts:
            Cut.from_json(cut).apply(again)
    except Exception:  # whatever the cause, `build` still opens the folder
        return {}
    return {ENTRY: entry} if type(again) is type(net) and shapes_of(again) == shapes_of(net) else {}


def dense_network(folder: Path, entry: Any) -> nn.Module:
    """Its weights are yet to be loaded."""
    try:
        return _dense(entry)
    except HyperpruneError:
        raise
    except ImportError as error:
        raise InputError(f"{folder}: its model needs another package ({gist(error)}). Install it.") from None
    except Exception as error:  # transformers checks configs with exceptions of its own
        raise damaged(folder, f"`{ENTRY}` builds no model ({gist(error)})") from None


def _dense(entry: dict[str, Any]) -> nn.Module:
    config = config_of(entry["config"])
    config.update({name: bool(entry[name]) for name in _OUTPUTS})
    if (kind := stock_class(config)) is None:
        raise ValueError(f"{config.architectures} is no class of transformers")
    net = built(kind, config, "cpu", entry["absent"])
    net.tie_weights()
    for tensor in net.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(_DTYPES[entry["dtype"]])
    return net
