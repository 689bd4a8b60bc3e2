"""Tags, columns of 0 and 1, and numbers, from tables and arrays."""

import numpy as np
import pytest
from PIL import Image

from hyperprune.config.data import DataConfig
from hyperprune.data.info import labels_path
from hyperprune.data.prepare import prepare_data
from hyperprune.data.sources import read_source
from hyperprune.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 8, 8), np.uint8)
PETS = ["cat", "dog"], [[1, 1], [1, 0], [0, 0], [0, 1]]


def _table(folder, text):
    """Rows are separated by ` / `, and their files are the letters a to d."""
    for name, pixels in zip("abcd", PIXELS, strict=False):
        Image.fromarray(pixels).save(folder / f"{name}.png")
        text = text.replace(f"@{name}", f"{name}.png")
    (folder / "t.csv").write_text(text.replace(" / ", "\n"))
    return str(folder / "t.csv")


def _read(folder, task, text, **settings):
    (folder / "scratch").mkdir()
    config = DataConfig(_table(folder, text), **settings)
    source = read_source(config, folder / "scratch", None, False, None, task)
    return source.classes, source.splits["train"].labels.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "path,tags / @a,cat;dog / @b,cat / @c, / @d,dog",
        "image_name,label / @a,cat dog / @b,cat / @c, / @d,dog",
        'path,labels / @a,"dog, cat" / @b,cat / @c, / @d,dog',
        "id;file;animals / 1;@a;cat|dog / 2;@b;cat / 3;@c; / 4;@d;dog",
        "path,tags / @a,\"['cat', 'dog']\" / @b,['cat'] / @c,[] / @d,['dog']",
        'path,tags / @a,"[""cat"",""dog""]" / @b,"[""cat""]" / @c,[] / @d,"[""dog""]"',
        "path,tags / @a,['cat' 'dog'] / @b,['cat'] / @c,[] / @d,['dog']",
        "path,tag / @a,cat / @b,cat / @a,dog / @c, / @d,dog",
        "id,path,cat,dog,age / 0,@a,1,1,7 / 1,@b,1,0,3 / 2,@c,0,0,5 / 3,@d,0,1,9",
        ",path,cat,dog / 0,@a,True,1.0 / 1,@b,TRUE,0.0 / 2,@c,false,0.0 / 3,@d,no,1.0",
        "path,cat,dog / @a,1.0e+00,1.0e+00 / @b,1.0e+00,0.0e+00 / @c,0.0e+00,0.0e+00 / @d,0.0e+00,1.0e+00",
    ],
)
def test_the_ways_to_write_tags(tmp_path, text):
    assert _read(tmp_path, "multilabel", text) == PETS


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("path,tags / @a,traffic light;train / @b,train", ["traffic light", "train"], [[1, 1], [0, 1]]),
        ("path,tags / @a,2 10 / @b,10 / @c,3.0", ["2", "3", "10"], [[1, 0, 1], [0, 0, 1], [0, 1, 0]]),
        ('path,labels / @a,"[0, 1, 1]" / @b,"[1, 0, 0]"', ["0", "1", "2"], [[0, 1, 1], [1, 0, 0]]),
        (
            "path,train,bus,split / @a,1,0,train / @b,0,1,train / @c,0,1,test",
            ["train", "bus"],
            [[1, 0], [0, 1]],
        ),
    ],
)
def test_tags_that_look_like_something_else(tmp_path, text, names, rows):
    assert _read(tmp_path, "multilabel", text) == (names, rows)


@pytest.mark.parametrize(
    "text",
    [
        "path,x,y / @a,1250.5,-0.25 / @b,3,1e-4",
        "path;x;y / @a;1250,5;-0,25 / @b;3;1,0E-04",
        'image_id,path,x,y,note / 7,@a,"1,250.5",−0.25,fine / 9,@b,3,.0001,dark',
        "path;x;y / @a;1.250,50;-0,25 / @b;3;0,0001",
    ],
)
def test_the_ways_to_write_numbers(tmp_path, text):
    assert _read(tmp_path, "regression", text) == (["x", "y"], [[1250.5, -0.25], [3, 1e-4]])


