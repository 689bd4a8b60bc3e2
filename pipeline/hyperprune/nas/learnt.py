"""The tasks that learn a weight for each edge and operation: DARTS, and the hypernetwork."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from hyperprune.config.search import DartsConfig, GatesConfig
from hyperprune.config.spaces import Choice
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import drops
from hyperprune.models.choice import mixing
from hyperprune.nas.limits import Limit, masked
from hyperprune.nas.supernet import Supernet
from hyperprune.objectives.training import Train
from hyperprune.protocols import Batch, Metrics, Optimiser, Step, Task
from hyperprune.search.gates import GENERATORS, gumbel, resource_loss
from hyperprune.structure.recalibration import untracked

_SNAPSHOTS = 40
MixedLoss = Callable[[Sequence[Tensor], Tensor, Batch], Metrics]  # of weights, α and a batch


class _History(nn.Module):
    """Going back to the best epoch leaves the later records."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights)
        self.register_load_state_dict_pre_hook(_History._joined)

    def _joined(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        state[f"{prefix}weights"] = self.weights.maximum(state[f"{prefix}weights"].to(self.weights))


class LearnOperations(Task):
    """Keeps the history of the operations' weights in its state."""

    def __init__(self, limit: Limit, step_range: StepRange, device: torch.device) -> None:
        self.limit, self.shape = limit, (len(limit.space.edges), len(limit.space.operations))
        self.steps = (
            torch.linspace(step_range.first, step_range.total, _SNAPSHOTS + 1)
            .round()
            .long()
            .unique()
            .tolist()
        )
        self.history = _History(torch.zeros(len(self.steps), *self.shape, device=device))

    def logits(self) -> Tensor:
        raise NotImplementedError

    def softmax(self, logits: Tensor) -> Tensor:
        return masked(self.limit.space, logits).softmax(1)

    @torch.no_grad()
    def remember(self, done: int) -> None:
        if done in self.steps:
            self.history.weights[self.steps.index(done)] = self.softmax(self.logits())

    @torch.no_grad()
    def derived(self) -> Choice:
        return self.limit.space.derive(self.softmax(self.logits()).tolist())

    def figures(self) -> dict[str, float]:
        choice, limit = self.derived(), self.limit
        return {
            "search/skips": limit.space.skips(choice),
            "search/cost_ratio": limit.of(choice) / limit.costliest,
        }


def unrolled_gradient(
    mixed_loss: MixedLoss,
    optimiser: torch.optim.Optimizer,
    rate: float,
    alpha: Tensor,
    batches: tuple[Batch, Batch],
    total: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    exact: bool,
) -> tuple[Tensor, Metrics]:
    """The gradient for α of the loss on the second batch, after a step of SGD on the first."""
    train, held = batches
    groups = [(weight, group) for group in optimiser.param_groups for weight in group["params"]]
    weights = [weight for weight, _ in groups]

    def gradient(loss: Tensor, inputs: Sequence[Tensor], graph: bool = False) -> Sequence[Tensor]:
        return torch.autograd.grad(loss, inputs, create_graph=graph, materialize_grads=True)

    def share(metrics: Metrics, batch: Batch) -> Tensor:
        """Weighed ahead of the gradient, which synchronised BatchNorm carries to other processes."""
        return metrics["loss"] * batch.size / batch.total

    slopes = gradient(share(mixed_loss(weights, alpha, train), train), weights, graph=exact)
    stepped = []
    for (weight, group), slope in zip(groups, total([slope.detach() for slope in slopes]), strict=True):
        momentum = optimiser.state.get(weight, {}).get("momentum_buffer", 0)
        pull = slope + group["weight_decay"] * weight
        move = group["momentum"] * momentum + pull
        if group["nesterov"]:
            move = group["momentum"] * move + pull
        stepped.append((weight - rate * move).detach().requires_grad_())
    metrics = mixed_loss(stepped, alpha, held)
    direct, *v = total(gradient(share(metrics, held), [alpha, *stepped]))
    if exact:
        (mixed,) = gradient(
            torch.stack([(a * b).sum() for a, b in zip(slopes, v, strict=True)]).sum(), [alpha]
        )
    else:
        epsilon = 0.01 / nn.utils.get_total_norm(v).clamp_min(1e-12)
        sides = (
            [w.detach() + sign * epsilon * part for w, part in zip(weights, v, strict=True)]
            for sign in (1, -1)
        )
        above, below = (gradient(share(mixed_loss(side, alpha, train), train), [alpha])[0] for side in sides)
        mixed = (above - below) / (2 * epsilon)
    reach = 1 + optimiser.defaults["nesterov"] * optimiser.defaults["momentum"]  # of a slope, in the step
    return direct - reach * rate * total([mixed])[0], metrics


class WarmUp(Train):
    """The weights of a mixed supernet, before α moves."""

    def __init__(self, supernet: Supernet, train: TrainConfig, steps: int) -> None:
        super().__init__(supernet.model, supernet.objective, train, steps)
        space = supernet.space
        ones = supernet.model.mean.new_ones(len(space.edges), len(space.operations))
        self._even = masked(space, ones).softmax(1)

    def step(self, step: Step) -> None:
        with mixing(self._even):
            super().step(step)

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        with mixing(self._even):
            return super().validate(batches)


class Darts(LearnOperations):
    """Each step updates α on the stream "search", then the weights on the stream "train"."""

    def __init__(
        self, supernet: Supernet, limit: Limit, train: TrainConfig, config: DartsConfig, step_range: StepRange
    ) -> None:
        super().__init__(limit, step_range, supernet.model.mean.device)
        self.supernet, self.config, self.objective = supernet, config, supernet.objective
        self.weights = Train(supernet.model, supernet.objective, train, step_range.total)
        self.alpha = nn.Parameter(1e-3 * torch.randn(self.shape).to(supernet.model.mean))
        self.module = nn.ModuleList([supernet.model, nn.ParameterList([self.alpha]), self.history])
        core = torch.optim.Adam([self.alpha], config.lr or 3e-4, (0.5, 0.999), weight_decay=1e-3)
        own = self.weights.optimisers["train"]
        self.optimisers = {"train": own, "search": Optimiser(core, drops([]), own.batch_size)}
        names = {weight: name for name, weight in supernet.net.named_parameters()}
        self._names = [names[weight] for group in own.core.param_groups for weight in group["params"]]
        self._tied = len(list(supernet.net.named_parameters(remove_duplicate=False))) > len(names)
        self.remember(step_range.first)

    def logits(self) -> Tensor:
        return self.alpha

    def step(self, step: Step) -> None:
        leaf = self.alpha.detach().requires_grad_()
        with untracked(self.supernet.net):
            step.input_gradient("search", partial(self._held_out, step, leaf), leaf)
        step.descend("search", self.alpha, leaf)
        network = self.supernet.under(self.softmax(self.alpha.detach()))
        step.update("train", partial(self.weights.loss, stand_in=network))
        self.remember(step.index + 1)

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """Of the mixed supernet, as a path that is derived from it was never trained alone."""
        with mixing(self.softmax(self.alpha.detach())):
            return self.weights.validate(batches)

    def mixed_loss(self, weights: Sequence[Tensor], alpha: Tensor, batch: Batch) -> Metrics:
        named = dict(zip(self._names, weights, strict=True))

        def net(inputs: Tensor) -> Tensor:
            with mixing(self.softmax(alpha)):
                return functional_call(self.supernet.net, named, (inputs,), tie_weights=self._tied)

        return self.weights.loss(batch, partial(self.supernet.model.through, net))

    def _held_out(self, step: Step, alpha: Tensor, batch: Batch) -> Metrics:
        if self.config.unrolled == "none":
            return self.weights.loss(batch, self.supernet.under(self.softmax(alpha)))
        own, exact = self.optimisers["train"], self.config.unrolled == "exact"
        rate, batches = own.core.defaults["lr"] * own.schedule(step.progress), (step.peek("train"), batch)
        # Fused attention has no second derivative.
        attention = sdpa_kernel(SDPBackend.MATH) if exact else nullcontext()
        with torch.autocast(alpha.device.type, enabled=False), attention:
            gradient, metrics = unrolled_gradient(
                self.mixed_loss, own.core, rate, alpha, batches, step.total, exact
            )
        # The loss keeps its value, and takes on that gradient.
        return metrics | {"loss": metrics["loss"].detach() + ((alpha - alpha.detach()) * gradient).sum()}


class GenerateOperations(LearnOperations):
    """A generator's logits pick one path through a frozen supernet, under the resource loss."""

    def __init__(
        self, supernet: Supernet, limit: Limit, kind: str, config: GatesConfig, step_range: StepRange
    ) -> None:
        super().__init__(limit, step_range, supernet.model.mean.device)
        assert config.batch_size is not None
        self.supernet, self.config = supernet, config
        generator = GENERATORS[kind]([self.shape[1]] * self.shape[0]).to(supernet.model.mean.device)
        self.generator, self.module = generator, nn.ModuleList([generator, self.history])
        core = torch.optim.AdamW(
            generator.parameters(), config.lr or generator.RATE, weight_decay=generator.DECAY
        )
        self.optimisers = {"search": Optimiser(core, drops([0.8]), config.batch_size)}
        self.remember(0)

    @property
    def network(self) -> nn.Module:
        return self.supernet.model

    def logits(self) -> Tensor:
        return self.generator().view(self.shape)

    def after_sync(self, step: Step) -> None:
        logits = self.logits()
        z = logits.detach().requires_grad_()
        step.input_gradient(
            "search", lambda batch: self._loss(batch, z, step.generator(f"gates {step.index}")), z
        )
        step.descend("search", logits, z)
        self.remember(step.index + 1)

    def _loss(self, batch: Batch, z: Tensor, noise: torch.Generator) -> Metrics:
        space = self.limit.space
        soft = self.softmax((z + gumbel(z, noise)) / self.config.temperature)
        route = torch.tensor(space.route(space.derive(soft.tolist())), device=z.device)
        hard = F.one_hot(route, self.shape[1]) + (soft - soft.detach())
        resource = resource_loss(self.limit.relaxed(hard), self.limit.ceiling).float()
        metrics = self.supernet.objective.loss(self.supernet.under(hard), batch)
        total = metrics["loss"] + self.config.resource_weight * resource
        return metrics | {"loss": total, "task_loss": metrics["loss"], "resource_loss": resource}
