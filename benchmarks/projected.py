"""The CIFAR ResNets with 1×1 convolutions as shortcuts, through which the residual streams can be cut."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hyperprune.files import replacing
from hyperprune.models.builtin import BUILT_IN, CifarBlock
from hyperprune.models.weights import match_weights, read_weights


class ProjectedBlock(nn.Module):
    """Starts with the outputs of `block`: its shortcut copies each channel to where the padding put it."""

    def __init__(self, block: CifarBlock) -> None:
        super().__init__()
        self.conv1, self.bn1, self.conv2, self.bn2 = block.conv1, block.bn1, block.conv2, block.bn2
        inputs, width = self.conv1.in_channels, self.conv2.out_channels
        self.shortcut = nn.Conv2d(inputs, width, 1, 2, bias=False)
        with torch.no_grad():
            self.shortcut.weight.copy_(torch.eye(width, inputs).roll(block.padding, 0)[..., None, None])

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.shortcut(x)).relu_()


def _padded(name: str, classes: int) -> nn.Module:
    return BUILT_IN[name](classes, 3, nn.BatchNorm2d)


def _project(net: nn.Module) -> nn.Module:
    for stage in (net.layer2, net.layer3):
        stage[0] = ProjectedBlock(stage[0])
    return net


def resnet20(num_classes: int) -> nn.Module:
    return _project(_padded("resnet20", num_classes))


def resnet56(num_classes: int) -> nn.Module:
    return _project(_padded("resnet56", num_classes))


@torch.no_grad()
def convert(name: str, source: Path, target: Path) -> None:
    """Write the projected network's weights, having checked that its logits are the original's."""
    if target.exists():
        return
    net, images = _padded(name, 10).eval(), torch.randn(8, 3, 32, 32)
    weights = match_weights(read_weights(source), net, partial(_padded, name, 11), str(source))
    net.load_state_dict(weights, strict=False)
    logits = net(images)
    torch.testing.assert_close(_project(net)(images), logits, atol=1e-4, rtol=1e-4)
    with replacing(target) as scratch:
        save_file(net.state_dict(), scratch)
