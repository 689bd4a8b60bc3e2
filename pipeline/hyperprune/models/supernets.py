"""The networks of the spaces. One class is both the supernet and, given a route, the stand-alone network."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.config.fields import restore
from hyperprune.config.model import SpaceConfig
from hyperprune.config.spaces import SPACES, OwnSpace, Space
from hyperprune.errors import InputError
from hyperprune.models.model import Card
from hyperprune.models.operations import (
    Edge,
    Reduce,
    add,
    cell_operation,
    conv,
    conv_norm,
    mobile_operation,
    relu_conv_norm,
)

MakeEdge = Callable[[int, Callable[[str], nn.Module]], Edge]


class Searchable(nn.Module):
    """`layers` are its cells or blocks; `tap` is the one whose output an auxiliary head reads."""

    layers: nn.ModuleList
    tap: int


class DartsCell(nn.Module):
    def __init__(
        self, edge: MakeEdge, inputs: list[int], width: int, reduces: bool, reduced: bool, mixed: bool
    ) -> None:
        super().__init__()
        affine = not mixed
        self.older = (
            Reduce(inputs[0], width, affine) if reduced else relu_conv_norm(inputs[0], width, 1, 1, affine)
        )
        self.newer = relu_conv_norm(inputs[1], width, 1, 1, affine)
        sources = [source for node in range(2, 6) for source in range(node)]
        make = partial(cell_operation, width=width, affine=affine, pool_norm=mixed)
        self.links = nn.ModuleList(
            edge(i + len(sources) * reduces, partial(make, stride=2 if reduces and source < 2 else 1))
            for i, source in enumerate(sources)
        )

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        nodes, links = [self.older(older), self.newer(newer)], iter(self.links)
        for _ in range(4):
            nodes.append(add([next(links)(node) for node in nodes]))
        return torch.cat(nodes[2:], 1)


class DartsNetwork(Searchable):
    def __init__(self, config: SpaceConfig, edge: MakeEdge, classes: int, channels: int, mixed: bool) -> None:
        super().__init__()
        width, depth = config.size("darts")
        self.stem, self.layers, self.tap = conv_norm(channels, 3 * width, 3), nn.ModuleList(), 2 * depth // 3
        inputs, reductions = [3 * width] * 2, (depth // 3, self.tap)
        for i in range(depth):
            width *= 2 if i in reductions else 1
            self.layers.append(DartsCell(edge, inputs, width, i in reductions, i - 1 in reductions, mixed))
            inputs = [inputs[1], 4 * width]
        self.linear = nn.Linear(inputs[1], classes)

    def forward(self, x: Tensor) -> Tensor:
        older = newer = self.stem(x)
        for cell in self.layers:
            older, newer = newer, cell(older, newer)
        return self.linear(newer.mean((2, 3)))


class Bench201Cell(nn.Module):
    def __init__(self, edge: MakeEdge, width: int, mixed: bool) -> None:
        super().__init__()
        make = partial(cell_operation, width=width, stride=1, affine=not mixed)
        self.links = nn.ModuleList(edge(i, make) for i in range(6))

    def forward(self, x: Tensor) -> Tensor:
        nodes, links = [x], iter(self.links)
        for _ in range(3):
            total = add([next(links)(node) for node in nodes])
            nodes.append(x * 0 if total is None else total)
        return nodes[-1]


class Downsample(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        width = 2 * inputs
        self.branch = nn.Sequential(*relu_conv_norm(inputs, width, 3, 2), *relu_conv_norm(width, width, 3))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), conv(inputs, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class _Chain(Searchable):
    stem: nn.Module
    head: nn.Module
    linear: nn.Linear

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.linear(self.head(x).relu().mean((2, 3)))


class Bench201Network(_Chain):
    def __init__(self, config: SpaceConfig, edge: MakeEdge, classes: int, channels: int, mixed: bool) -> None:
        super().__init__()
        width, depth = config.size("nb201")
        self.stem, self.layers, self.tap = conv_norm(channels, width, 3), nn.ModuleList(), 2 * depth + 1
        for stage in range(3):
            self.layers.extend([Downsample(width * 2 ** (stage - 1))] if stage else [])
            self.layers.extend(Bench201Cell(edge, width * 2**stage, mixed) for _ in range(depth))
        self.head, self.linear = nn.BatchNorm2d(4 * width), nn.Linear(4 * width, classes)


class MobileNetwork(_Chain):
    def __init__(self, config: SpaceConfig, edge: MakeEdge, classes: int, channels: int, mixed: bool) -> None:
        super().__init__()
        inputs, _ = config.size("mobile")
        self.stem, self.layers = nn.Sequential(*conv_norm(channels, inputs, 3), nn.ReLU()), nn.ModuleList()
        self.tap = min(config.stage_depths[0], sum(config.stage_depths) - 1)
        for width, depth in zip(config.stage_widths, config.stage_depths, strict=True):
            for i in range(depth):
                make = partial(
                    mobile_operation, inputs=inputs, outputs=width, stride=1 if i else 2, affine=not mixed
                )
                self.layers.append(edge(len(self.layers), make))
                inputs = width
        self.head, self.linear = conv_norm(inputs, config.head, 1), nn.Linear(config.head, classes)


NETWORKS = {"darts": DartsNetwork, "nb201": Bench201Network, "mobile": MobileNetwork}


def in_space(card: Card, **options: Any) -> Card:
    """The card of another network of the same space, for the same data."""
    kept = {name: card.options[name] for name in ("channels", "choices") if name in card.options}
    return replace(card, options=kept | options)


def space_of(name: str, options: dict[str, Any]) -> Space:
    if "choices" in options:
        return OwnSpace(options["choices"])
    return SPACES[name](restore(SpaceConfig, options["space"]))


def build_searchable(name: str, classes: int, options: dict[str, Any]) -> Searchable:
    """The network of `options["genotype"]`, or without one the supernet. A `mixed` one is for DARTS."""
    if "space" not in options:
        raise InputError(f"{name} is a space of networks. Name the model folder of one that was found in it.")
    space = space_of(name, options)
    route = space.route(space.parse(options["genotype"])) if "genotype" in options else None
    return assemble(name, classes, options, lambda index, make: Edge(index, space.operations, route, make))


def assemble(name: str, classes: int, options: dict[str, Any], edge: MakeEdge) -> Searchable:
    config = restore(SpaceConfig, options["space"])
    return NETWORKS[name](config, edge, classes, options["channels"], bool(options.get("mixed")))
