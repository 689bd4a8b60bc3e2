"""The federated strategy: local steps on each client's own data, then a weighted average.

After McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data, AISTATS 2017.
A process plays its clients in turn on one network, so a client costs only its own state.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperprune.accelerators import synchronise
from hyperprune.config.federated import RoundConfig
from hyperprune.config.training import EngineConfig
from hyperprune.engine.packing import Packed
from hyperprune.engine.replicas import all_gather, merged
from hyperprune.engine.scores import scored
from hyperprune.engine.step import Stepper
from hyperprune.engine.validation import Validation
from hyperprune.files import seed_of
from hyperprune.protocols import Batch, Clients, ClientSubnet, Loss, Metrics, Objective, Replica, Source, Task

_BYTES = 4  # of a number on the wire


@dataclass
class Traffic:
    """What real clients would have sent and received, and the time that averaging took here."""

    bytes: list[int]  # for each client
    seconds: float = 0.0


@dataclass
class Federation:
    config: RoundConfig
    clients: Clients
    traffic: Traffic = field(init=False)  # of all training so far

    def __post_init__(self) -> None:
        self.traffic = Traffic([0] * len(self.clients.sizes))

    def weights(self, clients: list[int]) -> dict[int, float]:
        """Each one's share in their average."""
        sizes = {i: self.clients.sizes[i] if self.config.weighting == "size" else 1 for i in clients}
        total = sum(sizes.values())
        return {client: size / total for client, size in sizes.items()}

    def participants(self, seed: int, step: int) -> list[int]:
        """The clients of the round that starts at `step`."""
        count = len(self.clients.sizes)
        order = np.random.default_rng(seed_of(seed, "round", step)).permutation(count)
        return sorted(order[: max(1, round(self.config.participation * count))].tolist())


def over_clients(objective: Objective, statistics: Collection[Metrics]) -> dict[str, float]:
    """From each client's statistics: the scores over all examples, and the clients' mean and worst."""
    metric = objective.metric
    values = [scored(objective, [each])[metric.key] for each in statistics]
    worst = min(values) if metric.higher_is_better else max(values)
    return scored(objective, statistics) | {f"mean_{metric.key}": fmean(values), f"worst_{metric.key}": worst}


class _Seat(NamedTuple):
    """What a client trains."""

    packed: Packed
    positions: Tensor | None  # of its entries in the shared network; None if it holds them all


