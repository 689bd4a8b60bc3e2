"""What `search` leaves besides its structure, and the epoch that `cotrain` hands on."""

import json
import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import hyperprune
from commands import unmanaged
from disturbing import events_in
from federated import jobs
from hyperprune.config.budget import Budget
from hyperprune.config.search import CotrainConfig
from hyperprune.config.training import EngineConfig, TrainConfig
from hyperprune.engine.loop import Engine
from hyperprune.errors import Interrupted
from hyperprune.objectives.classification import Classification
from hyperprune.pruning.search import Limits, Training, search
from hyperprune.structure.parts import Parts
from toys import Blobs, convnet, seeded

RUN = ["data={source: digits, limit: 200}", "model.name=convnet", "engine.precision=fp32"]
RUN += ["pretrain={epochs: 3, save_every: 2}", "search={steps: 6, recalibrate: 2}", "retrain.epochs=0"]


def searched(folder, *settings):
    unmanaged(*RUN, *settings, cwd=folder, until="search")
    return folder / "results/run/seed0"


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    return searched(tmp_path_factory.mktemp("pooled"), "search.methods=[hypernet,logits,cotrain,magnitude]")


def opened(folder):
    about, structure = (json.loads((folder / f"{name}.json").read_text()) for name in ("scores", "structure"))
    return about, structure, load_file(folder / "scores.safetensors")


def keeps_the_best(scores, kept, among):
    return min(scores[kept]) >= max(scores[[unit for unit in among if unit not in kept]], default=-1e9)


def generated(state, code, groups):
    """The generator as the manual describes it, in plain PyTorch."""
    gru = nn.GRU(64, 128, bidirectional=True)
    gru.load_state_dict({name[4:]: value for name, value in state.items() if name.startswith("gru.")})
    features = F.layer_norm(gru(code)[0], [256], state["norm.weight"], state["norm.bias"]).relu()
    rows = state["direction"]
    rows = F.normalize(rows) * state["length"][:, None] if "length" in state else rows
    heads = rows.split([group["units"] for group in groups])
    return {g["name"]: head @ feature + 3 for g, head, feature in zip(groups, heads, features, strict=True)}


@pytest.mark.parametrize("method", ["hypernet", "logits", "cotrain", "magnitude"])
def test_the_scores_explain_the_structure_and_the_generator_the_scores(pooled, method):
    about, structure, scores = opened(folder := pooled / f"{method}-macs50/search")
    names = [group["name"] for group in about["groups"]]
    assert about["method"] == method and names == list(structure["kept"]) and set(names) == set(scores)
    assert all(
        keeps_the_best(scores[n], kept, range(len(scores[n]))) for n, kept in structure["kept"].items()
    )
    if method == "magnitude":
        assert about["threshold"] is None and not (folder / "generator.safetensors").exists()
        return
    state = load_file(folder / "generator.safetensors")
    if method == "logits":
        torch.testing.assert_close(state["logits"] + 3, torch.cat([scores[name] for name in names]))
    else:
        torch.testing.assert_close(generated(state, state["code"], about["groups"]), scores)


def test_cotraining_draws_curves_and_keeps_the_cut_network_of_an_epoch(pooled):
    folder = pooled / "cotrain-macs50/search"
    points = [event["values"] for event in events_in(folder) if "val/top1" in event.get("values", ())]
    assert [point["epoch"] for point in points] == [1, 2, 3]
    model, (_, structure, _) = (
        hyperprune.load(folder / "checkpoints/epoch2"),
        opened(folder / "checkpoints/epoch2"),
    )
    assert sum(parameter.numel() for parameter in model.parameters()) == structure["params"]


def test_each_device_has_its_embedding_and_scores(tmp_path):
    folder = searched(tmp_path, "search.methods=[cotrain]", "federated.clients=2") / "cotrain-macs50/search"
    (about, structure, scores), state = opened(folder), load_file(folder / "devices.safetensors")
    assert about["devices"] == ["device0", "device1"]
    for number, member in enumerate(structure["members"]):
        for name, expected in generated(state, state[f"codes.{number}"], about["groups"]).items():
            torch.testing.assert_close(own := scores[f"device{number}/{name}"], expected)
            assert keeps_the_best(own, member["kept"][name], structure["kept"][name])
    assert sum("val/worst_top1" in event.get("values", ()) for event in events_in(folder)) == 3
    model, (_, structure, _) = (
        hyperprune.load(folder / "checkpoints/epoch2/device1"),
        opened(folder / "checkpoints/epoch2"),
    )
    assert sum(parameter.numel() for parameter in model.parameters()) == structure["members"][1]["params"]


