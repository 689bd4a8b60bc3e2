"""Pascal VOC: an XML file for each picture, and perhaps lists of the splits."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from hyperprune.config.text import decode
from hyperprune.datasets.annotations import (
    BACKGROUND,
    Annotations,
    Box,
    Picture,
    Problems,
    class_name,
    is_names_file,
    listed_classes,
    number,
    stated_size,
)
from hyperprune.datasets.folders import is_image
from hyperprune.datasets.locating import parted, parts_of, plain, stem_of, subject_of
from hyperprune.datasets.places import Place, is_trainval, place_of, said, split_places
from hyperprune.datasets.sheet import lines_of, read_text
from hyperprune.datasets.splits import is_plain, splits_of
from hyperprune.datasets.tree import Tree, by_folder, bytes_of, glimpse
from hyperprune.errors import InputError, some

_ROOT = re.compile(rb"<([\w.-]+:)?annotation[\s>/]", re.IGNORECASE)
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.IGNORECASE)
_FLAG = re.compile(r"\s+(-1|0|1)$")  # whether a class's own list has it in the picture
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MEND = " Correct the XML, or export it again."
_SNIFFED = 20


def is_voc(file: str) -> bool:
    return bool(_ROOT.search(glimpse(file)))


def voc_mark(tree: Tree) -> str | None:
    """A file that shows the format to be there."""
    folders = by_folder(tree.ending(".xml")).values()
    return next((file for files in folders for file in files[:_SNIFFED] if is_voc(file)), None)


class Voc:
    def __init__(self, tree: Tree, named: list[str] | None) -> None:
        self._tree, self._named, self._root = tree, named, tree.root
        self._notices: list[str] = []
        self._problems, self._lists, self._difficult = Problems(), _lists(tree), 0
        self._pictures = self._paired()
        self._splits, self._said = self._by_list() if self._lists else self._by_folder()
        owners: dict[str, str] = {}
        for file in dict.fromkeys(file for files in self._splits.values() for file in files):
            if not (own := self._pictures[file]):
                self._problems.add(file, "its picture is missing", "Restore these pictures, or remove them.")
            elif len(own) > 1:
                cause = f"may be for {own[0]} or {own[1]}"
                self._problems.add(file, cause, "Give each picture a name of its own, or remove the other.")
            elif (first := owners.setdefault(own[0], file)) != file:
                self._problems.add(file, f"is for {own[0]}, as is {first}", "Keep one file for each picture.")
        self._problems.check()

    def files(self) -> Iterator[str]:
        yield from (*self._tree.names_files, *(file for files in self._lists.values() for file in files))
        for files in self._splits.values():
            for file in files:
                yield from (file, self._pictures[file][0])

    def read(self) -> Annotations:
        classes = listed_classes(self._tree.names_files)
        splits = {split: [self._picture(file) for file in files] for split, files in self._splits.items()}
        self._problems.check()
        used = {box.name for pictures in splits.values() for picture in pictures for box in picture.boxes}
        classes = [name for name in classes if name in used or name.lower() not in BACKGROUND]
        reading = f"{self._root}: read as Pascal VOC; {self._said}."
        origin = next(iter(self._tree.names_files), "")
        if classes:
            reading += f" The classes are those of {origin}."
        if self._difficult:
            reading += f" Boxes marked as difficult ({self._difficult:,}) count like any other."
        return Annotations(splits, classes, "object", reading, self._notices, origin)

    def _paired(self) -> dict[str, list[str]]:
        """The pictures that each XML file may be for. Its own name counts before the one inside it."""
        everywhere: dict[str, list[str]] = {}
        by_subject: dict[tuple[str, ...], dict[str, list[str]]] = {}
        for folder, pictures in self._tree.pictures.items():
            alike = by_subject.setdefault(subject_of(folder), {})
            for picture in pictures:
                for name in (stem_of(picture), plain(parted(picture)[1])):
                    alike.setdefault(name, []).append(picture)
                    everywhere.setdefault(name, []).append(picture)
        paired = {}
        for folder, files in by_folder(self._tree.ending(".xml")).items():
            known = by_subject.get(subject_of(folder), {})
            if not any(stem_of(file) in known for file in files):
                known = everywhere
            for file in files:
                found = known.get(stem_of(file), [])
                if len(found) != 1:
                    if not (found or is_voc(file)):
                        continue
                    name = plain((parts_of(_text(_parsed(file), "filename")) or [""])[-1])
                    found = _narrowed(found, file, name) if found else known.get(name, [])
                paired[file] = found
        return paired

    def _by_folder(self) -> tuple[dict[str, list[str]], str]:
        labelled = {picture for own in self._pictures.values() for picture in own}
        homes = {parted(picture)[0] for picture in labelled}
        bare = [each for home in sorted(homes) for each in self._tree.pictures[home] if each not in labelled]
        if bare:
            self._notices.append(
                f"Left out, as pictures without an XML file ({len(bare):,}). If one shows no object, give it "
                f"a file without <object>:\n{some(bare, 3)}"
            )
        # A picture's folder gives the split where all XML files lie together.
        together = len(by_folder(list(self._pictures))) == 1
        folders = {
            file: parted(own[0] if own and together else file)[0] for file, own in self._pictures.items()
        }
        places = {folder: place_of(folder, self._root) for folder in set(folders.values())}
        chosen = split_places(places.values(), self._named, self._root, self._notices)
        splits: dict[str, list[str]] = {}
        for file, folder in folders.items():
            if not self._pictures[file] or places[folder] in chosen:
                splits.setdefault(chosen.get(places[folder], "train"), []).append(file)
        return splits, said(chosen, "/")

    def _by_list(self) -> tuple[dict[str, list[str]], str]:
        names = {place[-1] for place in self._lists}
        trains = any(map(is_trainval, names)) or "train" in splits_of(names).values()
        chosen = split_places(
            self._lists, self._named if trains or self._named else [], self._root, self._notices
        )
        listed = {place: self._listed(place) for place in chosen}
        if not (trains or self._named is not None):  # only the held-out pictures are listed
            held = splits_of(names)
            rest = set(self._pictures).difference(*(listed[place] for place in listed if place[-1] in held))
            if rest and held:
                chosen = {place: held[place[-1]] for place in chosen if place[-1] in held}
                splits = {"train": sorted(rest)}
                for place, split in chosen.items():
                    splits.setdefault(split, []).extend(listed[place])
                return splits, f"{said(chosen, '.txt')}; train is the rest"
        validation = {file for place in chosen if chosen[place] == "val" for file in listed[place]}
        splits = {}
        for place, split in chosen.items():
            apart = validation if is_trainval(place[-1]) and split == "train" else ()
            splits.setdefault(split, []).extend(file for file in listed[place] if file not in apart)
        used = {file for files in splits.values() for file in files}
        if unused := [file for file in self._pictures if file not in used]:
            self._notices.append(f"Left out, as in no split's list ({len(unused):,}):\n{some(unused, 3)}")
        return {split: list(dict.fromkeys(files)) for split, files in splits.items()}, said(chosen, ".txt")

    def _listed(self, place: Place) -> list[str]:
        """The XML files that a split's lists name, among those of the lists' own year."""
        home = str(_home(Path(self._lists[place][0])) / "_")[:-1]
        known: dict[str, list[str]] = {}
        for file in self._pictures:
            if file.startswith(home):
                known.setdefault(stem_of(file), []).append(file)
        found, lacking = [], []
        for source in self._lists[place]:
            for at, line in lines_of(read_text(Path(source))):
                if files := _named_by(line.strip(), known):
                    found.append(files[0])
                    if len(files) > 1:
                        cause = f"may mean {files[0]} or {files[1]}"
                        self._problems.add(f"{source}, line {at}", cause, "Write its folder too.")
                elif line.strip() and not line.startswith("#"):
                    lacking.append((f"{source}, line {at}", f"{line.strip()[:100]!r} has no XML file"))
        if lacking and not found and splits_of(place[-1:]).get(place[-1]) == "test":
            return []  # as a challenge's is
        for where, cause in lacking:
            self._problems.add(where, cause, "Restore these files, or remove the lines.")
        return list(dict.fromkeys(found))

    def _picture(self, file: str) -> Picture:
        boxes = []
        try:
            root = _parsed(file)
        except InputError as error:
            self._problems.add(file, str(error).removeprefix(f"{file}: ").removesuffix(_MEND), _MEND.strip())
            root = Element("annotation")
        for index, item in enumerate(root.findall("object") + root.findall("objects/object"), 1):
            place, name = f"{file}, object {index}", class_name(_text(item, "name"))
            turns = (each for each in item.iter("attribute") if _text(each, "name") == "rotation")
            if item.find("robndbox") is not None or any(number(_text(each, "value")) for each in turns):
                self._problems.add(place, "is rotated", "Export boxes that are parallel to the edges.")
            elif not name or item.find("bndbox") is None:
                lacks = "<bndbox>" if name else "<name>"
                self._problems.add(place, f"has no {lacks}", "Complete these objects, or remove them.")
            for box in item.findall("bndbox"):
                boxes.append(Box(tuple(number(_text(box, corner)) for corner in _CORNERS), name, index))
                self._difficult += _text(item, "difficult").lower() in ("1", "true")
        size = stated_size(_text(root, "size/width"), _text(root, "size/height"))
        return Picture(self._pictures[file][0], file, boxes, size)


def _parsed(file: str) -> Element:
    """With tags in lower case, and without their namespaces."""
    raw, text = bytes_of(file), None
    if declared := _DECLARED.match(raw):
        with suppress(LookupError, UnicodeError):
            text = raw.decode(declared[1].decode())
    try:
        root = ElementTree.fromstring((text or decode(raw, Path(file))).strip("\ufeff\x1a\0 \t\r\n"))
    except ElementTree.ParseError as error:
        raise InputError(f"{file}: is not valid XML ({error}).{_MEND}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{file}: has <{root.tag}> in place of Pascal VOC's <annotation>.{_MEND}")
    return root


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _narrowed(pictures: list[str], file: str, name: str) -> list[str]:
    """Of pictures with one stem, those that the XML file names, or lies beside, or matches in case."""
    folder, own = parted(file)
    for fits in (
        lambda path: parted(path)[0] == folder,
        lambda path: parted(path)[1].startswith(own[:-3]),
        lambda path: plain(parted(path)[1]) == name,
    ):
        pictures = list(filter(fits, pictures)) or pictures
    return pictures


def _lists(tree: Tree) -> dict[Place, list[str]]:
    """The lists in ImageSets/Main, or else in ImageSets or at the top. cat_train.txt is part of train."""
    folders = by_folder(tree.ending(".txt"))
    homes = [folder for folder in folders if plain(Path(folder).as_posix()).endswith("imagesets/main")]
    homes = homes or [folder for folder in folders if plain(Path(folder).name) == "imagesets"]
    lists: dict[Place, list[str]] = {}
    for folder in homes or [str(tree.root)]:
        stems = {file: Path(file).stem for file in folders.get(folder, ()) if not is_names_file(file)}
        whole = {file: stem for file, stem in stems.items() if is_plain(stem) or stem.lower() == "trainval"}
        for file, stem in stems.items() if homes else whole.items():
            owner, _, split = stem.rpartition("_")
            if not owner or not _FLAG.search(read_text(Path(file)).strip()[-20:]):
                if split not in whole.values() or file in whole:
                    lists.setdefault((*place_of(folder, tree.root), stem), []).append(file)
            elif not whole and split not in stems.values():
                lists.setdefault((*place_of(folder, tree.root), split), []).append(file)
    return lists


def _home(listing: Path) -> Path:
    """The folder of the set that a list belongs to."""
    return next(
        (each.parent for each in listing.parents[:2] if plain(each.name) == "imagesets"), listing.parent
    )


def _named_by(line: str, known: dict[str, list[str]]) -> list[str]:
    """A line has an id, a file's name or a path, perhaps followed by a flag or by the XML file's path."""
    for text in (line, _FLAG.sub("", line), line.rpartition(" ")[2] * line.lower().endswith(".xml")):
        *folders, name = parts_of(text) or [""]
        suffixed = is_image(name) or name.lower().endswith(".xml")
        if files := known.get(plain(name)) or (suffixed and known.get(stem_of(name))):
            return [file for file in files if [Path(file).parent.name] == folders[-1:]] or files
    return []
