"""From a network's scores on each split to the accuracy figures of its row."""

from collections.abc import Mapping, Sequence
from typing import Any

from hyperprune.errors import HyperpruneError
from hyperprune.objectives.accuracy import TOP1, class_counts
from hyperprune.protocols import Scores


def accuracy(scores: Mapping[str, Scores]) -> dict[str, Any]:
    for split, each in scores.items():
        if each["nonfinite"]:
            raise HyperpruneError(
                f"the network's outputs are NaN or infinite for {each['nonfinite']:.3g}% of the {split} "
                "split, so it has no score. Check those inputs and the weights, or train at a lower `lr`."
            )
    test, val = scores.get("test", {}), scores.get("val", {})
    return {
        **{name: test.get(name) for name in ("top1", "top5", "mean_class_top1")},
        **{f"val_{name}": val.get(name) for name in ("top1", "mean_class_top1")},
        "examples": int(test.get("examples", 0)),
    }


def standing(scores: Mapping[str, Scores], classes: Sequence[str]) -> dict[str, Any]:
    """What the figures are worth: whether they beat guessing, and which classes they leave out."""
    test, val = scores.get("test"), scores.get("val")
    return {
        "beats_guessing": TOP1.beats_guessing(test) if test else None,
        "val_beats_guessing": TOP1.beats_guessing(val) if val else None,
        "val_metric": TOP1.on(val or test or {}).key,
        "untested_classes": _lacking(test, classes),
        "unvalidated_classes": _lacking(val, classes),
    }


def _lacking(scores: Scores | None, classes: Sequence[str]) -> list[str]:
    present = class_counts(scores) if scores else range(len(classes))
    return [name for index, name in enumerate(classes) if index not in present]
