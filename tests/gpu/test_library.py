"""`prune` and `trace` on a model that is on the GPU."""

import dataclasses
from collections import UserDict
from types import MappingProxyType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from gpu.residuals import in_colour
from toys import Blobs, convnet, seeded

BLOBS = Blobs(48)
BATCHES = list(zip(BLOBS.images.split(16), BLOBS.labels.split(16), strict=True))


class Reader(nn.Module):
    """Reads a picture's rows in turn."""

    def __init__(self, kind, flattens):
        super().__init__()
        self.flattens = flattens
        self.embed, self.rnn = nn.Linear(24, 20), kind(20, 12, batch_first=True)
        self.head = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 4))

    def forward(self, x):
        if self.flattens:
            self.rnn.flatten_parameters()
        return self.head(self.rnn(self.embed(x.transpose(1, 2).flatten(2)).relu())[0][:, -1])


def devices_of(model):
    return {tensor.device.type for tensor in model.state_dict().values()}


def pruned(model, device, budget="macs=60%", loader=BATCHES, **more):
    result = hyperprune.prune(model.to(device), loader, budget, **{"steps": 3} | more)
    assert devices_of(result.model) == {device.type}
    return result


def test_a_pruned_model_stays_on_the_gpu_and_its_files_open_on_the_cpu(gpu, tmp_path):
    result = pruned(seeded(in_colour, 4), gpu, epochs=1, val_loader=BATCHES[:1], levers=["width", "depth"])
    assert result.cost.macs <= 0.6 * result.dense_cost.macs
    result.export(tmp_path)
    loaded = hyperprune.load(tmp_path, build=lambda: in_colour(4))
    assert devices_of(loaded) == {"cpu"} and (tmp_path / "model.onnx").exists()
    expected = result.model.eval()(BLOBS.images.to(gpu)).cpu()
    torch.testing.assert_close(loaded(BLOBS.images), expected, rtol=0, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("goal", ["speedup=1.2x", "size=40kB"])
def test_a_goal_is_met_from_the_gpu(gpu, goal, tmp_path):
    result = pruned(seeded(in_colour, 4), gpu, goal, epochs=1)
    result.export(tmp_path)
    assert result.levers
    assert goal != "size=40kB" or min(file.stat().st_size for file in tmp_path.glob("*.onnx")) <= 40_000


@pytest.mark.parametrize(("kind", "flattens"), [(nn.LSTM, False), (nn.GRU, True)])
def test_a_recurrent_network_has_the_groups_that_it_has_on_the_cpu(gpu, kind, flattens):
    model, images = seeded(Reader, kind, flattens), BLOBS.images[:2]
    on_cpu = hyperprune.trace(model, images).groups
    assert len(on_cpu) == 3 and hyperprune.trace(model.to(gpu), images.to(gpu)).groups == on_cpu
    result = pruned(model, gpu, epochs=1)
    assert result.cost.macs <= 0.6 * result.dense_cost.macs


@dataclasses.dataclass(frozen=True)
class Pair:
    images: torch.Tensor
    labels: torch.Tensor

    def __getitem__(self, name):
        return getattr(self, name)


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType, lambda entries: Pair(**entries)])
def test_any_mapping_or_dataclass_reaches_the_gpu_and_the_users_own_stays_behind(gpu, kind):
    def loss(model, batch):
        assert type(batch) is type(loader[0])
        return F.cross_entropy(model(batch["images"]), batch["labels"])

    loader = [kind({"images": images, "labels": labels}) for images, labels in BATCHES]
    pruned(seeded(convnet), gpu, loader=loader, method="magnitude", batch_loss=loss)
    assert all(batch["images"].device.type == "cpu" for batch in loader)


class InsistsOnFloat32(nn.Sequential):
    """So the check cannot fall back on float64. Its norms sum in another order once it is cut."""

    def __init__(self):
        units = [(nn.Conv2d(n, 32, 3, padding=1), nn.GroupNorm(1, 32), nn.ReLU()) for n in (3, *[32] * 5)]
        super().__init__(*(layer for unit in units for layer in unit), nn.Conv2d(32, 8, 1))

    def forward(self, x):
        return 10 * super().forward(x.float())


def test_a_cut_is_checked_without_tf32(gpu):
    images = BLOBS.images.to(gpu)
    space = hyperprune.trace(seeded(InsistsOnFloat32).to(gpu), images)
    assert space.verify(space.sample(), images) < 1e-4
    assert torch.backends.cudnn.allow_tf32


def test_networks_are_scored_without_tf32_and_trained_with_the_users_choice(gpu):
    seen = set()

    def loss(outputs, labels):
        seen.add((outputs.requires_grad, bool((labels == 3).all()), torch.backends.cudnn.allow_tf32))
        return F.cross_entropy(outputs, labels)

    pruned(seeded(convnet), gpu, loss=loss, epochs=1, val_loader=[(BLOBS.images[3::4], BLOBS.labels[3::4])])
    assert (True, False, True) in seen and (False, True, False) in seen


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": 1, "levers": ["width", "depth", "resolution"], "val_loader": BATCHES[:1]},
        {"method": "magnitude", "loss": F.cross_entropy, "levers": ["width", "depth"]},
        {"method": "logits", "loader": [images[:1] for images, _ in BATCHES], "epochs": 1},
        pytest.param({"budget": "speedup=1.2x"}, marks=pytest.mark.slow),
    ],
)
def test_prune_needs_no_float64_on_the_device(pretend_gpu, settings, caplog):
    with pretend_gpu("mps") as device:
        with pytest.raises(TypeError, match="float64"):
            torch.ones(2, device=device).double()
        result = pruned(seeded(in_colour, 4), device, **settings)
    assert result.levers and "least squares failed" not in caplog.text


def test_a_space_needs_no_float64_on_the_device(pretend_gpu):
    with pretend_gpu("mps") as device:
        space = hyperprune.trace(seeded(convnet).to(device), images := BLOBS.images.to(device))
        assert space.verify(space.sample(), images) < 1e-5
        counts = torch.tensor([12.0, 20.0], device=device, requires_grad=True)
        assert space.cost_of(counts).macs == space.cost().macs