class Scripted:
    """Classification, in which the second of four epochs is the best, and which a signal may stop."""

    metric, loss_of = Classification().metric, Classification().loss

    def __init__(self, stop_after=None):
        self.epoch, self.stop_after, self.statistics = 0, stop_after, Classification().statistics

    def loss(self, forward, batch):
        if self.epoch == self.stop_after:
            signal.raise_signal(signal.SIGTERM)
        return self.loss_of(forward, batch)

    def scores(self, statistics):
        self.epoch += 1
        return Classification().scores(statistics) | {"top1": [70, 90, 80, 85][self.epoch - 1]}


def cotrained(objective, keep="best", federated=False, resume=None):
    """What is found, the weights, the curves, and for each epoch what would be found and its weights."""
    space, curves, epochs = hyperprune.trace(seeded(convnet), jobs.IMAGES), {}, {}
    more = {"resume": resume, "record": lambda values, step: curves.setdefault(step, {}).update(values)}
    engine = jobs.engine(**more) if federated else Engine(0, config=EngineConfig(precision="fp32"), **more)
    limits = Limits(Budget.parse("macs=60%"), [Budget.parse("macs=40%")] * 3 * federated)
    config, counts = (
        TrainConfig(4, 22, lr=0.05, keep=keep, save_every=1).resolved(88),
        {"train": 88, "val": 88},
    )

    def save(epoch, found):
        epochs[epoch] = found, {name: value.clone() for name, value in space.model.state_dict().items()}

    found = search(
        *(space.model, Parts(""), space, Classification(), Blobs(), engine, limits, "cotrain"),
        *(CotrainConfig(steps=8, start_epoch=0), 88, Training(objective, config, counts, save)),
    )
    return found, space.model.state_dict(), curves, epochs


def assert_same(found, weights, other, other_weights):
    assert (found.structure, found.devices) == (other.structure, other.devices)
    pairs = zip((found.ranking, *found.ranking.devices), (other.ranking, *other.ranking.devices), strict=True)
    for one, two in pairs:
        torch.testing.assert_close(one.scores, two.scores, atol=0, rtol=0)
    torch.testing.assert_close(weights, other_weights, atol=0, rtol=0)


def test_an_epoch_is_scored_as_cut_to_the_budget():
    _, _, curves, epochs = cotrained(Classification())
    space, data = hyperprune.trace(seeded(convnet), jobs.IMAGES), Blobs()
    assert curves[4]["search/cost_ratio"] > 0.65  # the gates are still over the budget
    for epoch, (found, weights) in epochs.items():
        assert space.cost(found.structure).macs <= 0.6 * space.cost().macs
        space.model.load_state_dict(weights)
        model = space.extract(found.structure)
        batches = [batch.inputs for _, batch in zip(range(8), data.feed(22, 0), strict=False)]
        torch.optim.swa_utils.update_bn(batches, model)
        loss = F.cross_entropy(model.eval()(data.images), data.labels).item()
        assert curves[4 * epoch]["val/loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(("keep", "epoch"), [("best", 2), ("last", 4)])
def test_weights_generator_and_structure_are_of_the_chosen_epoch(keep, epoch):
    found, weights, _, epochs = cotrained(Scripted(), keep)
    assert_same(found, weights, *epochs[epoch])
    assert not torch.equal(epochs[2][0].ranking.scores[0], epochs[4][0].ranking.scores[0])


@pytest.mark.parametrize("federated", [False, True])
def test_cotraining_resumes_bit_for_bit(tmp_path, federated):
    def objective(stop_after=None):
        scripted = Scripted(stop_after)
        if federated:  # each client is scored too
            scripted.scores = lambda statistics: (
                Scripted.scores(scripted, statistics)
                if statistics["examples"] == sum(jobs.SIZES)
                else Classification().scores(statistics)
            )
        return scripted

    found, weights, _, epochs = cotrained(objective(), federated=federated)
    with pytest.raises(Interrupted):
        cotrained(stopped := objective(2), federated=federated, resume=tmp_path)
    stopped.stop_after = None
    resumed, its_weights, _, later = cotrained(stopped, federated=federated, resume=tmp_path)
    assert_same(resumed, its_weights, found, weights)
    assert_same(resumed, its_weights, *epochs[2])
    assert list(later) == [3, 4]
    assert_same(*later[4], *epochs[4])
