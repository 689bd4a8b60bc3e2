"""Frame indices, crops and decoding."""

import struct
import sys
from itertools import product

import av
import numpy as np
import pytest

from hyperprune.config.video import ClipConfig, ViewsConfig
from hyperprune.data.video.crops import Box, Framing, cut, evaluation_boxes, training_box
from hyperprune.data.video.decoding import VideoFile
from hyperprune.data.video.frame_cache import decoded
from hyperprune.data.video.sampling import evaluation_frames, training_frames
from hyperprune.errors import InputError
from video.footage import write_video

KINDS = {1: "rgb", 3: "bandpass", 5: "flow"}


@pytest.mark.parametrize(
    ("count", "length", "middle", "start"),
    [
        (100, 1, [6, 18, 31, 43, 56, 68, 81, 93], [0, 12, 25, 37, 50, 62, 75, 87]),
        (100, 3, [6, 18, 30, 42, 55, 67, 79, 91], [0, 12, 24, 36, 49, 61, 73, 85]),
        (30, 5, [3, 9, 16, 22], [0, 6, 13, 19]),
        (8, 1, list(range(8)), list(range(8))),
        (5, 1, [0, 0, 1, 2, 2, 3, 4, 4], [0, 0, 1, 1, 2, 3, 3, 4]),
        (2, 3, [0] * 4, [0] * 4),
    ],
)
def test_segments_have_the_worked_indices(count, length, middle, start):
    clips = evaluation_frames(count, ClipConfig(len(middle), KINDS[length]), 2)
    for clip, starts in zip(clips, (middle, start), strict=True):
        assert clip.tolist() == [min(s + j, count - 1) for s in starts for j in range(length)]


@pytest.mark.parametrize(
    ("count", "length", "offsets", "first"),
    [
        (300, 1, [0, 26, 52, 78, 104, 131, 157, 183, 209, 236], range(0, 64, 8)),
        (300, 3, [0, 30, 61, 92, 122, 153, 184, 214, 245, 276], range(24)),
        (40, 1, [0] * 10, [0, 8, 16, 24, 32, 0, 8, 16]),
    ],
)
def test_dense_clips_have_the_worked_indices(count, length, offsets, first):
    clip = ClipConfig(8, KINDS[length], "dense")
    clips = evaluation_frames(count, clip, 10)
    assert [each[0] for each in clips] == offsets and clips[0].tolist() == list(first)
    assert evaluation_frames(count, clip)[0][0] == offsets[-1] // 2
    assert training_frames(count, clip, np.full(8, 0.9999))[0] == offsets[-1]


def test_training_reaches_every_frame_of_a_segment():
    seen = np.array(
        [training_frames(100, ClipConfig(8), u) for u in np.random.default_rng(0).random((500, 8))]
    )
    assert set(seen[:, 0]) == set(range(13)) and set(seen[:, 7]) == set(range(87, 100))


def test_training_crops_are_the_worked_ones():
    draws = np.array(list(product([0.9], np.arange(0.01, 1, 0.05), np.arange(0.01, 1, 0.05))))
    boxes = {training_box((256, 340), Framing(input="rgb"), each) for each in draws}
    assert {box.width for box in boxes} == {256, 224, 192, 168}
    assert len({box[2:4] for box in boxes}) == 10
    places = {(8 * j, 29 * i) for i in range(5) for j in range(5) if i % 2 == j % 2}
    assert {box[:2] for box in boxes if box[2:4] == (224, 224)} == places
    assert min(training_box((256, 340), Framing(input="flow"), each).width for each in draws) == 192


def test_test_crops_follow_the_long_side_and_mirror_only_where_allowed():
    def corners(frame, crops, flip=True, full=False):
        return sorted(
            box[:2] for box in evaluation_boxes(frame, Framing(flip=flip), ViewsConfig(1, crops, full))
        )

    assert corners((256, 340), 3) == [(16, 0), (16, 58), (16, 116)]
    assert corners((340, 256), 3, full=True) == [(0, 0), (42, 0), (84, 0)]
    five = [(0, 0), (0, 116), (16, 58), (32, 0), (32, 116)]
    assert corners((256, 340), 10, flip=False) == five and corners((256, 340), 10) == sorted(five * 2)


def test_a_mirror_negates_only_the_x_of_flow():
    frames = np.random.default_rng(0).integers(0, 256, (2, 4, 4, 3), np.uint8)
    mirrored, box = frames[:, :, ::-1].transpose(0, 3, 1, 2), Box(0, 0, 4, 4, True)
    assert (cut(frames, box, 4) == mirrored).all()
    flow = cut(frames[..., :2], box, 4)
    assert (flow[:, 0] == 255 - mirrored[:, 0]).all() and (flow[:, 1] == mirrored[:, 1]).all()


