"""Finding the choices of the user's own supernet, and checking that a search can treat them one by one."""

from dataclasses import replace
from typing import Any

import torch

from hyperprune.config.spaces import OwnSpace
from hyperprune.errors import InputError, gist
from hyperprune.models.choice import arranged, choices_in, mixing, names_in
from hyperprune.models.model import Model, as_in_training
from hyperprune.nas.limits import masked
from hyperprune.structure.calls import Call, tensors_in
from hyperprune.structure.copying import duplicate


def own_supernet(model: Model) -> Model:
    """The same network, with its choices on its card."""
    name, choices = model.card.name, choices_in(model.net)
    if not choices:
        raise InputError(
            f"model.name: {name} has no hyperprune.Choice of two options or more, so there is nothing to "
            "choose. Add one, or set model.supernet=false and a method that prunes."
        )
    for path, choice in choices.items():
        if inner := [each for each in choices_in(choice) if each]:
            raise InputError(
                f"model.name: the Choice {path}.{inner[0]} lies inside an option of {path}. "
                "Give the outer one an option for each combination instead."
            )
    _check_options(Model(duplicate(model.net), model.card).eval())
    card = replace(model.card, options={"space": {}, "choices": names_in(model.net)})
    model = Model(arranged(model.net, card.options), card)
    return Model(model.net, replace(card, channels_last=_trains_channels_last(model))).eval()


@torch.no_grad()
def _check_options(model: Model) -> None:
    paths = {choice: path for path, choice in choices_in(model.net).items()}
    unused = dict(paths)

    def compare(choice: Any, args: Any, kwargs: Any) -> None:
        shapes, place = {}, f"model.name: the Choice {paths[choice]}"
        for name, option in choice.items():
            try:
                outputs = tensors_in(Call(args, kwargs).copy().on(option))
                shapes[name] = " and ".join("×".join(map(str, x.shape)) for x in outputs) or "no tensor"
            except Exception as error:
                raise InputError(f"{place}: the option {name} fails ({gist(error)}). Correct it.") from None
        (first, shape), *others = shapes.items()
        for name, other in others:
            if other != shape:
                raise InputError(
                    f"{place}: {first} returns {shape}, but {name} returns {other}. "
                    "Give all options the same channels and stride."
                )
        unused.pop(choice, None)

    for choice in paths:
        choice.register_forward_pre_hook(compare, with_kwargs=True)
    model(model.example())
    if unused:
        raise InputError(
            f"model.name: the Choice {next(iter(unused.values()))} is never called in eval mode. "
            "Call the Choice itself, not one of its options, or remove it."
        )


def even(model: Model) -> torch.Tensor:
    """The mix that runs every option."""
    space = OwnSpace(model.card.options["choices"])
    return masked(space, torch.zeros(len(space.edges), len(space.operations))).softmax(1)


def _trains_channels_last(model: Model) -> bool:
    """It is an error if the options fail in the plain layout too."""
    for channels_last in (True, False)[not model.card.channels_last :]:
        trial = Model(duplicate(model.net), replace(model.card, channels_last=channels_last))
        trial.place(torch.device("cpu")).train()
        try:
            with mixing(even(model)):
                trial(as_in_training(trial.example())).sum().backward()
        except Exception as error:
            failure = gist(error)
        else:
            return channels_last
    raise InputError(f"model.name: an option of {model.card.name} fails in training ({failure}). Correct it.")
