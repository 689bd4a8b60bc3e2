"""torchvision's FCN, DeepLabV3 and LR-ASPP, without the auxiliary heads that only their own training used."""

from typing import Any

from torch import nn

_PREFIX = "torchvision:"


def is_segmenter(name: str) -> bool:
    if not name.startswith(_PREFIX):
        return False
    from torchvision import models

    return name.removeprefix(_PREFIX) in models.list_models(models.segmentation)


def build(name: str, classes: int) -> nn.Module:
    from torchvision import models

    # By default, torchvision would download the backbone's weights.
    return models.get_model(name.removeprefix(_PREFIX), num_classes=classes, weights_backbone=None)


def published(name: str) -> Any:
    """torchvision's entry for its trained weights, which says how they are fed and can fetch them."""
    from torchvision import models

    return models.get_model_weights(name.removeprefix(_PREFIX)).DEFAULT
