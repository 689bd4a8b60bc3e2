import copy
import itertools
import signal

import pytest
import torch
import torch.nn.functional as F

import hyperprune
from commands import in_two_processes
from federated import jobs
from hyperprune.config.training import EngineConfig
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.errors import Interrupted
from hyperprune.objectives.devices import TrainParts
from hyperprune.protocols import Batch, Replica
from toys import classify, convnet, seeded


def test_one_local_step_on_equal_clients_is_pooled_sgd():
    federated = jobs.engine(sizes=[20] * 3, rounds={"local_steps": 1})
    sources = [federated.federation.clients.source(client) for client in range(3)]

    class Pooled:
        def feed(self, size, *position):
            for parts in zip(*(source.feed(size // 3, *position) for source in sources), strict=True):
                yield Batch(torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts]), size)

    models = [seeded(convnet, norm=False) for _ in range(2)]
    for model, engine in zip(
        models, (federated, Engine(0, config=EngineConfig(precision="fp32"))), strict=True
    ):
        engine.fit(classify(model, jobs.training(batch_size=12), 10), Pooled(), StepRange(10, 5))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-6, rtol=1e-5)
    assert not torch.allclose(models[0][0].weight, seeded(convnet, norm=False)[0].weight, atol=1e-3)


def plain_federation(federation, optimizer, structures):
    """Every client has a full-size network of its own, whose dropped channels are multiplied by zero."""
    shared, config = seeded(convnet), federation.config
    nets = [copy.deepcopy(shared) for _ in structures]
    cores, masks = [], []
    for net, kept in zip(nets, structures, strict=True):
        decays = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in net.parameters()]
        sgd = optimizer == "sgd"
        cores.append(
            torch.optim.SGD(decays, 0.02, 0.9, nesterov=True)
            if sgd
            else torch.optim.AdamW(decays, 0.02, eps=1e-3)
        )
        a, b = (
            torch.zeros(n).index_fill(0, torch.tensor(kept[name]), 1) for name, n in (("0", 12), ("3", 20))
        )
        for layer, gate in ((2, a), (5, b)):
            net[layer].register_forward_hook(lambda _, __, x, gate=gate: x * gate[:, None, None])
        held = {
            "0.weight": a[:, None, None, None],
            "3.weight": (b[:, None] * a)[..., None, None],
            "9.weight": b,
        }
        by_layer = {"0": a, "1": a, "3": b, "4": b, "9": torch.ones(4)}
        masks.append({name: held.get(name, by_layer[name[0]]) for name in net.state_dict()})
    weights = {name: x.clone() for name, x in shared.state_dict().items() if x.is_floating_point()}
    keys = ["momentum_buffer"] if optimizer == "sgd" else ["exp_avg", "exp_avg_sq"]
    moments = {(n, key): torch.zeros_like(p) for n, p in shared.named_parameters() for key in keys}

    def average(before, values, name):
        shares = {i: (jobs.SIZES[i] if config.weighting == "size" else 1) * masks[i][name] for i in values}
        total = sum(shares.values())
        return torch.where(total > 0, sum(shares[i] * values[i] for i in values) / total, before)

    for steps in ([0, 1], [2, 3], [4], [5], [6, 7]):  # an epoch ends after five
        present = federation.participants(0, steps[0])
        for i in present:
            for name, parameter in nets[i].named_parameters():
                parameter.data.copy_(weights[name])
                if config.average_optimizer:
                    state = {key: moments[name, key].clone() for key in keys}
                    cores[i].state[parameter] = state | {"step": torch.tensor(float(steps[0]))}
            if not nets[i][1].num_batches_tracked:  # its first round
                nets[i].load_state_dict(weights, strict=False)
            feed = federation.clients.source(i).feed(4, 0, "train", steps[0])
            for batch in itertools.islice(feed, len(steps)):
                cores[i].zero_grad()
                F.cross_entropy(nets[i](batch.inputs), batch.labels).backward()
                cores[i].step()
        for name in weights:
            weights[name] = average(weights[name], {i: nets[i].state_dict()[name] for i in present}, name)
        for name, key in moments:
            own = {i: cores[i].state[nets[i].get_parameter(name)][key] for i in present}
            moments[name, key] = average(moments[name, key], own, name)
    return weights


