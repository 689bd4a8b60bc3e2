"""An objective that knows no classes: dict inputs, tuple targets, and an error that should be low."""

import itertools
import math

import pytest
import torch
from torch import nn

from hyperprune.config.federated import RoundConfig
from hyperprune.config.training import EngineConfig, RetrainConfig
from hyperprune.engine.federation import Federation
from hyperprune.engine.loop import Engine
from hyperprune.objectives.training import Train, steps_of
from hyperprune.protocols import Batch, Clients, Metric
from toys import seeded

FP32 = EngineConfig(precision="fp32")
RMSE = Metric("rmse", "RMSE", higher_is_better=False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        nn.init.zeros_(self.layer.weight)

    def forward(self, inputs):
        return self.layer(inputs["x"] * inputs["gain"] + inputs["more"]["shift"]).unbind(1)


class Regression:
    metric = RMSE

    def errors(self, forward, batch):
        return torch.stack(forward(batch.inputs), 1) - torch.stack(batch.labels, 1)

    def loss(self, forward, batch):
        return {"loss": self.errors(forward, batch).square().mean()}

    def statistics(self, forward, batch):
        return {"squares": self.errors(forward, batch).square().sum(0)}

    def scores(self, statistics):
        return {"rmse": math.sqrt(statistics["squares"].mean() / statistics["examples"])}


class Lines:
    """Validation has half of training's slope, so the best checkpoint lies on the way."""

    def __init__(self, rows=range(60)):
        self.rows = torch.tensor(rows)
        self.x, self.shift = torch.randn(2, 60, 3, generator=torch.Generator().manual_seed(0))

    def batch(self, rows, slope):
        inputs = {"gain": torch.tensor(2.0), "x": self.x[rows], "more": {"shift": self.shift[rows]}}
        whole = slope * (2 * self.x[rows] + self.shift[rows])
        return Batch.of(inputs, (whole.sum(1), -whole[:, 0]))

    def feed(self, batch_size, seed, stream="train", start=0):
        for number in itertools.count(start):
            yield self.batch(self.rows[(torch.arange(batch_size) + number * batch_size) % len(self.rows)], 1)

    def batches(self, split, batch_size):
        return (self.batch(rows, 0.5) for rows in self.rows.split(batch_size))


def error_of(model, rows=range(60)):
    batch = Lines().batch(list(rows), 0.5)
    return (torch.cat(model(batch.inputs)) - torch.cat(batch.labels)).square().mean().sqrt().item()


def fit(model, federation=None, given=False, **settings):
    config = RetrainConfig(8, 20, **{"optimizer": "sgd", "lr": 0.005, "keep": "best"} | settings).resolved(60)
    steps, curves = steps_of(config, {"train": 60, "val": 60}, given), {}
    engine = Engine(0, config=FP32, federation=federation)
    engine.record = lambda values, step: curves.setdefault(step, {}).update(values)
    return engine.fit(Train(model, Regression(), config, steps.total), Lines(), steps), curves


@pytest.mark.parametrize("shares", [None, (range(15), range(15, 60))])
def test_the_checkpoint_with_the_least_error_is_kept(shares):
    model = seeded(Net)
    clients = shares and Clients([*map(len, shares)], lambda client: Lines(shares[client]))
    step, curves = fit(model, clients and Federation(RoundConfig(local_steps=3), clients), accumulate=3)
    errors = {step: values["val/rmse"] for step, values in curves.items()}
    assert min(errors) < step == min(errors, key=errors.get) < max(errors)
    assert error_of(model) == pytest.approx(errors[step]) == curves[24]["best_val_rmse"]
    if shares:
        own = [error_of(model, rows) for rows in shares]
        assert curves[step]["val/worst_rmse"] == pytest.approx(max(own))
        assert curves[step]["val/mean_rmse"] == pytest.approx(sum(own) / 2)


def test_accumulation_splits_every_tensor_and_changes_nothing():
    whole, parts, sizes = seeded(Net), seeded(Net), []
    parts.layer.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    fit(whole, keep="last"), fit(parts, keep="last", accumulate=3)
    assert sizes[:3] == [7, 7, 6]
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())


@pytest.mark.parametrize("keep", ["best", "last"])
def test_given_weights_stay_if_training_raises_their_error(caplog, keep):
    model = seeded(Net)
    model.layer.weight.data = torch.tensor([[0.5, 0.5, 0.5], [-0.5, 0, 0]])
    model.layer.bias.data.zero_()
    assert fit(model, given=True, keep=keep)[0] == 0
    assert error_of(model) < 1e-6 and "never improved" in caplog.text and "RMSE" in caplog.text


def test_errors_of_any_size_are_ranked_and_nan_comes_last():
    merits = [RMSE.merit({"rmse": value}) for value in (1e-10, 2e-10, 1e12, math.nan)]
    assert merits == sorted(set(merits), reverse=True)
    assert RMSE.collapsed({"rmse": math.nan}, {"rmse": 1e12})
