"""From sums over examples to scores, and which of two networks is the better."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, SupportsFloat

Scores = Mapping[str, float]
CLASS_EXAMPLES, CLASS_HITS = "class_examples/", "class_hits/"  # each is followed by a class's index
LABELS = {"top1": "top-1", "mean_class_top1": "mean class accuracy"}
_IMBALANCE, _ROUNDING = 10, 1e-6


def pooled(parts: Iterable[Mapping[str, SupportsFloat]]) -> dict[str, float]:
    """The means over the examples of all `parts`, each of which has sums and their number of "examples".

    Counts by class stay counts, and give "mean_class_top1" over the classes that occur, and
    "commonest_share", the top-1 of always guessing the commonest class. A prefix like `width0.5/` is kept.
    """
    totals: Any = Counter()
    for sums in parts:
        totals.update({name: float(total) for name, total in sums.items()})
    examples = totals.pop("examples")
    scores, recalls = {"examples": examples}, defaultdict(list)
    for name, total in sorted(totals.items()):
        prefix, by_class, index = name.partition(CLASS_HITS)
        scores[name] = total if is_count(name) else total / examples
        if by_class:
            recalls[prefix].append(100 * total / totals[CLASS_EXAMPLES + index])
    if recalls:
        scores["commonest_share"] = 100 * max(class_counts(scores).values()) / examples
    return scores | {f"{prefix}mean_class_top1": fmean(each) for prefix, each in recalls.items()}


def is_count(name: str) -> bool:
    return name == "examples" or CLASS_EXAMPLES in name or CLASS_HITS in name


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