@pytest.mark.parametrize(
    ("name", "codec", "times"),
    [
        ("a b.mp4", "libx264", None),
        ("uneven.mp4", "libx264", [i * i // 8 + i for i in range(40)]),
        ("uneven.mkv", "libx264", [i * i // 8 + i for i in range(40)]),
        ("a.avi", "mpeg4", None),
        ("a.avi", "libx264", None),
        ("a.ts", "libx264", None),
        ("a.mpg", "mpeg2video", None),
        ("a.webm", "libvpx", None),
    ],
)
def test_seeking_gives_the_frames_that_decoding_everything_does(tmp_path, name, codec, times):
    path = write_video(tmp_path / name, codec=codec, times=times)
    with av.open(path) as file:
        everything = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    video = VideoFile.probe(str(path))
    assert video.frames == 40
    for indices in ([3, 21, 22, 39], [35, 9, 9, 10], *([index] for index in range(40))):
        assert (decoded(video, np.array(indices), 32) == everything[indices]).all(), indices


@pytest.mark.parametrize(("rotation", "corner"), [(90, (-1, 0)), (-90, (0, -1)), (180, (-1, -1))])
def test_phone_videos_are_set_upright(tmp_path, rotation, corner):
    video = VideoFile.probe(str(write_video(tmp_path / "a.mov", 2, rotation=rotation)))
    (frame,) = decoded(video, np.array([0]), 16)
    assert frame.shape == ((16, 24, 3) if rotation == 180 else (24, 16, 3)) and frame[corner].min() > 200


@pytest.mark.parametrize(("transposed", "x", "y"), [*product((False, True), (1, -1), (1, -1))])
def test_every_display_matrix_is_followed(tmp_path, transposed, x, y):
    path = write_video(tmp_path / "a.mp4", 1, own=0)
    (stored,) = decoded(VideoFile.probe(str(path)), np.array([0]), 32)
    a, b, c, d = (0, y, x, 0) if transposed else (x, 0, 0, y)
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, *(n << 16 for n in (a, b, 0, c, d)))
    path.write_bytes(content)
    (shown,) = decoded(VideoFile.probe(str(path)), np.array([0]), 32)
    rows, columns = np.indices(stored.shape[:2])
    down, across = b * columns + d * rows, a * columns + c * rows
    assert (shown[down - down.min(), across - across.min()] == stored).all()


OPEN_GOP = "keyint=10:min-keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0:repeat-headers=1"
CODECS = {
    "libx264": {"x264-params": OPEN_GOP},
    "libx265": {"x265-params": f"{OPEN_GOP}:log-level=none:pools=none:frame-threads=1"},
    "mpeg2video": {"g": "10", "bf": "3", "sc_threshold": "1000000000"},
}


@pytest.mark.parametrize("suffix", ["ts", "mkv", "mp4"])
@pytest.mark.parametrize("codec", CODECS)
def test_a_stream_cut_by_copying_begins_at_its_first_keyframe(tmp_path, codec, suffix):
    whole = write_video(tmp_path / "whole.ts", codec=codec, coding=CODECS[codec])
    with av.open(whole) as file:
        frames = list(file.decode(video=0))
    everything = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    first = [index for index, frame in enumerate(frames) if frame.key_frame][1]
    for late in (False, True):
        with av.open(whole) as file, av.open(path := tmp_path / f"{late}.{suffix}", "w") as cut_file:
            stream = cut_file.add_stream_from_template(file.streams.video[0])
            packets = [packet for packet in file.demux(video=0) if packet.size]
            for packet in packets[3 if late else [p.pts for p in packets].index(frames[first].pts) :]:
                packet.stream = stream
                cut_file.mux(packet)
        video = VideoFile.probe(str(path))
        assert video.frames == 40 - first and video.keys
        for indices in (np.arange(video.frames), *np.arange(0, video.frames, 3)[:, None]):
            assert (decoded(video, indices, video.height) == everything[first + indices]).all()


@pytest.mark.parametrize("kept", [0, 0.8, 0.9])
@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_truncated_file_is_named(tmp_path, name, options, kept):
    path = write_video(tmp_path / name, 50, options=options)
    whole = path.read_bytes()
    frames_end = whole.rfind(b"idx1") if name == "a.avi" else len(whole)
    path.write_bytes(whole[: int(kept * frames_end)])
    with pytest.raises(InputError, match=f"{name}: (is cut short|has no picture)"):
        VideoFile.probe(str(path))


def test_without_pyav_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r'pip install "\.\[video\]"'):
        VideoFile.probe("a.mp4")
