"""Small videos whose brightness tells each frame's number."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

from hyperprune.config.data import DataConfig
from hyperprune.config.video import ClipConfig, FilesConfig
from hyperprune.data.video import VideoData, prepare_videos


def write_video(
    path, frames=40, codec="libx264", times=None, rotation=0, options=None, own=None, coding=None
):
    """Frame i has the grey level 5i, and a white top left corner. `own` seeds a pattern at the bottom."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as file:
        stream = file.add_stream(codec, rate=25, width=48, height=32)
        stream.options = coding or {
            "g": "10",
            "bf": "2",
            "sc_threshold": "0" if codec == "libx264" else "1000000000",
        }
        if codec == "libx265":  # it corrupts memory on pictures smaller than its blocks
            stream.width = stream.height = 64
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frames):
            pixels = np.full((32, 48, 3), 5 * index, np.uint8)
            pixels[:8, :8] = 255
            if own is not None:
                pixels[-8:] = np.random.default_rng(own).integers(0, 256, (8, 48, 1))
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def write_frames(folder, template="img_{:05d}.jpg", count=6, colour=None):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        mode = "L" if isinstance(colour, int) else "RGB"
        Image.new(mode, (24, 16), colour or (5 * index,) * 3).save(folder / template.format(index + 1))


def prepared(source, folder, clip=None, files=None, **data):
    config = DataConfig(str(source), **{"validation": 0, "workers": 0} | data)
    prepare_videos(config, clip or ClipConfig(3), files or FilesConfig(), folder, 16)
    return VideoData(folder)
