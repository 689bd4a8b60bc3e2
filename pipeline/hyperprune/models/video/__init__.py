"""Video networks around any backbone: TSN, TSM, Busy-Quiet, and 3-D networks."""

from hyperprune.models.video.build import build_video
from hyperprune.models.video.inputs import normalisation
from hyperprune.models.video.shift import idle_shifts
from hyperprune.models.video.weights import flow_weights, video_weights

__all__ = ["build_video", "flow_weights", "idle_shifts", "normalisation", "video_weights"]
