"""Boxes as Pascal VOC, COCO and YOLO, in the layouts that tools write."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from data.boxed import CLASSES, SPLITS, boxes_of, coco, edit, picture, rows_of, voc, write, xml_of, yolo
from data.samples import class_folders, noise, save_image
from hyperprune.cli.run import config_from
from hyperprune.config.data import DataConfig
from hyperprune.data.boxes import read_boxes
from hyperprune.data.prepare import prepare_data
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan

WHOLE = {"train": range(10)}
XML, JSON, TXT = "Annotations/p1.xml", "annotations/instances_train2017.json", "labels/train/p1.txt"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def read(tmp_path):
    def run(source, **settings):
        return read_boxes(DataConfig(source=str(source), **settings), None, tmp_path / "survey.npz", None)

    return run


def found(source):
    """By split, each picture's stem and boxes."""
    return {
        name: [
            (
                path.split("/")[-1][:-4],
                [(*row[:4], source.classes[int(row[4])]) for row in split.layer(at).tolist()],
            )
            for at, path in enumerate(split.files)
        ]
        for name, split in source.splits.items()
    }


def expected(splits=SPLITS):
    return {name: [(f"p{index}", boxes_of(index)) for index in own] for name, own in splits.items()}


def keys(source, *settings):
    plan = make_plan(config_from([f"data.source={source}", *settings]))
    return {job.key for job in plan.jobs.values()}


@pytest.mark.parametrize("splits", [SPLITS, WHOLE], ids=["given", "drawn"])
def test_the_three_formats_give_the_same_prepared_bytes(tmp_path, splits):
    results = []
    for make in (voc, coco, yolo):
        config, folder = (
            DataConfig(source=str(make(tmp_path / make.__name__, splits=splits))),
            tmp_path / "out",
        )
        info = prepare_data(config, folder, 32, task="detection")
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".npy", ".bin")}
        names = json.loads((folder / "test-names.json").read_text())
        stems = [name[-6:-4] for name in names["names"]]
        results.append((files, stems, json.loads((folder / "data.json").read_text()) | {"reading": []}))
        assert info.classes == CLASSES and {"train-boxes.npy", "test-images.bin"} <= set(files)
        if make is coco:
            assert names["image_ids"] == [100 - int(stem[1]) for stem in stems]
            assert names["category_ids"] == [1, 4, 7]
        shutil.rmtree(folder)
    assert results[0] == results[1] == results[2]


def roboflow_heading(content):
    for category in content["categories"]:
        category["supercategory"] = "animals"
    content["categories"].append({"id": 0, "name": "animals", "supercategory": "none"})


def text_ids(content):
    for item in content["annotations"]:
        item |= {"image_id": str(item["image_id"]), "category_id": float(item["category_id"]), "iscrowd": "0"}


def polygons(content):
    for item in content["annotations"]:
        x, y, width, height = item.pop("bbox")
        item["segmentation"] = [[x, y, x + width, y + 1, x + 1, y + height]]


