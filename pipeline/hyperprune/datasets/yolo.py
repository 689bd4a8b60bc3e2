"""YOLO: a text file for each picture, with a YAML file, Darknet's lists or just folders."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyperprune.config.text import read_yaml
from hyperprune.datasets.annotations import (
    Annotations,
    Box,
    Picture,
    Problems,
    class_name,
    extent,
    is_names_file,
    listed_classes,
    number,
)
from hyperprune.datasets.folders import contents, is_image, walk
from hyperprune.datasets.locating import (
    LABEL_WORDS,
    PICTURE_WORDS,
    Finder,
    is_for,
    joined,
    parted,
    plain,
    stem_of,
    subject_of,
    tails,
)
from hyperprune.datasets.places import Place, names_split, place_of, said, split_places
from hyperprune.datasets.sheet import lines_of, read_text
from hyperprune.datasets.splits import SPLIT_NAMES, is_plain
from hyperprune.datasets.tree import Tree, by_folder, glimpse
from hyperprune.errors import InputError

YAML_SUFFIXES = (".yaml", ".yml")
_KEYS = re.compile(rb"""(?m)(^|[\r{,])[^\w#\r\n]*(names|nc)["']?\s*:""")
_ROW = re.compile(rb"\W*\d+(\.0*)?([ \t,;]+[-+.,\deE]+){4}")
_UNUSED = ("../valid/images", "../test/images")  # Roboflow writes these though it exported no such split
_SNIFFED, _MOST_CLASSES = 20, 10_000
_FORM = "Write CLASS X Y WIDTH HEIGHT: the box's middle and size, divided by the picture's width or height."


def descriptions(tree: Tree) -> list[str]:
    """The set's YAML files that lie nearest to its top."""
    found = [file for file in tree.ending(*YAML_SUFFIXES) if is_description(file)]
    top = min((file.count(os.sep) for file in found), default=0)
    return [file for file in found if file.count(os.sep) == top]


def is_description(file: str) -> bool:
    raw = glimpse(file)
    return bool(_KEYS.search(raw)) and b"backbone:" not in raw  # a network's YAML file has `nc` too


def has_rows(file: str) -> bool:
    return bool(_ROW.match(glimpse(file)))


def yolo_mark(tree: Tree) -> str | None:
    """A file that shows the format to be there. A YAML file alone does not, as other formats get one too."""
    stems = {stem_of(path) for pictures in tree.pictures.values() for path in pictures}
    for files in by_folder(tree.ending(".txt")).values():
        paired = [file for file in files if stem_of(file) in stems]
        if found := next(filter(has_rows, paired[:: max(len(paired) // _SNIFFED, 1)]), None):
            return found
    return None


class Yolo:
    def __init__(self, tree: Tree, description: str | None, named: list[str] | None) -> None:
        self._tree, self._root, self._description = tree, tree.root, description
        self._notices: list[str] = []
        self._problems, self._finder, self._scored = Problems(), Finder(), 0
        self._settings = read_yaml(Path(description)) if description else {}
        self._lists: list[str] = []
        self._labels: dict[str, dict[str, str]] = {}  # by the pictures' folder and stem
        if sources := self._described(named) or self._listed(named):
            self._splits = {
                split: list(dict.fromkeys(path for source in own for path in self._pictures_of(source)))
                for split, own in sources.items()
            }
            self._said = "; ".join(f"{split} is {self._shown(own)}" for split, own in sources.items())
        else:
            self._splits, self._said = self._by_folder(named)
        self._problems.check()
        self._names_files = [] if "names" in self._settings else self._find_names()

    def files(self) -> Iterator[str]:
        yield from filter(None, (self._description, *self._names_files, *self._tools_names(), *self._lists))
        for pictures in self._splits.values():
            for picture in pictures:
                yield from filter(None, (picture, self._label(picture)))

    def read(self) -> Annotations:
        classes, origin = self._classes()
        splits = {
            split: [self._picture(path, classes) for path in own] for split, own in self._splits.items()
        }
        self._check_pairs()
        for file in self._tools_names():
            if (own := listed_classes([file])) != classes and sorted(own) == sorted(classes):
                self._problems.add(
                    file, f"has the classes in another order than {origin}", "Correct the one that is wrong."
                )
        self._problems.check()
        pictures = [picture for own in splits.values() for picture in own]
        reading = f"{self._description or self._root}: read as YOLO; {self._said}."
        if not classes:
            count = max((int(box.name) + 1 for picture in pictures for box in picture.boxes), default=0)
            classes = list(map(str, range(count)))
            reading += " No YAML file or classes.txt names the classes, so they keep their numbers."
        elif origin != self._description:
            reading += f" The classes are those of {origin}."
        if bare := sum(not picture.file for picture in pictures):
            reading += f" Pictures without a label file ({bare:,}) are taken to show no object."
        if self._scored:
            reading += f" A sixth column ({self._scored:,} rows) is taken for a confidence, and not used."
        return Annotations(splits, classes, "line", reading, self._notices, relative=True)

    def _described(self, named: list[str] | None) -> dict[str, list[Path]]:
        """The folders and lists of each split that the YAML file gives. Its `download` is never run."""
        keys = [key for key, value in self._settings.items() if value and str(key).lower() in SPLIT_NAMES]
        sources: dict[str, list[Path]] = {}
        chosen = split_places([(key,) for key in keys], named, self._root, self._notices) if keys else {}
        for (key,), split in sorted(chosen.items(), key=lambda item: keys.index(item[0][0])):
            value = self._settings[key]
            for written in map(str, value if isinstance(value, list) else [value]):
                if found := self._located(key, written):
                    sources.setdefault(split, []).append(found)
                elif written in _UNUSED:
                    self._notices.append(f"{self._description}: {written} does not exist, so is left out.")
                else:
                    raise InputError(
                        f"{self._description}: {key}: {written} does not exist. Give the path of a folder "
                        f"or list of pictures, starting from {self._root}."
                    )
        return sources

    def _bases(self) -> list[Path]:
        """Where the YAML file's paths may start. Ultralytics keeps its sets in a folder `datasets`."""
        if not (path := str(self._settings.get("path") or "")):
            return [self._root]
        whole, *rest = tails(os.path.expanduser(path))  # noqa: PTH111 (`Path` raises for an unknown user)
        homes = (self._root, self._root.parent, self._root / "datasets", self._root.parent / "datasets")
        moved = (joined(home, each) for each in (whole, *rest) if each.parts for home in homes)
        return [joined(self._root, whole), self._root, *moved]

    def _located(self, key: str, written: str) -> Path | None:
        ends = tails(written, keep_split=True)
        paths = (joined(base, end) for end in ends for base in self._bases())
        found = list(dict.fromkeys(filter(os.path.exists, paths)))
        if written.startswith("../") and "path" not in self._settings and len(found) > 1:
            inside = joined(self._root, ends[1])
            if inside in found[1:] and not inside.samefile(found[0]):
                raise InputError(
                    f"{self._description}: {key}: {written} may be {found[0]} or, as Roboflow means it, "
                    f"{inside}. Write the full path."
                )
        return found[0] if found else None

    def _listed(self, named: list[str] | None) -> dict[str, list[Path]]:
        """Darknet's train.txt and its like."""
        lists: dict[Place, Path] = {}
        for folder, files in by_folder(self._tree.ending(".txt")).items():
            if len(place := place_of(folder, self._root)) < 2:
                stems = set(map(stem_of, self._tree.pictures.get(folder, ())))
                for file in (Path(each) for each in files if stem_of(each) not in stems):
                    wanted = file.stem in (named or ()) or names_split(file.stem)
                    if wanted and is_image(read_text(file).strip().strip('"')):
                        lists[(*place, file.stem)] = file
        sources: dict[str, list[Path]] = {}
        for place, split in (split_places(lists, named, self._root, self._notices) if lists else {}).items():
            sources.setdefault(split, []).append(lists[place])
        return sources

    def _by_folder(self, named: list[str] | None) -> tuple[dict[str, list[str]], str]:
        places, others = {}, []
        for folder, pictures in self._tree.pictures.items():
            place = place_of(folder, self._root)
            usual = "images" in map(plain, place) or any(map(is_plain, place[-1:]))
            if usual or any(map(self._label, pictures)):
                places[folder] = place
            else:
                others.append(Path(folder))
        if others:
            self._notices.append(f"Left out, as folders without label files: {self._shown(others)}.")
        chosen = split_places(places.values(), named, self._root, self._notices)
        splits: dict[str, list[str]] = {}
        for folder, place in places.items():
            if place in chosen:
                splits.setdefault(chosen[place], []).extend(self._tree.pictures[folder])
        return splits, said(chosen, "/")

    def _pictures_of(self, source: Path) -> list[str]:
        if source.is_dir():
            return list(filter(is_image, walk(source)))
        self._lists.append(str(source))
        lines = {at: line.strip() for at, line in lines_of(read_text(source)) if line.strip()[:1] not in "#"}
        bases = [source.parent, *self._bases()]
        usual = [each for base in bases for each in (base / "images" / source.stem, base / "images")]
        found = self._finder.find(str(source), list(lines.values()), bases + usual)
        for (at, line), path in zip(lines.items(), found, strict=True):
            if path is None:
                cause = f"the picture {line[:200]!r} is missing"
                self._problems.add(
                    f"{source}, line {at}", cause, "Restore these pictures, or remove the lines."
                )
        return list(filter(None, found))

    def _label(self, picture: str) -> str:
        """Its label file, if it has one."""
        folder, name = parted(picture)
        if folder not in self._labels:
            self._labels[folder] = _labels_for(Path(folder))
        known = self._labels[folder]
        return known.get(name.rpartition(".")[0]) or known.get(stem_of(name)) or known.get(plain(name), "")

    def _find_names(self) -> list[str]:
        if not self._description:
            return self._tree.names_files
        return [file for file in contents(self._root)[1] if is_names_file(file)]

    def _tools_names(self) -> list[str]:
        """LabelImg leaves the classes that it numbered by among the label files."""
        folders = {parted(path)[0]: path for pictures in self._splits.values() for path in pictures}
        for picture in folders.values():
            self._label(picture)
        return sorted({known["classes"] for known in self._labels.values() if "classes" in known})

    def _classes(self) -> tuple[list[str], str | None]:
        """With the file that names them."""
        names: Any = self._settings.get("names")
        origin = self._names_files[0] if self._names_files else self._description
        if isinstance(names, dict):
            by_number = {number(key): name for key, name in names.items()}
            if set(by_number) != set(range(len(names))):
                raise InputError(f"{origin}: names: its keys are not 0 to {len(names) - 1}. Number them so.")
            names = [by_number[index] for index in range(len(names))]
        if "names" not in self._settings:
            names = listed_classes(self._names_files)
        elif not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
            raise InputError(f"{origin}: names: is no list of the classes. Write it as names: [cat, dog].")
        if (stated := self._settings.get("nc")) is not None:
            if not names and (count := number(stated)).is_integer() and 0 < count <= _MOST_CLASSES:
                names = list(map(str, range(int(count))))
            if number(stated) != len(names):
                raise InputError(
                    f"{self._description}: nc: is {stated}, and {len(names)} classes are named. Correct one."
                )
        return list(map(class_name, names)), origin

    def _picture(self, path: str, classes: list[str]) -> Picture:
        file, boxes = self._label(path), []
        for at, line in lines_of(read_text(Path(file))) if file else ():
            if not (cells := _cells(line)):
                continue
            index, *values = map(number, cells)
            if "kpt_shape" in self._settings:
                values = values[:4]
            elif len(values) == 5 and 0 <= values[4] <= 1:
                values, self._scored = values[:4], self._scored + 1
            place = f"{file}, line {at}"
            if len(values) < 4 or len(values) % 2:
                self._problems.add(place, f"{line.strip()[:80]!r} is no box or polygon", _FORM)
            elif not (index.is_integer() and 0 <= index < (len(classes) or _MOST_CLASSES)):
                known = f"from 0 to {len(classes) - 1}, or name the further classes" if classes else "from 0"
                self._problems.add(
                    place, f"{cells[0][:80]} is an unknown class", f"Number the classes {known}."
                )
            elif max(values) > 2:
                self._problems.add(place, f"has the value {max(values):g}, which looks like pixels", _FORM)
            else:
                boxes.append(Box(_corners(values), classes[int(index)] if classes else str(int(index)), at))
        return Picture(path, file, boxes)

    def _check_pairs(self) -> None:
        """Each label file is for one picture. A list may leave pictures out on purpose."""
        owners: dict[str, str] = {}
        for picture in dict.fromkeys(path for pictures in self._splits.values() for path in pictures):
            if (file := self._label(picture)) and (first := owners.setdefault(file, picture)) != picture:
                cause = f"may be for {first} or {picture}"
                self._problems.add(file, cause, "Give each picture a name of its own, or remove the other.")
        if self._lists:
            return
        for folder, known in self._labels.items():
            own = {stem_of(path) for path in contents(Path(folder))[1] if is_image(path)}
            owners |= {file: folder for file in known.values() if stem_of(file) in own}
        for file in sorted(
            {file for known in self._labels.values() for file in known.values()} - set(owners)
        ):
            if has_rows(file):
                self._problems.add(file, "its picture is missing", "Restore these pictures, or remove them.")

    def _shown(self, paths: list[Path]) -> str:
        names = [str(path).removeprefix(f"{self._root}{os.sep}") + "/" * path.is_dir() for path in paths]
        return ", ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)


def _labels_for(pictures: Path) -> dict[str, str]:
    """By stem, the text files of the first folder that has any for these pictures."""
    names = [parted(path)[1] for path in contents(pictures)[1] if is_image(path)]
    stems = {*map(stem_of, names), *map(plain, names)}
    for folder in filter(os.path.isdir, _label_folders(pictures)):
        files = [file for file in contents(folder)[1] if file.lower().endswith(".txt")]
        if any(stem_of(file) in stems for file in files):
            return {stem_of(file): file for file in files} | {parted(file)[1][:-4]: file for file in files}
    return {}


def _label_folders(pictures: Path) -> Iterator[Path]:
    """labels/ in place of the last images/, as Ultralytics has it; then Darknet's way, and others."""
    holder = next(
        (each for each in (pictures, *pictures.parents[:3]) if is_for(PICTURE_WORDS, each.name)), None
    )
    twins = _label_homes(holder.parent, subject_of(holder.name)) if holder else []
    yield from (twin / pictures.relative_to(holder) for twin in twins if holder)
    yield from (pictures, *_label_homes(pictures, ()))
    beside = _label_homes(pictures.parent, ())
    yield from (each / pictures.name for each in beside)
    yield from (*_label_homes(pictures.parent, subject_of(pictures.name)), *twins, *beside)


def _label_homes(folder: Path, subject: tuple[str, ...]) -> list[Path]:
    found = [each for each in contents(folder)[0] if is_for(LABEL_WORDS, each.name)]
    return sorted(
        (each for each in found if subject_of(each.name) == subject), key=lambda each: each.name != "labels"
    )


def _cells(line: str) -> list[str]:
    """Commas part the cells unless they are decimal marks."""
    cells = line.partition("#")[0].replace(";", " ").split()
    if len(cells) == 1 or (cells and cells[0].endswith(",")):
        return " ".join(cells).replace(",", " ").split()
    return cells


def _corners(values: list[float]) -> tuple[float, ...]:
    if len(values) > 4:
        return extent(values)
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
