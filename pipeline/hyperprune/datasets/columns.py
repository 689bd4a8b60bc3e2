"""Which columns of a table hold the paths, labels and splits. Where two could, a setting must say."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hyperprune.config.data import Columns
from hyperprune.datasets.listing import CLIENT_WORDS
from hyperprune.datasets.sheet import LABEL_HEADER, PATH_HEADER, Sheet, is_count, key_of
from hyperprune.datasets.splits import is_plain, splits_of, words_of
from hyperprune.errors import InputError

CLIENT = re.compile(rf"({'|'.join(CLIENT_WORDS)})(s?|id|name|no|number|index)")
_FRAMES = re.compile(r"(n|num|total)?frames|frame(count|num)")
_SURE_FLAG = re.compile(r"is(train|training|test|val|validation)")  # `is_valid` may be about the picture
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "f", "n"), False),
}
_MOST_VALUES = 50  # a column with more holds no splits


class Layout(NamedTuple):
    path: int
    label: int
    split: int | None
    splits: dict[str, str]  # by the cell
    frames: int | None
    client: int | None
    more: tuple[int, ...] = ()  # further columns of labels

    def said(self, sheet: Sheet) -> str:
        roles = {
            "paths": self.path,
            "labels": self.label,
            "splits": self.split,
            "frame counts": self.frames,
            "clients": self.client,
        }
        parts = [f"{role} from {sheet.name(column)}" for role, column in roles.items() if column is not None]
        parts[1] = f"labels from {column_names(sheet, [self.label, *self.more])}"
        if renamed := [f"{cell} is {split}" for cell, split in self.splits.items() if cell.lower() != split]:
            parts[2] += f" ({', '.join(renamed)})"
        used = {*roles.values(), *self.more}
        unused = [column for column, name in enumerate(sheet.header) if name and column not in used]
        return ", ".join(parts) + (f"; not used: {column_names(sheet, unused)}" if unused else "")


def find_columns(sheet: Sheet, named: Columns, videos: bool, clients: bool) -> Layout:
    """With `clients`, a column of them is used if there is one."""
    keys = [key_of(name) for name in sheet.header] or [""] * sheet.width

    def headed(pattern: re.Pattern[str], among: Iterable[int]) -> list[int]:
        return [column for column in among if pattern.fullmatch(keys[column])]

    unsplit = (named.split or "").lower() == "none"
    header = ",".join(named.label) if isinstance(named.label, list) else named.label
    if isinstance(named.label, list) and named.label[1:] and key_of(header or "") not in keys:
        raise InputError(
            "data.label_column: names several columns, and an example has just one class. "
            "Name one, or set task=multilabel or task=regression."
        )
    given = [_named(sheet, "path", named.path), _named(sheet, "label", header)]
    given.append(None if unsplit else _named(sheet, "split", named.split))
    if len(set(given) - {None}) < 3 - given.count(None):
        raise InputError(
            f"{sheet.path}: data.path_column, data.label_column and data.split_column must differ."
        )
    path, label, split = given
    free = [column for column in range(sheet.width) if column not in given]
    if path is None:
        path = _path(sheet, free, headed(PATH_HEADER, free), videos)
    free = [
        column
        for column in free
        if column != path and (not sheet.header or keys[column] not in ("", "unnamed0"))
    ]
    if label is None and (labels := headed(LABEL_HEADER, free)):
        label = _label(sheet, labels, keys)
    owners, counts = headed(CLIENT, free), headed(_FRAMES, free) if videos else []
    values = _values(sheet, path, [*free, *([] if split is None else [split])])
    free = [
        column
        for column in free
        if column != label and column not in counts and (values.get(column, True) or keys[column] == "split")
    ]
    if split is None:
        found = [
            column
            for column in free
            if column not in owners and _may_split(sheet, column, values.get(column))
        ]
        if label is None and len(free) == 1 and not all(map(is_plain, values.get(free[0], ["?"]))):
            found = []  # the only column left has the labels, even if one of them is `train`
        split = None if unsplit else _split(sheet, found, keys, values)
        free = [column for column in free if column not in found]
    if videos and not sheet.header:
        numbers = [column for column in free if any(is_count(row.cells[column]) for row in sheet.sample)]
        if path == 2 and 3 in numbers:  # id, class name, folder, frames
            counts, free = [3], [1]
        elif len(free) == (2 if label is None else 1) and numbers[:1] == free[:1]:
            counts, free = free[:1], free[1:]
    client = _client(sheet, owners, keys) if clients and owners else None
    if label is None:
        left = [column for column in free if column not in owners] or free
        if len(left) != 1:
            raise _ask(sheet, "label", left)
        label = left[0]
    if client == label:
        raise InputError(
            f"{sheet.path}: has no labels beside the clients in {sheet.name(label)}. Add a label column."
        )
    splits = {} if split is None else _meanings(sheet, split, values.get(split) or _cells(sheet, split))
    return Layout(path, label, split, splits, counts[0] if counts else None, client)


def without_labels(
    sheet: Sheet, named: Columns, tags: re.Pattern[str]
) -> tuple[Layout, list[int], list[int]]:
    """Where labels may fill many columns: the others, those that are named as labels, and those left.

    Under a header of `tags`, `train` is no split.
    """
    keys = [key_of(name) for name in sheet.header] or [""] * sheet.width
    wanted = [named.label] if isinstance(named.label, str) else named.label or []
    labels = [column for name in wanted if (column := _named(sheet, "label", name)) is not None]
    unsplit = (named.split or "").lower() == "none"
    path, split = _named(sheet, "path", named.path), None if unsplit else _named(sheet, "split", named.split)
    given = [column for column in (path, split, *labels) if column is not None]
    if len(set(given)) < len(given):
        raise InputError(
            f"{sheet.path}: data.path_column, data.label_column and data.split_column must differ."
        )
    free = [column for column in range(sheet.width) if column not in given]
    if path is None:
        path = _path(sheet, free, [column for column in free if PATH_HEADER.fullmatch(keys[column])], False)
    free = [k for k in free if k != path and (not sheet.header or keys[k] not in ("", "unnamed0"))]
    values = _values(sheet, path, [*free, *([] if split is None else [split])])
    found = [k for k in free if not tags.fullmatch(keys[k]) and _may_split(sheet, k, values.get(k))]
    if split is None and not unsplit:
        split = _split(sheet, found, keys, values)
    # Beside the splits, a column of 0 and 1 under `train` is a label.
    free = [k for k in free if k != split and (k not in found or is_plain(keys[k]))]
    splits = {} if split is None else _meanings(sheet, split, values.get(split) or _cells(sheet, split))
    return Layout(path, path, split, splits, None, None), labels, free


def _named(sheet: Sheet, role: str, name: str | None) -> int | None:
    if name is None:
        return None
    spellings: list[Callable[[str], str]] = [str, key_of]
    for spell in spellings:
        if found := [column for column, header in enumerate(sheet.header) if spell(header) == spell(name)]:
            return _once(sheet, found)
    if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= sheet.width:
        return int(name) - 1
    has = f"Its headers are {column_names(sheet, range(sheet.width))}" if sheet.header else "It has no header"
    raise InputError(
        f"data.{role}_column: {sheet.path} has no column {name!r}. {has}. "
        f"Give a header, or a number from 1 to {sheet.width}."
    )


def _path(sheet: Sheet, free: list[int], headed: list[int], videos: bool) -> int:
    weights = {
        column: max((sheet.weight(row.cells[column]) for row in sheet.sample), default=0) for column in free
    }
    best = max(weights.values(), default=0)
    found = [column for column in free if weights[column] == best] if best else headed
    if videos and not sheet.header:  # numbers and class names may be folders' names too
        counts = {column for column in range(sheet.width) if all(map(is_count, _cells(sheet, column)))}
        usual = 2 if sheet.width == 4 and 3 in counts and 1 not in counts else 0
        if usual in free and (usual in found or counts >= set(found)):
            return usual
    found = [column for column in found if column in headed] or found
    found = [column for column in found if sheet.header and key_of(sheet.header[column]) == "path"] or found
    if len({tuple(row.cells[column] for row in sheet.sample) for column in found}) != 1:
        raise _ask(sheet, "path", found)
    return found[0]


def _label(sheet: Sheet, found: list[int], keys: list[str]) -> int:
    """`label` wins. `class_name` beside `class_id` is one reading, `class` beside `target` two."""
    found = [column for column in found if keys[column] == "label"] or found
    if len({keys[column][:5] for column in found}) > 1:
        raise _ask(sheet, "label", found)
    best = min(found, key=lambda column: (keys[column].endswith(("id", "idx", "index")), len(keys[column])))
    return _once(sheet, [column for column in found if keys[column] == keys[best]])


def _client(sheet: Sheet, found: list[int], keys: list[str]) -> int:
    found = [column for column in found if keys[column] == "client"] or found
    if len({keys[column][:4] for column in found}) > 1:
        raise InputError(
            f"{sheet.path}: {column_names(sheet, found)} could each name the clients. "
            "Head one of them client."
        )
    return _once(sheet, [column for column in found if keys[column] == keys[found[0]]])


def _may_split(sheet: Sheet, column: int, values: Counter[str] | None) -> bool:
    """Whether its header, or what it mostly holds, speaks of splits."""
    header = sheet.header[column] if sheet.header else ""
    if {"split", "partition", "subset"} & set(words_of(header)) or key_of(header) in ("set", "usage"):
        return True
    if not values:
        return False
    splits = _meanings(sheet, column, values)
    mostly = 2 * sum(values[cell] for cell in splits) > values.total()
    if "train" in splits.values():
        return mostly or len(set(splits.values())) > 1 or len(values) <= 3
    return mostly and any(is_plain(cell) or cell.lower() in _FLAGS for cell in splits)


def _split(sheet: Sheet, found: list[int], keys: list[str], values: dict[int, Counter[str]]) -> int | None:
    if exact := [column for column in found if keys[column] == "split"]:
        return _once(sheet, exact)
    if not found:
        return None
    splits = _meanings(sheet, found[0], values.get(found[0], []))
    flag = any(cell.lower() in _FLAGS for cell in splits)
    if found[1:] or not splits or (flag and not _SURE_FLAG.fullmatch(keys[found[0]])):
        raise InputError(
            f"{sheet.path}: {column_names(sheet, found)} may hold the splits. Set data.split_column="
            f"{spelt(sheet, found[0])} if {sheet.name(found[0])} does, "
            "or data.split_column=none to draw them anew."
        )
    return found[0]


def _meanings(sheet: Sheet, column: int, cells: Iterable[str]) -> dict[str, str]:
    """The split that each cell stands for. Under `is_test`, true is test and false is train."""
    marked = next(iter(splits_of(sheet.header[column : column + 1]).values()), None)
    if marked and (flags := {cell: _FLAGS[cell.lower()] for cell in cells if cell.lower() in _FLAGS}):
        return {
            cell: marked if flag else "test" if marked == "train" else "train" for cell, flag in flags.items()
        }
    splits = splits_of(cells)
    uses = Counter(splits.values())  # beside `train`, `not_train` is something else
    return {cell: split for cell, split in splits.items() if is_plain(cell) or uses[split] == 1}


def _values(sheet: Sheet, path: int, columns: list[int]) -> dict[int, Counter[str]]:
    """What each column holds, if that is few things. Where files are missing, the sample will do."""
    values: dict[int, Counter[str]] = {column: Counter() for column in columns}
    exists = any(sheet.weight(row.cells[path]) > 1 for row in sheet.sample)
    for row in sheet.rows() if exists else sheet.sample:
        for column, uses in list(values.items()):
            if cell := row.cells[column]:
                uses[cell] += 1
                if len(uses) > _MOST_VALUES:
                    del values[column]
    return values


def _cells(sheet: Sheet, column: int) -> set[str]:
    return {row.cells[column] for row in sheet.sample}


def _once(sheet: Sheet, found: list[int]) -> int:
    if found[1:]:
        raise InputError(f"{sheet.path}: has two columns named {sheet.name(found[0])}. Rename or delete one.")
    return found[0]


def _ask(sheet: Sheet, role: str, found: list[int]) -> InputError:
    if not found:
        return InputError(
            f"{sheet.path}: has no column of {role}s. Begin with the line path,label or path,label,split, "
            f"or name the column in data.{role}_column."
        )
    several = " If all are labels, set task=multilabel or task=regression." * (role == "label")
    return InputError(
        f"{sheet.path}: cannot tell which column has the {role}s: {column_names(sheet, found)}. "
        f"Set data.{role}_column to its {'header' if sheet.header else 'number'}.{several}"
    )


def column_names(sheet: Sheet, columns: Iterable[int]) -> str:
    names = [sheet.name(column)[:60] for column in columns]
    return ", ".join(names[:12]) + (", ..." if names[12:] else "")


def spelt(sheet: Sheet, column: int) -> str:
    """A column as it can be typed on a command line."""
    header = sheet.header[column] if sheet.header else ""
    return header if re.fullmatch(r"\w+", header) else str(column + 1)


def check_classes(sheet: Sheet, column: int, labels: list[str]) -> None:
    """Labels that no setting vouches for must look like classes: not like measurements, notes or tags."""
    classes, key = dict.fromkeys(labels), key_of(sheet.header[column]) if sheet.header else ""
    unknown = not LABEL_HEADER.fullmatch(key) and key != "y"
    parts = {label: re.split(r"[ ,;|]+", label) for label in classes}
    tagged = [label for label, words in parts.items() if words[1:]]
    mixes = [label for label in tagged if all(word in classes for word in parts[label])]
    combined = len(classes) > len({word for words in parts.values() for word in words})
    if mixes or (tagged and (combined or key.endswith("tags"))):
        doubt = f"lists of tags, such as {(mixes or tagged)[0]!r}, and an example has just one class"
        other = " For tags, set task=multilabel."
    elif unknown and key and not any(map(str.isalpha, "".join(classes))) and classes.keys() - {"0", "1"}:
        doubt = f"measurements, such as {labels[0]}"
        other = " To predict numbers, set task=regression."
    elif unknown and len(classes) > max(10, len(labels) / 2):
        doubt = f"notes or names, such as {labels[0][:60]!r}"
        other = ""
    else:
        return
    raise InputError(
        f"{sheet.path}: the labels in {sheet.name(column)} may be {doubt}. "
        f"Add a column of classes named label, or set data.label_column={spelt(sheet, column)} "
        f"to make a class of each different value ({len(classes):,}).{other}"
    )
