"""What `hyperprune.load` gives for a detector."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from hyperprune.models.detection.raw import Raw, Sizes
from hyperprune.models.model import Model


class Detector(Model):
    """From float32 pictures in [0, 1] to each one's `boxes`, `scores` and `labels`."""

    def forward(self, images: Tensor | Sequence[Tensor]) -> list[dict[str, Tensor]]:
        """A batch is run as it is. A list, as torchvision takes it, has C×H×W pictures of any size."""
        if not isinstance(images, Tensor):
            return [self._stretched(picture) for picture in images]
        raw = self.raw(images)
        return [raw.found(picture)._asdict() for picture in range(len(raw))]

    def raw(self, images: Tensor) -> Raw:
        """Before decoding. Its `loss(labels)` trains the network."""
        return super().forward(images)

    def _stretched(self, picture: Tensor) -> dict[str, Tensor]:
        _, height, width = self.card.input_shape
        sizes = Sizes((picture.shape[1], picture.shape[2]), (height, width))
        (found,) = self.forward(F.interpolate(picture[None], sizes.seen, mode="bilinear", antialias=True))
        return found | {"boxes": sizes.to_given(found["boxes"])}
