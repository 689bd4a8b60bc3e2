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


def merit(scores: Scores) -> tuple[bool, bool, bool, float]:
    """Orders networks that were scored on the same examples. The greater is the better."""
    finite = not scores.get("nonfinite")
    tells_apart = beats_guessing(scores, "mean_class_top1")
    return finite, beats_guessing(scores), tells_apart, round(scores[metric(scores)], 6)
