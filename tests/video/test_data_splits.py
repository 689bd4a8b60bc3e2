"""Which clips count as one recording, and what that means for the splits."""

import json
import shutil
from itertools import product

import pytest

from commands import unmanaged
from hyperprune.config.data import DataConfig
from hyperprune.data.video.splits import split_videos
from hyperprune.datasets.video_listing import Entry
from hyperprune.errors import InputError
from video.footage import write_video

CLASSES = ("sit", "wave")
WORDS = [a + b for a, b in product(("al", "bo", "cy", "di"), ("ka", "lo", "mi", "nu", "pe"))]


def named(pattern, recordings=range(20), clips=range(1, 5)):
    """Each name, with the recording that it was cut from."""
    return {
        f"{x}/{pattern}.mp4".format(x=x, r=r, c=c, w=WORDS[r % 20] + x[0], a=10 * c, b=10 * c + 10): (x, r)
        for x, r, c in product(CLASSES, recordings, clips)
    }


def split(names, recording=None, contents=None, **settings):
    """The split of each name. Those under `test/` are the source's own test split."""
    entries = [Entry(name, "", name.removeprefix("test/").partition("/")[0]) for name in names]
    origins = ["test" if name.startswith("test/") else "train" for name in names]
    bodies = [(contents or {}).get(name, name).encode() for name in names]
    rows = split_videos(entries, origins, bodies, DataConfig("clips", **settings), recording).rows
    return {entries[i].name: name for name, indices in rows.items() for i in indices}


@pytest.mark.parametrize(
    "pattern",
    [
        "rec{r:02}/{c:02}",
        "{w}/{c}",
        "{r}/take{c}",
        "cam{c}/{r}",
        "x_rec{r:02}_clip{c:02}",
        "clip{c}-Session {r}",
        "v_{x}_g{r:02}_c{c:02}",
        "{w}_{x}_u_nm_np{c}_fr_goo_{c}",
        "{w}-ab_{r:02}_{a:06}_{b:06}",
        "video{r}_part{c}",
        "video{r}part{c}",
        "{x}_{r}_{c}",
        "{r:03}_cam{c}",
        "{w}_{c:02}",
        "{w} ({c})",
        "x_s{r}_{r}0{c}",
        "{w}_{a}.5-{b}.5",
        "2024-03-{r:02} 10.15.00-Scene-{c:03}",
    ],
)
def test_no_recording_lies_in_two_splits(pattern):
    names = named(pattern)
    found = split(names)
    assert set(found.values()) == {"train", "val", "test"}
    assert len({(names[name], found[name]) for name in names}) == 40


@pytest.mark.parametrize(
    "pattern",
    [
        "{r}",
        "clip ({r})",
        "{x}_{r}",
        "IMG_{r:04}",
        "VID_20240105_1200{r:02}",
        "set2_{r}",
        "all/{r}",
        "{x}ting{r}",
        "a{r}f{r}e",
    ],
)
def test_plainly_numbered_clips_stand_alone(pattern):
    names = named(pattern, range(60), [1])
    assert split(names) == split(names, "none")


@pytest.mark.parametrize(
    "names",
    [
        named("s{r}_a{c}_t{c}"),
        named("{c}_{w}"),
        named("{r}_{w}", clips=[1]) | named("{r}_again", clips=[1]),
        named("kitchen_{c}", [0], range(9)) | named("garden_{c}", [0]),
        named("rec{r}_{c}", [1]),
        named("rec{r}_{c}") | {"test/sit/rec3_9.mp4": None},
        named("{w}_{c}") | {"test/sit/alkas_9.mp4": None},
    ],
)
def test_where_names_are_unclear_or_leak_the_setting_is_asked_for(names):
    with pytest.raises(InputError, match=r"video\.recording"):
        split(names)
    assert len(split(names, "none")) == len(names)


def test_the_setting_says_what_a_recording_is():
    names = named("s{r}_a{c}_t{c}")
    found = split(names, r"s\d+")
    assert len({(names[name][1], found[name]) for name in names}) == 20


@pytest.mark.parametrize(
    ("pattern", "clips"), [("{r}", [1]), ("rec{r}_{c}", [1, 2]), ("{x}_{r}_{c}", [2, 1])]
)
def test_a_further_clip_moves_no_other(pattern, clips):
    names = named(pattern, range(60), clips)
    before = split(names)
    for added in (*named(pattern, range(55, 65), [3]), "sit/another.mp4"):
        assert before.items() <= split(names | {added: None}).items()


def test_copies_follow_their_originals_and_leave_training_if_they_are_tested():
    names = named("{r}", range(40), [1])
    copies = {name.replace("/", "/backup"): name for name in names}
    before, found = split(names), split(names | copies, contents=copies)
    assert before.items() <= found.items() and all(found[a] == found[b] for a, b in copies.items())
    tested = {f"test/sit/{n}.mp4": None for n in range(3)}
    assert "sit/7.mp4" not in split(names | tested, contents={"test/sit/0.mp4": "sit/7.mp4"})
    with pytest.raises(InputError, match="test videos are training videos too"):
        split(names | tested, contents={name: name.removeprefix("test/") for name in tested})


def test_a_copy_under_a_shorter_name_stays_with_the_recording():
    names = named("{w}_{c}")
    copies = {f"sit/{number}.mp4": name for number, name in enumerate(list(names)[:80:4])}
    assert split(names).items() <= split(names | copies, contents=copies).items()


def test_the_limit_drops_no_class():
    names = [*named("{r}", range(40), [1]), "rare/1.mp4"]
    kept = [name for name, place in split(names, limit=3).items() if place == "train"]
    assert sorted(name.partition("/")[0] for name in kept) == ["rare", "sit", "wave"]
    with pytest.raises(InputError, match=r"data\.limit: 2 examples cannot hold all 3 classes"):
        split(names, limit=2)


def test_prepare_keeps_recordings_and_copies_together_and_says_what_it_took(tmp_path):
    for own, name in enumerate(named("rec{r:02}/{c:02}", range(6), [1, 2])):
        write_video(tmp_path / "clips" / name, 3, "mpeg4", own=own)
    for r in range(6):
        shutil.copy(
            tmp_path / f"clips/sit/rec{r:02}/01.mp4", tmp_path / f"clips/sit/best of rec-{'x' * r}-{r:02}.mp4"
        )
    settings = ("data.source=clips", "video.model=tsn", "video.segments=2", "latency.runtime=pytorch")
    printed = unmanaged(
        *settings, "model.name=tinynet", "search.methods=[]", "name=v", cwd=tmp_path, until="prepare"
    )
    for line in (
        "Classes (2): sit, wave",
        "Recordings: 6, by names",
        "Splits: ",
        "3 frames each",
        "no flips",
    ):
        assert line in printed
    files = (tmp_path / "results/v/prepare/data").glob("*-videos.json")
    rows = [(row["name"], file.name) for file in files for row in json.loads(file.read_text())["videos"]]
    assert len(rows) == 30
    assert len({(name.split("/")[1].removesuffix(".mp4")[-2:], place) for name, place in rows}) == 6
