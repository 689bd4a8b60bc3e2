import sys

import pytest
import torch

from data.samples import as_inputs, class_folders, noise, whole
from hyperprune.errors import InputError

HEADER = """
import numpy as np, torch
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

x, y = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8), np.arange(30) % 3
a, b = (x[:20], y[:20]), (x[20:], y[20:])
c = 255 - a[0], a[1]
floats = lambda part: TensorDataset(torch.tensor(part[0]).permute(0, 3, 1, 2) / 255, torch.tensor(part[1]))
pillow = lambda part: [(Image.fromarray(image), int(label)) for image, label in zip(*part)]

noise = lambda: np.triu(np.random.randint(99, size=(4, 4), dtype='uint8'), 1)
calls = iter(range(1000))
class Made:
    def __init__(self, item): self.item = item
    def __len__(self): return 30
    def __getitem__(self, index): return self.item(index)

def data():
"""


@pytest.fixture
def function(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(returned):
        (tmp_path / "mine.py").write_text(f"{HEADER}    return {returned}\n")
        return f"{tmp_path}/mine.py:data"

    return write


@pytest.mark.parametrize(
    "returned",
    [
        "a, b",
        "a, c, b",
        "*a, *b",
        "a[0], b[0], a[1], b[1]",
        "dict(train=a, validation=c, test=b)",
        "dict(train=a, val=None, test=b)",
        "dict(x_train=a[0], y_train=a[1], x_test=b[0], y_test=b[1][:, None])",
        "dict(X_train=a[0], y_train=a[1], X_valid=c[0], y_valid=c[1], test_images=b[0], test_labels=b[1])",
        "a, (b[0], b[1].astype(object))",
        "floats(a), floats(b)",
        "floats(a).tensors, floats(b).tensors",
        "pillow(a), pillow(b)",
        "pillow(a), floats(b)",
        "a, (b[0].astype(float), b[1].tolist())",
        "a, (b[0].astype('uint16') * 257, b[1])",
        "a, (b[0].transpose(0, 3, 1, 2), np.eye(3)[b[1]])",
        "a, [dict(image=image, label=label) for image, label in pillow(b)]",
        "a, DataLoader(floats((x, y)), sampler=SubsetRandomSampler(range(20, 30)))",
    ],
)
def test_what_people_return(prepare, function, returned):
    inputs, labels = whole(prepare(function(returned)), "test")
    assert torch.equal(inputs, as_inputs(noise(30, 8, 8, 3)[20:]))
    assert labels.tolist() == [index % 3 for index in range(20, 30)]


@pytest.mark.parametrize("returned", ["x, y", "floats((x, y))", "pillow((x, y))"])
def test_one_dataset_is_split(prepare, function, returned):
    info = prepare(function(returned)).info
    assert sum(info.counts.values()) == 30 and min(info.counts.values()) >= 2


def test_an_image_folder_equals_the_folder(prepare, function, tmp_path):
    root = tmp_path / "set"
    class_folders(root, size=(70, 90))
    direct, wrapped = prepare(root), prepare(function(f"ImageFolder({str(root)!r})"))
    assert direct.info == wrapped.info
    assert torch.equal(whole(direct, "test")[0], whole(wrapped, "test")[0])


def test_a_random_split_is_seeded(prepare, function):
    source = function("random_split(floats((x, y)), [20, 10])")
    first = whole(prepare(source), "test")[0]
    state = torch.manual_seed(5).get_state()
    data = prepare(source)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, whole(data, "test")[0])


def test_random_examples_keep_their_labels(prepare, function, caplog):
    data = prepare(function("Made(lambda _: ((k := np.random.randint(3)) + noise(), k))"))
    inputs, labels = whole(data, "train")
    assert torch.equal((inputs[:, 0, 0, 0] * 255).round().long(), labels)
    assert "random transforms" in caplog.text


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("1 / 0", r"mine\.py, line 22: ZeroDivisionError"),
        ("Made(lambda index: (x[index + 5], 0))", r"mine\.py, line 22: IndexError"),
        ("None", "no training split"),
        ("iter(pillow(a))", "not a dataset with len"),
        ("dict(train=a, tset=b)", "'tset', which is no split"),
        ("a, b, a, b, a", "returned 5 things"),
        ("a, []", "test: is empty"),
        ("x, y[:9]", "9 labels for 30 images"),
        ("x / 127.5 - 1, y", "train: has values from -.*Remove Normalize"),
        ("np.where(np.arange(30)[:, None, None, None] == 7, np.nan, x), y", r"train\[7\]: has NaN"),
        ("x, ['cat', 'dog', ''] * 10", "label 2 is ''"),
        ("x, ['cat', 'dog', None] * 10", "None.* leave unlabelled images out"),
        ("x, np.array(['cat', 'dog', np.nan] * 10, object)", "nan.* leave unlabelled images out"),
        ("x, np.arange(30) * 7 + 100", "look like measurements"),
        ("np.zeros((30, 4, 16, 16)), y", "data.layout"),
        ("a, a", "20 of the 20 test images are training images too"),
        ("(a[0] / 255, a[1]), (b[0] / 1, b[1])", "20 of the images stay from 0 to 1"),
        ("x.reshape(30, -1), y", "not an image"),
        ("x, y / 2", "label 1 is 0.5"),
        ("x", r"no \(image, label\) pair"),
        ("Made(lambda index: (x[index], dict(boxes=[])))", "whole numbers or names"),
        ("Made(lambda index: (255 - x[index], next(calls) % 7)), b", "another label each time"),
    ],
)
def test_mistakes_are_explained(prepare, function, returned, message):
    with pytest.raises(InputError, match=message):
        prepare(function(returned))


def test_splits_that_number_their_classes_differently_are_refused(prepare, function, tmp_path):
    class_folders(tmp_path, ["train"], "abc")
    class_folders(tmp_path, ["test"], "bc")
    with pytest.raises(InputError, match="different classes"):
        prepare(function(f"ImageFolder('{tmp_path}/train'), ImageFolder('{tmp_path}/test')"))
