import os
import tracemalloc

import pytest
import torch

from commands import unmanaged
from data.samples import as_inputs, noise, save_image, whole
from hyperprune.config.data import Columns
from hyperprune.datasets.table import list_table
from hyperprune.errors import InputError
from hyperprune.plan.fingerprints import fingerprint

PLAIN = "path,label,split\nimg/a.png,cat,train\nimg/b.png,café,train\nimg/é f.png,cat,test\n"
NOTED = "path,label,notes\nimg/a.png,cat,one\nimg/b.png,dog,two\nimg/é f.png,cat,three\n"


@pytest.fixture
def write(tmp_path):
    for seed, name in enumerate(["a", "b", "é f"]):
        save_image(tmp_path / f"img/{name}.png", noise(6, 6, 3, seed=seed))
    (tmp_path / "link.png").symlink_to("img/a.png")

    def table(text, encoding="utf-8"):
        (tmp_path / "set.csv").write_text(text, encoding, newline="")
        return tmp_path / "set.csv"

    return table


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8"),
        (PLAIN.replace("\n", "\r\n"), "utf-8-sig"),
        (PLAIN.replace("\n", "\r"), "cp1252"),
        (PLAIN.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + PLAIN.replace(",", ";"), "utf-8"),
        ("Pets, 2024,\n,,\n# by hand\n" + PLAIN.replace("\n", ",,\n\n"), "utf-8"),
        (PLAIN.replace(",", " , ").replace("cat", '"cat"'), "utf-8"),
        (PLAIN.replace("/", "\\"), "utf-8"),
        (PLAIN.replace("é", "e\u0301"), "utf-8"),
        (PLAIN.replace("path,label,split", "File Name,Class,Set").replace("train", "Training"), "utf-8"),
        (PLAIN.replace("path,label,split", "Bild,Tier,Teil"), "utf-8"),
        (PLAIN.partition("\n")[2], "utf-8"),
        (PLAIN + PLAIN, "utf-8"),
        (PLAIN, "utf-16-le"),
        (PLAIN, "utf-16-be"),
        (PLAIN.replace("\n", "\r\r\n"), "utf-8"),
        (PLAIN.replace(",", "  "), "utf-8"),
        ('"Pets" of 2024\n# ' + PLAIN, "utf-8"),
        (PLAIN.replace("split", "data_split").replace("test", "Test set"), "utf-8"),
        (PLAIN.replace("split", "is_test").replace("train", "FALSE").replace(",test", ",TRUE"), "utf-8"),
        (PLAIN.replace("split", "isTrain").replace(",train", ",1").replace("test", "0"), "utf-8"),
        (PLAIN.replace("\n", ',"a note,\nin two lines"\n'), "utf-8"),
        (PLAIN + "img/../img/a.png,cat,train", "utf-8"),
        (",split,label,file\n0,train,cat,img/a.png\n1,train,café,img/b.png\n2,test,cat,img/é f.png", "utf-8"),
    ],
)
def test_tables_as_people_save_them(write, tmp_path, text, encoding):
    assert {split: list(own) for split, own in list_table(write(text, encoding)).splits.items()} == {
        "train": [(f"{tmp_path}/img/a.png", "cat"), (f"{tmp_path}/img/b.png", "café")],
        "test": [(f"{tmp_path}/img/é f.png", "cat")],
    }


