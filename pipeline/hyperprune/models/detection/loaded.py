"""What `hyperprune.load` gives for a detector."""

from torch import Tensor

from hyperprune.models.detection.raw import Raw
from hyperprune.models.model import Model


class Detector(Model):
    """From float32 N×C×H×W pictures in [0, 1] to each one's `boxes`, `scores` and `labels`."""

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        raw = self.raw(images)
        return [raw.found(picture)._asdict() for picture in range(len(raw))]

    def raw(self, images: Tensor) -> Raw:
        """Before decoding. Its `loss(labels)` trains the network."""
        return super().forward(images)
