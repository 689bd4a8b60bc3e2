"""`prune` gives the same whatever the order and the kind of its loader."""

from itertools import count, cycle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hyperprune
from hyperprune.pruning import pool
from toys import seeded

LABELS = torch.arange(4).repeat_interleave(800)  # 50 batches of each class
ROWS = 3 * torch.eye(4)[LABELS] + torch.randn(3200, 4, generator=torch.Generator().manual_seed(0))
SORTED = list(zip(ROWS.split(16), LABELS.split(16), strict=True))


def net():
    layers = [nn.Linear(4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 12), nn.BatchNorm1d(12)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(12, 4)).eval()


class Stream(IterableDataset):
    def __iter__(self):
        return zip(ROWS, LABELS, strict=True)


def overwriting():
    x, y = torch.empty(16, 4), torch.empty(16, dtype=torch.long)
    return ((x.copy_(rows), y.copy_(labels)) for rows, labels in SORTED)


def cross_entropy(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


LOADERS = {
    "DataLoader": lambda: DataLoader(TensorDataset(ROWS, LABELS), 16),
    "sampler": lambda: DataLoader(TensorDataset(ROWS, LABELS), 16, sampler=list(range(3200))),
    "stream": lambda: DataLoader(Stream(), 16),
    "list": lambda: SORTED,
    "one-shot": overwriting,
    "endless": lambda: cycle(SORTED),
    "one-hot": lambda: [(x, torch.eye(4)[y]) for x, y in SORTED],
    "single examples": lambda: DataLoader(TensorDataset(ROWS, LABELS), 1),
    "dicts": lambda: [{"x": x, "y": y} for x, y in SORTED],
    "inseparable": lambda: [{"x": x, "y": y, "names": list(map(str, y))} for x, y in SORTED],
}


@pytest.mark.parametrize("kind", LOADERS)
def test_statistics_from_a_sorted_loader_are_those_of_all_the_data(kind):
    loss = cross_entropy if kind in ("dicts", "inseparable") else None
    smaller = hyperprune.prune(seeded(net), LOADERS[kind](), steps=2, batch_loss=loss).model
    for place in (1, 4):
        variance, mean = torch.var_mean(smaller[:place](ROWS), 0)
        assert ((smaller[place].running_mean - mean).abs() < 0.25 * variance.sqrt()).all()
        assert ((smaller[place].running_var / variance).log().abs() < 0.35).all()


def test_the_search_gets_mixed_batches_of_matching_rows():
    seen = []

    def loss(model, batch):
        if torch.is_grad_enabled():
            seen.append(batch)
        return model(batch[0]).var()

    batches = ((y[:, None].expand(-1, 4).float(), y) for _, y in SORTED)
    hyperprune.prune(seeded(net), batches, steps=5, batch_loss=loss)
    assert len(seen) == 5 and all(len(y.unique()) > 2 and torch.equal(x[:, 0].long(), y) for x, y in seen)


def test_a_very_long_data_set_is_not_read_through():
    class Long:
        read = 0

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            self.read += 1
            return ROWS[index * 3200 // 10**12], LABELS[index * 3200 // 10**12]

    hyperprune.prune(seeded(net), DataLoader(examples := Long(), 4), steps=2)
    assert examples.read < 2000


def test_examples_that_stack_only_in_their_own_order():
    examples = [(ROWS[i, :, None].expand(4, 2 + i // 8), LABELS[i]) for i in range(32)]
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 4))
    assert hyperprune.prune(model, DataLoader(examples, 8), steps=2).model[0].out_channels == 4


def test_a_first_batch_of_one_is_left_out():
    batches = [(ROWS[:1], LABELS[:1]), (ROWS[::100], torch.arange(32) % 4)]
    assert hyperprune.prune(seeded(net), batches, steps=3).model(ROWS).isfinite().all()


def test_the_sample_is_bounded_in_bytes_and_still_fair(monkeypatch):
    monkeypatch.setattr(pool, "MOST_BYTES", 200 * (4 * 4 + 8))
    labels = torch.cat([y for _, y in pool.Pool(iter(SORTED), 440, 0, True, True)])
    assert len(labels) == 200 and labels.bincount().min() > 30


def test_a_sorted_stream_that_does_not_end_is_refused(monkeypatch):
    monkeypatch.setattr(pool, "MOST", 100)
    batches = ((ROWS[:4], torch.full((4,), i // 30)) for i in count())
    with pytest.raises(hyperprune.InputError, match=r"first 100 batches are sorted by label.*Shuffle"):
        hyperprune.prune(seeded(net), batches, steps=2)
