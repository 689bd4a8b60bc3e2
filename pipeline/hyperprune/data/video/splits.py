"""ClientSubnet out videos so that the clips of one recording, and the copies of one clip, stay together."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from hyperprune.config.data import GENERATED_VIDEOS, DataConfig
from hyperprune.config.fields import SettingError
from hyperprune.data.info import SPLITS
from hyperprune.data.splits import STREAMS, TEST_SHARE, check_limit, held_out, lots, stratified
from hyperprune.data.video.recordings import ASK, Marks, read_marks, stated_marks
from hyperprune.datasets.video_listing import Entry
from hyperprune.errors import InputError, some


class Division(NamedTuple):
    rows: dict[str, np.ndarray]  # each split's indices into the entries
    drawn: list[str]  # the splits that were held out of the source's training split
    reading: list[str]  # what was understood, for the user


def split_videos(
    entries: list[Entry], origins: list[str], contents: list[bytes], config: DataConfig, recording: str | None
) -> Division:
    """The source's own splits, which `origins` give, with those that it lacks held out of training."""
    labels, reading = np.array([entry.label for entry in entries]), []
    fixed = config.source == GENERATED_VIDEOS
    uses, count = Counter(content for content, _ in set(zip(contents, labels, strict=True))), len(set(labels))
    if 2 * sum(uses[content] == count for content in contents) > len(contents):
        reading.append("Most clips are in every class. They give no class away, so do not count as copies.")
        contents = [
            e.name.encode() if uses[c] == count else c for e, c in zip(entries, contents, strict=True)
        ]
    rows = {name: np.flatnonzero(np.array(origins) == name) for name in SPLITS if name in origins}
    if "val" in rows and "test" not in rows:
        reading.append("The data has no test split, so its validation split serves as one.")
        rows["test"] = rows.pop("val")
    digests = np.array([_digest(content) for content in contents], np.uint64)
    reading += _drop_copies(rows, digests, entries, labels)

    originals = _originals(entries, rows, digests)
    if recording is None and not fixed:
        marks = read_marks(entries, [i for i in rows["train"].tolist() if i in originals])
        known = {mark for i in originals for mark in marks[i].likely}  # not `backup/`, which only copies have
        for i in set(range(len(marks))) - originals:
            marks[i] = Marks(marks[i].stated, tuple(mark for mark in marks[i].likely if mark in known))
    else:
        marks = stated_marks(entries, recording or "none")
    _check_apart(rows, marks, entries, recording)
    groups = _recordings(np.concatenate(list(rows.values())), marks, digests, labels, rows["train"])
    reading.append(_recordings_line(np.concatenate(list(rows.values())), groups, entries, recording))

    drawn = [name for name in ("test", "val") if name not in rows]
    for name in drawn:
        train, share = rows["train"], TEST_SHARE if name == "test" else config.validation
        seed, later = [config.split_seed, STREAMS[name]], name != drawn[-1] and config.validation > 0
        if fixed:
            held = stratified(labels[train], round(share * len(train)), seed, spare=True)
        else:
            held = _held(groups[train], labels[train], share, seed, later)
        if share and not held.any():
            raise _too_few(name, train, groups, digests, entries)
        rows[name], rows["train"] = train[held], train[~held]
    if config.limit is not None and config.limit < len(train := rows["train"]):
        check_limit(config.limit, len(set(labels[train])))
        seed = [config.split_seed, STREAMS["limit"]]
        train = train if fixed else train[np.argsort(lots(digests[train], seed), kind="stable")]
        rows["train"] = np.sort(train[stratified(labels[train], config.limit, seed, spare=False)])
    return Division(rows, [name for name in SPLITS if name in drawn and len(rows[name])], reading)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _drop_copies(
    rows: dict[str, np.ndarray], digests: np.ndarray, entries: list[Entry], labels: np.ndarray
) -> list[str]:
    """Of a clip that the source has in two splits, only the one that is scored later stays."""
    said = []
    for name, later in (("val", "test"), ("train", "test"), ("train", "val")):
        if name not in rows or later not in rows:
            continue
        scored = dict(zip(digests[rows[later]].tolist(), rows[later].tolist(), strict=True))
        copies = np.isin(digests[rows[name]], digests[rows[later]])
        if not copies.any():
            continue
        pairs = some(
            (f"{entries[i].name} = {entries[scored[int(digests[i])]].name}" for i in rows[name][copies]), 3
        )
        kept, seen = rows[name][~copies], len(set(digests[rows[name][copies]]))
        if name == "val" and len(kept) < copies.sum():
            del rows[name]
            said.append(f"The validation split repeats the test split, so is not used:\n{pairs}")
        elif name == "train" and (2 * seen > len(scored) or set(labels[kept]) != set(labels[rows[name]])):
            raise InputError(
                f"data.source: these {later} videos are training videos too, so cannot be scored as unseen:\n"
                f"{pairs}\nGive that split other videos, or remove it to have one held out."
            )
        else:
            rows[name] = kept
            said.append(f"Left out of {name}: {copies.sum():,} copies of {later} videos:\n{pairs}")
    return said


