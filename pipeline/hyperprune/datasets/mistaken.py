"""Noticing masks or boxes in what is about to be read as classes."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from hyperprune.datasets.coco import is_coco
from hyperprune.datasets.folders import contents, is_image, walk
from hyperprune.datasets.listing import lacks_classes
from hyperprune.datasets.locating import LABEL_WORDS, is_for, stem_of
from hyperprune.datasets.places import names_split
from hyperprune.datasets.splits import words_of
from hyperprune.datasets.voc import is_voc
from hyperprune.datasets.yolo import YAML_SUFFIXES, has_rows, is_description
from hyperprune.errors import InputError

_PICTURES = ("images", "image", "imgs", "img", "jpegimages")
_LABELS = ("masks", "mask", "segmentation", "gt", *LABEL_WORDS)
_SNIFFS = {".xml": is_voc, ".json": is_coco, ".txt": has_rows, **dict.fromkeys(YAML_SUFFIXES, is_description)}
_DEPTH, _LOOKED_AT = 2, 10


def check_has_classes(source: Path, named: list[str] | None) -> None:
    """`source` is `data.source` of a classification, and `named` its `data.split_folders`."""
    if not source.is_dir():
        if source.suffix.lower() in (".json", *YAML_SUFFIXES) and _has_boxes(str(source)):
            raise InputError(f"data.source: {source} is for boxes, not classes. Set task=detection.")
        return
    for folder in _tops(source, _DEPTH):
        inner, files = contents(folder)
        labels = {each: list(islice(walk(each), _LOOKED_AT)) for each in inner if is_for(_LABELS, each.name)}
        sniffed = chain(islice(_loose_labels(files), _LOOKED_AT), *labels.values())
        if (file := next(filter(_has_boxes, sniffed), None)) and not _has_classes(source, named):
            raise InputError(
                f"data.source: {source} has boxes, as in {file}. Set task=detection. To use just the "
                "pictures, with a trained model, set data.labelled=false."
            )
        pictures = {
            _rest(each): each for each in inner if is_for(_PICTURES, each.name) and each not in labels
        }
        for masks, own in labels.items():
            if _rest(masks) in pictures and any(map(is_image, own)) and named != []:
                raise InputError(
                    f"data.source: {folder} has {pictures[_rest(masks)].name}/ and {masks.name}/, which look "
                    "like pictures and their masks. Set task=segmentation or, if they are classes, "
                    "data.split_folders=[]."
                )


def _rest(folder: Path) -> tuple[str, ...]:
    """Equal for train_images and train_masks, and not for the classes plain_images and with_mask."""
    return tuple(word for word in words_of(folder.name) if word not in (*_PICTURES, *_LABELS, "class"))


def _loose_labels(files: list[str]) -> Iterator[str]:
    """A text file counts only beside a picture of its name."""
    stems = {stem_of(file) for file in files if is_image(file)}
    return (file for file in files if not is_image(file) and (stem_of(file) in stems or file[-4:] != ".txt"))


def _tops(folder: Path, depth: int) -> Iterator[Path]:
    """The folders in which such a set may start. A class's own folder may hold anything."""
    yield folder
    inner = contents(folder)[0] if depth else []
    for each in inner:
        if len(inner) == 1 or names_split(each.name) or each.name.upper().startswith("VOC"):
            yield from _tops(each, depth - 1)


def _has_boxes(file: str) -> bool:
    sniff = _SNIFFS.get(Path(file).suffix.lower())
    with suppress(InputError):  # a file that cannot be read is nothing to a classification
        return bool(sniff and sniff(file))
    return False


def _has_classes(source: Path, named: list[str] | None) -> bool:
    """Class folders may have boxes beside them, as ImageNet's do. JPEGImages/ is no class."""
    with suppress(InputError):
        tops = (inner for folder in _tops(source, _DEPTH) for inner in contents(folder)[0])
        usual = any(each.name.lower() in _PICTURES for each in tops)
        return not (lacks_classes(source, named) or (usual and named != []))
    return False
