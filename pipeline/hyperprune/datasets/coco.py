"""COCO: a JSON file for each split, or one for all."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hyperprune.datasets.annotations import (
    BACKGROUND,
    Annotations,
    Box,
    Id,
    Picture,
    Problems,
    class_name,
    extent,
    number,
    stated_size,
)
from hyperprune.datasets.folders import contents
from hyperprune.datasets.locating import LABEL_WORDS, PICTURE_WORDS, Finder, is_for, parted
from hyperprune.datasets.places import Place, names_split, place_of, said, split_places
from hyperprune.datasets.splits import splits_of
from hyperprune.datasets.tree import Tree, by_folder, glimpse, text_of
from hyperprune.errors import InputError

_IMAGES = re.compile(r'"images"\s*:\s*(?=\[)')
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_MOST_IN_FOLDER = 50  # more are one for each picture, as other formats have
_SPLIT_FILES = ("train", "val", "valid", "test")
_COMPLETE = "Complete these annotations, or remove them."
_CORRECT = "Correct these ids, or add what they mean."
_EXPORT = "Export the labels as COCO, Pascal VOC or YOLO."
_TRUE, _FALSE = (1, "1", "true", "True"), (0, "0", "false", "False", None, "")


class _Annotation(NamedTuple):
    """Without its polygons, which are most of a large file."""

    id: Any
    image: Any
    category: Any
    corners: tuple[float, ...] | None
    crowd: Any
    rotated: bool


def is_coco(file: str) -> bool:
    """A damaged file still counts by its name, so that its split is not lost in silence."""
    if re.search(r"^instances_|\.coco\.json$", parted(file)[1]):
        return True
    raw = glimpse(file)
    return b'"images"' in raw and (b'"categories"' in raw or b'"category_id"' in raw)


def coco_files(tree: Tree) -> list[str]:
    found = []
    for files in by_folder(tree.ending(".json")).values():
        if any(parted(file)[1].startswith("instances_") for file in files):
            files = [file for file in files if not parted(file)[1].startswith(_OTHER_TASKS)]
        if len(files) <= _MOST_IN_FOLDER and (own := list(filter(is_coco, files))):
            found += [file for file in files if file in own or Path(file).stem.lower() in _SPLIT_FILES]
    return found


class Coco:
    def __init__(self, root: Path, files: list[str], named: list[str] | None) -> None:
        self._root, self._named, self._finder, self._problems = root, named, Finder(), Problems()
        self._notices: list[str] = []
        self._places = {file: (*place_of(parted(file)[0], root), Path(file).stem) for file in files}
        self._alone = len(files) == 1  # its pictures' folders may then give the splits
        self._chosen = split_places(
            self._places.values(), None if self._alone else named, root, self._notices
        )
        self._files = {file: self._chosen[at] for file, at in self._places.items() if at in self._chosen}

    def files(self) -> Iterator[str]:
        for file in self._files:
            yield file
            yield from filter(None, self._paths(file, _only_images(file)))

    def read(self) -> Annotations:
        splits: dict[str, list[Picture]] = {}
        categories: dict[str, list[dict[str, Any]]] = {}
        for file, split in self._files.items():
            content = _parsed(file)
            pictures = splits.setdefault(split, [])
            if split != "test" or content.get("annotations"):
                categories[file] = _list(content, "categories", file)
                pictures += self._pictures(file, content)
        self._problems.check()
        self._check_once(splits)
        used = {box.name for pictures in splits.values() for picture in pictures for box in picture.boxes}
        trained = [own for file, own in categories.items() if self._files[file] == "train"]
        classes = list(dict.fromkeys(name for own in trained for name in self._classes(own, used)))
        ids = self._ids(splits, categories, classes)
        reading = f"{self._root}: read as COCO JSON; {said(self._chosen, '.json')}"
        if self._alone:
            splits, chosen = self._by_folder(splits["train"])
            if len(splits) > 1:
                reading = f"{next(iter(self._files))}: read as COCO JSON; {said(chosen, '/')}"
        return Annotations(splits, classes, "annotation", f"{reading}.", self._notices, class_ids=ids)

    def _pictures(self, file: str, content: dict[str, Any]) -> list[Picture]:
        add, images = self._problems.add, _list(content, "images", file)
        names = {
            key: class_name("" if each.get("name") is None else each["name"])
            for key, each in _by_id(content["categories"], "categories", file).items()
        }
        if nameless := [key for key, name in names.items() if not name]:
            raise InputError(f"{file}: the category {nameless[0]} has no name. Give it one.")
        pictures, by_id = {}, _by_id(images, "images", file)
        for (key, image), path in zip(by_id.items(), self._paths(file, images), strict=True):
            if path is None:
                cause = f"its picture {_written(image)!r} is missing"
                add(f"{file}, image {key}", cause, "Restore these pictures, or remove them from the file.")
            size = stated_size(image.get("width"), image.get("height"))
            pictures[key] = Picture(path or "", file, [], size, image["id"])
        for index, each in enumerate(_list(content, "annotations", file)):
            if not isinstance(each, _Annotation):
                add(f"{file}, annotations[{index}]", "has no image_id", _COMPLETE)
                continue
            place = f"at index {index}" if each.id is None else each.id
            picture, name = pictures.get(_key(each.image)), names.get(_key(each.category))
            if picture is None:
                cause, fix = f"has the image_id {each.image!r}, which no image has", _CORRECT
            elif name is None:
                cause, fix = f"has the category_id {each.category!r}, which is an unknown class", _CORRECT
            elif each.corners is None:
                cause, fix = "has no bbox of four numbers", _COMPLETE
            elif each.rotated:
                cause, fix = "is rotated", "Export boxes that are parallel to the edges."
            elif each.crowd not in _TRUE + _FALSE:
                cause, fix = f"has the iscrowd {each.crowd!r}", "Write 0 or 1."
            else:
                picture.boxes.append(Box(each.corners, name, place, each.crowd in _TRUE))
                continue
            shown = f" ({parted(picture.path)[1]})" if picture else ""
            add(f"{file}, annotation {place}{shown}", cause, fix)
        return list(pictures.values())

    def _paths(self, file: str, images: list[dict[str, Any]]) -> list[str | None]:
        return self._finder.find(file, list(map(_written, images)), *_bases(Path(file), self._root))

    def _check_once(self, splits: dict[str, list[Picture]]) -> None:
        for pictures in splits.values():
            seen: dict[str, Picture] = {}
            for picture in pictures:
                if (first := seen.setdefault(picture.path, picture)) is not picture:
                    raise InputError(
                        f"{picture.file}, image {picture.id}: is {picture.path}, as is image {first.id} of "
                        f"{first.file}. List each picture once, or give one JSON file as data.source."
                    )

    def _classes(self, categories: list[dict[str, Any]], used: set[str]) -> list[str]:
        """In the order of their ids, without the heading that Roboflow puts above them all."""
        if all(isinstance(_key(each["id"]), int) for each in categories):
            categories = sorted(categories, key=lambda each: _key(each["id"]))
        above = [each.get("supercategory") for each in categories]
        spelt, names = [each["name"] for each in categories], []
        for each in categories:
            name = class_name(each["name"])
            heading = each.get("supercategory") == "none" and each["name"] in above
            if name not in used and (heading or name.lower() in BACKGROUND):
                self._notices.append(f"The category {name!r} is an unused heading, so is no class.")
            elif not (heading and spelt.count(each["name"]) > 1):
                names.append(name)
        return names

    def _ids(
        self,
        splits: dict[str, list[Picture]],
        categories: dict[str, list[dict[str, Any]]],
        classes: list[str],
    ) -> dict[str, Id]:
        """The classes' ids in the test split's file, if that is one file and has them all."""
        split = next((name for name in ("test", "val") if splits.get(name)), "train")
        files = [file for file in categories if self._files[file] == split]
        ids = {class_name(each["name"]): each["id"] for file in files for each in categories[file]}
        return ids if len(files) == 1 and ids.keys() >= set(classes) else {}

    def _by_folder(self, pictures: list[Picture]) -> tuple[dict[str, list[Picture]], dict[Place, str]]:
        places = {
            folder: place_of(folder, self._root) for folder in by_folder([each.path for each in pictures])
        }
        chosen = split_places(places.values(), self._named, self._root, self._notices)
        splits: dict[str, list[Picture]] = {"train": []}
        for picture in pictures:
            if split := chosen.get(places[parted(picture.path)[0]]):
                splits.setdefault(split, []).append(picture)
        return splits, chosen


def _parsed(file: str) -> dict[str, Any]:
    try:
        content = json.loads(text_of(file).strip("\ufeff\x1a\0"), object_hook=_slimmed)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}: is not valid JSON ({error.msg}, at column {error.colno}). "
            "Correct it, or export it again."
        ) from None
    except RecursionError:
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{file}: is not COCO's object of images, annotations and categories. {_EXPORT}")
    return content


def _only_images(file: str) -> list[dict[str, Any]]:
    """Quick, as it skips the annotations."""
    text = text_of(file)
    if len(starts := list(_IMAGES.finditer(text))) == 1:
        with suppress(ValueError, RecursionError):
            return _list({"images": json.JSONDecoder().raw_decode(text, starts[0].end())[0]}, "images", file)
    return list(_by_id(_list(_parsed(file), "images", file), "images", file).values())


def _slimmed(item: dict[str, Any]) -> dict[str, Any] | _Annotation:
    if "image_id" not in item or "file_name" in item:
        return item
    box, outline, more = item.get("bbox"), item.get("segmentation"), item.get("attributes")
    corners: tuple[float, ...] | None = None
    if isinstance(box, list) and len(box) == 4:
        x, y, width, height = map(number, box)
        corners = x, y, x + width, y + height
    elif not box and isinstance(outline, list) and all(isinstance(part, list) for part in outline):
        points = [number(value) for part in outline for value in part]
        corners = extent(points) if points and not len(points) % 2 else None
    rotated = isinstance(more, dict) and bool(number(more.get("rotation") or 0))
    return _Annotation(
        item.get("id"), item["image_id"], item.get("category_id"), corners, item.get("iscrowd"), rotated
    )


def _list(content: dict[str, Any], key: str, file: str) -> list[Any]:
    items = content.get(key)
    if not isinstance(items, list) or not all(isinstance(item, dict | _Annotation) for item in items):
        raise InputError(f'{file}: has no list of "{key}", as COCO has. {_EXPORT}')
    return items


def _key(value: Any) -> Id:
    """1, 1.0 and "1" are one id."""
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    text = str(value).strip()
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text) else text


def _by_id(items: list[Any], what: str, file: str) -> dict[Id, dict[str, Any]]:
    found = {}
    for index, item in enumerate(items):
        if not isinstance(item, dict) or item.get("id") is None:
            raise InputError(f"{file}: {what}[{index}] has no id. Give each of the {what} one.")
        if (key := _key(item["id"])) in found:
            raise InputError(f"{file}: two of the {what} have the id {key}. Give each its own.")
        found[key] = item
    return found


def _written(image: dict[str, Any]) -> str:
    """LVIS gives only the address from which COCO's own folders can be told."""
    return str(image.get("file_name") or image.get("coco_url") or "")


def _bases(file: Path, root: Path) -> tuple[list[Path], list[Path]]:
    """The usual folders of a JSON file's pictures, the likeliest first; and the other folders near it."""
    above = [file.parent]
    while len(above) < 3 and (is_for(LABEL_WORDS, above[-1].name) or names_split(above[-1].name)):
        above.append(above[-1].parent)
    if root not in above and root in file.parents:
        above.append(root)
    names = [file.stem, *(folder.name for folder in above[:-1])]
    split = next(iter(splits_of(names).values()), None)
    usual, others = [], []
    for folder in above:
        inner = contents(folder)[0]
        holders = [each for each in inner if is_for((*PICTURE_WORDS, "data"), each.name)]
        inner += [each for holder in holders for each in contents(holder)[0]]
        own = [each for each in inner if each.name in names or file.stem.endswith(f"_{each.name}")]
        own += [each for each in inner if split and splits_of([each.name]).get(each.name) == split]
        usual += [each for one in own for each in (one / "images", one / "data", one)]
        usual += [*(each for each in holders if each.name.lower() in (*PICTURE_WORDS, "data")), folder]
        others += inner
    return list(dict.fromkeys(usual)), [each for each in dict.fromkeys(others) if each not in usual]
