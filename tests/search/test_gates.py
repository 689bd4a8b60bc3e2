import math

import pytest
import torch

from hyperprune.search.gates import (
    THRESHOLD,
    DeviceHypernetwork,
    Hypernetwork,
    harden,
    resource_loss,
    soft_gates,
)


def test_the_hypernetwork_of_resnet56_has_the_published_size():
    generator = Hypernetwork([16] * 9 + [32] * 9 + [64] * 9)
    assert sum(parameter.numel() for parameter in generator.parameters()) == 408_560
    assert (generator() > THRESHOLD).all()


def test_the_device_generator_has_the_published_size_and_a_code_for_each_client():
    generator = DeviceHypernetwork([16] * 9 + [32] * 9 + [64] * 9, clients=10)
    assert sum(parameter.numel() for parameter in generator.parameters()) == 424_832
    generator([2, 7]).sum().backward()
    assert [client for client, code in enumerate(generator.codes) if code.grad is not None] == [2, 7]
    torch.testing.assert_close(generator([2, 7])[1], generator([7])[0])


def test_the_heads_are_weight_normalised_linear_layers():
    torch.manual_seed(0)
    generator = Hypernetwork([3, 5])
    generator.length.data.uniform_(0.5, 2)
    features = generator.norm(generator.gru(generator.code[:, None])[0][:, 0]).relu()
    expected = [
        generator.length[i] * generator.direction[i] @ features[int(i >= 3)] / generator.direction[i].norm()
        + 3
        for i in range(8)
    ]
    torch.testing.assert_close(generator(), torch.stack(expected))


@pytest.mark.parametrize("z", [-2.0, THRESHOLD, 1.0])
def test_a_gate_opens_as_often_as_the_closed_form_says(z):
    hard = harden(soft_gates(torch.full([100_000], z), 0.4, torch.Generator().manual_seed(0)))
    assert set(hard.tolist()) == {0, 1}
    assert hard.mean().item() == pytest.approx(1 - math.exp(-math.exp(z)), abs=0.005)


def test_a_hard_gate_has_the_gradient_of_the_soft_one():
    z = torch.linspace(-1, 1, 7, requires_grad=True)
    soft = soft_gates(z, 0.4, torch.Generator().manual_seed(0))
    harden(soft).sum().backward()
    torch.testing.assert_close(z.grad, soft * (1 - soft) / 0.4)


@pytest.mark.parametrize(("cost", "slope"), [(200.0, 1 / 200), (50.0, -1 / 50), (100.5, 0), (99.5, 0)])
def test_the_resource_loss_pulls_from_both_sides_and_rests_in_its_band(cost, slope):
    value = torch.tensor(cost, dtype=torch.float64, requires_grad=True)
    loss = resource_loss(value, 100)
    loss.backward()
    assert (loss.item(), value.grad.item()) == pytest.approx((abs(math.log(cost / 100)), slope))
