"""Checking every video once, and writing the folder that later stages read."""

import logging
import math
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from hyperprune.config.data import GENERATED_VIDEOS, NAMED_SETS, DataConfig
from hyperprune.config.fields import SettingError
from hyperprune.config.video import ClipConfig, FilesConfig
from hyperprune.data.balance import Balance
from hyperprune.data.geometry import PHOTO_CROP, natural_side
from hyperprune.data.images import BrokenImageError
from hyperprune.data.info import SPLITS, Augmentation, DataInfo, images_path
from hyperprune.data.looks import gathered
from hyperprune.data.reading import class_lines
from hyperprune.data.storing import moments
from hyperprune.data.tones import UNSET, Tones, choose_tones
from hyperprune.data.video.crops import Framing
from hyperprune.data.video.decoding import VideoFile
from hyperprune.data.video.frame_cache import Video, save_videos
from hyperprune.data.video.frames import FrameFolder
from hyperprune.data.video.generated import DIRECTIONS, moving_shapes
from hyperprune.data.video.splits import split_videos
from hyperprune.data.video.video_source import BrokenVideoError, VideoSource
from hyperprune.datasets.video_listing import Entry, VideoListing, twin
from hyperprune.datasets.video_lists import list_videos
from hyperprune.errors import InputError, some

T = TypeVar("T")
R = TypeVar("R")
_AT_ONCE = 256
log = logging.getLogger("hyperprune")


