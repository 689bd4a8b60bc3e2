"""Clips of video. `prepare_videos` checks a source and writes a folder once, and `VideoData` reads it."""

from hyperprune.data.video.loading import VideoData, load_clip
from hyperprune.data.video.prepare import prepare_videos
from hyperprune.datasets.video_listing import VIDEO_SUFFIXES

__all__ = ["VIDEO_SUFFIXES", "VideoData", "load_clip", "prepare_videos"]
