"""What a reader must know before trusting the table."""

from collections.abc import Sequence

from hyperprune.report.class_scores import changes, never_found
from hyperprune.report.classes import given_up
from hyperprune.report.results import Entry, Results, Row

_SPLITS = {"val": "validation", "test": "test"}
_LISTED = 10


def remarks(results: Results) -> list[str]:
    found = [
        f"The {name} split has no example of {results.metric.kind(len(classes))} {_listed(classes)}, "
        "which its figures leave out."
        for split, name in _SPLITS.items()
        if (classes := results.lacking(split))
    ]
    guessing = {split: [e.label for e in results.entries if e.guesses(split)] for split in _SPLITS}
    for labels in dict.fromkeys(map(tuple, filter(None, guessing.values()))):
        where = _splits([split for split in _SPLITS if tuple(guessing[split]) == labels])
        found.append(f"No better than {results.metric.guess}, on the {where}: {_listed(labels)}.")
    found += [
        f"{entry.label} has all but given up {_listed(classes)} on validation, so it does not qualify."
        for entry in results.entries
        if (classes := given_up(results, entry))
    ]
    found += [remark for entry in results.entries for remark in _weak_classes(results, entry)]
    if results.seen:
        found.append(
            f"The given weights may have been trained on the {_splits(results.seen)}, as they score no "
            "worse there than on the training data. So those figures may be too good."
        )
    if idle := [key for key in results.swept if not any(key in row["settings"] for _, row in results.rows)]:
        found.append(f"Sweeping {_listed(idle)} makes no difference to any result of this run.")
    if results.unquantised:
        found.append("The dense network could not be quantised, so the run went on without INT8.")
    for entry in results.entries:
        found += _missed(entry) + (_levers(entry) if results.has_levers and not results.clients else [])
    return found


def _weak_classes(results: Results, entry: Entry) -> list[str]:
    """Those that the mean hides, and that are not yet named as given up."""
    if entry.is_dense and (unfound := never_found(results, entry)):
        return [f"{entry.label} itself hardly ever finds {_listed(unfound)} on validation."]
    lost = given_up(results, entry)
    halved = [each for each in changes(results, entry, "val") if each.halved and each.name not in lost]
    if not halved:
        return []
    named = _listed([f"{each.name} ({each.figures})" for each in halved])
    return [f"{entry.label} loses half or more of the validation {results.metric.of_class} of {named}."]


def _missed(entry: Entry) -> list[str]:
    return [
        f"{entry.label} misses its goal{_with_seed(entry, row)}: "
        f"{slow.get('client') or 'it'} measures {slow['speedup']:.2f}x."
        for row in entry.rows
        for slow in entry.short_of_goal(row)[:_LISTED]
    ]


def _levers(entry: Entry) -> list[str]:
    """One line where the seeds agree."""
    used = [_used(row) for row in entry.rows] if entry.budget else []
    if len(set(used)) == 1:
        return [f"{entry.label} uses {used[0]}."]
    return [
        f"{entry.label} uses{_with_seed(entry, row)}: {text}."
        for row, text in zip(entry.rows, used, strict=False)
    ]


def _used(row: Row) -> str:
    details = {
        "depth": f" ({row['blocks_kept']} of {row['blocks']} blocks kept)",
        "resolution": f" ({'x'.join(map(str, row['input_size'] or ()))} inside)",
    }
    return ", ".join(lever + details.get(lever, "") for lever in row["levers"]) or "no lever"


def _with_seed(entry: Entry, row: Row) -> str:
    return f" with seed {row['seed']}" if len(entry.rows) > 1 else ""


def _splits(splits: Sequence[str]) -> str:
    return (
        " and ".join(name for split, name in _SPLITS.items() if split in splits)
        + " split"
        + "s" * (len(splits) > 1)
    )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {more} more" if more > 0 else "")
