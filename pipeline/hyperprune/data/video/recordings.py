"""Reading from their names which clips were cut from one recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from hyperprune.config.fields import SettingError
from hyperprune.datasets.splits import SPLIT_NAMES, words_of
from hyperprune.datasets.video_listing import RECORDING_WORDS, Entry, is_video
from hyperprune.errors import some

ASK = (
    "Set it to a regular expression for the part of a name that one recording's clips share, "
    "such as 'rec\\d+' or, for the folder, '(.*)/'; or to none if every clip is a recording of its own."
)
_PUBLISHED = re.compile(  # UCF101, HMDB-51, Kinetics, NTU RGB+D
    r"^.*_g\d\d(?=_c\d)|^.*(?=_[fhul]_[cn]m_np\d)|^[\w-]{11}(?=_\d{6}_\d{6}$)|(?<=^S\d{3}C\d{3})P\d{3}"
)
_PIECES = {"clip", "part", "seg", "segment", "chunk", "shot", "scene", "cut", "window", "take"}
_VIEWS = {"cam", "camera", "view", "angle"}
_GENERIC = {
    *_PIECES,
    *SPLIT_NAMES,
    *("clips", "video", "videos", "vid", "v", "img", "mov", "mvi", "sample", "frames", "copy", "of"),
}
_MOMENT = re.compile(
    r"(?<!\d)((?:19|20)\d\d)-?(\d\d)-?(\d\d)(?:[ _T-]+(\d\d)[-.:_]?(\d\d)[-.:_]?(\d\d))?(?!\d)"
)
_TOKEN = re.compile(r"\d+\.\d+s?(?![^\W_])|[^\W_]+")
_NUMBERED = re.compile(r"([^\W\d_]*)(\d+(?:\.\d+)?)([a-z]?)")


class Marks(NamedTuple):
    """What a clip's name says. Clips that have any mark in common are of one recording."""

    stated: str | None = None  # beyond doubt
    likely: tuple[str, ...] = ()  # its folders, and its name without its own number
    itself: str | None = None  # its whole name, which pieces of it would have as their mark


def stated_marks(entries: Sequence[Entry], expression: str) -> list[Marks]:
    """By `video.recording`. A clip that does not match is a recording of its own."""
    if expression.lower() == "none":
        return [Marks()] * len(entries)
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise SettingError("video.recording", f"is no regular expression ({error}). Correct it.") from None
    found = [pattern.search(PurePath(entry.name).name) or pattern.search(entry.name) for entry in entries]
    if not any(found):
        raise SettingError(
            "video.recording", f"matches no name, such as {entries[0].name}. Correct or remove it."
        )
    return [Marks((match and match[min(pattern.groups, 1)]) or None) for match in found]


def read_marks(entries: Sequence[Entry], voters: Sequence[int]) -> list[Marks]:
    """`voters` are the different training clips, which tell a recording's name from a mere prefix."""
    paths = [PurePath(entry.name).parts for entry in entries]
    common = sum(
        1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*(p[:-1] for p in paths), strict=False))
    )
    folders = [parts[common:-1] for parts in paths]
    stated = [_stated(entry, own) for entry, own in zip(entries, folders, strict=True)]
    names = {i: _tokens(_stem(entry), entry.label) for i, entry in enumerate(entries) if not stated[i]}
    spans = _are_spans([names[i] for i in voters if i in names])
    levels: dict[int, dict[int, str]] = defaultdict(dict)
    for i, name in names.items():
        for depth, folder in enumerate(reversed(folders[i]), 1):
            if (words := _tokens(folder, entries[i].label, ())) and words_of(folder)[0] not in _VIEWS:
                levels[depth][i] = " ".join(words) + "/"
        if mark := _without_number(name, spans):
            levels[0][i] = mark
    voters = [i for i in voters if i in names]
    for level in levels.values():
        _drop_prefixes(level, entries, voters)
    _check_one_reading(levels[0], names, entries, voters, spans)
    order = sorted(levels, reverse=True)
    return [
        Marks(None, tuple(levels[n][i] for n in order if i in levels[n]), " ".join(names[i]) or None)
        if i in names
        else Marks(stated[i])
        for i in range(len(entries))
    ]


def _stem(entry: Entry) -> str:
    path = PurePath(entry.name)
    return path.stem if is_video(path.name) else path.name


