"""`hyperprune.prune`: search and cut in one call, on the user's own loader and loss."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hyperprune.config.budget import Budget
from hyperprune.config.merge import merge
from hyperprune.config.schema import LatencyConfig
from hyperprune.config.search import METHODS, SearchConfig
from hyperprune.config.training import EngineConfig
from hyperprune.engine.loop import Engine
from hyperprune.errors import InputError, suggest
from hyperprune.latency.measure import Bench
from hyperprune.latency.profile import table_for
from hyperprune.models.classifier import logits_of
from hyperprune.parts import Batch, Metrics, Replica
from hyperprune.search.loader import Endless
from hyperprune.search.methods import Problem, rank
from hyperprune.search.targets import settle, target_for
from hyperprune.store.folder import save_bare
from hyperprune.structure import Cost, Cut, Structure, trace
from hyperprune.structure.copying import duplicate
from hyperprune.tasks.statistics import frozen, recalibrate

_METHODS = ("hypernet", "logits", "magnitude", "uniform", "nested")


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)  # a smaller copy, of the model's own class
    structure: Structure = field(repr=False)
    cost: Cost[int]
    dense_cost: Cost[int]
    _cut: Cut = field(repr=False)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the cut and `model`'s present weights, for `hyperprune.apply` or `hyperprune.load`."""
        save_bare(self.model, self._cut, Path(folder))


def prune(
    model: nn.Module,
    loader: Iterable[Any],
    budget: str = "macs=50%",
    method: str = "hypernet",
    steps: int = SearchConfig().steps,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    batch_loss: Callable[[nn.Module, Any], Tensor] | None = None,
    part: str = "",
    example_input: Tensor | Sequence[Any] | None = None,
    exclude: Sequence[str] = (),
    align: int | None = None,
    latency: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Result:
    """Find a structure within `budget`, cut it out of a copy of `model`, and recalibrate its BatchNorm.

    `loader` yields `(input, ..., target)`. The search descends `loss(outputs, target)`, by default
    cross-entropy. For any other kind of batch, or a model that computes its own loss, give
    `batch_loss(model, batch)`; the model then stays in the mode that you set. With `part`, only that
    submodule is traced and pruned, and the budget is its own: a detector's "backbone", say.
    `exclude`, `align` and `latency` are as in the config.
    """
    if method not in _METHODS:
        raise InputError(f"method: prune() has no method {method!r}. {suggest(method, _METHODS)}")
    if loss is not None and batch_loss is not None:
        raise InputError("Give `loss` or `batch_loss`, not both.")
    limit, shared = Budget.parse(budget), merge(SearchConfig, [{"steps": steps, "align": align}])
    config = METHODS[method](**shared.shared_with(METHODS[method]))
    device = next(model.parameters(), torch.empty(0)).device

    if part not in (paths := dict(model.named_modules())):
        raise InputError(f"part: the model has no module {part!r}. {suggest(part, paths)}")
    whole, own_mode = duplicate(model), batch_loss is not None
    piece = whole.get_submodule(part)

    def metrics(batch: Batch) -> Metrics:
        if batch_loss is not None:
            return {"loss": batch_loss(whole, batch.inputs)}
        inputs, target = _parts(batch.inputs)
        return {"loss": (loss or _cross_entropy)(whole(*inputs), target)}

    def metrics_through(net: Callable[..., Any], batch: Batch) -> Metrics:
        piece.forward = net
        try:
            return metrics(batch)
        finally:
            del piece.forward

    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(seed)
        data = Endless(loader, device)
        if example_input is None:
            with frozen(whole, batch_statistics=True, keep_mode=own_mode):
                example_input = _few(_arguments_of(piece, lambda: metrics(next(data.feed(1, seed)))))
        example = tree_map_only(Tensor, lambda x: x.to(device), example_input)
        space = trace(piece, example, exclude)
        bench = table = None
        if limit.resource == "latency":
            timing = merge(LatencyConfig, [dict(latency or {})], "latency.")
            table = table_for(space, bench := Bench(space.model, _only(example), timing))
        target = target_for(space, limit, type(piece).__name__, align, table)
        engine = Engine(seed, "search", Replica(device=device), EngineConfig(precision="fp32"))
        problem = Problem(space, target, data, 1, metrics_through, engine, keep_mode=own_mode)
        with frozen(whole, batch_statistics=True, keep_mode=own_mode):
            ranking = rank(method, problem, config)
        structure = settle(space, ranking, target, limit, bench)
        if part:
            whole.set_submodule(part, space.extract(structure))
        else:
            whole = space.extract(structure)
        if structure != space.full():
            recalibrate(whole, islice(data.feed(1, seed), shared.recalibrate), metrics, keep_mode=own_mode)
    return Result(whole, structure, space.cost(structure), space.cost(), _inside(part, space.cut(structure)))


def _arguments_of(module: nn.Module, run: Callable[[], Any]) -> tuple[Any, ...]:
    """What `module` is first called with, during `run`."""
    calls = []
    with module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)), torch.no_grad():
        run()
    if not calls or not calls[0]:
        raise InputError(
            "The loss never calls the pruned module with a positional input. Give `example_input`."
        )
    return calls[0]


def _inside(part: str, cut: Cut) -> Cut:
    """The cut of a submodule, as one of the whole model."""

    def path(name: str) -> str:
        return f"{part}.{name}".strip(".")

    tensors = {path(name): each for name, each in cut.tensors.items()}
    return Cut(
        tensors, {path(name): each for name, each in cut.attributes.items()}, tuple(map(path, cut.folded))
    )


def _parts(batch: Any) -> tuple[Sequence[Any], Any]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError(f"loader: yields {type(batch).__name__}, not (input, target). Give `batch_loss`.")
    *inputs, target = batch
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple | list) else inputs, target


def _few(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Two examples are enough to trace."""
    return tuple(x[:2] if isinstance(x, Tensor) and x.ndim else x for x in inputs)


def _only(example: Any) -> Tensor:
    inputs = [example] if isinstance(example, Tensor) else list(example)
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
        raise InputError("budget: latency is measured for models of one input tensor. Use macs or params.")
    return inputs[0]


def _cross_entropy(outputs: Any, target: Any) -> Tensor:
    try:
        return F.cross_entropy(logits_of(outputs), target)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"Cross-entropy does not fit these outputs and targets ({error}). Give `loss`."
        ) from None
