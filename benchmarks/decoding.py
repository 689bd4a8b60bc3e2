"""Sampling 8 frames from a generated H.264 file, beside decoding all of it, and peak memory against length.

    python benchmarks/decoding.py

Sampling includes opening the file and counting its frames. Memory is a fresh process's peak, with torch
loaded. Times are processor time on one thread, and medians of 5 runs.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import torch

from hyperprune.data.video import load_clip

RATE, SECONDS = 25, 10


def write_scene(path: Path) -> None:
    """Ten seconds of a drifting texture at 320×240, with one keyframe, which is x264's default spacing."""
    texture = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", RATE, {"preset": "veryfast"}, width=320, height=240)
        for index in range(RATE * SECONDS):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, index, 1), "rgb24")))
        file.mux(stream.encode())


def repeat(scene: Path, path: Path, minutes: int) -> None:
    with av.open(path, "w") as file:
        for number in range(60 * minutes // SECONDS):
            with av.open(scene) as source:
                if not number:
                    stream = file.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        shift = int(number * SECONDS / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        file.mux(packet)


def timed(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(5):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    return statistics.median(seconds)


def sample(path: Path) -> tuple[float, float]:
    """Seconds, and the process's peak megabytes."""
    torch.set_num_threads(1)
    seconds = timed(lambda: load_clip(path, {"video": {"segments": 8, "input": "rgb"}}))
    return seconds, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def decode_all(path: Path) -> None:
    """Without converting or scaling any frame."""
    with av.open(path) as file:
        file.streams.video[0].codec_context.thread_count = 1
        for _ in file.decode(video=0):
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=int, nargs="*", default=[1, 10, 30])
    args = parser.parse_args()
    print("minutes  8 frames (s)  all (s)  ratio  peak (MB)")
    with TemporaryDirectory() as scratch:
        write_scene(scene := Path(scratch, "scene.mp4"))
        for minutes in args.minutes:
            repeat(scene, path := Path(scratch, "long.mp4"), minutes)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, peak = pool.apply(sample, [path])
            whole = timed(lambda: decode_all(path))
            print(f"{minutes:7}  {seconds:12.2f}  {whole:7.2f}  {whole / seconds:5.1f}  {peak:9.0f}")


if __name__ == "__main__":
    main()
