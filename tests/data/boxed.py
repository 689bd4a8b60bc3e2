"""One small set of boxes, written in each format."""

import json
import os

import yaml

from data.samples import noise, save_image

CLASSES = ["cat", "dog", "émeu"]
SPLITS = {"train": range(6), "val": range(6, 8), "test": range(8, 10)}


def size_of(index):
    return 61 + 3 * index, 47 + index


def boxes_of(index):
    """Rows of x1, y1, x2, y2 and the class's name. Picture 4 shows nothing."""
    width, height = size_of(index)
    boxes = [
        (0, 0, 11 + index, 13, CLASSES[index % 3]),
        (20.25, 7.5, width, height, CLASSES[(index + 1) % 3]),
    ]
    return [] if index == 4 else boxes


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    write(path, text.replace(old, new, 1))


def picture(folder, index):
    return save_image(folder / f"p{index}.png", noise(*size_of(index)[::-1], 3, seed=index))


def xml_of(name, size, boxes):
    objects = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
        f"<ymax>{y2}</ymax></bndbox></object>\n"
        for x1, y1, x2, y2, label in boxes
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>\n<filename>{name}</filename>{stated}\n{objects}</annotation>\n"


def rows_of(size, boxes, classes=CLASSES):
    width, height = size
    return "".join(
        f"{classes.index(label)} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
        f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
        for x1, y1, x2, y2, label in boxes
    )


def voc(root, pictures="JPEGImages", labels="Annotations", lists="ImageSets/Main/{}.txt", splits=SPLITS):
    for split, indices in splits.items():
        for index in indices:
            name = picture(root / pictures.format(split), index).name
            write(
                root / labels.format(split) / f"p{index}.xml", xml_of(name, size_of(index), boxes_of(index))
            )
        if lists:
            write(root / lists.format(split), "".join(f"p{index}\n" for index in indices))
    return root


def coco(
    root, pictures="{}2017", file="annotations/instances_{}2017.json", written="", splits=SPLITS, change=None
):
    """Ids have gaps, and nothing is in the order of the other formats."""
    for split, indices in splits.items():
        content = {"images": [], "annotations": []}
        content["categories"] = [{"id": 3 * k + 1, "name": name} for k, name in enumerate(CLASSES)][::-1]
        for index in reversed(indices):
            name, (width, height) = picture(root / pictures.format(split), index).name, size_of(index)
            image = {"id": 100 - index, "file_name": written.format(split) + name}
            content["images"].append(image | {"width": width, "height": height})
            for x1, y1, x2, y2, label in reversed(boxes_of(index)):
                ids = {"id": len(content["annotations"]), "image_id": 100 - index}
                box = {"category_id": 3 * CLASSES.index(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                content["annotations"].append(ids | box)
        if change:
            change(content)
        write(root / file.format(split), json.dumps(content, ensure_ascii=False))
    return root


def yolo(
    root, pictures="images/{}", labels="labels/{}", entry="images/{}", splits=SPLITS, lists=None, **keys
):
    """Without an `entry`, there is classes.txt in place of a YAML file. `lists` is a line's folder."""
    for split, indices in splits.items():
        for index in indices:
            picture(root / pictures.format(split), index)
            if boxes_of(index):
                write(root / labels.format(split) / f"p{index}.txt", rows_of(size_of(index), boxes_of(index)))
        if lists is not None:
            write(root / f"{split}.txt", "".join(f"{lists.format(split)}p{index}.png\n" for index in indices))
    if entry:
        keys = {split: entry.format(split) for split in splits} | {"names": CLASSES} | keys
        write(root / "data.yaml", yaml.safe_dump(keys, allow_unicode=True))
    else:
        write(root / "classes.txt", os.linesep.join(CLASSES))
    return root