class Rounds(Stepper):
    """Between rounds, the task has the averaged weights."""

    def __init__(
        self,
        federation: Federation,
        task: Task,
        data: Source,
        replica: Replica,
        config: EngineConfig,
        seed: int,
    ) -> None:
        super().__init__(task, data, replica, config, seed)
        self._federation, self._sharing = federation, 1
        self._hosted = replica.hosted(len(federation.clients.sizes))
        self._weights: dict[int, float] = {}
        self._own: dict[
            int, dict[str, Tensor]
        ] = {}  # each client's buffers, and its optimiser state if local
        self._bytes = dict.fromkeys(self._hosted, 0)  # since `take_means`, as are the seconds
        self._seconds = 0.0
        self._shared = Packed(task) if "train" in task.optimisers else None
        if self._shared is not None:
            self._agreed, self._count = self._shared.matrix.clone(), 0.0  # what a turn starts from
            self._averaged = len(self._agreed) if federation.config.average_optimizer else 1  # rows
            self._seats = self._seat_all(self._shared)

    def _seat_all(self, shared: Packed) -> dict[int, _Seat]:
        seats: dict[ClientSubnet | None, _Seat] = {None: _Seat(shared, None)}
        holdings = {}
        for client in self._hosted:
            holdings[client] = subnet = self._task.subnet(client)
            if subnet is not None and subnet not in seats:
                packed = Packed(subnet.task, shared.matrix)
                seats[subnet] = _Seat(packed, packed.positions_in(shared, subnet))
        self._masked = any(all_gather(len(seats) > 1, self._replica))
        return {client: seats[subnet] for client, subnet in holdings.items()}

    def advance(self, steps: range, total: int) -> int:
        self.clients = self._federation.participants(self._seed, steps[0])
        self._weights = self._federation.weights(self.clients)
        length = self._federation.config.local_steps if self._shared is not None else 1
        steps = steps[: length - steps[0] % length]
        if self._shared is not None:
            self._train(self._shared, steps, total)
        self._begin(steps[-1], total, "all")
        self._task.after_sync(self)
        return len(steps)

    def _train(self, shared: Packed, steps: range, total: int) -> None:
        """Every entry moves by the weighted mean change of its holders, and stays if it has none."""
        rows = self._averaged
        with self._lent(shared):
            # With masks, one more row adds up the holders' weights.
            sums = shared.matrix.new_zeros(rows + self._masked, shared.size)
            for client in self._turns("train", len(steps)):
                packed, positions = self._seats[client]
                with self._timed():
                    start = self._load(client)
                self._optimisers["train"] = packed.task.optimisers["train"]
                for index in steps:
                    self._begin(index, total, f"client {client}")
                    packed.task.step(self)
                with self._timed():
                    self._keep(client)
                    change = packed.matrix[:rows] - start[:rows]
                    if self._masked:
                        change = torch.cat([change, change.new_ones(1, packed.size)])
                    if positions is None:
                        sums.add_(change, alpha=self._weight)
                    else:
                        for row, part in zip(sums, change, strict=True):
                            row.index_add_(0, positions, part, alpha=self._weight)
                self._bytes[client] += _BYTES * (2 * rows * packed.weights + packed.size - packed.weights)
            self._add_up(sums)
            with self._timed():
                self._agreed[:rows] += sums[:rows] / sums[rows].clamp_min(1e-30) if self._masked else sums
                self._count += len(steps)

    @contextmanager
    def _lent(self, shared: Packed | None) -> Iterator[None]:
        """Within it, clients may overwrite the network. Afterwards it is `_agreed`."""
        if shared is not None:
            self._agreed.copy_(shared.matrix)
            self._count = float(shared.counts[0])
        yield
        if shared is not None:
            shared.matrix.copy_(self._agreed)
            shared.counts.fill_(self._count)

    def _turns(self, name: str, batches: int) -> Iterator[int]:
        """This process's participants. All draw the same batch numbers, so none has a position to save."""
        first = self._drawn[name]
        for client in filter(self._weights.__contains__, self._hosted):
            self.client, self._weight, self._drawn[name] = client, self._weights[client], first
            yield client
            self._feeds.clear()
        self.client, self._drawn[name] = None, first + batches

    def _load(self, client: int) -> Tensor:
        """Give the client the agreed weights and its own state. Returns its part of what was agreed."""
        packed, positions = self._seats[client]
        start = self._agreed
        if positions is not None:
            start = torch.stack([row.index_select(0, positions) for row in start])
        packed.matrix.copy_(start)
        own = self._own.get(client, {})
        if own:
            packed.matrix[0, packed.weights :] = own["buffers"]
        if "moments" in own:
            packed.matrix[1:] = own["moments"]
        packed.counts.fill_(self._count if self._federation.config.average_optimizer else own.get("count", 0))
        return start

    def _keep(self, client: int) -> None:
        packed = self._seats[client].packed
        own = {"buffers": packed.matrix[0, packed.weights :]}
        if not self._federation.config.average_optimizer:
            own |= {"moments": packed.matrix[1:], "count": packed.counts[0]}
        self._own[client] = {name: tensor.clone() for name, tensor in own.items()}

    def _feed(self, name: str) -> Iterator[Batch]:
        assert self.client is not None
        sizes, source = self._federation.clients
        size = max(self._least, self._optimisers[name].batch_size // len(sizes))
        return source(self.client).feed(size, self._seed, name, self._drawn[name])

    def input_gradient(self, optimiser: str, loss: Loss, leaf: Tensor) -> None:
        with self._lent(self._shared):
            for client in self._turns(optimiser, 1):
                if self._shared is not None:
                    self._load(client)
                self._reseed(optimiser, self._drawn[optimiser], client)
                super().input_gradient(optimiser, loss, leaf)

    def descend(self, optimiser: str, output: Tensor, leaf: Tensor) -> None:
        """`leaf` has a row that all clients need, a row for each of them, or both."""
        rows = max(1, len(leaf) - len(self.clients) + 1)
        for client in filter(self._weights.__contains__, self._hosted):
            self._bytes[client] += 2 * _BYTES * rows * leaf.shape[1]
        super().descend(optimiser, output, leaf)

    def _add_up(self, tensor: Tensor) -> None:
        with self._timed():
            super()._add_up(tensor)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        synchronise(self._replica.device)
        start = time.perf_counter()
        yield
        synchronise(self._replica.device)
        self._seconds += time.perf_counter() - start

    def take_means(self, seconds: float) -> dict[str, float]:
        sent, averaging = merged(self._bytes, self._replica), max(all_gather(self._seconds, self._replica))
        traffic = self._federation.traffic
        traffic.bytes = [before + sent[client] for client, before in enumerate(traffic.bytes)]
        traffic.seconds += averaging
        self._bytes, self._seconds = dict.fromkeys(self._hosted, 0), 0.0
        return super().take_means(seconds) | {
            "federated/bytes": sum(sent.values()),
            "federated/averaging_seconds": averaging,
            "federated/seconds": seconds,
            "federated/averaging_share": min(1.0, averaging / seconds),
        }

    def validate(self, validation: Validation) -> dict[str, float]:
        """Each client scores its own network on its own share."""
        sums, (sizes, source_of) = {}, self._federation.clients
        with self._lent(self._shared):
            for client in self._hosted:
                self._load(client)
                task, source = self._seats[client].packed.task, source_of(client)
                if client not in self._own:  # the shared statistics fit neither its data nor its channels
                    task.calibrate(validation.calibration(source, self._seed))
                sums[client] = task.validate(validation.batches(source, self._seed, len(sizes)))
        self.finish()  # these weights may be the ones that are kept
        return over_clients(self._task.objective, merged(sums, self._replica).values())

    def finish(self) -> None:
        """BatchNorm's counters have counted the turns of this process, which no client would."""
        for name, buffer in self._task.network.named_buffers() if self._shared is not None else ():
            if name.endswith("num_batches_tracked"):
                buffer.fill_(self._drawn["train"])

    def state_dict(self) -> dict[str, Any]:
        own = {client: {k: v.cpu() for k, v in state.items()} for client, state in self._own.items()}
        return super().state_dict() | {
            "clients": merged(own, self._replica),
            "bytes": merged(self._bytes, self._replica),
            "seconds": self._seconds,
            "traffic": vars(self._federation.traffic),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._shared is not None:
            self._shared.bind()
        self._own = {client: own for client, own in state["clients"].items() if client in self._hosted}
        self._bytes, self._seconds = (
            {client: state["bytes"][client] for client in self._hosted},
            state["seconds"],
        )
        self._federation.traffic = Traffic(**state["traffic"])
