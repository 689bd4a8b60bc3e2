"""Where a space's operations run, and on what, found by running one of its networks."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from hyperprune.config.spaces import NONE, OwnSpace, Space
from hyperprune.models.choice import Choice, choices_in
from hyperprune.models.model import Card, Model
from hyperprune.models.operations import Edge
from hyperprune.models.supernets import assemble, space_of
from hyperprune.models.zoo import Build
from hyperprune.store.folder import fresh_network
from hyperprune.structure.calls import Call


@dataclass(frozen=True)
class Place:
    """One call of an edge. Places of one `kind` have the same operations and inputs."""

    edge: int
    kind: Hashable
    make: Callable[[str], nn.Module]
    call: Call

    def operations(self, space: Space) -> Iterator[tuple[int, nn.Module]]:
        """Each with its column."""
        names = ((i, space.operations[i]) for i in space.offered(self.edge))
        absent = None if isinstance(space, OwnSpace) else NONE  # a user's option is a layer, by any name
        return ((i, self.make(name).eval()) for i, name in names if name != absent)


@torch.no_grad()
def places_of(card: Card, build: Build | None, batch: int = 1) -> tuple[Model, list[Place]]:
    """A network that runs the space's plainest choice, and the calls of its edges on `batch` examples."""
    space, places = space_of(card.name, card.options), list[Place]()

    def watch(choice: Choice, edge: int, make: Callable[[str], nn.Module], alike: Any) -> Choice:
        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            call = Call(args, kwargs).copy()
            places.append(Place(edge, repr((alike, [x.shape for x in call.tensors])), make, call))

        hooks.append(choice.register_forward_pre_hook(note, with_kwargs=True))
        return choice

    def edge(index: int, make: Callable[[str], nn.Module]) -> Edge:
        assert isinstance(make, partial)
        watch(built := Edge(index, space.operations, plain, make), index, make, make.keywords)
        return built

    plain, hooks = space.route(space.plainest()), list[Any]()
    if "choices" in card.options:
        net = fresh_network(card, build)
        for path, choice in choices_in(net).items():
            watch(choice, space.edges.index(path), choice.__getitem__, path)
    else:  # a whole supernet would take long to build
        net = assemble(card.name, len(card.classes), card.options, edge)
    model = Model(net, card).eval()
    model(model.example(batch))
    for hook in hooks:
        hook.remove()
    return model, places