@pytest.mark.parametrize("keep", [1, 0.5])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(
    "rounds",
    [{}, {"participation": 0.6}, {"participation": 0.6, "average_optimizer": False, "weighting": "equal"}],
)
def test_aggregation_equals_a_plain_loop(monkeypatch, keep, optimizer, rounds):
    # A bias ahead of BatchNorm has a gradient of rounding noise, which Adam's usual epsilon would blow up.
    defaults = torch.optim.AdamW.__init__.__defaults__
    monkeypatch.setattr(torch.optim.AdamW.__init__, "__defaults__", (*defaults[:2], 1e-3, *defaults[3:]))
    model, engine = jobs.classifier(seeded(convnet)), jobs.engine(rounds=rounds)
    space = hyperprune.trace(model.net, jobs.IMAGES)
    structures = [space.sample(keep, seed) for seed in range(3)]
    steady = {"schedule": "step", "milestones": [], "warmup_epochs": 0}
    task = classify(model, jobs.training(optimizer=optimizer, lr=0.02, weight_decay=0.1, **steady), 8)
    engine.fit(TrainParts(task, [*map(space.cut, structures)]) if keep < 1 else task, None, StepRange(8, 5))

    expected = plain_federation(engine.federation, optimizer, [each.kept for each in structures])
    found = {name: model.net.state_dict()[name] for name in expected}
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def test_an_entry_that_nobody_holds_keeps_its_bits_and_costs_no_bytes():
    engine, before = jobs.engine(), seeded(convnet)
    after, space = jobs.devices(engine), hyperprune.trace(before, jobs.IMAGES)
    held, structures = torch.zeros(20, 12, dtype=torch.bool), [space.sample(0.5, seed) for seed in range(3)]
    for kept in (structure.kept for structure in structures):
        held[torch.tensor(kept["3"])[:, None], torch.tensor(kept["0"])] = True
    assert torch.equal((after["net.3.weight"] != before[3].weight).flatten(2).any(2), held) and not held.all()
    # Six rounds. Weights and two moments go both ways; the means and variances of 6 + 10 channels go up.
    assert engine.federation.traffic.bytes == [6 * 4 * (6 * space.cost(s).params + 32) for s in structures]


def test_two_processes_train_as_one(tmp_path):
    in_two_processes(jobs.__file__, tmp_path / "two")
    one, two = jobs.run_all(Replica()), torch.load(tmp_path / "two")
    # Under Adam, the biases ahead of BatchNorm follow rounding noise.
    for results in (one, two):
        for participation, layer in itertools.product(
            (1, 0.3), ("0.bias", "3.bias", "1.running_mean", "4.running_mean")
        ):
            del results["devices", participation][f"net.{layer}"]
    torch.testing.assert_close(two, one, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("job", jobs.JOBS.values())
@pytest.mark.parametrize("average_optimizer", [True, False])
def test_resuming_restores_every_client(tmp_path, caplog, job, average_optimizer):
    rounds, curves = (
        {"participation": 0.6, "average_optimizer": average_optimizer},
        {"whole": {}, "resumed": {}},
    )

    def engine(name, stop=False):
        def record(values, step):
            curves[name] |= {
                (k, step): v for k, v in values.items() if "second" not in k and "share" not in k
            }
            if stop:
                signal.raise_signal(signal.SIGTERM)

        return jobs.engine(rounds=rounds, resume=tmp_path / name, record=record)

    whole, resumed = engine("whole"), engine("resumed")
    expected = job(whole)
    with pytest.raises(Interrupted):
        job(engine("resumed", stop=True))
    with caplog.at_level("INFO", "hyperprune"):
        found = job(resumed)

    assert "resumed at step 6" in caplog.text
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert curves["resumed"] == curves["whole"]
    assert resumed.federation.traffic.bytes == whole.federation.traffic.bytes
