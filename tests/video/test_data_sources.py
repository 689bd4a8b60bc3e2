"""Folders, lists and generated clips, from the source to batches."""

import re
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hyperprune.config.paths import anchored
from hyperprune.config.video import ClipConfig, FilesConfig, ViewsConfig
from hyperprune.data.video import VideoData, load_clip
from hyperprune.errors import InputError
from hyperprune.plan.fingerprints import fingerprint
from hyperprune.protocols import Replica
from video.footage import prepared, write_frames, write_video

FLOW = ClipConfig(2, "flow")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root = tmp_path_factory.mktemp("my clips")
    for name in ("jump", "sit"):
        for group in range(5):
            for take, frames in enumerate((2, 30)):
                write_video(root / name / f"v_{name}_g0{group}_c0{take}.mp4", frames)
    return root


@pytest.fixture
def root(tmp_path):
    for name in ("a 1", "b", "c", "d"):
        write_frames(tmp_path / name)
    (tmp_path / "train.txt").write_text("a 1 6 0\nb 6 1\n")
    (tmp_path / "val.txt").write_text("c 6 1\nd 6 0\n")
    return tmp_path


def test_recordings_stay_in_one_split(clips, tmp_path):
    data = prepared(clips, tmp_path, validation=0.25)
    assert data.info.counts == {"train": 12, "val": 4, "test": 4} and data.info.shape == (3, 3, 16, 16)
    assert sum(len({name[:-8] for name in data.names(split)}) for split in data.info.counts) == 10


def test_batches_depend_on_neither_cache_nor_rank_nor_restart(clips, tmp_path):
    whole = list(islice(prepared(clips, tmp_path / "cached").feed(5, 1), 5))
    prepared(clips, tmp_path / "decoded", cache_mb=0, workers=1)
    shares = [next(VideoData(tmp_path / "decoded", Replica(rank, 2)).feed(5, 1, start=4)) for rank in (0, 1)]
    assert torch.equal(torch.cat([share.inputs for share in shares]), whole[4].inputs)
    assert torch.equal(torch.cat([share.labels for share in shares]), whole[4].labels)
    assert next(VideoData(tmp_path / "cached", Replica(1, 2)).feed(1, 1)).inputs.shape == (0, 3, 3, 16, 16)


def test_prediction_validation_and_other_models_views_agree(clips, tmp_path):
    data = prepared(clips, tmp_path)
    inputs = next(data.batches("test", 8)).inputs
    assert (inputs[1, :, 0, 8, 8] * 255).tolist() == pytest.approx([25, 75, 125], abs=4)
    other = {"video": data.info.preprocess["video"] | {"input": "bandpass", "size": 24, "short": 28}}
    for index, _, views in data.views("test", other, ViewsConfig(2, 3)):
        path = clips / data.names("test")[index]
        assert views.shape == (6, 9, 3, 24, 24) and torch.equal(views[0], load_clip(path, other))
        assert torch.equal(inputs[index], load_clip(path, data.info.preprocess))


def test_one_crop_serves_a_whole_clip(clips, tmp_path):
    corners = next(prepared(clips, tmp_path).feed(16, 0)).inputs > 0.98
    assert corners.any() and (corners != corners[:, :1]).float().mean() < 0.01


@pytest.mark.parametrize(
    ("train", "val", "classes"),
    [
        ("\ufeffa 1 6 0\r\n\r\nb 6 1\r\n", "c 6 1\nd 6 0", ["turn left", "wave"]),
        ("folder,frames,label\na 1,6,0\nb,6,1", "c;6;1\nd;6;0", ["turn left", "wave"]),
        ('0,Zip,b,6\n1,"Run, fast",a 1,6', '0,Zip,c,6\n1,"Run, fast",d,6', ["Run, fast", "Zip"]),
    ],
)
def test_each_list_format_is_read(root, train, val, classes):
    for name, text in (("train", train), ("val", val), ("category", "turn left\nwave\n")):
        (root / f"{name}.txt").write_bytes(text.encode())
    data = prepared(root / "train.txt", root / "out")
    batch = next(data.batches("test", 2))
    assert data.info.classes == classes and batch.labels.tolist() == [1, 0]
    assert (batch.inputs[0, :, 0, 0, 0] * 255).tolist() == pytest.approx([5, 15, 25], abs=1)


def test_clips_are_flipped_only_if_asked(clips, tmp_path):
    for augment, flipped in ((None, False), (["crop", "flip"], True)):
        inputs = next(prepared(clips, tmp_path / str(flipped), augment=augment).feed(64, 0)).inputs
        assert (inputs[..., 0, 0] > 0.9).any() and (inputs[..., 0, -1] > 0.9).any() == flipped


@pytest.mark.parametrize(
    "name",
    [
        lambda i: f"frame{i + 1:06d}.jpg",
        lambda i: f"take 2 ({i}).png",
        lambda i: f"{i:03d}_cam1.png",
        lambda i: f"cam2_{i}_720p.png",
        lambda i: f"frame{5 * i}.png",
        lambda i: f"{1700000000000 + round(i * 33.37)}.png",
        lambda i: f"{8 + i / 4:.2f}.png",
        lambda i: f"10-{(55 + i) // 60:02d}-{(55 + i) % 60:02d}.png",
        lambda i: f"f{i}_jpg.rf.{i * 7919 % 13:x}c.png",
    ],
)
def test_frame_names_are_found_out(tmp_path, name):
    for clip in ("a/1", "a/2", "b/1", "b/2"):
        write_frames(tmp_path / "set" / clip, "thumbnail{}.jpg", 1)
        for index in range(12):
            Image.new("L", (24, 16), 5 * index).save(tmp_path / "set" / clip / name(index))
    inputs = next(prepared(tmp_path / "set", tmp_path / "out").batches("test", 1)).inputs
    assert (inputs[0, :, 0, 0, 0] * 255).tolist() == pytest.approx([10, 30, 50], abs=1)


