"""Independent answers that the tests of this package compare with."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hyperprune.structure import Cost, count_cost


@torch.no_grad()
def randomised(build):
    """A seeded model in eval mode whose channels all differ, so that a wrong index shows."""
    torch.manual_seed(0)
    model = build()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and name.endswith("weight"):
            parameter.normal_(0, 1.4 * parameter[0].numel() ** -0.5)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.2)
        elif parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5)
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
    return model.eval()


def flat(outputs):
    outputs = list(outputs.values()) if isinstance(outputs, dict) else outputs
    return torch.cat([part.flatten() for part in ([outputs] if isinstance(outputs, Tensor) else outputs)])


def counted(model, *inputs):
    """By PyTorch's counter, with the kernels that it can see into."""
    batch = len(inputs[0])
    with sdpa_kernel(SDPBackend.MATH), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        with FlopCounterMode(display=False) as counter:
            model(*inputs)
    return Cost(counter.get_total_flops() // 2 // batch, sum(p.numel() for p in model.parameters()))


def check_attributes(model):
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            ends = module.out_channels, module.in_channels
            long, short = ends[::-1] if module.transposed else ends
            assert module.weight.shape[:2] == (long, short // module.groups)
        elif isinstance(module, nn.Linear):
            assert module.weight.shape == (module.out_features, module.in_features)
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            assert module.running_mean.shape == (module.num_features,)
        elif isinstance(module, nn.GroupNorm):
            assert module.weight.shape == (module.num_channels,)
        elif isinstance(module, nn.MultiheadAttention):
            assert module.num_heads * module.head_dim == module.embed_dim == len(module.out_proj.weight)


def check_space(space, model, *inputs):
    """All that a channel space promises, on several structures."""
    assert space.cost() == counted(model, *inputs) == count_cost(model, inputs)
    torch.testing.assert_close(flat(space.extract(space.full())(*inputs)), flat(model(*inputs)))
    for structure in (space.sample(0.5, 0), space.sample(0.8, 1), space.smallest()):
        smaller = space.extract(structure)
        outputs = flat(smaller(*inputs))
        for switched_off in (space.masked(structure), space.gated(space.gates(structure))):
            torch.testing.assert_close(flat(switched_off(*inputs)), outputs, atol=1e-4, rtol=1e-4)
        assert space.cost(structure) == counted(smaller, *inputs)
        assert type(smaller) is type(model)
        check_attributes(smaller)
        flat(smaller.train()(*inputs)).square().mean().backward()
        assert all(p.grad is not None and p.grad.isfinite().all() for p in smaller.parameters())

    gates = [gate.requires_grad_() for gate in space.gates(space.sample(0.5, 0))]
    if gates:
        slopes = torch.autograd.grad(
            flat(space.gated(gates)(*inputs)).square().sum(), gates, materialize_grads=True
        )
        assert all(slope.isfinite().all() for slope in slopes)
