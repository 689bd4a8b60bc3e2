"""A frozen backbone's features: caching them, solving for a head, and proving that it stood still."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.errors import HyperpruneError
from hyperprune.files import seed_of
from hyperprune.models.model import Model
from hyperprune.models.widths import head_of, tapping
from hyperprune.protocols import Batch, Replica, Source

_RIDGE = 0.01
_SCALE_EXAMPLES = 5000
_EXCHANGED_ROWS = 4096


class Backbones:
    """Classifiers, frozen and in eval mode. Called on images, it gives their features side by side."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models, self._head = [model.eval() for model in models], head_of(models[0])
        self.heads: list[nn.Module] = [model.net.get_submodule(self._head) for model in models]
        self.sizes = [head.get_parameter("weight").shape[1] for head in self.heads]
        self._before = [{name: tensor.clone() for name, tensor in own.items()} for own in self._tensors()]

    def _tensors(self) -> list[dict[str, Tensor]]:
        states = (model.net.state_dict() for model in self.models)
        return [
            {k: v for k, v in state.items() if torch.is_tensor(v) and k.rpartition(".")[0] != self._head}
            for state in states
        ]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        features = []
        for model, head in zip(self.models, self.heads, strict=True):
            with tapping(head) as seen:
                model(images)
            features.append(seen[-1].float())
        return torch.cat(features, 1)

    def require_unchanged(self) -> None:
        for before, now in zip(self._before, self._tensors(), strict=True):
            for name, tensor in before.items():
                if not torch.equal(tensor, now[name]):
                    raise HyperpruneError(
                        f"the backbone's {name} changed during the probe, so no model was written. "
                        "The model's code must leave its state alone in eval mode."
                    )

    @torch.no_grad()
    def set_head(self, number: int, weight: Tensor, bias: Tensor) -> None:
        self.heads[number].get_parameter("weight").copy_(weight)
        self.heads[number].get_parameter("bias").copy_(bias)


class Encoded:
    """A `Source` whose images are turned into features as they are drawn."""

    def __init__(self, source: Source, backbones: Backbones) -> None:
        self._source, self._backbones, self.size = source, backbones, sum(backbones.sizes)

    def _encoded(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return (batch._replace(inputs=self._backbones(batch.inputs)) for batch in batches)

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        return self._encoded(self._source.feed(batch_size, seed, stream, start))

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        return self._encoded(self._source.batches(split, batch_size))


class Cached:
    """A `Source` that has computed the training and validation features once, with all processes' help.

    `counts` are the splits' examples. The features are written in place, so they are never held twice.
    """

    def __init__(self, source: Encoded, counts: Mapping[str, int], replica: Replica, batch_size: int) -> None:
        self._replica, self._splits, (rank, count, device) = replica, {}, replica
        for split in ("train", "val"):
            features = torch.zeros(counts[split], source.size, device=device)
            labels = torch.zeros(counts[split], dtype=torch.int64, device=device)
            starts = range(0, counts[split], batch_size)[rank::count]  # the processes take batches in turn
            for start, batch in zip(starts, source.batches(split, batch_size), strict=True):
                rows = slice(start, start + batch.size)
                features[rows], labels[rows] = batch.inputs, batch.labels
            if count > 1 and counts[split]:
                for part in (*features.split(_EXCHANGED_ROWS), labels):
                    dist.all_reduce(part)
            self._splits[split] = [features, labels]

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        features, labels = self._splits["train"]
        per_epoch, (rank, count, device) = len(labels) // batch_size, self._replica
        for epoch in itertools.count(start // per_epoch):
            order = torch.randperm(
                len(labels), generator=torch.Generator().manual_seed(seed_of(seed, epoch))
            ).to(device)
            for chosen in order.split(batch_size)[max(0, start - epoch * per_epoch) : per_epoch]:
                own = chosen.tensor_split(count)[rank]
                yield Batch(features[own], labels[own], batch_size)

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        (features, labels), (rank, count, _) = self._splits[split], self._replica
        for start in range(0, len(labels), batch_size)[rank::count]:
            rows = slice(start, start + batch_size)
            yield Batch.of(features[rows], labels[rows])


def closed_form(
    batches: Iterable[Batch],
    sizes: Sequence[int],
    classes: int,
    replica: Replica,
    weights: Tensor | None = None,
) -> list[Tensor]:
    """For each block of features, W that solves (XᵀDX + γI)·W = XᵀDY. Its first row is the bias.

    D gives each example the `weights` of its class.
    """
    sums = [
        torch.zeros(1 + size, 1 + size + classes, dtype=torch.float64, device=replica.device)
        for size in sizes
    ]
    for features, labels, _ in batches:
        for total, block in zip(sums, features.double().split(list(sizes), 1), strict=True):
            x = F.pad(block, (1, 0), value=1)
            total += (x.T if weights is None else x.T * weights[labels]) @ torch.cat(
                [x, F.one_hot(labels, classes).double()], 1
            )
    solutions = []
    for total in sums:
        if replica.count > 1:
            dist.all_reduce(total)
        gram, right = total.split([len(total), classes], 1)
        gram.diagonal().add_(_RIDGE)
        solutions.append(torch.cholesky_solve(right, torch.linalg.cholesky(gram)))
    return solutions


def solve_heads(
    backbones: Backbones,
    data: Source,
    classes: int,
    replica: Replica,
    batch_size: int,
    by_class: Sequence[float] = (),
) -> None:
    """Give each backbone its closed-form head, scaled so that its scores serve as logits in a search."""
    batches = Encoded(data, backbones).batches("train", batch_size)
    sample: list[Batch] = []

    def sampled() -> Iterator[Batch]:
        for number, batch in enumerate(batches):
            if number * batch_size < _SCALE_EXAMPLES:
                sample.append(batch)
            yield batch

    weights = torch.tensor(by_class, dtype=torch.float64, device=replica.device) if by_class else None
    solutions = closed_form(sampled(), backbones.sizes, classes, replica, weights)
    scales = 2 ** torch.arange(0, 6.25, 0.25, dtype=torch.float64, device=replica.device)
    for number, solution in enumerate(solutions):
        losses = torch.zeros_like(scales)
        for features, labels, _ in sample:
            scores = features.double().split(backbones.sizes, 1)[number] @ solution[1:] + solution[0]
            losses += torch.stack(
                [F.cross_entropy(scale * scores, labels, weights, reduction="sum") for scale in scales]
            )
        if replica.count > 1:
            dist.all_reduce(losses)
        scaled = solution * scales[losses.argmin()]
        backbones.set_head(number, scaled[1:].T, scaled[0])
