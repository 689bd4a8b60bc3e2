"""A cut transformers model's `save_pretrained` writes a folder that opens as that model, or it refuses."""

import copy
import os
from contextlib import suppress
from typing import Any, TypeVar

from torch import nn

from hyperprune.errors import InputError
from hyperprune.structure.pretrained.building import (
    Values,
    built,
    config_from,
    is_transformers,
    outermost,
    shapes_of,
)
from hyperprune.structure.pretrained.describing import Description, Undescribed
from hyperprune.structure.pretrained.proof import plain, proved, weights_for
from hyperprune.structure.resize import shrink_of

M = TypeVar("M", bound=nn.Module)
_UNCUT = "_uncut_config"  # on the model: what its config had, for each value that a cut has changed
_PICKLED = (
    "this model was pruned and then pickled, and its config does not describe it, so call save_pretrained "
    "before pickling it, or on the model that its saved folder gives"
)


def handed_back(model: M) -> M:
    """`model`, which has just been cut, with each transformers model in it ready to be saved.

    One that has only become narrower gets the config that describes it, and is then like any other.
    """
    for net in filter(_differs, outermost(model).values()):
        guarded(net)
        with suppress(Undescribed):
            if not ((found := proved(net)).kept or found.idle):
                _reconfigure(net, found.values)
                for each in filter(is_transformers, net.modules()):
                    del vars(each)["save_pretrained"]
    return model


def guarded(model: M) -> M:
    """`model`, whose transformers models now prove their folder before they write it."""
    for net in filter(is_transformers, model.modules()):
        vars(net)["save_pretrained"] = _Saver(net)
    return model


def _differs(net: Any) -> bool:
    """From what its config builds. One that the cut has passed over is left as it was."""
    with suppress(Exception):
        usual = built(type(net), config_from(type(net.config), net.config.to_dict()))
        edited = net._forward_hooks or any(map(shrink_of, net.modules()))
        return bool(edited) or shapes_of(net) != shapes_of(usual)
    return True


def uncut_values(net: Any) -> Values:
    """Those of its config, with the sizes that it had before any cut."""
    return net.config.to_dict() | vars(net).get(_UNCUT, {})


def save_plain(
    net: Any, found: Description, folder: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    twin = plain(net, found)
    for weight in twin.parameters():  # transformers cannot tell apart channels-last views of one buffer
        weight.data = weight.data.contiguous()
    if net.can_generate():
        twin.generation_config = net.generation_config
    if kwargs.get("state_dict") is not None:  # as a Trainer gives it
        kwargs["state_dict"] = weights_for(kwargs["state_dict"], found)
    return twin.save_pretrained(folder, *args, **kwargs)


class _Saver:
    """In place of the method, where the config does not describe the model as it is in memory.

    Layers keep their numbers there, since cuts and stored weights name them. The folder numbers them anew.
    """

    def __init__(self, net: Any) -> None:
        self.net = net

    def __call__(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        try:
            found = proved(self.net)
        except Undescribed as cause:
            raise InputError(
                f"{save_directory}: nothing was written, as no {type(self.net.config).__name__} describes "
                f"this pruned model: {cause}.\nPrune with fit_config=True (in a run, search.fit_config=true) "
                "for a model that from_pretrained opens. Or keep this one with result.save(folder), and open "
                "it with hyperprune.load(folder)."
            ) from None
        return save_plain(self.net, found, save_directory, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Saver":
        return _Saver(copy.deepcopy(self.net, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle must open without this package. `format` takes any arguments, and raises the message."""
        return getattr, (f"{{{_PICKLED}}}", "format")


def _reconfigure(net: Any, values: Values) -> None:
    """The model gets configs of its own, since another model may share the present ones."""
    before, copies = net.config.to_dict(), dict[int, Any]()
    config = copy.deepcopy(net.config, copies)
    _update(config, *(config_from(type(config), each) for each in (before, values)))
    for module in net.modules():
        for name, held in vars(module).items():
            if id(held) in copies and hasattr(held, "sub_configs"):
                vars(module)[name] = copies[id(held)]
    after = config.to_dict()
    vars(net)[_UNCUT] = {k: v for k, v in before.items() if v != after.get(k)} | vars(net).get(_UNCUT, {})


def _update(config: Any, old: Any, new: Any) -> None:
    for name, value in vars(new).items():
        if name in config.sub_configs and value is not None:
            _update(getattr(config, name), getattr(old, name), value)
        elif value != vars(old).get(name):
            vars(config)[name] = value
