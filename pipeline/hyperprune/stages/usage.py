"""What a job ran on, and the most memory that it took."""

import resource
import sys
from typing import NamedTuple

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


class Usage(NamedTuple):
    """Of one process."""

    device: str
    precision: str | None
    memory_mb: int
    gpu_memory_mb: int | None  # that PyTorch reserved

    @classmethod
    def now(cls, device: str = "cpu", precision: str | None = None, gpu_bytes: int | None = None) -> "Usage":
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
        return cls(device, precision, round(own / 1e6), None if gpu_bytes is None else round(gpu_bytes / 1e6))

    def figures(self) -> dict[str, float]:
        peaks = {"peak_memory_mb": self.memory_mb, "peak_gpu_memory_mb": self.gpu_memory_mb}
        return {name: peak for name, peak in peaks.items() if peak is not None}

    def __str__(self) -> str:
        precision = f" in {self.precision}" if self.precision else ""
        gpu = "" if self.gpu_memory_mb is None else f", and {self.gpu_memory_mb:,} MB on the GPU"
        return f"ran on {self.device}{precision}; peak memory {self.memory_mb:,} MB{gpu}"
