"""Finding the data's classes among a trained head's labels, which spell them in their own way."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence


def candidates(labels: Sequence[str], classes: Sequence[str]) -> list[list[int]]:
    """For each class, the labels that are its very name or, without any, those that could mean it.

    Case and the signs between words do not count then, and "tench, Tinca tinca" answers to either name.
    """
    exact: dict[str, list[int]] = defaultdict(list)
    loose: dict[str, list[int]] = defaultdict(list)
    for place, label in enumerate(labels):
        exact[label].append(place)
        for name in {_plain(each) for each in (label, *label.split(", "))}:
            loose[name].append(place)
    return [exact[name] or loose[_plain(name)] for name in classes]


def _plain(name: str) -> str:
    return re.sub(r"[\s_,-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def places_by_name(labels: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """None unless each class has one label, and has it to itself."""
    if list(labels) == list(classes):
        return list(range(len(labels)))
    places = [each[0] for each in candidates(labels, classes) if len(each) == 1]
    return places if len(set(places)) == len(classes) else None


def are_indices(classes: Sequence[str], count: int) -> bool:
    return len(classes) == count and set(classes) == set(map(str, range(count)))


def head_order(labels: Sequence[str], classes: Sequence[str]) -> list[int]:
    """The indices of `classes`, in the order of the head that has these `labels` if it knows them all."""
    places = places_by_name(labels, classes)
    if places is None and are_indices(classes, len(labels)):
        places = list(map(int, classes))
    return sorted(range(len(classes)), key=places.__getitem__ if places else None)
