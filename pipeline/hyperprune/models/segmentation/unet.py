"""U-Net (Ronneberger, Fischer and Brox, 2015): segmentation-models-pytorch's decoder on a timm backbone."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hyperprune.errors import InputError
from hyperprune.models.backbones import STRIDES, Backbone

_WIDTHS = 256, 128, 64, 32, 16  # of the decoder's blocks, each of which halves the stride


class Unet(nn.Module):
    """It has the weights of `smp.Unet("tu-NAME")`, under the same keys, and takes pictures of any size."""

    def __init__(self, classes: int, options: Mapping[str, Any]) -> None:
        super().__init__()
        try:
            from segmentation_models_pytorch.base import SegmentationHead, initialization
            from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoder
        except ImportError:
            raise InputError(
                "model.name: unet needs segmentation-models-pytorch. "
                "Install it with `pip install 'hyperprune[segmentation]'`."
            ) from None
        self.encoder = Backbone(options)
        found = dict(zip(self.encoder.strides, self.encoder.channels, strict=True))
        self._strides = [stride for stride in (1, *STRIDES) if stride <= max(found)]
        widths = _WIDTHS[-len(self._strides) + 1 :]
        channels = [found.get(stride, 0) for stride in self._strides]
        self.decoder = UnetDecoder(channels, widths, len(widths))
        self.segmentation_head = SegmentationHead(widths[-1], classes)
        initialization.initialize_decoder(self.decoder)
        initialization.initialize_head(self.segmentation_head)

    def forward(self, images: Tensor) -> Tensor:
        maps = dict(zip(self.encoder.strides, self.encoder(images), strict=True))
        x = maps[self._strides[-1]]
        for block, stride in zip(self.decoder.blocks, self._strides[-2::-1], strict=True):
            skip = maps.get(stride)
            size = [side // stride for side in images.shape[2:]] if skip is None else skip.shape[2:]
            x = block(x, *size, skip)
        return self.segmentation_head(x)