@pytest.mark.parametrize("ten", ["10", "10.0", '"10,00"', "1.00E+01", "010"])
def test_numbers_sort_as_numbers(prepare, write, ten):
    data = prepare(write(PLAIN.replace("cat", ten).replace("café", "2")), validation=0)
    inputs, labels = whole(data, "test")
    assert (data.info.classes, labels.tolist()) == (["2", "10"], [1])
    assert torch.equal(inputs, as_inputs(noise(1, 6, 6, 3, seed=2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ("path,label\n", "lists no images"),
        ("PK\x03\x04", "save it as CSV"),
        (PLAIN.replace("b.png", "gone.png"), "line 3: there is no file 'img/gone.png'"),
        (PLAIN.replace("café", ""), "line 3: has no label"),
        (PLAIN.replace("café", "#N/A"), "line 3: has no label"),
        (PLAIN.replace("café", "1.000"), "line 3: the label '1.000' is neither"),
        (PLAIN.replace("café", "1 200"), "line 3: the label '1 200' is neither"),
        (PLAIN.replace("café", "-1"), "line 3: the label '-1' is neither"),
        (PLAIN.replace("café", "Cat"), "line 3: the label 'Cat' is 'cat' on line 2"),
        (PLAIN.replace("café", "big, cat"), "line 3: has 4 cells"),
        (PLAIN.replace("café", '"café'), "line 3: .* quote"),
        (PLAIN.replace("test", "tset"), "line 4: the split is 'tset'"),
        (PLAIN + "img/a.png,cat,test", "line 5: has the image of line 2"),
        (PLAIN + "img/../img/a.png,cat,test", "line 5: has the image of line 2, with another split"),
        (PLAIN + "link.png,café,train", "line 5: has the image of line 2, with another label"),
        (PLAIN.replace(",café", ""), "line 3: has 2 cells, not 3"),
        (NOTED.replace("one", '"blurry'), "line 2: a quote is not closed"),
        (NOTED.replace("one", '"blurry').replace("two", '5"'), "line 2: a quote takes in the next rows"),
        (PLAIN.replace("split", "mode").replace("café,train", "café,"), "line 3: the split is ''"),
        (PLAIN.replace("café,train", "café,not_train"), "line 3: the split is 'not_train'"),
        (
            PLAIN.replace("split", "mode").replace("t,train", "t,unseen").replace("test", "unseen"),
            "line 2: the split",
        ),
        (PLAIN.replace("train", "val"), "lists no training images"),
        (PLAIN.replace("img/b.png", "#N/A"), "line 3: there is no file '#N/A'"),
        ("img/a.heic,eel\nimg/b.png,cat\n", "line 1: there is no file 'img/a.heic'"),
        ("img/a.png,\nimg/b.png,1\n", "line 1: has no label"),
        ("path,colour,size\nimg/a.png,red,big\n", "which column has the labels"),
        ("path,label,label\nimg/a.png,red,big\n", "two columns named 'label'"),
    ],
)
def test_bad_tables_name_the_line(write, text, message):
    with pytest.raises(InputError, match=message):
        list_table(write(text))


@pytest.fixture
def forty(tmp_path):
    """A table of 40 pictures, from its header and a function that gives each row's other cells."""
    for i in range(40):
        save_image(tmp_path / f"{i}.png", noise(8, 8, 3, seed=i))

    def table(header, cells):
        (tmp_path / "set.csv").write_text("\n".join([header, *(f"{i}.png,{cells(i)}" for i in range(40))]))
        return tmp_path / "set.csv"

    return table


def pet(i):
    return ("cat", "dog")[i % 2]


PETS = {"train": [pet(i) for i in range(40)]}
HELD = {"train": PETS["train"][:30], "val": PETS["train"][30:]}


def labels_of(table, **columns):
    splits = list_table(table, None, Columns(**columns)).splits
    return {split: [label for _, label in entries] for split, entries in splits.items()}


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("filename,species", pet, PETS),
        ("path,class_id,class_name", lambda i: f"{i % 2},{pet(i)}", PETS),
        ("path,category,label,fold", lambda i: f"pet,{pet(i)},{i % 5}", PETS),
        ("path,label,notes", lambda i: f"{pet(i)},{'test shot' if i == 3 else ''}", PETS),
        ("path,mask,label", lambda i: f"{39 - i}.png,{pet(i)}", PETS),
        ("path,label,data_split", lambda i: f"{pet(i)},{'train' if i < 30 else 'eval'}", HELD),
        ("path,has_crack", lambda i: i % 2, {"train": ["0", "1"] * 20}),
        ("", lambda i: ("train", "train", "train", "bus")[i % 4], {"train": (["train"] * 3 + ["bus"]) * 10}),
        ("path,label", lambda i: ("dog", "hot dog")[i % 2], {"train": ["dog", "hot dog"] * 20}),
    ],
)
def test_one_reading_needs_no_setting(forty, header, cells, expected):
    assert labels_of(forty(header, cells)) == expected


