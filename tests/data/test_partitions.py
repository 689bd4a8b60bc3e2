"""Simulated clients. Each image's two pixels spell its number, so it can be followed through a partition."""

import json
from itertools import islice

import numpy as np
import pytest
import torch

from data.samples import arrays, save_npz, whole
from hyperprune.config.federated import PartitionConfig
from hyperprune.data import Data
from hyperprune.data.info import SPLITS, images_path
from hyperprune.data.rows import RowFile
from hyperprune.errors import InputError
from hyperprune.protocols import Replica

CLASSES = 5
KINDS = ("iid", "dirichlet", "shards")


@pytest.fixture
def divided(prepare, tmp_path):
    def run(kind, clients=7, train=1000, test=400, val=0, alpha=0.5, shards=2, **settings):
        content, first = {}, 0
        for split, count in {"train": train, "val": val, "test": test}.items():
            if count:
                numbers, first = np.arange(first, first + count), first + count
                content[f"x_{split}"] = np.stack(divmod(numbers, 256), 1).astype(np.uint8)[:, None]
                content[f"y_{split}"] = numbers % CLASSES
        partition = PartitionConfig(clients, kind, alpha, shards)
        return prepare(save_npz(tmp_path, content), partition=partition, augment=[], **settings)

    return run


def numbers_of(inputs):
    pixels = (inputs.flatten(1) * 255).round().long()
    return (256 * pixels[:, 0] + pixels[:, 1]).tolist()


def held(data, split):
    """Each client's examples, by number."""
    found = []
    for index, client in enumerate(data.info.clients):
        inputs, labels = whole(data.client(index), split)
        found.append(numbers_of(inputs))
        assert labels.tolist() == [number % CLASSES for number in found[-1]]
        assert len(labels) == client.counts[split]
    return found


def mix(data, split):
    return np.array([np.bincount(np.array(own) % CLASSES, minlength=CLASSES) for own in held(data, split)])


@pytest.mark.parametrize("val", [0, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_every_example_has_one_client_and_one_split(divided, kind, val):
    data = divided(kind, val=val)
    train, checked, test = ([number for own in held(data, split) for number in own] for split in SPLITS)
    assert sorted(train + checked) == list(range(1000 + val))
    assert sorted(test) == list(range(1000 + val, 1400 + val))
    assert numbers_of(whole(data, "train")[0]) == train
    assert [client.labels for client in data.info.clients] == mix(data, "train").tolist()
    assert [client.name for client in data.info.clients] == [f"device{index}" for index in range(7)]
    for own in held(data, "train"):
        assert (labels := [number % CLASSES for number in own]) != sorted(labels) or len(set(labels)) == 1
    if val:
        assert sorted(checked) == list(range(1000, 1100))
    else:
        shares = mix(data, "train") / mix(data, "train").sum(0)
        assert np.abs(mix(data, "val") - shares * mix(data, "val").sum(0)).max() < 1


@pytest.mark.parametrize("kind", KINDS)
def test_brought_splits_follow_the_training_shares(divided, kind):
    data = divided(kind, val=300)
    shares = mix(data, "train") / mix(data, "train").sum(0)
    for split, each in [("val", 60), ("test", 80)]:
        assert np.abs(mix(data, split) - shares * each).max() < 1


def test_each_rule_has_its_own_shape(divided):
    assert {len(own) for own in held(divided("iid", validation=0), "train")} == {142, 143}
    for pieces in (1, 2):
        counts = mix(divided("shards", clients=10, shards=pieces, validation=0), "train")
        assert (counts.sum(1) == 100).all() and (counts > 0).sum(1).max() == pieces
    commonest = []
    for alpha in (100, 1, 0.05):
        counts = mix(divided("dirichlet", clients=5, alpha=alpha, validation=0), "train")
        commonest.append((counts.max(1) / counts.sum(1)).mean())
        assert counts.sum(1).min() >= 10
        full = counts.cumsum(1)[:, :-1] >= 1000 / 5
        assert not counts[:, 1:][full].any()
    assert commonest == sorted(commonest) and commonest[0] < 0.25 and commonest[2] > 0.7


def test_the_split_seed_fixes_the_default_partition(divided):
    first, again, other = (divided(None, clients=None, split_seed=seed) for seed in (0, 0, 1))
    assert held(first, "train") == held(again, "train") == held(divided("dirichlet", 10), "train")
    assert held(first, "train") != held(other, "train")


@pytest.mark.parametrize(("kind", "train"), [("iid", 36), ("shards", 37), ("dirichlet", 600)])
def test_rounding_leaves_no_client_without(divided, kind, train):
    data = divided(kind, clients=12, train=train, test=12, limit=24)
    for client in data.info.clients:
        assert (client.counts["train"], client.counts["test"]) == (2, 1) and client.counts["val"] >= 1
    assert sorted(own[0] for own in held(data, "test")) == list(range(train, train + 12))


def test_a_limit_favours_no_class(divided):
    counts = mix(divided("iid", clients=100, limit=300), "train")
    assert counts.sum() == 300 and counts.sum(0).min() > 40


def test_a_limit_drops_no_class(prepare, tmp_path):
    content = arrays(train=200, classes=2)
    content["y_train"][:3] = 2, 3, 4
    path, partition = save_npz(tmp_path, content), PartitionConfig(3, "iid")
    for seed in range(3):
        labels = whole(prepare(path, partition=partition, limit=9, split_seed=seed), "train")[1].tolist()
        assert len(labels) == 9 and set(labels) == set(range(5))


def test_splits_may_be_absent(prepare):
    data = prepare("digits", partition=PartitionConfig(3), validation=0)
    assert data.info.counts == {"train": 1438, "val": 0, "test": 359}
    assert not list(data.client(2).batches("val", 8))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("iid", {"clients": 100_000}, "federated.clients: 100,000 .* Use 333 or fewer"),
        ("iid", {"test": 6}, "federated.clients: .* 6 test examples. Use 6 or fewer"),
        ("iid", {"val": 5}, "federated.clients: .* 5 val examples"),
        ("iid", {"limit": 13}, "data.limit: .* Use 14 or more"),
        ("dirichlet", {"clients": 101}, "federated.clients: a dirichlet partition"),
        ("dirichlet", {"clients": 30, "alpha": 1e-6}, "Raise federated.alpha"),
        ("shards", {"shards": 143, "validation": 0}, "federated.shards: .* Use 142 or fewer"),
        ("own", {}, "federated.partition: is own, and .*set.npz names no clients"),
    ],
)
def test_impossible_partitions_name_the_key(divided, kind, settings, message):
    with pytest.raises(InputError, match=message):
        divided(kind, **settings)