LAYOUTS = {
    "voc": voc,
    "voc devkit": lambda root: voc(root / "VOCdevkit/VOC2007").parents[1],
    "voc by labelimg": lambda root: voc(root, "{}", "{}", None),
    "voc in splits": lambda root: voc(root, "{}/images", "{}/annotations", None),
    "voc around splits": lambda root: voc(root, "images/{}", "xmls/{}", None),
    "voc with labels together": lambda root: voc(root, "{}", "boxes", None),
    "voc with lists on top": lambda root: voc(root, "img", "marked", "{}.txt"),
    "coco": coco,
    "coco below images": lambda root: coco(root, "images/{}2017"),
    "coco by roboflow": lambda root: coco(root, "{}", "{}/_annotations.coco.json", change=roboflow_heading),
    "coco by cvat": lambda root: coco(root, "images", "annotations/instances_{}.json", change=text_ids),
    "coco by fiftyone": lambda root: coco(root, "{}/data", "{}/labels.json", change=polygons),
    "coco from windows": lambda root: coco(root, "images/{}", "{}.json", "D:\\Work\\images\\{}\\"),
    "coco with any folder": lambda root: coco(root, "shots", "{}.json"),
    "yolo": yolo,
    "yolo by its file": lambda root: yolo(root, names=dict(enumerate(CLASSES)), nc=3) / "data.yaml",
    "yolo by roboflow": lambda root: yolo(root, "{}/images", "{}/labels", "../{}/images"),
    "yolo moved": lambda root: yolo(root, path="/content/datasets/pets"),
    "yolo from windows": lambda root: yolo(root, entry="C:\\Users\\me\\pets\\images\\{}\\"),
    "yolo with a path": lambda root: yolo(root, "pets/images/{}", "pets/labels/{}", path="../datasets/pets"),
    "yolo with lists": lambda root: yolo(root, "images", "labels", "{}.txt", lists="./images/"),
    "yolo by cvat": lambda root: yolo(root, "obj_{}_data", "obj_{}_data", None, lists="data/obj_{}_data/"),
    "yolo by labelimg": lambda root: yolo(root, "{}", "{}", None),
    "yolo without a file": lambda root: yolo(root, entry=None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_boxes(root, read, layout):
    source = read(LAYOUTS[layout](root))
    assert found(source) == expected() and source.classes == CLASSES
    assert layout.split()[0].upper() in source.reading[0] and "Boxes: 18 in 10 pictures" in source.reading[1]


UNSPLIT = {
    "voc": lambda root: voc(root, lists=None),
    "voc by cvat": lambda root: voc(root, splits={"default": range(10)}),
    "coco": lambda root: coco(root, "images", "annotations.json", splits=WHOLE) / "annotations.json",
    "coco's val alone": lambda root: (
        coco(root, splits={"val": range(10)}) / "annotations/instances_val2017.json"
    ),
    "coco by label studio": lambda root: coco(root, "images", "result.json", "/data/upload/3/", WHOLE),
    "coco by cvat": lambda root: coco(
        root, "images/{}", "annotations/instances_{}.json", "", {"default": range(10)}
    ),
    "yolo by label studio": lambda root: yolo(root, "images", "labels", None, WHOLE),
    "yolo that validates on train": lambda root: yolo(root, splits=WHOLE, val="images/train"),
    "yolo by roboflow": lambda root: yolo(
        root, "{}/images", "{}/labels", "../{}/images", WHOLE, test="../test/images"
    ),
}


@pytest.mark.parametrize("layout", UNSPLIT)
def test_a_layout_without_splits_is_one(root, read, layout):
    assert found(read(UNSPLIT[layout](root))) == expected(WHOLE)


@pytest.mark.parametrize("make", [voc, coco, yolo, LAYOUTS["yolo by cvat"]])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_read_the_same_as_windows_saves_them(root, read, make, encoding):
    for path in make(root).rglob("*.*"):
        if path.suffix != ".png":
            text = '<?xml version="1.0" encoding="UTF-8"?>\n' * (path.suffix == ".xml") + path.read_text(
                "utf-8"
            )
            path.write_bytes((text + "\n\n").replace("\n", " \r\n").encode(encoding))
    assert found(read(root)) == expected()


def test_vocs_extras_change_nothing(root, read):
    voc(root)
    write(root / "ImageSets/Main/trainval.txt", "".join(f"p{index}\n" for index in range(8)))
    write(root / "ImageSets/Main/cat_train.txt", "p0  1\np1 -1\n")
    write(
        root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\némeu:::\ncat:::\ndog:::"
    )
    picture(root / "SegmentationClass", 1)
    part = xml_of("", None, [(1, 1, 2, 2, "head")]).splitlines()[2].replace("object", "part")
    edit(root / XML, "<object>", f"<object>{part}<difficult>1</difficult>")
    edit(root / XML, "<annotation>", '<annotation xmlns="urn:tool">')
    edit(root / XML, "p1.png", "p2.png")
    edit(root / XML, "<width>64", "<width>0")
    edit(root / XML, "20.25", " 20,25 ")
    write(root / "Annotations/p2.xml", xml_of("", None, boxes_of(2)))
    (root / "Annotations/p3.xml").rename(root / "Annotations/p3_checked.xml")  # found by its <filename>
    for name in ("train", "trainval"):
        edit(root / f"ImageSets/Main/{name}.txt", "p3", "p3_checked")
    source = read(root)
    assert found(source) == expected() and source.classes == ["émeu", "cat", "dog"]
    assert "difficult (1) count like any other" in source.reading[0]
    (root / "ImageSets/Main/train.txt").unlink()
    (root / "ImageSets/Main/cat_train.txt").unlink()
    assert found(read(root)) == expected()  # trainval, less val


def test_voc_with_only_each_classs_lists(root, read):
    voc(root, lists=None)
    for split, indices in SPLITS.items():
        for name, own in (("cat", indices[:-1]), ("dog", indices[1:])):
            write(root / f"ImageSets/Main/{name}_{split}.txt", "".join(f"p{index}.png -1\n" for index in own))
    assert found(read(root)) == expected()


def test_voc_years_are_joined(root, read):
    voc(root / "VOC2007", splits={"train": range(3), "test": range(8, 10)})
    voc(root / "VOC2012", splits={"train": range(3, 6), "val": range(6, 8)})
    write(root / "VOC2012/ImageSets/Main/test.txt", "withheld\n")
    assert found(read(root)) == expected()


def test_voc_leaves_out_what_is_not_labelled_or_not_listed(root, read, caplog):
    voc(root, splits={"test": range(8, 10), "val": range(6, 8)})
    voc(root, lists=None, splits={"train": range(6)})
    assert found(read(root)) == expected()
    write(root / "ImageSets/Main/train.txt", "p0\np1\np2")
    assert len(read(root).splits["train"].files) == 3 and "no split's list (3)" in caplog.text
    write(root / "ImageSets/Main/val.txt", "")
    assert set(read(root).splits) == {"train", "test"} and "val split has no labels" in caplog.text
    shutil.rmtree(root / "ImageSets")
    picture(root / "JPEGImages", 10)
    assert found(read(root)) == expected(WHOLE) and "p10.png" in caplog.text


def test_cocos_other_files_crowds_and_a_test_split_without_labels(root, read, caplog):
    coco(root, change=lambda content: content["annotations"][0].update(iscrowd=1))
    shutil.copy(root / JSON, root / "annotations/person_keypoints_train2017.json")
    write(root / "annotations/instances_test2017.json", '{"images": [{"id": 1, "file_name": "gone.png"}]}')
    source = read(root)
    assert set(source.splits) == {"train", "val"} and "test split has no labels" in caplog.text
    assert source.splits["train"].layer(5)[:, 5].tolist() == [0, 1]


def test_yolos_other_rows_and_a_download_that_is_not_run(root, read):
    yolo(root, download=f"open('{root}/ran', 'w')")
    first, second = (root / TXT).read_text().splitlines()
    write(root / TXT, f"{first} 0.87\n# checked\n{second.replace('.', ',')}\n")
    write(
        root / "labels/train/p0.txt",
        "0.0,0,0,0.180328,0.1,0.05,0.276596\n" + rows_of((61, 47), boxes_of(0)[1:]),
    )
    write(root / "labels/train/p4.txt", "")
    source = read(root)
    assert found(source) == expected() and "confidence" in source.reading[0] and not (root / "ran").exists()


def test_a_labelling_tools_classes_must_agree_with_the_yaml_file(root, read):
    write(yolo(root) / "labels/train/classes.txt", "\n".join(CLASSES))
    assert found(read(root)) == expected()
    write(root / "labels/train/classes.txt", "\n".join(CLASSES[::-1]))
    with pytest.raises(InputError, match="has the classes in another order"):
        read(root)


def test_splits_can_be_named(root, read):
    named = {"monday": range(6), "friday": range(8, 10), "spare": range(6, 8)}
    for make in (voc, coco, lambda root, splits: yolo(root, entry=None, splits=splits)):
        make(root, splits=named)
        names = [f"{day}{'2017' * (make is coco)}" for day in named]
        assert found(read(root, split_folders=names[:2])) == expected(
            {"train": range(6), "test": range(8, 10)}
        )
        assert found(read(root, split_folders=[])) == expected(WHOLE)
        with pytest.raises(InputError, match="has no folder, list or file 'sunday'"):
            read(root, split_folders=["sunday"])
        shutil.rmtree(root)


FAULTS = [
    (voc, XML, "<xmax>64", "<xmax>66", r"p1.xml, object 2: .*\(66, 48\) reaches outside"),
    (voc, XML, "<xmin>0", "<xmin>30", "p1.xml, object 1: .* inverted"),
    (voc, XML, "<xmin>0", "<xmin>nan", "p1.xml, object 1: .*NaN"),
    (voc, XML, "<xmin>0</xmin>", "", "p1.xml, object 1: a coordinate is missing"),
    (voc, XML, "<width>64", "<width>128", "p1.xml: gives width 128 and height 48, and .*p1.png has width 64"),
    (voc, XML, "dog", "Dog", "p1.xml, object 1: 'Dog' is an unknown class"),
    (voc, "Annotations/p6.xml", "cat", "cta", "p6.xml, object 1: 'cta' is an unknown class"),
    (voc, XML, "<name>dog</name>", "", "p1.xml, object 1: has no <name>"),
    (voc, XML, "</annotation>", "", "p1.xml: is not valid XML .*line 4"),
    (voc, XML, "<object>", "<object><robndbox/>", "p1.xml, object 1: is rotated"),
    (voc, "JPEGImages/p1.png", None, None, "p1.xml: its picture is missing"),
    (voc, XML, None, None, "train.txt, line 2: 'p1' has no XML file"),
    (coco, JSON, '"category_id": 1,', '"category_id": 2,', r"annotation 0 \(p5.png\): .* unknown class"),
    (coco, JSON, '"image_id": 95', '"image_id": 5', "annotation 0: has the image_id 5"),
    (coco, JSON, "55.75", "-5", r"annotation 0 \(p5.png\): .* inverted"),
    (coco, JSON, "55.75", "NaN", "annotation 0 .*NaN"),
    (coco, JSON, "55.75", "76", "annotation 0 .* outside"),
    (coco, JSON, "55.75, ", "", "annotation 0 .* has no bbox"),
    (coco, JSON, '"id": 96', '"id": 95', "two of the images have the id 95"),
    (coco, JSON, "p4.png", "p3.png", "image 97: is .*p3.png, as is image 96"),
    (coco, JSON, '"width": 76', '"width": 38', "image 95: gives width 38"),
    (coco, JSON, '"annotations"', "annotations", "line 1: is not valid JSON"),
    (coco, "train2017/p1.png", None, None, "image 99: its picture 'p1.png' is missing"),
    (yolo, TXT, "1 0.0", "3 0.0", "p1.txt, line 1: 3 is an unknown class"),
    (yolo, TXT, "0.187500", "12", "p1.txt, line 1: .* looks like pixels"),
    (yolo, TXT, "0.187500", "0.5", "p1.txt, line 1: .* outside"),
    (yolo, TXT, "0.187500", "nan", "p1.txt, line 1: .*NaN"),
    (yolo, TXT, " 0.187500", "", "p1.txt, line 1: .* is no box"),
    (yolo, "images/train/p1.png", None, None, "p1.txt: its picture is missing"),
    (yolo, "labels/val", None, None, "no picture of its val split has a box"),
    (yolo, "labels", None, None, "no picture of its t.* Put p0.txt beside it"),
    (yolo, "data.yaml", "images/val", "images/vall", "val: images/vall does not exist"),
    (yolo, "data.yaml", "names", "nc: 4\nnames", "nc: is 4, and 3 classes"),
    (LAYOUTS["yolo with lists"], "images/p1.png", None, None, "train.txt, line 2: the picture .* is missing"),
    (LAYOUTS["yolo by labelimg"], "classes.txt", "dog", "\ndog", "classes.txt, line 2: is empty"),
]


@pytest.mark.parametrize(("make", "file", "old", "new", "message"), FAULTS, ids=[each[-1] for each in FAULTS])
def test_a_fault_is_named(root, read, make, file, old, new, message):
    path = make(root) / file
    if old:
        edit(path, old, new)
    else:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(InputError, match=message):
        read(root)


def test_boxes_are_clipped_or_dropped_at_the_margins(root, read):
    boxes = [(-1, 2, 65, 9, "cat"), (5, 5, 5, 9, "dog")]
    write(voc(root) / XML, xml_of("p1.png", None, boxes))
    source = read(root)
    assert found(source)["train"][1] == ("p1", [(0, 2, 64, 9, "cat")])
    assert "clipped to their pictures: 1" in source.reading[1] and "p1.xml, object 2" in source.reading[2]
    write(root / XML, xml_of("p1.png", None, [(-30, 2, 90, 9, "cat"), (70, 5, 80, 9, "dog")]))
    assert found(read(root, clip_boxes=True))["train"][1] == ("p1", [(0, 2, 64, 9, "cat")])


def test_shares_in_place_of_pixels_are_refused(root, read):
    picture(root, 0)
    write(root / "p0.xml", xml_of("p0.png", None, [(0.1, 0.2, 0.5, 0.9, "cat")]))
    with pytest.raises(InputError, match=r"between 0 and 1. Give them in pixels"):
        read(root)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_turn_with_their_picture(root, read, orientation):
    pixels, exif = np.zeros((20, 30, 3), np.uint8), Image.Exif()
    pixels[2:7, 4:15], exif[274] = 255, orientation
    save_image(root / "a.png", pixels, exif=exif)
    write(root / "a.xml", xml_of("a.png", (30, 20), [(4, 2, 15, 7, "cat")]))
    with pytest.raises(InputError, match=r"a.png is turned by its EXIF data\nSet data.box_frame"):
        read(root)
    seen = np.asarray(ImageOps.exif_transpose(Image.open(root / "a.png")))[..., 0]
    rows, columns = np.nonzero(seen)
    box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, "cat")
    assert found(read(root, box_frame="stored")) == {"train": [("a", [box])]}
    write(root / "a.xml", xml_of("a.png", seen.shape[::-1], [box]))
    assert found(read(root, box_frame="upright" if orientation < 5 else None)) == {"train": [("a", [box])]}
    write(root / "a.txt", rows_of(seen.shape[::-1], [box]))
    write(root / "classes.txt", "cat")
    assert found(read(root, box_format="yolo")) == {"train": [("a", [box])]}


def test_two_formats_are_asked_about(root, read):
    yolo(coco(root, "images/{}", "annotations/instances_{}.json"))
    with pytest.raises(InputError, match=r"Set data.box_format to coco or yolo"):
        read(root)
    assert found(read(root, box_format="coco")) == found(read(root / "data.yaml")) == expected()
    with pytest.raises(InputError, match="has no labels as voc"):
        read(root, box_format="voc")


@pytest.mark.parametrize(
    ("make", "file", "old", "new"),
    [
        (voc, XML, "20.25", "21"),
        (voc, "ImageSets/Main/train.txt", "p1\n", ""),
        (coco, JSON, "20.25", "19"),
        (yolo, TXT, "1 0.0", "0 0.0"),
        (yolo, "data.yaml", "dog", "wolf"),
        (LAYOUTS["yolo by labelimg"], "classes.txt", "dog", "wolf"),
    ],
)
def test_a_changed_label_or_picture_changes_the_keys_and_a_move_does_not(root, make, file, old, new):
    before = keys(make(root), "task=detection")
    root = root.rename(root.with_name("moved"))
    assert keys(root, "task=detection") == before
    edit(root / file, old, new)
    assert (relabelled := keys(root, "task=detection")).isdisjoint(before)
    save_image(next(root.rglob("p0.png")), noise(47, 61, 3, seed=99))
    assert keys(root, "task=detection").isdisjoint(relabelled)


@pytest.mark.parametrize(
    "layout",
    [
        "voc",
        "voc devkit",
        "voc by labelimg",
        "voc in splits",
        "coco",
        "coco by roboflow",
        "yolo",
        "yolo by its file",
        "yolo by roboflow",
        "yolo by labelimg",
    ],
)
def test_boxes_are_not_taken_for_classes(root, layout):
    with pytest.raises(InputError, match="Set task=detection"):
        keys(LAYOUTS[layout](root), "model.name=resnet18", "model.weights=pretrained")


@pytest.mark.parametrize("form", ["{kind}", "{split}/{kind}", "{kind}/{split}", "{split}_{kind}"])
def test_masks_are_not_taken_for_a_class(root, form):
    for index, split in enumerate(("train", "val")):
        for kind in ("images", "masks"):
            picture(root / form.format(split=split, kind=kind), index)
    with pytest.raises(InputError, match="Set task=segmentation"):
        keys(root)


def test_classes_may_have_such_names_or_boxes_beside_them(root):
    class_folders(root / "faces", classes=("mask_images", "no_mask_images", "plain_images"))
    class_folders(root / "named", classes=("images", "masks"))
    for path in class_folders(root / "imagenet", classes=("bus", "train")):
        write(path.with_suffix(".xml"), xml_of(path.name, None, []))
    assert keys(root / "faces") and keys(root / "imagenet") and keys(root / "named", "data.split_folders=[]")
