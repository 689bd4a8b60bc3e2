"""The engine's side of a training step, and the strategy for pooled data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from hyperprune.accelerators import double, seed_generators
from hyperprune.config.training import EngineConfig
from hyperprune.engine.hardware import PRECISIONS, compute_dtype
from hyperprune.engine.kernels import sound_kernels
from hyperprune.engine.replicas import (
    ReplicatedLoss,
    Sum,
    SyncBatchNorm,
    all_gather,
    scored_by_all,
    share_buffers,
    summed,
)
from hyperprune.engine.validation import Validation
from hyperprune.errors import InputError
from hyperprune.files import seed_of
from hyperprune.protocols import Batch, Loss, Metrics, Optimiser, Replica, Source, Task


class Stepper:
    """Implements `Step`. All processes share each batch, and agree on its gradient."""

    def __init__(self, task: Task, data: Source, replica: Replica, config: EngineConfig, seed: int) -> None:
        self.index = 0
        self.client: int | None = None
        self.clients: Sequence[int] = ()
        self._task, self._data, self._replica, self._seed = task, data, replica, seed
        self._optimisers = dict(task.optimisers)
        self._sharing = replica.count  # processes that share a batch
        self._weight = 1.0  # of the batch at hand, in the mean over clients
        self.progress = 0.0
        self._dtype = compute_dtype(config.precision, replica.device, task.network)
        self.precision = PRECISIONS[self._dtype]
        self._sync_bn = config.sync_bn
        modules = (*task.network.modules(), *task.module.modules())
        self._least = 2 if any(isinstance(each, _BatchNorm) for each in modules) else 1  # examples in a pass
        self._examples = 0  # drawn by this process since `take_means`
        self._drawn = dict.fromkeys(task.optimisers, 0)
        self._feeds: dict[str, Iterator[Batch]] = {}
        self._peeked: dict[str, Batch] = {}
        self._groups: dict[str, dict[int, int]] = {}  # for each optimiser, the group of each parameter
        self._replicated: dict[str, DistributedDataParallel] = {}
        self._sums: dict[str, Metrics] = {name: {} for name in task.optimisers}
        self._logged = (0.0, 0.0)  # of the weights' sums, the loss and examples that `take_point` has given
        self._peaks = {  # kept in the groups, since a second fit finds a decayed "lr" there
            name: [group.setdefault("peak", group["lr"]) for group in each.core.param_groups]
            for name, each in task.optimisers.items()
        }
        self._scalers = {
            name: torch.GradScaler(replica.device.type, enabled=self._dtype == torch.float16)
            for name in task.optimisers
        }

    def advance(self, steps: range, total: int) -> int:
        """Take the first of `steps`, until all have the same weights again. Returns how many that was."""
        self._begin(steps[0], total, self._replica.rank)
        self._task.step(self)
        self._task.after_sync(self)
        return 1

    def _begin(self, index: int, total: int, who: object) -> None:
        self.index, self.progress = index, index / total
        self._reseed("step", index, who)

    def _reseed(self, *keys: object) -> None:
        """Dropout is seeded anew at each step, so there is no random state to save."""
        seed_generators(seed_of(self._seed, *keys), self._replica.device)

    def generator(self, purpose: str) -> torch.Generator:
        keys = (purpose,) if self.client is None else (purpose, self.client)
        return torch.Generator(self._replica.device).manual_seed(seed_of(self._seed, *keys))

    def update(
        self,
        optimiser: str,
        *losses: Loss,
        also: Tensor | None = None,
        only: Sequence[nn.Parameter] | None = None,
    ) -> None:
        chosen = self._optimisers[optimiser]
        with nullcontext() if only is None else self._narrowed(optimiser, only):
            parameters = _parameters(chosen)
            if self._sharing > 1 and only is None and optimiser not in self._replicated:
                module = ReplicatedLoss(parameters)
                self._replicated[optimiser] = DistributedDataParallel(module, find_unused_parameters=True)
            self._differentiate(optimiser, losses, parameters, also)
            if self._sharing > 1 and only is not None:
                used = [parameter.grad for parameter in parameters if parameter.grad is not None]
                for gradient, mean in zip(used, summed(used, 1 / self._sharing), strict=True):
                    gradient.copy_(mean)
            self._apply(optimiser)

    @contextmanager
    def _narrowed(self, name: str, only: Sequence[nn.Parameter]) -> Iterator[None]:
        """The optimiser sees just these, so that a step costs nothing for a supernet's other weights."""
        groups = self._optimisers[name].core.param_groups
        whole = [group["params"] for group in groups]
        if name not in self._groups:
            self._groups[name] = {id(parameter): i for i, each in enumerate(whole) for parameter in each}
        for i, group in enumerate(groups):
            group["params"] = [parameter for parameter in only if self._groups[name].get(id(parameter)) == i]
        try:
            yield
        finally:
            for group, parameters in zip(groups, whole, strict=True):
                group["params"] = parameters

    def input_gradient(self, optimiser: str, loss: Loss, leaf: Tensor) -> None:
        self._differentiate(optimiser, [loss], [], leaf)

    def peek(self, optimiser: str) -> Batch:
        if optimiser not in self._peeked:
            if optimiser not in self._feeds:
                self._feeds[optimiser] = self._feed(optimiser)
            self._peeked[optimiser] = next(self._feeds[optimiser])
        return self._peeked[optimiser]

    def total(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return gradients if self._sharing == 1 else summed(gradients, 1)

    def places(self, batch: Batch) -> Tensor:
        return torch.arange(batch.total, device=self._replica.device).tensor_split(self._sharing)[
            self._replica.rank
        ]

    def gather(self, rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        places = self.places(batch)
        if self._sharing == 1:
            return rows, places
        return Sum.apply(rows.new_zeros(batch.total, *rows.shape[1:]).index_copy(0, places, rows)), places

    def scores(self, statistics: Metrics) -> dict[str, float]:
        return scored_by_all(self._task.objective, statistics, self._replica)

    def share_statistics(self) -> None:
        if self._sharing > 1:
            share_buffers(self._task.network, self._replica)

    def descend(self, optimiser: str, output: Tensor, leaf: Tensor) -> None:
        gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        self._add_up(gradient)
        self._scalers[optimiser].scale((output * gradient).sum()).backward()
        self._apply(optimiser)

    def _add_up(self, tensor: Tensor) -> None:
        if self._replica.count > 1:
            dist.all_reduce(tensor)

    def _differentiate(
        self, name: str, losses: Sequence[Loss], parameters: list[nn.Parameter], leaf: Tensor | None
    ) -> None:
        scaler, replicated = self._scalers[name], self._replicated.get(name) if parameters else None
        batch = self._draw(name)
        # BatchNorm needs two examples: take fewer passes, or else join the processes' statistics.
        most = batch.total // self._sharing // self._least
        statistics = SyncBatchNorm if (self._sync_bn or not most) and self._sharing > 1 else nullcontext
        inputs: list[Tensor] = [*parameters]
        if leaf is not None:
            inputs.append(leaf)
            earlier, leaf.grad = leaf.grad, None
        passes = list(product(batch.split(max(1, min(self._optimisers[name].accumulate, most))), losses))
        for number, (part, loss) in enumerate(passes, 1):
            with replicated.no_sync() if replicated and number < len(passes) else nullcontext():
                with statistics(), self._autocast(), sound_kernels(self._replica.device):
                    metrics = replicated(partial(loss, part)) if replicated else loss(part)
                # DDP takes the plain mean of the processes, whose shares may differ in size.
                share = part.size * self._sharing / part.total
                scaler.scale(metrics["loss"] * share).backward(inputs=inputs)
            self._record(name, metrics, part.size)
        if leaf is not None and leaf.grad is not None:
            leaf.grad *= self._weight / self._sharing / scaler.scale(leaf.new_ones(()))
            leaf.grad += 0 if earlier is None else earlier

    def _apply(self, name: str) -> None:
        chosen, scaler = self._optimisers[name], self._scalers[name]
        if chosen.clip is not None:
            scaler.unscale_(chosen.core)
            nn.utils.clip_grad_norm_(_parameters(chosen), chosen.clip, foreach=True)
        for group, peak in zip(chosen.core.param_groups, self._peaks[name], strict=True):
            group["lr"] = peak * (1 if group.get("steady") else chosen.schedule(self.progress))
        with chosen.stepping((self._seed, self.index)):
            scaler.step(chosen.core)
        scaler.update()
        chosen.core.zero_grad()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._replica.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _feed(self, name: str) -> Iterator[Batch]:
        return self._data.feed(self._optimisers[name].batch_size, self._seed, name, self._drawn[name])

    def _draw(self, name: str) -> Batch:
        batch = self.peek(name)
        del self._peeked[name]
        if batch.total < self._sharing:
            raise InputError(
                f"launch.processes: {self._sharing} in all cannot share a batch of {batch.total} examples. "
                f"Use fewer, or raise {self._optimisers[name].section}.batch_size."
            )
        self._drawn[name] += 1
        self._examples += batch.size
        return batch

    def _record(self, name: str, metrics: Metrics, examples: int) -> None:
        sums = self._sums[name]
        for key, value in (metrics | {"examples": torch.ones(())}).items():
            sums[key] = sums.get(key, 0) + double(value.detach()) * examples

    def running_loss(self) -> float:
        """This process's mean loss since `take_means`. It waits for the device."""
        return sum(float(sums["loss"] / sums["examples"]) for sums in self._sums.values() if sums)

    def _totals(self, name: str) -> dict[str, float]:
        totals: Any = Counter()
        for sums in all_gather({key: float(total) for key, total in self._sums[name].items()}, self._replica):
            totals.update(sums)
        return dict(totals)

    def _loss_so_far(self) -> tuple[float, float]:
        totals = self._totals("train")
        return totals.get("loss", 0.0), totals.get("examples", 0.0)

    def _rate(self, name: str) -> float:
        return self._peaks[name][0] * self._optimisers[name].schedule(self.progress)

    def take_point(self) -> dict[str, float]:
        """The weights' mean loss since the last call, over all processes, and their latest rate."""
        before, self._logged = self._logged, self._loss_so_far()
        loss, examples = (now - then for now, then in zip(self._logged, before, strict=True))
        return {"step/loss": loss / examples, "step/lr": self._rate("train")}

    def take_means(self, seconds: float) -> dict[str, float]:
        """The metrics as `optimiser/name`, over all processes and the `seconds` since the last call."""
        means: dict[str, float] = {}
        for name, sums in self._sums.items():
            totals = self._totals(name)
            means |= {f"{name}/{k}": v / totals["examples"] for k, v in totals.items() if k != "examples"}
            if name == "train" and totals:  # a point's steps may lie in two epochs
                self._logged = self._logged[0] - totals["loss"], self._logged[1] - totals["examples"]
            sums.clear()
        if self._optimisers:
            means["lr"] = self._rate(next(iter(self._optimisers)))
            means["images_per_second"] = sum(all_gather(self._examples, self._replica)) / seconds
        self._examples = 0
        return means

    def validate(self, validation: Validation) -> dict[str, float]:
        share_buffers(self._task.module, self._replica)
        return self.scores(self._task.validate(validation.batches(self._data, self._seed)))

    def advice(self) -> str:
        """The settings to change when training fails."""
        rates = {each.section: each.core.defaults["lr"] for each in self._task.optimisers.values()}
        fixes = [f"lower {section}.lr (it is {rate:.3g})" for section, rate in rates.items()]
        fixes += [f"set {section}.clip" for section in rates if section != "search"]
        fixes += ["use engine.precision=fp32"] * (self._dtype != torch.float32)
        return f"{', or '.join(fixes).capitalize()}."

    def finish(self) -> None:
        share_buffers(self._task.module, self._replica)

    def state_dict(self) -> dict[str, Any]:
        """Every process must call it, and gets the same answer."""
        return {"logged": self._logged} | {
            name: {
                "core": optimiser.core.state_dict(),
                "scaler": self._scalers[name].state_dict(),
                "drawn": self._drawn[name],
                "sums": self._totals(name),
            }
            for name, optimiser in self._task.optimisers.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logged = state.get("logged", self._logged)
        for name, optimiser in self._task.optimisers.items():
            saved = state[name]
            optimiser.core.load_state_dict(saved["core"])
            if saved["scaler"]:
                self._scalers[name].load_state_dict(saved["scaler"])
            self._drawn[name] = saved["drawn"]
            self._sums[name] = {
                key: torch.tensor(total / self._replica.count, dtype=torch.float64)
                for key, total in saved["sums"].items()
            }


def _parameters(optimiser: Optimiser) -> list[nn.Parameter]:
    return [parameter for group in optimiser.core.param_groups for parameter in group["params"]]