@pytest.mark.parametrize("cache_mb", [0, 1024])
def test_a_client_reads_and_yields_only_its_own_rows(divided, monkeypatch, cache_mb):
    data = divided("dirichlet", cache_mb=cache_mb)
    owned = held(data, "train")
    first, read = len(owned[0] + owned[1]), set()
    pick, everything = RowFile.read, RowFile.whole

    def noted(rows):
        read.update(numbers_of(torch.tensor(rows) / 255))
        return rows

    monkeypatch.setattr(RowFile, "read", lambda file, indices, rows: pick(file, indices, rows) or noted(rows))
    monkeypatch.setattr(RowFile, "whole", lambda file: noted(everything(file)))
    stored = np.fromfile(images_path(data.folder, "train"), np.uint8).reshape(-1, 2)
    assert numbers_of(torch.tensor(stored[first : first + len(owned[2])]) / 255) == owned[2]

    client = Data(data.folder, Replica(1, 2)).client(2)
    for size in (len(owned[2]), 3 * len(owned[2])):
        batch = next(client.feed(size, 0))
        assert sorted(numbers_of(batch.inputs)) == sorted(owned[2] * (size // len(owned[2])))
        assert batch.total == size
    assert read == set(owned[2])


def test_a_feed_depends_on_its_keys_and_not_on_the_process(prepare, tmp_path):
    path, partition = save_npz(tmp_path, arrays()), PartitionConfig(3, "iid")
    data, streamed = (prepare(path, partition=partition, cache_mb=size) for size in (1024, 0))

    def fed(source, seed=0, stream="train", start=0):
        return torch.cat([batch.inputs for batch in islice(source.feed(4, seed, stream, start), 12 - start)])

    plain = fed(data.client(1))
    assert data.client(1) is data.client(1)
    assert torch.equal(plain, fed(Data(streamed.folder, Replica(2, 3)).client(1)))
    assert all(torch.equal(plain[4 * start :], fed(data.client(1), start=start)) for start in (3, 4, 9))
    assert not torch.equal(plain, fed(data.client(1), seed=1))
    assert not torch.equal(plain, fed(data.client(1), stream="generator"))


def test_clients_of_one_size_are_shuffled_differently(divided):
    data = divided("iid", clients=2)
    orders = [
        [own.index(number) for number in numbers_of(next(data.client(index).feed(20, 0)).inputs)]
        for index, own in enumerate(held(data, "train"))
    ]
    assert orders[0] != orders[1]


def test_a_folder_from_before_clients_loads(prepare, tmp_path):
    data = prepare(save_npz(tmp_path, arrays()))
    content = json.loads((data.folder / "data.json").read_text())
    assert content.pop("clients") == []
    (data.folder / "data.json").write_text(json.dumps(content))
    assert Data(data.folder).info == data.info
