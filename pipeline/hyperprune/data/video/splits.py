"""Holding out videos so that the clips of one recording stay together."""

import logging
import re
from pathlib import PurePath

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.config.fields import SettingError
from hyperprune.config.video_listing import Entry
from hyperprune.data.splits import TEST_SHARE, stratified
from hyperprune.errors import InputError, some

_UCF101 = r"^.*_g\d\d(?=_c\d)"
log = logging.getLogger("hyperprune")


def split_videos(
    given: dict[str, list[Entry]], config: DataConfig, recording: str | None
) -> dict[str, list[Entry]]:
    """The source's own splits, with those that it lacks held out of its training split."""
    splits, recordings = dict(given), _recordings(given, recording)
    if "val" in splits and "test" not in splits:
        log.info("The data has no test split, so its validation split serves as one.")
        splits["test"] = splits.pop("val")
    trained = {recordings[entry.name] for entry in splits["train"]}
    for name in sorted(splits.keys() - {"train"}):
        if shared := sorted(trained & {recordings[entry.name] for entry in splits[name]}):
            log.warning("Recordings in both train and %s will flatter the scores:\n%s", name, some(shared, 3))
    for number, (name, share) in enumerate([("test", TEST_SHARE), ("val", config.validation)]):
        if name not in splits:
            train = splits["train"]
            held = _held(train, recordings, share, [config.split_seed, number])
            splits[name] = [entry for entry in train if recordings[entry.name] in held]
            splits["train"] = [entry for entry in train if recordings[entry.name] not in held]
            if share and (not held or _labels(splits["train"]) != _labels(train)):
                fix = "Add videos." if name == "test" else "Add videos, or set data.validation=0."
                raise InputError(
                    f"data.source: has too few recordings of each class for a {name} split. {fix}"
                )
            if name == "test":
                log.info("The data has no test split, so %d videos are held out as one.", len(splits[name]))
    if config.limit is not None and config.limit < len(train := splits["train"]):
        labels = np.array([entry.label for entry in train])
        kept = stratified(labels, config.limit, [config.split_seed, 2], spare=False)
        splits["train"] = [train[index] for index in np.flatnonzero(kept)]
    return splits


def _recordings(splits: dict[str, list[Entry]], expression: str | None) -> dict[str, str]:
    """By name. A video that does not match is a recording of its own."""
    try:
        pattern = re.compile(expression or _UCF101)
    except re.error as error:
        raise SettingError("video.recording", f"is no regular expression ({error}). Correct it.") from None
    names = [entry.name for entries in splits.values() for entry in entries]
    found = {name: pattern.search(PurePath(name).name) or pattern.search(name) for name in names}
    if expression and not any(found.values()):
        raise SettingError("video.recording", f"matches no name, such as {names[0]}. Correct or remove it.")
    return {name: (match and match[min(pattern.groups, 1)]) or name for name, match in found.items()}


def _held(entries: list[Entry], recordings: dict[str, str], share: float, seed: list[int]) -> set[str]:
    labels = {recordings[entry.name]: entry.label for entry in entries}
    if len(labels) < len({(recordings[entry.name], entry.label) for entry in entries}):
        labels = dict.fromkeys(labels, "")  # recordings span classes, as a person's do
    count = max(round(share * len(labels)), 1) if share else 0
    mask = stratified(np.array(list(labels.values())), count, seed, spare=True)
    return {name for name, held in zip(labels, mask, strict=True) if held}


def _labels(entries: list[Entry]) -> set[str]:
    return {entry.label for entry in entries}
