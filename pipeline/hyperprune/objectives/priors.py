"""Label-prior correction: what a client's labels add to a classifier's logits, by Bayes' rule."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.config.data import IGNORED
from hyperprune.protocols import Batch, Forward

STRENGTHS = tuple(tenth / 10 for tenth in range(11))
_SHARPNESS = tuple(2 ** (step / 4) for step in range(-6, 7))
_GRID = 32  # pixels along a picture's longer side, about


def log_ratios(labels: Sequence[Sequence[float]], weights: Sequence[float]) -> Tensor:
    """For each client and class: the log of its smoothed prior over that of the `weights`' mix of all.

    A client's counts are topped up with examples of that mix, so a class that it lacks stays possible.
    """
    counts = torch.tensor(labels, dtype=torch.float64)
    sizes, added = counts.sum(1, keepdim=True), _concentration(counts)
    if math.isinf(added):
        return torch.zeros(counts.shape)
    common = torch.tensor(weights, dtype=torch.float64) @ (counts / sizes)
    return (((counts / common).nan_to_num() + added) / (sizes + added)).log().float()


def _concentration(counts: Tensor) -> float:
    """Of the Dirichlet that spreads clients as far as these are, by its moments. At least one for each class.

    It is infinite if they differ no more than samples of one mix would.
    """
    counts = counts[:, counts.sum(0) > 0]
    (clients, classes), sizes, total = counts.shape, counts.sum(1), counts.sum()
    expected = sizes.outer(counts.sum(0)) / total
    excess = float(((counts - expected).square() / expected).sum()) - (clients - 1) * (classes - 1)
    most = (classes - 1) * float(total - sizes.square().sum() / total - (clients - 1))
    return max(most / excess - 1, classes) if min(excess, most) > 0 else math.inf


def _rows(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A segmenter's are those of the labelled pixels on a grid."""
    if logits.ndim == 2:
        return logits, labels
    step = max(1, max(labels.shape[1:]) // _GRID)
    logits, labels = logits[..., ::step, ::step].movedim(1, -1), labels[..., ::step, ::step]
    return logits[labels != IGNORED], labels[labels != IGNORED]


@torch.no_grad()
def losses(forward: Forward, batches: Iterable[Batch], ratios: Tensor) -> Tensor:
    """The summed cross-entropy under each of `STRENGTHS` of the correction, at several temperatures."""
    sums = torch.zeros(len(STRENGTHS), len(_SHARPNESS), dtype=torch.float64)
    for batch in batches:
        logits, classes = _rows(forward(batch.inputs).float(), batch.labels)
        factors = logits.new_tensor(_SHARPNESS)
        for row, strength in zip(sums, STRENGTHS, strict=True):
            scaled = (logits + strength * ratios.to(logits.device))[..., None] * factors
            labels = classes[:, None].expand(-1, len(factors))
            row += F.cross_entropy(scaled, labels, reduction="none").sum(0).cpu()
    return sums


def strength_of(parts: Iterable[Tensor]) -> float:
    """From the clients' `losses`: how much of the correction their networks have not yet absorbed.

    Each strength is taken at its best temperature, so that it cannot gain by mending mere overconfidence.
    """
    return STRENGTHS[int(torch.stack([*parts]).sum(0).amin(1).argmin())]
