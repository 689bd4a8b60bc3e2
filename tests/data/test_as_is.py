"""Arrays that reach the user's model as they are, and those that stay pictures."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from data.samples import whole
from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data import Data
from hyperprune.data.geometry import Intake
from hyperprune.data.prepare import prepare_data
from hyperprune.errors import InputError
from hyperprune.models.feeding import failure_on
from hyperprune.protocols import Replica

LABELS = np.arange(40) % 2


def convolving(axes, channels):
    convolution, pool = getattr(nn, f"Conv{axes}d"), getattr(nn, f"AdaptiveAvgPool{axes}d")
    return nn.Sequential(convolution(channels, 2, 1), pool(1), nn.Flatten())


def flattening(shape):
    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 2))


def drawn(shape, low=0.0, high=1.0, dtype=np.float32):
    return np.random.default_rng(0).uniform(low, high, (40, *shape)).astype(dtype)


@pytest.fixture
def prepared(tmp_path):
    """`x` in an npz, or in `{}` of what a function returns."""
    numbers = itertools.count()

    def run(x, net=None, returned=None, partition=None, labels=LABELS, **settings):
        source = tmp_path / f"set{(number := next(numbers))}.npz"
        arrays = {"x_train": x[:30], "x_test": x[30:]}
        np.savez(
            source, **arrays, **({} if labels is None else {"y_train": labels[:30], "y_test": labels[30:]})
        )
        if returned:
            source.with_suffix(".py").write_text(
                f"import numpy, torch\ndef load():\n    s = dict(numpy.load({str(source)!r}))\n"
                "    a, b, c, d = map(s.get, ('x_train', 'y_train', 'x_test', 'y_test'))\n"
                f"    return {returned}"
            )
            source = f"{source.with_suffix('.py')}:load"
        net = net or flattening(x.shape[1:])
        intake = Intake((32, 32), failure=lambda shape, _: failure_on(lambda: net, shape, True))
        prepare_data(DataConfig(str(source), **settings), tmp_path / str(number), intake, partition)
        return Data(tmp_path / str(number))

    return run


@pytest.mark.parametrize("cache_mb", [0, 1])
@pytest.mark.parametrize(
    "x",
    [
        drawn([7], -1e6, 1e6),
        drawn([2, 5000], -3, 3, ">f8"),
        drawn([3, 33], -3, 3, np.float16),
        np.asfortranarray(drawn([3, 20], -32768, 32767, np.int16)),
        drawn([13, 8, 8], 0, 65535, np.uint16),
        drawn([3, 8, 8]),
        drawn([2, 3, 4, 5], 0, 255, np.uint8),
    ],
    ids=lambda x: f"{x.dtype}{x.shape[1:]}",
)
def test_batches_hold_the_exact_values(prepared, x, cache_mb):
    data, exact = prepared(x, cache_mb=cache_mb), torch.from_numpy(x.astype(np.float32))
    inputs, labels = whole(data, "test")
    assert torch.equal(inputs, exact[30:]) and labels.tolist() == LABELS[30:].tolist()
    batch = next(data.feed(9, 0))
    rows = [next(i for i in range(30) if torch.equal(exact[i], row)) for row in batch.inputs]
    assert batch.labels.tolist() == LABELS[rows].tolist()
    shares = [next(Data(data.folder, Replica(rank, 2)).feed(9, 0)).inputs for rank in (0, 1)]
    assert torch.equal(torch.cat(shares), batch.inputs)


def test_moments_are_measured_over_chunks(prepared, monkeypatch):
    monkeypatch.setattr("hyperprune.data.values._CHUNK_VALUES", 100)
    x = drawn([2, 9], -1, 1) * np.float32([[1], [300]]) + np.float32(5000)
    info = prepared(x, validation=0).info
    np.testing.assert_allclose(
        [info.mean, info.std], [f(x[:30], (0, 2), float) for f in (np.mean, np.std)], 1e-6
    )


@pytest.mark.parametrize(
    "returned",
    [
        "a, c, b, d",
        "(a, b), (c, d)",
        "[torch.utils.data.TensorDataset(*map(torch.tensor, each)) for each in ((a, b), (c, d))]",
        "{'train': [{'x': x.tolist(), 'y': y} for x, y in zip(a, b)], 'test': (c, d)}",
    ],
)
def test_a_function_gives_what_an_npz_does(prepared, returned):
    ours, theirs = prepared(drawn([6], -9, 9), returned=returned), prepared(drawn([6], -9, 9))
    for split in ("train", "val", "test"):
        assert all(map(torch.equal, whole(ours, split), whole(theirs, split)))


def test_splits_go_by_content(prepared):
    x, order = drawn([2, 9], -1, 1), np.r_[29:-1:-1, 30:40]
    held = [whole(prepared(x[rows], labels=LABELS[rows]), "val")[0] for rows in (order, np.arange(40))]
    assert len(held[0]) > 1 and torch.equal(held[0].flip(0), held[1])
    x[0] = x[35]
    assert "as copies of test images (1)" in prepared(x).info.reading[0]


def test_clients_share_out_the_rows(prepared):
    data = prepared(x := drawn([2, 9], -1, 1), partition=PartitionConfig(clients=2), validation=0)
    rows = torch.cat([whole(data.client(i), split)[0] for i in (0, 1) for split in ("train", "test")])
    assert sorted(rows.flatten(1).tolist()) == sorted(x.reshape(40, -1).tolist())


@pytest.mark.parametrize("returned", [None, "(a, b), (c, d)"])
@pytest.mark.parametrize(
    ("x", "net", "settings", "why"),
    [
        (drawn([8, 8, 3]), convolving(2, 3), {}, "does not take N×8×8×3"),
        (drawn([8, 8], 0, 4095, np.uint16), convolving(2, 3), {}, "does not take N×8×8"),
        (drawn([3, 8, 8], 0, 255).round() / 255, convolving(2, 3), {}, "those of 8 bits"),
        (drawn([8, 8], 0, 255).round(), None, {}, "those of 8 bits"),
        (drawn([3, 8, 8]), convolving(2, 3), {"image_size": 16}, "data.image_size is set"),
        (drawn([3, 8, 8], -5, 5), convolving(2, 3), {"value_range": [-5, 5]}, "data.value_range is set"),
    ],
)
def test_pictures_stay_pictures(prepared, x, net, settings, why, returned):
    ours, theirs = (prepared(x, net, returned, arrays=arrays, **settings) for arrays in (None, "pictures"))
    assert why in ours.info.reading[0] and not ours.info.as_is and ours.info == theirs.info
    assert torch.equal(next(ours.feed(8, 0)).inputs, next(theirs.feed(8, 0)).inputs)


def test_a_functions_pictures_may_differ_in_size(prepared):
    returned = "[(torch.tensor(x[:, : 8 + i % 3]), y) for i, (x, y) in enumerate(zip(a, b))]"
    assert "framing" in prepared(drawn([3, 10, 10]), convolving(2, 3), returned).info.preprocess


def test_bytes_are_pictures_unless_that_is_turned_off(prepared):
    x = drawn([3, 8, 8], 0, 255, np.uint8)
    for arrays, scale in ((None, 255), ("as_is", 1)):
        assert torch.equal(whole(prepared(x, arrays=arrays), "test")[0], torch.from_numpy(x[30:]) / scale)


def test_images_are_shifted_and_flipped_if_asked(prepared):
    x = drawn([13, 8, 8], 1, 9000, np.uint16)
    padded = np.pad(x[:30], [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = {(a, b): padded[..., a : a + 8, b : b + 8] for a in range(3) for b in range(3)}
    found = {
        (place, step)
        for row in next(prepared(x, augment=["crop", "flip"]).feed(24, 0)).inputs.numpy()
        for place, step in [
            next(
                (p, s) for p in windows for s in (1, -1) if (windows[p] == row[..., ::s]).all((1, 2, 3)).any()
            )
        ]
    }
    assert len(found) > 8 and {step for _, step in found} == {1, -1}


@pytest.mark.parametrize("returned", [None, "{'train': a, 'test': c}", "a, c", "s"])
def test_labels_may_be_absent(prepared, returned):
    for x, scale in ((drawn([6], -1, 1), 1), (drawn([3, 8, 8], 0, 255, np.uint8), 255)):
        data = prepared(x, returned=returned, labels=None, labelled=False)
        assert torch.equal(next(data.batches("test", 10)).inputs, torch.from_numpy(x[30:]) / scale)


def changed(index, value):
    x = drawn([2, 9], -1, 1, np.float64)
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("x", "given", "message"),
    [
        (changed((33, 1, 4), np.nan), {}, r"x_test\[3, 1, 4\]: is nan"),
        (changed((5, 0, 2), -np.inf), {"returned": "s"}, r"load: train\[5, 0, 2\]: is -inf"),
        (changed((5, 0, 2), 1e39), {}, r"x_train\[5, 0, 2\]: is 1e\+39, which does not fit float32"),
        (changed(7, 1e12 + np.arange(9)), {}, r"x_train\[7\]: does not fit float32"),
        (drawn([6], -1, 1, np.complex64), {"arrays": "as_is"}, "holds complex64"),
        (drawn([6]), {"returned": "[*zip(a, b), (a[0, :4], 1)]"}, r"train\[30\]: is float32 of shape \(4,\)"),
        (drawn([6]), {"labels": None}, "has no y_test or y_train.*data.labelled=false"),
        (drawn([8, 8]), {}, r"data.arrays: the model takes the arrays both as they are \(N×8×8\)"),
        (drawn([50, 3], -1, 1), {"net": convolving(1, 3)}, "fails on the arrays, which it gets as N×50×3"),
        (drawn([3, 50], -1, 1), {"augment": ["flip"]}, "data.augment: flip is for images"),
        (drawn([13, 20, 20], -1, 1), {"image_size": 8}, "data.image_size: is for pictures"),
    ],
)
def test_mistakes_are_named(prepared, x, given, message):
    with pytest.raises(InputError, match=message):
        prepared(x, **given)


def test_rows_that_repeat_by_chance_all_count_and_copies_do_not(prepared):
    def counted(x, **settings):
        return sum(prepared(x, **settings).info.counts.values())

    codes, measured = drawn((3,)).round(), drawn((3,))
    measured[[0, 2, 4]] = measured[30:33]
    assert (counted(codes), counted(measured), counted(measured, copies=False)) == (40, 37, 40)
    with pytest.raises(InputError, match=r"set data\.copies=false"):
        counted(codes, copies=True)
    with pytest.raises(InputError, match=r"data\.copies: is for arrays as they are"):
        counted(drawn((8, 8), 0, 255, np.uint8), copies=False)
