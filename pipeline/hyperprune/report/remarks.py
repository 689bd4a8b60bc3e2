"""What a reader must know before trusting the table."""

from collections.abc import Sequence

from hyperprune.report.results import Results

_SPLITS = {"val": "validation", "test": "test"}
_LISTED = 10


def remarks(results: Results) -> list[str]:
    found = [
        f"The {name} split has no example of {'classes' if classes[1:] else 'class'} {_listed(classes)}, "
        "which its figures leave out."
        for split, name in _SPLITS.items()
        if (classes := results.lacking(split))
    ]
    guessing = {split: [e.label for e in results.entries if e.guesses(split)] for split in _SPLITS}
    for labels in dict.fromkeys(map(tuple, filter(None, guessing.values()))):
        where = _splits([split for split in _SPLITS if tuple(guessing[split]) == labels])
        found.append(
            f"No better than always guessing the commonest class, on the {where}: {_listed(labels)}."
        )
    if results.seen:
        found.append(
            f"The given weights may have been trained on the {_splits(results.seen)}, as they score no "
            "worse there than on the training data. So those figures may be too good."
        )
    return found


def _splits(splits: Sequence[str]) -> str:
    return (
        " and ".join(name for split, name in _SPLITS.items() if split in splits)
        + " split"
        + "s" * (len(splits) > 1)
    )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {more} more" if more > 0 else "")