@pytest.mark.parametrize("template", ["{:03d}_camN.png", "camN_{:03d}.png"])
def test_of_two_series_of_frames_one_must_be_named(root, template):
    for clip, camera in product(("a 1", "b", "c", "d"), "12"):
        write_frames(root / "two" / clip, template.replace("N", camera), colour=100 * int(camera))
    with pytest.raises(InputError, match=r"several series(?s:.*)video\.template='.*\{:03d\}"):
        prepared(root / "train.txt", root / "out", files=FilesConfig(str(root / "two")))
    files = FilesConfig(str(root / "two"), template.replace("N", "2"))
    data = prepared(root / "train.txt", root / "out", files=files)
    assert (load_clip(root / "two/c", data.info.preprocess) == 200 / 255).all()


def test_twelve_bit_frames_keep_their_levels(tmp_path):
    for clip, index in product(("a/1", "a/2", "b/1", "b/2"), range(6)):
        (folder := tmp_path / "set" / clip).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((16, 24), 800 * index, np.uint16)).save(folder / f"{index}.png")
    data = prepared(tmp_path / "set", tmp_path / "out")
    for clip in (next(data.batches("test", 1)).inputs[0], load_clip(folder, data.info.preprocess)):
        assert (clip[:, 0, 0, 0] * 4095).tolist() == pytest.approx([800, 2400, 4000], abs=8)


@pytest.mark.parametrize(
    "layout",
    [
        {"N/flow_x_{:05d}.jpg": 40, "N/flow_y_{:05d}.jpg": 200, "N/img_{:05d}.jpg": None},
        {"00000N/00000N-x_{:05d}.jpg": 40, "00000N/00000N-y_{:05d}.jpg": 200},
        {"u/N/frame{:06d}.jpg": 40, "v/N/frame{:06d}.jpg": 200},
        {"N/{:05d}.png": (40, 200, 0)},
    ],
)
def test_each_layout_of_flow_is_read(tmp_path, layout):
    for number in "1234":
        for pattern, colour in layout.items():
            path = Path(pattern.replace("N", number))
            write_frames(tmp_path / path.parent, path.name, 5, colour)
    (tmp_path / "all.txt").write_text("1 6 0\n2 6 0\n3 6 1\n4 6 1\n")
    data = prepared(tmp_path / "all.txt", tmp_path / "out", FLOW, augment=["crop", "flip"])
    inputs = next(data.feed(16, 0)).inputs * 255
    assert inputs.shape == (16, 10, 2, 16, 16)
    assert inputs[:, :, 0].round().unique().tolist() == [40, 215] and (inputs[:, :, 1].round() == 200).all()
    with pytest.raises(InputError, match="cannot predict from a video file"):
        load_clip(tmp_path / "a.mp4", data.info.preprocess)
    views = data.views("test", {"video": data.info.preprocess["video"] | {"input": "rgb"}}, ViewsConfig())
    if len(layout) == 3:
        assert next(views)[2].shape == (1, 2, 3, 16, 16)
    else:
        with pytest.raises(InputError, match=r"only flow|does not have both"):
            next(views)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.txt", "a 1 6 0\nb 7 1", "img_00007.jpg: is missing"),
        ("train.txt", "a 1 6 0\nb 6 0", "only the class"),
        ("val.txt", "", "lists no videos"),
        ("category.txt", "one", "line 2: 1 is not among the 1 classes of category.txt"),
        ("category.txt", "one\none", "'one' twice"),
        ("c/img_00003.jpg", None, "img_00003.jpg: is missing"),
        ("c/img_00003.jpg", "text", "img_00003.jpg: is empty, or is not an image"),
    ],
)
def test_bad_files_are_named(root, name, content, message):
    (root / name).unlink() if content is None else (root / name).write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        prepared(root / "train.txt", root / "out")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FilesConfig(root="gone"), "video.root"),
        (FilesConfig(template="%05d.jpg"), "video.template: '%05d.jpg' names no frames"),
        (FilesConfig(template="{:05d}.jpg"), "has no frames named as"),
        (FilesConfig(recording="("), "no regular expression"),
        (FilesConfig(recording="xyz"), "matches no name"),
    ],
)
def test_bad_settings_are_named(root, files, message):
    with pytest.raises(InputError, match=re.escape(message)):
        prepared(root / "train.txt", root / "out", files=files)


def test_the_fingerprint_follows_lists_names_and_frames(root):
    seen = set()
    for name, text in [
        ("unrelated", ""),
        ("val.txt", "c 6 1"),
        ("category.txt", "x\ny"),
        ("b/img_00002.jpg", ""),
    ]:
        (root / name).write_text(text)
        seen.add(fingerprint("data.source", str(root / "train.txt"), None, FilesConfig()))
    assert len(seen) == 4


def test_video_paths_are_anchored():
    layer = {"root": "a", "flow_weights": "b", "ensemble": ["c", {"folder": "d", "weight": "2"}]}
    assert anchored({"video": layer}, Path("/x"))["video"] == {
        "root": "/x/a",
        "flow_weights": "/x/b",
        "ensemble": [{"folder": "/x/c"}, {"folder": "/x/d", "weight": "2"}],
    }


def test_generated_clips_move_as_labelled_and_are_never_flipped(tmp_path):
    data = prepared("moving_shapes", tmp_path, ClipConfig(12), image_size=32)
    steps = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
    batch = next(data.feed(40, 0))
    for clip, label in zip(batch.inputs.numpy(), batch.labels, strict=True):
        assert (np.roll(clip[:-1], steps[data.info.classes[label]], (2, 3)) == clip[1:]).all()