def prepare_videos(
    config: DataConfig, clip: ClipConfig, files: FilesConfig, folder: Path, model_size: int
) -> DataInfo:
    """Check the source, fix its splits, and cache as many of its frames in `folder` as `cache_mb` allows."""
    if config.channels not in (None, 3):
        raise SettingError("data.channels", "follows from video.input for videos. Remove it.")
    listing, probe = _source(config, files, clip.input == "flow")
    for notice in listing.notices:
        log.warning("%s", notice)
    entries = [entry for listed in listing.splits.values() for entry in listed]
    origins = [split for split, listed in listing.splits.items() for _ in listed]

    def inspect(entry: Entry) -> tuple[VideoSource, bytes]:
        source = probe(entry)
        return source, source.digest()

    found = _each(inspect, entries, config, "listing")
    division = split_videos(entries, origins, [digest for _, digest in found], config, files.recording)
    numbers = {name: number for number, name in enumerate(listing.classes)}
    splits = {
        split: [Video(entries[i].name, numbers[entries[i].label], found[i][0]) for i in division.rows[split]]
        for split in SPLITS
    }
    tones = _tones([video.source for videos in splits.values() for video in videos], config)
    framing = replace(
        _framing(config, clip, splits["train"], model_size), template=files.template, tones=tones
    )

    folder.mkdir(parents=True, exist_ok=True)
    _allot(splits, framing, min(config.cache_mb * 2**20, shutil.disk_usage(folder).free // 2))
    histogram = np.zeros((framing.shape[1], 256), np.int64)
    for split, videos in splits.items():
        images_path(folder, split).write_bytes(b"")
        save_videos(folder, split, videos)

    def store(item: tuple[str, Video]) -> np.ndarray:
        return _store(item[1], framing.short, images_path(folder, item[0]))

    stored = [(split, video) for split, videos in splits.items() for video in videos]
    for counts in _each(store, stored, config, "storing")[: len(splits["train"])]:
        histogram += counts
    labels = {split: np.array([video.label for video in videos]) for split, videos in splits.items()}
    balance = Balance.of(labels["train"], len(listing.classes), config.balance)
    reading = [
        *filter(None, [listing.reading]),
        *class_lines(listing.classes, labels),
        *balance.lines(listing.classes),
        *division.reading,
        *_summary(splits, division.drawn, framing, config),
    ]
    for line in reading:
        log.info("%s", line)
    info = DataInfo(
        listing.classes,
        framing.shape,
        *moments(histogram, len(histogram)),
        {split: len(videos) for split, videos in splits.items()},
        {"video": asdict(framing)},
        Augmentation(framing.flip),
        config.cache_mb,
        config.workers,
        drawn=division.drawn,
        reading=reading,
        balance=balance,
    )
    info.save(folder)
    if left := sum(video.offset is None for _, video in stored):
        log.info("%d videos do not fit in data.cache_mb, and are decoded each time that they are used.", left)
    return info


def _source(
    config: DataConfig, files: FilesConfig, flow: bool
) -> tuple[VideoListing, Callable[[Entry], VideoSource]]:
    source = config.source
    if source in NAMED_SETS:
        raise SettingError("data.source", f"{source} holds images. Give videos, or {GENERATED_VIDEOS}.")
    if source != GENERATED_VIDEOS:
        return list_videos(Path(source).absolute(), files, config.columns), partial(
            _probe, template=files.template, flow=flow
        )
    if flow:
        raise SettingError("video.input", f"{source} has no stored flow. Use tvl1, which computes it.")
    splits = moving_shapes()
    clips = {f"generated-{each.seed}": each for split in splits.values() for each in split}
    entries = {
        name: [Entry(f"generated-{each.seed}", "", each.direction) for each in split]
        for name, split in splits.items()
    }
    return VideoListing(entries, list(DIRECTIONS)), lambda entry: clips[entry.name]


def _probe(entry: Entry, template: str | None, flow: bool) -> VideoSource:
    try:
        if Path(entry.path).is_dir():
            return FrameFolder.probe(Path(entry.path), flow, template, entry.frames, twin(entry))
        if flow:
            raise SettingError(
                "video.input",
                f"stored flow is a folder of images, and {entry.path} is a file. Use tvl1 to compute it.",
            )
        return VideoFile.probe(entry.path)
    except BrokenVideoError as error:
        error.summary += f" ({entry.place})" if entry.place else ""
        raise


def _framing(config: DataConfig, clip: ClipConfig, train: list[Video], model_size: int) -> Framing:
    median = int(np.median([min(video.source.height, video.source.width) for video in train]))
    size = config.size[0] if config.size else natural_side(median, model_size)
    # Busy-Quiet takes the whole 256 pixels from which other networks take 224.
    whole = size == 256 or median <= size
    short = round(size / (config.centre_crop or (1 if whole else PHOTO_CROP)))
    augment = config.augment
    if augment is None:
        augment = [] if config.source == GENERATED_VIDEOS else ["crop"]
    crop, flip = "crop" in augment, "flip" in augment
    return Framing(clip.segments, clip.input or "rgb", clip.sampling, short, size, crop, flip)


def _tones(videos: list[VideoSource], config: DataConfig) -> dict[str, Any]:
    """Gives the folders of frames one range of values and one background, if they need any."""
    folders = [video for video in videos if isinstance(video, FrameFolder)]
    looks = _each(lambda folder: gathered(folder.looks()), folders, config, "looking")
    tones = choose_tones(looks, config.source, config, arrays=False) if looks else UNSET
    if tones.alpha == "channel":
        raise SettingError("data.alpha", "cannot add a channel to video. Use ignore, or a background.")
    saved = {key: value for key, value in tones.saved().items() if value}
    for folder in folders:
        folder.tones = saved
    return saved


def _summary(
    splits: dict[str, list[Video]], drawn: list[str], framing: Framing, config: DataConfig
) -> list[str]:
    sizes = [
        f"{len(videos):,} {split}{' (held out of train)' * (split in drawn)}" if videos else f"no {split}"
        for split, videos in splits.items()
    ]
    counts = sorted({video.source.frames for videos in splits.values() for video in videos})
    lengths = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
    span, alpha, _ = Tones.of(framing.tones)
    values = [
        f"{span[0]:g} to {span[1]:g}, scaled to 8 bits (data.value_range)" if span else "8 bits, 0 to 255"
    ]
    values += [f"data.alpha is {alpha}"] * bool(alpha)
    changes = ["scaled corner crops"] * framing.crop + ["flips" if framing.flip else "no flips"]
    return [
        f"Splits: {', '.join(sizes)}.",
        f"{'Generated videos' if config.source == GENERATED_VIDEOS else 'Videos'}: {lengths} frames each.",
        f"Values: {'; '.join(values)}.",
        f"Preprocessing: {framing.sampling} sampling, scaled to a shorter side of {framing.short} and "
        f"cropped, as inputs of {'×'.join(map(str, framing.shape))}. "
        f"Augmentation: {', '.join(changes)} (data.augment).",
    ]


def _allot(splits: dict[str, list[Video]], framing: Framing, room: int) -> None:
    """Give places in the cache to the videos that fit, those for training first."""
    for videos in splits.values():
        offset = 0
        for video in videos:
            size = video.source.frames * math.prod(video.source.scaled(framing.short)) * framing.shape[1]
            if size <= room:
                video.offset, offset, room = offset, offset + size, room - size


def _store(video: Video, short: int, cache: Path) -> np.ndarray:
    """Cache the frames, or try the last. Returns how often each channel of that one has each value."""
    source = video.source
    if video.offset is None:
        (frame,) = source.read([source.frames - 1], source.scaled(short))
    else:
        with cache.open("r+b") as file:
            file.seek(video.offset)
            for frame in source.read(range(source.frames), source.scaled(short)):
                file.write(frame.tobytes())
    return np.array([np.bincount(plane.ravel(), minlength=256) for plane in frame.T], np.int32)


def _each(function: Callable[[T], R], items: list[T], config: DataConfig, doing: str) -> list[R]:
    """`map` on the job's threads. All broken videos are named at once, to be compensated in one go."""
    results, problems = [], []
    bar = tqdm(total=len(items), desc=doing, unit="video", leave=False, disable=None)
    with bar, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(items), _AT_ONCE):
            for future in [pool.submit(function, item) for item in items[start : start + _AT_ONCE]]:
                try:
                    results.append(future.result())
                except (BrokenVideoError, BrokenImageError) as error:
                    problems.append(error.summary)
                bar.update()
    if problems:
        raise InputError(
            f"{config.source}: {len(problems):,} of {len(items):,} videos cannot be used:\n"
            f"{some(problems, 100)}\nReplace or remove them."
        )
    return results
