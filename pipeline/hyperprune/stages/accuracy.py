"""From a network's scores on each split to the figures of its row."""

from collections.abc import Mapping, Sequence
from typing import Any

from hyperprune.errors import HyperpruneError
from hyperprune.objectives.accuracy import CLASS_SCORE, class_counts, class_hits
from hyperprune.protocols import Metric, Scores

# A device's further test scores: on all clients' examples, and on its own before it was personalised.
WHOLE, UNPERSONALISED = "whole", "unpersonalised"
_DESCRIBED = ("name", "key", "label", "higher_is_better", "percent")


def accuracy(metric: Metric, scores: Mapping[str, Scores], whole: Mapping[str, Scores]) -> dict[str, Any]:
    """The scores on the `whole` splits settle which metric the row is judged by."""
    for split, each in scores.items():
        if not metric.is_finite(each):
            share = f"{each['nonfinite']:.3g}%" if "nonfinite" in each else "some"
            raise HyperpruneError(
                f"the network's outputs are NaN or infinite for {share} of the {split} "
                "split, so it has no score. Check those inputs and the weights, or train at a lower `lr`."
            )
    test, val, judged = (
        scores.get("test", {}),
        scores.get("val", {}),
        metric.on(whole.get("val") or whole.get("test", {})),
    )
    keys = [each.key for each in (metric, *metric.beside)]
    low, high = (judged.interval(test) if test else None) or (None, None)
    return {
        **{"metric": judged.name, "score": test.get(judged.key), "val_score": val.get(judged.key)},
        **{"score_low": low, "score_high": high},
        **{key: test.get(key) for key in (*keys, "top5")},
        **{f"val_{key}": val.get(key) for key in keys},
        **{"examples": int(test.get("examples", 0)), "val_examples": int(val.get("examples", 0))},
    }


def standing(metric: Metric, scores: Mapping[str, Scores], classes: Sequence[str]) -> dict[str, Any]:
    """What the figures mean, whether they beat guessing, and which classes they leave out."""
    test, val = scores.get("test"), scores.get("val")
    return {
        "metrics": [{name: getattr(each, name) for name in _DESCRIBED} for each in (metric, *metric.beside)],
        "beats_guessing": metric.beats_guessing(test) if test else None,
        "val_beats_guessing": metric.beats_guessing(val) if val else None,
        "untested_classes": _lacking(test or {}, classes),
        "unvalidated_classes": _lacking(val or {}, classes),
        "val_class_hits": {classes[index]: hits for index, hits in class_hits(val or {}).items()},
        **_by_class(test or {}, classes, ""),
        **_by_class(val or {}, classes, "val_"),
    }


def of_clients(metric: Metric, scores: Mapping[str, Scores]) -> dict[str, Any]:
    """From what `over_clients` gives for each split."""
    test, val, key = scores["test"], scores.get("val", {}), metric.key
    judged = metric.on(val or test)
    low, high = judged.interval(test) or (None, None)
    return {
        **{"pooled_score": test[judged.key], "pooled_score_low": low, "pooled_score_high": high},
        **{f"{kind}_client_{key}": test[f"{kind}_{key}"] for kind in ("mean", "worst")},
        f"pooled_client_{key}": test[key],
        f"val_mean_client_{key}": val.get(f"mean_{key}"),
        **{f"client_{each.key}": test[each.key] for each in metric.beside},
        **{f"val_client_{each.key}": val.get(each.key) for each in metric.beside},
        **{
            f"{which}_{kind}_{key}": scores[kind][f"{which}_{key}"]
            for kind in (WHOLE, UNPERSONALISED)
            for which in ("mean", "worst")
            if kind in scores
        },
    }


def of_device(metric: Metric, scores: Mapping[str, Scores]) -> dict[str, float]:
    figures = {f"{WHOLE}_{each.key}": scores[WHOLE][each.key] for each in (metric, *metric.beside)}
    before = scores.get(UNPERSONALISED)
    return figures | ({f"{UNPERSONALISED}_{metric.key}": before[metric.key]} if before else {})


def told(metric: Metric, scores: Mapping[str, Scores]) -> str:
    test, metric = scores.get("test"), metric.on(scores.get("val") or scores.get("test", {}))
    return f"{metric.label} {format(test[metric.key], metric.form) if test else 'unknown without labels'}"


def _by_class(scores: Scores, classes: Sequence[str], prefix: str) -> dict[str, dict[str, float]]:
    """Each class's own score and its pixels or boxes, where the objective gives those."""
    counts = {k: count for k, count in sorted(class_counts(scores).items()) if f"{CLASS_SCORE}/{k}" in scores}
    figures: dict[str, dict[str, float]] = {
        f"{prefix}class_scores": {classes[k]: scores[f"{CLASS_SCORE}/{k}"] for k in counts},
        f"{prefix}class_counts": {classes[k]: count for k, count in counts.items()},
    }
    return figures if counts else {}


def _lacking(scores: Scores, classes: Sequence[str]) -> list[str]:
    present = class_counts(scores) or range(len(classes))
    return [name for index, name in enumerate(classes) if index not in present]
