"""Losses and calls that `prune` must follow, or refuse before they mislead it."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune

X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


class Net(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, outputs))

    def forward(self, x):
        return self.layers(x)


def pruned(model, batches, **options):
    return hyperprune.prune(model, batches, method="magnitude", **options)


def batches(*tensors):
    return list(zip(*(each.split(4) for each in tensors), strict=True))


@pytest.mark.parametrize(("outputs", "targets"), [(1, Y[:, None].float()), (3, X[:, :3])])
def test_targets_that_are_not_classes_need_a_loss(outputs, targets):
    with pytest.raises(hyperprune.InputError, match="Give `loss`"):
        pruned(Net(outputs), batches(X, targets))


@pytest.mark.parametrize("place", [0, 21, 42, 63])
def test_an_ignored_label_is_passed_over(place):
    result = pruned(Net(), batches(X, Y.index_fill(0, torch.tensor(place), -100)), epochs=1)
    assert result.cost.macs <= result.dense_cost.macs / 2


def test_retraining_without_gradients_is_refused_before_the_search():
    class Detached(Net):
        def forward(self, x):
            return self.layers(x).detach()

    with pytest.raises(hyperprune.InputError, match="no gradient reaches"):
        pruned(Detached(), batches(X, Y), epochs=1)


def test_a_dict_that_forward_takes_whole_stays_whole_though_a_key_has_its_name():
    class OfDict(Net):
        def forward(self, x):
            return self.layers(x["x"] + x["z"])

    result = pruned(OfDict(), [({"x": x, "z": -x / 2}, y) for x, y in batches(X, Y)])
    assert result.model({"x": X, "z": X}).shape == (64, 2)


def test_a_loss_is_not_exported_in_place_of_predictions(tmp_path):
    class OwnLoss(Net):
        def forward(self, x, y=None):
            return self.layers(x) if y is None else F.cross_entropy(self.layers(x), y)

    result = pruned(OwnLoss(), batches(X, Y), batch_loss=lambda model, batch: model(*batch))
    with pytest.raises(hyperprune.InputError, match="only a number"):
        result.export(tmp_path)
    assert not list(tmp_path.iterdir())
    result.export(tmp_path, X[:2])
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": X.numpy()})[0].shape == (
        64,
        2,
    )


def test_a_model_with_outputs_for_each_example_is_exported_for_one(tmp_path):
    class Listing(Net):
        def forward(self, x):
            return [{"scores": row} for row in self.layers(x)]

    result = pruned(Listing(), list(X.split(4)), part="layers")
    result.export(tmp_path)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": X[:1].numpy()})
    torch.testing.assert_close(torch.tensor(found), result.model(X[:1])[0]["scores"].detach())
