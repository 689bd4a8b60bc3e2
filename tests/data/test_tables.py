import pytest
import torch

from data.samples import as_inputs, noise, save_image, whole
from hyperprune.config.paths import fingerprint
from hyperprune.config.table import list_table
from hyperprune.errors import InputError

PLAIN = "path,label,split\nimg/a.png,cat,train\nimg/b.png,café,train\nimg/é f.png,cat,test\n"


@pytest.fixture
def write(tmp_path):
    for seed, name in enumerate(["a", "b", "é f"]):
        save_image(tmp_path / f"img/{name}.png", noise(6, 6, 3, seed=seed))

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
        (",split,label,file\n0,train,cat,img/a.png\n1,train,café,img/b.png\n2,test,cat,img/é f.png", "utf-8"),
    ],
)
def test_tables_as_people_save_them(write, tmp_path, text, encoding):
    assert list_table(write(text, encoding)).splits == {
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
        ("", "no column of image paths"),
        ("path,label\n", "lists no training images"),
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
        ("img/a.png,\nimg/b.png,1\n", "line 1: has no label"),
        ("path,colour,size\nimg/a.png,red,big\n", "which column has the labels"),
        ("path,label,label\nimg/a.png,red,big\n", "two columns named 'label'"),
    ],
)
def test_bad_tables_name_the_line(write, text, message):
    with pytest.raises(InputError, match=message):
        list_table(write(text))


def test_the_fingerprint_follows_the_labels_and_the_images(write, tmp_path):
    first = fingerprint("data.source", str(write(PLAIN)))
    assert fingerprint("data.source", str(write(PLAIN.replace(",", ";")))) == first
    assert fingerprint("data.source", str(write(PLAIN.replace("café", "dog")))) != first
    save_image(tmp_path / "img/a.png", noise(7, 7))
    assert fingerprint("data.source", str(write(PLAIN))) != first
