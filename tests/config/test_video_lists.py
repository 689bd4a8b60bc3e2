"""List files of videos. Nothing is decoded, so the videos are empty."""

import pytest

from hyperprune.config.data import Columns
from hyperprune.config.video import FilesConfig
from hyperprune.datasets.video_lists import list_videos
from hyperprune.errors import InputError

PLAIN = "folder,frames,label\na 1,6,0\nb,7,1\n"


@pytest.fixture
def read(tmp_path):
    for name in ("a 1", "b", "c", "1", "2", "frames"):
        (tmp_path / name).mkdir()
    for name in ("clip (0).mp4", "b.mp4"):
        (tmp_path / name).touch()

    def listing(train, columns=(), encoding="utf-8", **others):
        for name, text in {"train": train, **others}.items():
            (tmp_path / f"{name}.txt").write_text(text, encoding, newline="")
        return list_videos(tmp_path / "train.txt", FilesConfig(), Columns(**dict(columns)))

    return listing


def rows(listing, split="train"):
    return [(entry.name, entry.frames, entry.label) for entry in listing.splits[split]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "a 1 6 0\r\nb  7\t1 \r\n",
        "a 1,6,0\nb,7.0,1",
        "folder,label,frames\na 1,0,6\nb,1,7",
        "Class ID;Notes;Video;Num Frames\n0;ok;a 1;6\n1;;b;7",
        "# folder frames label\na 1 6 0\nb 7 1",
        "My video list\n\na 1 6 0\nb 7 1",
        "Clips of 2024,,\n,,\n" + PLAIN,
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN + "./b/,7,1",
    ],
)
def test_lists_as_people_save_them(read, text, encoding):
    listing = read(text, encoding=encoding)
    assert rows(listing) == [("a 1", 6, "0"), ("b", 7, "1")] and listing.classes == ["0", "1"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("clip (0).mp4 0\nb.mp4 1\n", [("clip (0).mp4", None, "0"), ("b.mp4", None, "1")]),
        ("label,path\nsit,a 1\nwave,b", [("a 1", None, "sit"), ("b", None, "wave")]),
        ("2 6 1\n1 2 0", [("2", 6, "1"), ("1", 2, "0")]),
        ("1,b,b,6\n2,sit  up,c,2\n3,sit up,1,6", [("b", 6, "b"), ("c", 2, "sit up"), ("1", 6, "sit up")]),
    ],
)
def test_other_forms(read, text, expected):
    assert rows(read(text)) == expected


def test_splits_come_from_a_column_or_from_the_lists_beside(read):
    listing = read("path,label,mode\na 1,0,train\nb,1,train\nc,1,test", val="1 6 0", category="sit\nwave")
    assert (rows(listing, "val"), rows(listing, "test")) == ([("1", 6, "sit")], [("c", None, "wave")])
    assert all(part in listing.reading for part in ("splits from 'mode'", "val.txt", "category.txt"))


def test_columns_may_be_named_by_number(read):
    with pytest.raises(InputError, match=r"frame counts\. Set data\.label_column"):
        read("a 1 1 6\nb 2 7")
    assert rows(read("a 1 0 6\nb 1 7", {"label": "2"})) == [("a 1", 6, "0"), ("b", 7, "1")]


@pytest.mark.parametrize(
    ("train", "others", "message"),
    [
        ("a 1 6 0\nb six 1", {}, "line 2: the frame count is 'six'"),
        ("a 1 6 0\nb 0 1", {}, "line 2: the frame count is '0'"),
        ("a 1 6 0\nb 6 -1", {}, "line 2: the label '-1'"),
        ("a 1 6 0\nb 6 1\nc 6 l", {}, "line 3: l is not among the 2 classes"),
        ("a 1 6 0\ngone 6 1", {}, "line 2: there is no video 'gone'"),
        ("gone 6 1\nb 6 0\nc 6 1", {}, "line 1: there is no video 'gone'"),
        ("gone 6 0\nlost 6 1", {}, "line 1: there is no video 'gone'"),
        ("gone 6 0\nlost 6 3", {}, r"begins 'gone 6 0'.*video\.root"),
        ("0,sit,b,6\n1,N/A,c,6", {}, "line 2: has no label"),
        ("0,Run,b,6\n1,RUN,c,6", {}, "line 2: the label 'RUN' is 'Run' on line 1"),
        (PLAIN + "b,7,0", {}, "line 4: has the video of line 3, with another label"),
        (PLAIN + "c,7", {}, "line 4: has 2 cells"),
        (PLAIN, {"val": "c 6 0\n./b 7 1"}, "line 2: has the video of train.txt, line 3"),
        (PLAIN, {"val": ""}, "val.txt: lists no videos"),
    ],
)
def test_bad_lists_name_the_line(read, train, others, message):
    with pytest.raises(InputError, match=message):
        read(train, **others)
