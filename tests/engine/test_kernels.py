import pytest
import torch
from torch import nn

from hyperprune.engine import kernels


@pytest.mark.parametrize("channels", [1, 4, 7, 8])
@pytest.mark.parametrize(("stride", "padding"), [(2, 0), ((1, 3), 0), (2, 1)])
def test_a_narrow_shortcut_has_the_gradients_of_double_precision(monkeypatch, channels, stride, padding):
    def results(dtype):
        torch.manual_seed(0)
        layer = nn.Conv2d(channels, 13, 1, stride, padding).to(dtype, memory_format=torch.channels_last)
        x = torch.randn(6, channels, 32, 31).to(dtype, memory_format=torch.channels_last).requires_grad_()
        y = layer(x)
        return [each.float() for each in (y, *torch.autograd.grad(y.square().sum(), [x, layer.weight]))]

    monkeypatch.setattr(kernels, "_AFFECTED", True)
    with kernels.sound_kernels(torch.device("cpu")):
        found = results(torch.float32)
    torch.testing.assert_close(found, results(torch.float64), rtol=1e-3, atol=1e-2)