@pytest.mark.parametrize(
    ("task", "text", "setting", "value", "rows"),
    [
        ("regression", 'path,price / @a,"1,250" / @b,3', "decimal", "comma", [[1.25], [3]]),
        ("regression", "path;price / @a;1.250 / @b;3", "decimal", "comma", [[1250], [3]]),
        ("regression", "n,path,kg / 1,@a,5 / 2,@b,9 / 3,@c,5", "label_column", ["kg"], [[5], [9], [5]]),
        ("multilabel", "path,tags / @a,red fox / @b,cat", "tag_separator", "none", [[0, 1], [1, 0]]),
        (
            "multilabel",
            "path,tags / @a,a/b / @b,a / @c,b",
            "tag_separator",
            "slash",
            [[1, 1], [1, 0], [0, 1]],
        ),
        ("multilabel", 'path,tags / @a,"a, b;c" / @b,c', "tag_separator", "semicolon", [[1, 1], [0, 1]]),
        ("multilabel", "path,tags,seen / @a,a;b,1 / @b,a,0", "label_column", "tags", [[1, 1], [1, 0]]),
        ("multilabel", "path,tags / @a,a;b / @b,NaN", "missing_labels", "zero", [[1, 1], [0, 0]]),
    ],
)
def test_two_readings_ask_for_a_setting(tmp_path, task, text, setting, value, rows):
    with pytest.raises(InputError, match=f"data.{setting}"):
        _read(tmp_path, task, text)
    (tmp_path / "scratch").rmdir()
    assert _read(tmp_path, task, text, **{setting: value})[1] == rows


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("multilabel", "path,a,b / @a,1,-1 / @b,0,1", "line 2: has '-1' for 'b'; set data.missing_labels"),
        ("multilabel", "path,a,b / @a,1, / @b,0,1", "line 2: has '' for 'b'; set data.missing_labels"),
        ("multilabel", "path,tags / @a,Cat;dog / @b,cat", "spell them alike"),
        ("multilabel", "path,tags / @a,cat;dog\x1b / @b," + "cat;" * 100, "line 2: .* control character"),
        ("multilabel", "path,a,b,c / @a,1,0,1 / @b,0,1,1 / @c,0,2,0", "line 4: has '2' for 'b'"),
        ("regression", "path,kg / @a,1.5 / @b,", "line 3: .*data.missing_labels"),
        ("regression", "path,kg / @a,1.5 / @b,2 kg", "line 3: has '2 kg'"),
        ("regression", "path,kg / @a,1.5 / @a,2.5", "line 3: has the image of line 2"),
        ("classification", "path,tags / @a,cat;dog / @b,cat / @c,dog", "task=multilabel"),
        ("classification", "path,label / @a,cat / @a,dog", "task=multilabel"),
        ("classification", "path,cat,dog / @a,1,0 / @b,1,1", "task=multilabel"),
        ("classification", "path,label / @a,1.5 / @b,2.5", "task=regression"),
    ],
)
def test_mistakes_are_explained(tmp_path, task, text, message):
    with pytest.raises(InputError, match=message):
        _read(tmp_path, task, text)


def _prepared(folder, task, labels, pixels=PIXELS, **settings):
    np.savez(
        folder / "d.npz", x_train=pixels[:50], y_train=labels[:50], x_test=pixels[50:], y_test=labels[50:]
    )
    info = prepare_data(DataConfig(str(folder / "d.npz"), **settings), folder / "out", 8, task=task)
    return info, {split: np.load(labels_path(folder / "out", split)) for split in info.counts}


@pytest.mark.parametrize("mark", [np.nan, -1])
def test_unknown_numbers_are_asked_about_and_then_left_out(tmp_path, mark):
    ages = np.where(np.arange(60) % 10 == 3, mark, np.arange(60.0))
    with pytest.raises(InputError, match=r"x_train\[3\].*data.missing_labels=drop"):
        _prepared(tmp_path, "regression", ages)
    _, labels = _prepared(tmp_path, "regression", ages, missing_labels="drop")
    assert sorted(np.concatenate([*labels.values()])[:, 0]) == [age for age in range(60) if age % 10 != 3]


def test_copies_stay_in_one_split_and_units_come_from_training(tmp_path):
    pixels = PIXELS[[*range(25), *range(24), 59, *range(50, 60)]]  # each twice, and one of the test split
    info, labels = _prepared(tmp_path, "regression", np.arange(60.0), pixels, validation=0.3)
    train, val = (set(labels[split][:, 0].tolist()) for split in ("train", "val"))
    assert train | val == set(range(49)) and val and not {x % 25 for x in train} & {x % 25 for x in val}
    assert info.units == {
        "mean": pytest.approx([np.mean([*train])]),
        "std": pytest.approx([np.std([*train])]),
    }
    assert not info.augmentation.padding


def test_a_rare_label_is_kept_for_training_and_its_absence_is_said(tmp_path):
    flags = np.stack([np.arange(60) % 2, np.arange(60) == 7], 1)
    info, labels = _prepared(tmp_path, "multilabel", flags, validation=0.5, limit=6)
    assert labels["train"][:, 1].any()
    assert "Labels that no test example has, which are left out of that split's mAP: 1." in info.reading


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("multilabel", np.arange(60) % 3, "task=classification"),
        ("multilabel", np.zeros((60, 2)), "no training example has any label"),
        ("regression", np.full(60, 0.1), "nothing to learn"),
        ("regression", 1.7e9 + np.arange(60.0), "Subtract a constant"),
        ("regression", np.array(["1"] * 60), "holds text"),
        ("classification", np.ones((60, 2)), "task=multilabel"),
        ("classification", np.arange(60) / 7, "task=regression"),
    ],
)
def test_arrays_that_cannot_be_learnt(tmp_path, task, labels, message):
    with pytest.raises(InputError, match=message):
        _prepared(tmp_path, task, labels)