def _originals(entries: list[Entry], rows: dict[str, np.ndarray], digests: np.ndarray) -> set[int]:
    """One of each set of copies: that with the shortest name, as copying adds to it."""
    used = sorted(np.concatenate(list(rows.values())).tolist(), key=lambda i: -len(entries[i].name))
    return set({digests[i]: i for i in used}.values())


def _check_apart(
    rows: dict[str, np.ndarray], marks: list[Marks], entries: list[Entry], recording: str | None
) -> None:
    """The source's own splits may share no recording."""
    seen: dict[str, tuple[str, int]] = {}
    for name in filter(rows.__contains__, SPLITS):
        for i in rows[name].tolist():
            for mark in filter(None, (marks[i].stated, *marks[i].likely)):
                split, other = seen.setdefault(mark, (name, i))
                if split != name and (split == "train" or marks[i].stated):
                    raise SettingError(
                        "video.recording",
                        f"{'makes' if recording else 'is not set, and their names make'} these clips of "
                        f"{split} and {name} one recording, which would flatter the scores:\n"
                        f"{some([entries[other].name, entries[i].name])}\n"
                        f"Move each recording into one split, or correct the setting. {ASK}",
                    )


def _recordings(
    used: np.ndarray, marks: list[Marks], digests: np.ndarray, labels: np.ndarray, train: np.ndarray
) -> np.ndarray:
    """A digest for each clip's recording, which further clips of it leave as it is.

    That is of its name or, for a clip that stands alone or was cut into the others, of its content.
    """
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node], node = parents[parent], parent
        return node

    trained = set(train.tolist())
    named = {mark for i in trained for mark in marks[i].likely}
    claims = {}
    for i in used.tolist():
        stated, likely, itself = marks[i]
        links: list[Hashable] = [stated] if stated else [*likely]
        claims[i] = (1, _digest(str(links[0]).encode())) if links else (2, int(digests[i]))
        if itself and not links and i in trained:
            links = [(labels[i], itself)]
            if itself in named:
                links, claims[i] = [itself], (0, int(digests[i]))
        for link in links:
            parents[root(link)] = root(int(digests[i]))
    best = {root(int(digests[i])): claims[i][1] for i in sorted(claims, key=claims.__getitem__, reverse=True)}
    return np.array([best.get(root(int(digest)), 0) for digest in digests], np.uint64)


def _held(groups: np.ndarray, labels: np.ndarray, share: float, seed: list[int], later: bool) -> np.ndarray:
    """A mask of whole recordings that leaves every class in training, and one for a `later` split."""
    apart = len(set(zip(groups, labels, strict=True))) == len(set(groups))
    strata = labels if apart else np.zeros(len(labels), int)  # recordings span classes, as a person's do
    held = held_out(groups, strata, share, seed, least=1, keep=len(set(strata)) + later)
    for label in sorted(set(labels) - set(labels[~held])):
        if label not in labels[~held]:
            held &= groups != groups[labels == label].min()
    return held


def _too_few(
    name: str, train: np.ndarray, groups: np.ndarray, digests: np.ndarray, entries: list[Entry]
) -> InputError:
    fix = "Add videos." if name == "test" else "Add videos, or set data.validation=0."
    problem = f"data.source: has too few recordings of each class for a {name} split"
    if len(set(groups[train])) == len(set(digests[train])):
        return InputError(
            f"{problem}{', as copies count once' * (len(set(digests[train])) < len(train))}. {fix}"
        )
    names = some(_largest(train, groups, entries), 3)
    return InputError(f"{problem}. These count as one:\n{names}\n{fix} Or correct video.recording. {ASK}")


def _largest(rows: np.ndarray, groups: np.ndarray, entries: Sequence[Entry]) -> list[str]:
    ((group, _),) = Counter(groups[rows].tolist()).most_common(1)
    return [entries[i].name for i in rows[groups[rows] == group]]


def _recordings_line(
    rows: np.ndarray, groups: np.ndarray, entries: list[Entry], recording: str | None
) -> str:
    if len(names := _largest(rows, groups, entries)) == 1:
        return "Recordings: every clip is one of its own (video.recording)."
    return (
        f"Recordings: {len(set(groups[rows])):,}, by {'video.recording' if recording else 'names'} and by "
        f"content. The largest has {len(names):,} clips, such as {names[0]} and {names[-1]}."
    )
