"""From batches to an objective's statistics, and from those to its scores."""

from collections.abc import Iterable

import torch

from hyperprune.protocols import Batch, Forward, Metrics, Objective, Scores


def added(parts: Iterable[Metrics]) -> Metrics:
    """In double precision, on the CPU. A part without examples may lack any name."""
    totals = {"examples": torch.zeros((), dtype=torch.float64)}
    for part in parts:
        totals |= {name: totals.get(name, 0) + value.detach().double() for name, value in part.items()}
    return {name: total.cpu() for name, total in totals.items()}


@torch.no_grad()
def measure(objective: Objective, forward: Forward, batches: Iterable[Batch]) -> Metrics:
    return added(objective.statistics(forward, b) | {"examples": torch.tensor(b.size)} for b in batches)


def scored(objective: Objective, parts: Iterable[Metrics]) -> dict[str, float]:
    """The scores over the examples of all `parts`, and their number."""
    statistics = added(parts)
    return objective.scores(statistics) | {"examples": float(statistics["examples"])}


def means(statistics: Metrics) -> dict[str, float]:
    """The mean over the examples of each statistic that is one number."""
    examples = float(statistics["examples"])
    return {name: float(total) / examples for name, total in statistics.items() if not total.ndim}


CLASS_EXAMPLES, CLASS_HITS = "class_examples/", "class_hits/"
LABELS = {"top1": "top-1", "mean_class_top1": "mean class accuracy"}
_IMBALANCE, _ROUNDING = 10, 1e-6


def class_counts(scores: Scores) -> dict[int, int]:
    """The examples of each class that has any."""
    names = (name for name in scores if name.startswith(CLASS_EXAMPLES))
    return {int(name.removeprefix(CLASS_EXAMPLES)): round(scores[name]) for name in names}


def metric(scores: Scores) -> str:
    """What networks are chosen by: top-1, unless the largest class has ten times the smallest."""
    counts = class_counts(scores).values()
    return "mean_class_top1" if counts and max(counts) >= _IMBALANCE * min(counts) else "top1"


def guessed(scores: Scores) -> dict[str, float]:
    """The scores of always guessing the commonest class."""
    counts = class_counts(scores)
    return {"top1": scores.get("commonest_share", 0), "mean_class_top1": 100 / len(counts) if counts else 0}


def beats_guessing(scores: Scores, name: str | None = None) -> bool:
    """By the score `name`, or else by `metric`."""
    name = name or metric(scores)
    return scores.get(name, 0) > guessed(scores)[name] + _ROUNDING


def tells_apart(scores: Scores) -> bool:
    """Whether the network finds enough of the rarer classes to beat every constant answer on them."""
    return beats_guessing(scores, "mean_class_top1")


def only_guesses(scores: Scores) -> bool:
    """As far as the examples can show, which those of one class cannot."""
    return len(class_counts(scores)) > 1 and not tells_apart(scores)


def _standing(scores: Scores) -> int:
    return 0 if scores.get("nonfinite") else 1 + tells_apart(scores) + beats_guessing(scores)


def merit(scores: Scores) -> float:
    """Orders networks that were scored on the same examples. The greater is the better.

    Finite outputs count first, then beating a guess, and then the `metric`.
    """
    return 1000 * _standing(scores) + round(scores[metric(scores)], 6)


def _noise(scores: Scores) -> tuple[float, float]:
    """The variance of the metric from the draw of the examples, and the most that one of them counts."""
    groups = [(scores["top1"] / 100, scores["examples"])]
    if metric(scores) != "top1":
        groups = [(scores[f"{CLASS_HITS}{k}"] / count, count) for k, count in class_counts(scores).items()]
    scale = 100 / len(groups)
    return scale**2 * sum(p * (1 - p) / n for p, n in groups), scale / min(n for _, n in groups)


def clearly_worse(scores: Scores, other: Scores) -> bool:
    """By more than a standard error of the difference, and by more than one example."""
    (variance, example), name = _noise(scores), metric(scores)
    return other[name] - scores[name] > max(abs(variance + _noise(other)[0]) ** 0.5, example) + _ROUNDING


def collapsed(scores: Scores, earlier: Scores) -> bool:
    """Whether it has fallen to guessing or to NaN, or has clearly lost half of its lead over guessing."""
    name = metric(scores)
    halved = scores[name] < (earlier[name] + guessed(scores)[name]) / 2
    return _standing(scores) < _standing(earlier) or (halved and clearly_worse(scores, earlier))


def described(scores: Scores) -> str:
    if scores.get("nonfinite"):
        return "outputs that are NaN or infinite"
    return f"{LABELS[metric(scores)]} {scores[metric(scores)]:.2f}"
