"""The latency of a space's networks: a table of its operations' times, and whole networks on the clock."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from hyperprune.config.budget import Budget
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.spaces import Choice
from hyperprune.errors import InputError
from hyperprune.files import read_json, write_json
from hyperprune.models.model import Card, Model
from hyperprune.models.supernets import space_of
from hyperprune.models.zoo import Build
from hyperprune.nas.costs import Price, tabled
from hyperprune.nas.places import places_of
from hyperprune.nas.samplers import Sampler
from hyperprune.runtimes import clock
from hyperprune.runtimes.measure import interleaved, timed_call
from hyperprune.runtimes.onnx_file import call_to_onnx, feed_of, runner
from hyperprune.store.folder import fresh_network
from hyperprune.structure.calls import Call

FORMAT = 1
_DRAWN = 10  # networks beside the fastest and the slowest, to which the table is fitted
_DOUBT, _NOISE = 0.5, 0.02  # relative errors: of an operation's time alone, and of a network's
_SECONDS = 0.04  # for each operation
_MAKE = "Use prepare/latency.json of the same search, made on that machine with `-- --until prepare`."


def network_of(card: Card, choice: Choice, build: Build | None) -> Model:
    """With new weights."""
    genotype = space_of(card.name, card.options).genotype(choice)
    card = replace(card, options=card.options | {"genotype": genotype})
    return Model(fresh_network(card, build), card).eval()


def fitted(alone: Price, whole: Mapping[Choice, float]) -> Price:
    """Ridge regression of the times of `whole` networks, in which each term starts from its time `alone`.

    The first network's time is exact.
    """
    space, prior, times = alone.space, alone.table.ravel(), np.array(list(whole.values()))
    used = np.eye(len(space.operations))[[space.route(choice) for choice in whole]].reshape(len(whole), -1)
    used, rises = used - used[0], times - times[0]
    spread = _DOUBT**2 * (np.diag(prior**2) + np.outer(prior, prior))  # each by itself, and all together
    noise = np.diag((_NOISE * times) ** 2)
    terms = prior + spread @ used.T @ np.linalg.solve(used @ spread @ used.T + noise, rises - used @ prior)
    price = Price(space, 0, terms.clip(0).reshape(alone.table.shape))
    return replace(price, constant=float(times[0]) - price.of(next(iter(whole))))


class Timer:
    """Times the networks of the space of `card`."""

    def __init__(self, card: Card, build: Build | None, config: LatencyConfig) -> None:
        self.card, self.build, self.config = card, build, config
        self.space = space_of(card.name, card.options)

    def call(self, choice: Choice) -> clock.Call:
        model = network_of(self.card, choice, self.build)
        return timed_call(model, model.example(), self.config)

    def price(self) -> Price:
        """Alone, an operation converts layouts and finds warm caches. So the sum is fitted to networks."""
        calls: list[clock.Call] = []

        def register(operation: nn.Module, call: Call) -> float:
            calls.extend(self._alone(each, call) for each in (operation, _Nothing()))
            return 0

        places = places_of(self.card, self.build, self.config.batch_size)[1]
        tabled(self.space, places, register)
        times = interleaved(calls, self.config.threads, _SECONDS * len(calls))
        net = iter(np.subtract(times[::2], times[1::2]).clip(0))
        alone = Price(self.space, 0, tabled(self.space, places, lambda *_: next(net)))

        drawn = (Sampler(self.space.slots, seed).propose(self.space.valid) for seed in range(_DRAWN))
        choices = list(dict.fromkeys([alone.extreme(min), alone.extreme(max), *filter(None, drawn)]))
        whole = interleaved(list(map(self.call, choices)), self.config.threads, 0.15 * len(choices))
        return fitted(alone, dict(zip(choices, whole, strict=True)))

    def _alone(self, operation: nn.Module, call: Call) -> clock.Call:
        if self.config.runtime != "onnxruntime":
            return lambda: call.on(operation)
        file = call_to_onnx(operation, call, free_batch=False)
        return runner(file, feed_of(operation, call), self.config)

    def measurer(self, budget: Budget, price: Price) -> Callable[[Choice], float]:
        """Milliseconds. For a share, they are those when the slowest network takes what `price` says."""
        slowest, threads = price.extreme(max), self.config.threads
        if budget.unit != "%":
            return lambda choice: interleaved([self.call(choice)], threads)[0]
        reference = self.call(slowest)

        def measure(choice: Choice) -> float:
            own, other = (1, 1) if choice == slowest else interleaved([self.call(choice), reference], threads)
            return price.of(slowest) * own / other

        return measure

    @cached_property
    def _subject(self) -> dict[str, Any]:
        """What a table's times hold for."""
        card, timing = self.card, asdict(self.config)
        sizes = {name: card.options.get(name) for name in ("space", "choices")}
        network = {"name": card.name, **sizes, "input_shape": card.input_shape, "classes": len(card.classes)}
        return network | {name: timing[name] for name in ("runtime", "batch_size", "threads")}

    def save(self, price: Price, path: Path) -> None:
        names = {"edges": self.space.edges, "operations": self.space.operations}
        times = {"constant_ms": price.constant, "ms": price.table.tolist()}
        write_json(path, {"measured": self._subject, **names, **times}, FORMAT)

    def load(self, path: Path) -> Price:
        content = read_json(path, 2)  # a table for pruning may have that format
        try:
            other = [name for name, value in self._subject.items() if content["measured"][name] != value]
            price = Price(self.space, float(content["constant_ms"]), np.array(content["ms"], float))
            if not other:
                fits = price.table.shape == (len(self.space.edges), len(self.space.operations))
                if not (fits and np.all(price.table >= 0) and 0 < price.of(price.extreme(min)) < math.inf):
                    raise ValueError
        except (LookupError, TypeError, ValueError):
            raise InputError(f"latency.table: {path} has no times of a space's operations. {_MAKE}") from None
        if other:
            was = content["measured"][other[0]]
            raise InputError(f"latency.table: {path} was measured with the {other[0]} {was}. {_MAKE}")
        return price


class _Nothing(nn.Module):
    """What a call costs in itself."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return Call(args, kwargs).tensors[0]
