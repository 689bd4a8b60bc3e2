"""Telling a set of boxes' format, and listing its pictures and classes in an order that no format changes."""

from collections import Counter
from pathlib import Path

from hyperprune.config.data import Columns
from hyperprune.datasets.annotations import Annotations, BoxFiles, Picture, Problems
from hyperprune.datasets.coco import Coco, coco_files
from hyperprune.datasets.listing import check_count
from hyperprune.datasets.locating import LABEL_WORDS, is_for, stem_of
from hyperprune.datasets.tree import Tree
from hyperprune.datasets.voc import Voc, voc_mark
from hyperprune.datasets.yolo import YAML_SUFFIXES, Yolo, descriptions, yolo_mark
from hyperprune.errors import InputError

_GIVE = (
    "Give a folder that holds both the pictures and their labels as Pascal VOC, COCO JSON or YOLO text, "
    "or COCO's .json file, or YOLO's .yaml file."
)


def find_boxes(source: Path, columns: Columns) -> BoxFiles:
    """`source` is `data.source`."""
    source, wanted, named = source.absolute(), columns.box_format, columns.folders
    if source.is_dir():
        return _in_folder(Tree(source), wanted, named)
    own = {".json": "coco", **dict.fromkeys(YAML_SUFFIXES, "yolo")}.get(source.suffix.lower())
    if not (own and source.exists()):
        problem = "is of a kind that detection does not read" if source.exists() else "does not exist"
        raise InputError(f"data.source: {source} {problem}. {_GIVE}")
    if wanted not in (None, own):
        raise InputError(f"data.box_format: is {wanted}, and {source} is a file of {own}. Remove it.")
    if own == "yolo":
        return Yolo(Tree(source.parent), str(source), named)
    return Coco(source.parents[is_for(LABEL_WORDS, source.parent.name)], [str(source)], named)


def list_boxes(source: Path, columns: Columns) -> Annotations:
    """Every split has boxes, each of a known class. Pictures are in the order of their names."""
    found = find_boxes(source, columns).read()
    check_count(sum(map(len, found.splits.values())), source)
    found.splits.setdefault("train", [])
    trained = {picture.path for picture in found.splits["train"]}
    for split, pictures in list(found.splits.items()):
        pictures.sort(key=lambda picture: (stem_of(picture.path), picture.path))
        if not any(picture.boxes for picture in pictures):
            if split == "train" or (split == "val" and pictures):
                raise InputError(_no_boxes(source, split, pictures))
            found.notices.append(f"The {split} split has no labels, so is left out.")
            del found.splits[split]
        elif split != "train" and trained == {picture.path for picture in pictures}:
            found.notices.append(f"The {split} split is the training split again, so is left out.")
            del found.splits[split]
    found.classes = _classes(found)
    return found


def _in_folder(tree: Tree, wanted: str | None, named: list[str] | None) -> BoxFiles:
    root = tree.root
    jsons = coco_files(tree) if wanted in (None, "coco") else []
    yamls = descriptions(tree) if wanted in (None, "yolo") else []
    marks = {
        "voc": voc_mark(tree) if wanted in (None, "voc") else None,
        "coco": next(iter(jsons), None),
        "yolo": yolo_mark(tree) if wanted in (None, "yolo") else None,
    }
    held = {name: mark for name, mark in marks.items() if mark}
    if len(held) > 1:
        formats = " and as ".join(f"{name} ({mark})" for name, mark in held.items())
        raise InputError(f"{root}: has labels as {formats}. Set data.box_format to {' or '.join(held)}.")
    if "voc" in held:
        return Voc(tree, named)
    if "coco" in held:
        return Coco(root, jsons, named)
    if len(yamls) > 1:
        raise InputError(f"{root}: has both {yamls[0]} and {yamls[1]}. Give one of them as data.source.")
    if yamls:
        return Yolo(Tree(Path(yamls[0]).parent), yamls[0], named)
    if held:
        return Yolo(tree, None, named)
    if wanted:
        raise InputError(f"data.box_format: {root} has no labels as {wanted}. Remove it, or check the path.")
    lacks = "no labels in a format that is read" if tree.pictures else "no pictures"
    raise InputError(f"data.source: {root} has {lacks}. {_GIVE}")


def _no_boxes(source: Path, split: str, pictures: list[Picture]) -> str:
    if not pictures:
        return f"{source}: its {split} split has no pictures. Add some, or correct its list or folder."
    fix = "Label them."
    if not any(picture.file for picture in pictures):
        fix = f"Put {Path(pictures[0].path).stem}.txt beside it, or in a folder labels/ that mirrors images/."
    return f"{source}: no picture of its {split} split has a box, such as {pictures[0].path}. {fix}"


def _classes(found: Annotations) -> list[str]:
    """Those that the files list, or else those of the training split, by name."""
    classes, problems = list(dict.fromkeys(found.classes)), Problems()
    if twice := [name for name, count in Counter(found.classes).items() if count > 1]:
        found.notices.append(f"Classes with one name are one class: {', '.join(map(repr, twice))}.")
    if not classes:
        uses = Counter(box.name for picture in found.splits["train"] for box in picture.boxes)
        # Of cat and Cat, the rarer is taken for a slip.
        classes = sorted({name.casefold(): name for name, _ in reversed(uses.most_common())}.values())
    known = set(classes)
    shown = ", ".join(classes[:30]) + ", ..." * (len(classes) > 30)
    if found.classes:
        fix = f"The classes of {found.origin} are {shown}. Correct these names, or list them too."
    else:
        fix = f"The training split has {shown}. Correct these names, or list all classes in a classes.txt."
    for pictures in found.splits.values():
        for picture in pictures:
            for box in (box for box in picture.boxes if box.name not in known):
                place = f"{picture.file}, {found.unit} {box.place}"
                problems.add(place, f"{box.name!r} is an unknown class", fix)
    problems.check()
    return classes