@pytest.mark.parametrize(
    ("header", "cells", "setting", "expected"),
    [
        ("filename,x,y,species", lambda i: f"{i},{i % 5},{pet(i)}", {"label": "Species"}, PETS),
        ("path,class,target", lambda i: f"pet,{pet(i)}", {"label": "target"}, PETS),
        ("", lambda i: f"16,{pet(i)}", {"label": "3"}, PETS),
        ("left,right,label", lambda i: f"{39 - i}.png,{pet(i)}", {"path": "left"}, PETS),
        ("filename,width", lambda i: 16 + i % 2, {"label": "width"}, {"train": ["16", "17"] * 20}),
        ("path,age", lambda i: i // 2, {"label": "2"}, {"train": [str(i // 2) for i in range(40)]}),
        ("path,note", lambda i: f"no{i}", {"label": "note"}, {"train": [f"no{i}" for i in range(40)]}),
        (
            "path,labels",
            lambda i: ("a", "b", "a b", "a")[i % 4],
            {"label": "labels"},
            {"train": ["a", "b", "a b", "a"] * 10},
        ),
        ("path,label,is_valid", lambda i: f"{pet(i)},{i >= 30}", {"split": "is_valid"}, HELD),
        ("path,label,is_valid", lambda i: f"{pet(i)},{i >= 30}", {"split": "none"}, PETS),
        ("path,label,partition", lambda i: f"{pet(i)},{i % 3}", {"split": "none"}, PETS),
        ("path,label,a,b", lambda i: f"{pet(i)},test,{'train' if i < 30 else 'val'}", {"split": "b"}, HELD),
    ],
)
def test_two_readings_need_a_setting(forty, header, cells, setting, expected):
    table = forty(header, cells)
    with pytest.raises(InputError, match=f"[Ss]et data.{next(iter(setting))}_column"):
        list_table(table)
    assert labels_of(table, **setting) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": "breed"}, "no column 'breed'. Its headers are 'path', 'label'"),
        ({"split": "3"}, "a number from 1 to 2"),
        ({"label": "label", "split": "2"}, "must differ"),
    ],
)
def test_a_wrong_column_setting_is_named(forty, columns, message):
    with pytest.raises(InputError, match=message):
        labels_of(forty("path,label", pet), **columns)


@pytest.mark.slow
def test_the_command_asks_for_columns_and_says_what_it_took(forty, tmp_path):
    forty("filename,x,y,species,is_valid", lambda i: f"{i},{i % 5},{pet(i)},{i >= 30}")
    settings = ["data.source=set.csv", "model.name=convnet", "data.split_column=None"]
    assert "Set data.label_column" in unmanaged(*settings, cwd=tmp_path, until="prepare", status=2)
    printed = unmanaged(*settings, "data.label_column=species", cwd=tmp_path, until="prepare")
    assert "paths from 'filename', labels from 'species'; not used: 'x', 'y', 'is_valid'" in printed


@pytest.mark.parametrize(
    ("tail", "times", "message"),
    [
        ("x", 20_000_000, "line 5: is over 1 MB long"),
        ("\n", 20_000_000, "over 10,000,000 lines"),
        ("x", 200_000, "line 5: .* over 131,072 characters"),
        (None, 600_000_000, "over 500 MB"),
    ],
)
def test_limits_are_met_in_little_memory(write, tail, times, message):
    table = write(PLAIN + (tail or "") * times)
    if tail is None:
        os.truncate(table, times)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            list_table(table)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_the_fingerprint_follows_the_labels_and_the_images(write, tmp_path):
    first = fingerprint("data.source", str(write(PLAIN)))
    assert fingerprint("data.source", str(write(PLAIN.replace(",", ";")))) == first
    assert fingerprint("data.source", str(write(PLAIN.replace("café", "dog")))) != first
    save_image(tmp_path / "img/a.png", noise(7, 7))
    assert fingerprint("data.source", str(write(PLAIN))) != first