def _stated(entry: Entry, folders: Sequence[str]) -> str | None:
    """The recording in a published set's naming, or a word for one with its number, as in `rec08`."""
    if found := _PUBLISHED.search(_stem(entry)):
        return found[0]
    label = words_of(entry.label)
    for part in (*folders, _stem(entry)):
        words = words_of(part)
        for at, word in enumerate(words[:-1]):
            # `subject_01` in the class `subject` is a clip, and `person1` may be the class itself.
            if word in RECORDING_WORDS and words[at + 1].isdecimal() and word not in label:
                return f"{word}{int(words[at + 1])}"
    return None


def _tokens(text: str, label: str, generic: Container[str] = _GENERIC) -> list[str]:
    """Without the class's name, and words that say nothing. A date, with any time of day, is one number."""
    text = _MOMENT.sub(lambda found: "".join(filter(None, found.groups())), text).lower()
    if not label.isdecimal() and (words := words_of(label)):
        text = re.sub(
            r"(?<![^\W_])" + r"[\W_]*".join(map(re.escape, words)) + r"(?![^\W\d_])", " ", text, count=1
        )
    tokens = []
    for token in _TOKEN.findall(text):
        packed = re.findall(r"[^\W\d_]+\d+", token)
        is_packed = "".join(packed) == token and any(_NUMBERED.split(one)[1] in _PIECES for one in packed)
        for one in packed if is_packed else [token]:
            found = _NUMBERED.fullmatch(one)
            if one not in generic and one not in SPLIT_NAMES:
                tokens.append(found[2] + found[3] if found and found[1] in generic else one)
    return tokens


def _places(name: list[str]) -> list[int]:
    return [at for at, token in enumerate(name) if _NUMBERED.fullmatch(token)]


def _are_spans(names: list[list[str]]) -> bool:
    """Whether names that have two numbers end in a start and an end, and never in a recording and a clip."""
    ends: dict[tuple[str, ...], float] = {}
    for name in names:
        if len(places := _places(name)) > 1:
            start, end = (float(_NUMBERED.split(name[at])[2]) for at in places[-2:])
            if start >= end or ends.setdefault(tuple(name[: places[-1]]), end) != end:
                return False
    return True


def _without_number(name: list[str], spans: bool) -> str:
    """What comes before the clip's own number, or before its start and end if all names have such `spans`."""
    if not (places := _places(name)):
        return ""
    at = places[-2] if spans and len(places) > 1 and places[-2] else places[-1]
    if at != places[0]:
        return " ".join(name[:at])
    return " ".join(filter(None, [*name[:at], _NUMBERED.split(name[at])[1], *name[places[-1] + 1 :]]))


def _drop_prefixes(marks: dict[int, str], entries: Sequence[Entry], voters: list[int]) -> None:
    """A mark that nearly all of a class's clips have names no recording, unless other marks clearly do."""
    sizes = Counter(entries[i].label for i in voters)
    uses = Counter((marks[i], entries[i].label) for i in voters if i in marks)
    rare = {mark for (mark, label), count in uses.items() if sizes[label] - count > max(sizes[label] // 4, 1)}
    shared = {mark for (mark, _), count in uses.items() if count > 1}
    prefixes = {mark for mark, _ in uses} - rare
    if prefixes & shared and shared & rare:
        examples = [min(prefixes & shared), min(shared & rare)]
        _unclear([i for mark in examples for i in [i for i in voters if marks.get(i) == mark][:2]], entries)
    if not shared & rare:
        for i in [i for i, mark in marks.items() if mark in prefixes]:
            del marks[i]


def _check_one_reading(
    marks: dict[int, str],
    names: dict[int, list[str]],
    entries: Sequence[Entry],
    voters: list[int],
    spans: bool,
) -> None:
    """Clips that agree up to their first number may be one recording, whatever follows it."""
    first: dict[tuple[object, ...], int] = {}
    for i in voters:
        if (places := _places(name := names[i])) and not (spans and len(places) == 2):
            number = _NUMBERED.split(name[places[0]])[1:3]
            other = first.setdefault((PurePath(entries[i].name).parent, *name[: places[0]], *number), i)
            if names[other] != name and (marks.get(other) != marks.get(i) or len(places) == 1):
                _unclear([other, i], entries)


def _unclear(examples: list[int], entries: Sequence[Entry]) -> None:
    names = some(entries[i].name for i in examples)
    raise SettingError(
        "video.recording", f"is needed, as these may or may not share a recording:\n{names}\n{ASK}"
    )
