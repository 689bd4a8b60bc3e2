"""The engine's side of a training step."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyperprune.engine.replicas import Objective, SyncBatchNorm, add_up
from hyperprune.errors import InputError
from hyperprune.files import digest
from hyperprune.parts import Batch, Metrics, Optimiser, Replica, Source


def seed_of(*keys: object) -> int:
    return int(digest(keys), 16) >> 1


class Stepper:
    """Implements `Step` for data that all processes share."""

    def __init__(
        self,
        optimisers: dict[str, Optimiser],
        data: Source,
        replica: Replica,
        dtype: torch.dtype,
        sync_bn: bool,
        seed: int,
    ) -> None:
        self.index = 0
        self.progress = 0.0
        self.examples = 0  # drawn by all processes since this one started
        self._optimisers, self._data, self._replica = optimisers, data, replica
        self._dtype, self._seed = dtype, seed
        self._statistics = SyncBatchNorm if sync_bn and replica.count > 1 else nullcontext
        self._drawn = dict.fromkeys(optimisers, 0)
        self._feeds: dict[str, Iterator[Batch]] = {}
        self._sums: dict[str, Metrics] = {name: {} for name in optimisers}
        self._peaks = {name: [g["lr"] for g in each.core.param_groups] for name, each in optimisers.items()}
        self._scalers = {
            name: torch.GradScaler(replica.device.type, enabled=dtype == torch.float16) for name in optimisers
        }
        self._objectives = {name: self._replicate(each) for name, each in optimisers.items()}

    def _replicate(self, optimiser: Optimiser) -> nn.Module:
        if optimiser.batch_size < self._replica.count * optimiser.accumulate:
            raise InputError(
                f"batch_size: {optimiser.batch_size} examples cannot be shared by {self._replica.count} "
                f"processes in {optimiser.accumulate} passes each. Raise it, or use fewer processes."
            )
        objective = Objective([p for group in optimiser.core.param_groups for p in group["params"]])
        if self._replica.count == 1:
            return objective
        return DistributedDataParallel(objective, find_unused_parameters=True)

    def begin(self, index: int, progress: float) -> None:
        """Dropout is seeded anew at each step, so there is no random state to save."""
        self.index, self.progress = index, progress
        seed = seed_of(self._seed, "step", index, self._replica.rank)
        torch.default_generator.manual_seed(seed)
        if self._replica.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(self._replica.device).manual_seed(seed_of(self._seed, purpose))

    def update(self, optimiser: str, loss: Callable[[Batch], Metrics]) -> None:
        chosen, scaler = self._optimisers[optimiser], self._scalers[optimiser]
        objective = self._objectives[optimiser]
        parameters = list(objective.parameters())
        parts = _split(self._draw(optimiser), chosen.accumulate)
        for part in parts:
            waits = isinstance(objective, DistributedDataParallel) and part is not parts[-1]
            with objective.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with self._statistics(), self._autocast():
                    metrics = objective(partial(loss, part))
                # DDP takes the plain mean of the processes, whose shares may differ in size.
                share = len(part.labels) * self._replica.count / part.total
                scaler.scale(metrics["loss"] * share).backward(inputs=parameters)
            self._record(optimiser, metrics, len(part.labels))
        if chosen.clip is not None:
            scaler.unscale_(chosen.core)
            nn.utils.clip_grad_norm_(parameters, chosen.clip, foreach=True)
        for group, peak in zip(chosen.core.param_groups, self._peaks[optimiser], strict=True):
            group["lr"] = peak * chosen.schedule(self.progress)
        scaler.step(chosen.core)
        scaler.update()
        chosen.core.zero_grad()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._replica.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _draw(self, name: str) -> Batch:
        if name not in self._feeds:
            size = self._optimisers[name].batch_size
            self._feeds[name] = self._data.feed(size, self._seed, name, self._drawn[name])
        batch = next(self._feeds[name])
        self._drawn[name] += 1
        self.examples += batch.total
        return batch

    def _record(self, name: str, metrics: Metrics, examples: int) -> None:
        sums = self._sums[name]
        for key, value in (metrics | {"examples": torch.ones(())}).items():
            sums[key] = sums.get(key, 0) + value.detach().double() * examples

    def running_loss(self) -> float:
        """This process's mean loss since `take_means`. It waits for the device."""
        return sum(float(sums["loss"] / sums["examples"]) for sums in self._sums.values() if sums)

    def take_means(self) -> dict[str, float]:
        """The metrics as `optimiser/name`, over all processes and since the last call."""
        means: dict[str, float] = {}
        for name, sums in self._sums.items():
            totals = add_up(sums, self._replica)
            means |= {f"{name}/{k}": v / totals["examples"] for k, v in totals.items() if k != "examples"}
            sums.clear()
        return means

    def state_dict(self) -> dict[str, Any]:
        """Every process must call it, and gets the same answer."""
        return {
            name: {
                "core": optimiser.core.state_dict(),
                "scaler": self._scalers[name].state_dict(),
                "drawn": self._drawn[name],
                "sums": add_up(self._sums[name], self._replica),
            }
            for name, optimiser in self._optimisers.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            self._optimisers[name].core.load_state_dict(saved["core"])
            if saved["scaler"]:
                self._scalers[name].load_state_dict(saved["scaler"])
            self._drawn[name] = saved["drawn"]
            self._sums[name] = {
                key: torch.tensor(total / self._replica.count, dtype=torch.float64)
                for key, total in saved["sums"].items()
            }


def _split(batch: Batch, passes: int) -> list[Batch]:
    if passes == 1:
        return [batch]
    pairs = zip(batch.inputs.tensor_split(passes), batch.labels.tensor_split(passes), strict=True)
    return [Batch(inputs, labels, batch.total) for inputs, labels in pairs]
