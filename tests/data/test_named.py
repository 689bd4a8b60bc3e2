import gzip
import hashlib
import pickle
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch

from data.samples import arrays, as_inputs, noise, save_npz, whole
from hyperprune.data import named
from hyperprune.errors import InputError


def write_cifar(root, name, binary=False, packed=False):
    """A small set in an official layout. Returns its path, and the test images."""
    cifar = named.NAMED[name]
    folder = root / cifar.folders[binary]
    folder.mkdir(parents=True)
    labels = np.arange(10, dtype=np.uint8)
    for seed, batch in enumerate(cifar.batches["train"] + cifar.batches["test"]):
        images = noise(10, 32, 32, 3, seed=seed)
        planes = images.transpose(0, 3, 1, 2).reshape(10, -1)
        if binary:
            coarse = [labels // 5] if name == "cifar100" else []
            (folder / f"{batch}.bin").write_bytes(np.column_stack([*coarse, labels, planes]).tobytes())
        else:
            content = {b"data": planes, cifar.label_key.encode(): labels.tolist()}
            (folder / batch).write_bytes(pickle.dumps(content, protocol=2))
    if not packed:
        return folder, images
    path = root / f"{cifar.stem}-{'binary' if binary else 'python'}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, folder.name)
    folder.rename(root / "packed")
    return path, images


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that a loopback server offers in place of the official address."""
    folder = tmp_path / "served"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(named, "CIFAR_ADDRESS", f"http://127.0.0.1:{server.server_port}/")
        yield folder
        server.shutdown()


def test_digits(prepare):
    data = prepare("digits")
    assert data.info.counts == {"train": 1294, "val": 144, "test": 359}
    assert (data.info.shape, data.info.augmentation.flip) == ((1, 8, 8), False)
    assert whole(data, "test")[0].max() == 1


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_cifar_layouts(prepare, tmp_path, name, classes, binary, packed):
    _, images = write_cifar(tmp_path, name, binary, packed)
    data = prepare(name, root=str(tmp_path), validation=0)
    inputs, labels = whole(data, "test")
    assert torch.equal(inputs, as_inputs(images))
    assert labels.tolist() == list(range(10))
    assert len(set(data.info.classes)) == classes and data.info.augmentation.flip
    assert data.info.counts["train"] == (50 if name == "cifar10" else 10)


@pytest.mark.parametrize(("name", "first"), [("cifar10", "airplane"), ("fashion_mnist", "T-shirt/top")])
def test_a_named_npz(prepare, tmp_path, name, first):
    save_npz(tmp_path, arrays(), f"{name}.npz")
    assert prepare(name, root=str(tmp_path)).info.classes[0] == first


@pytest.mark.parametrize(
    ("folder", "packed"), [("root", True), ("root/FashionMNIST/raw", False), ("debian", True)]
)
def test_fashion_mnist_layouts(prepare, tmp_path, folder, packed):
    content = arrays(size=(28, 28))
    (tmp_path / folder).mkdir(parents=True)
    for key, (stem, _) in named.FASHION_FILES.items():
        values = content[key].astype(np.uint8)
        raw = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()
        path = tmp_path / folder / (f"{stem}.gz" if packed else stem)
        path.write_bytes(gzip.compress(raw) if packed else raw)
    data = prepare("fashion_mnist", root=str(tmp_path / "root"))
    assert torch.equal(whole(data, "test")[0], as_inputs(content["x_test"]))
    assert data.info.augmentation.flip
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{path.name}: is damaged"):
        prepare("fashion_mnist", root=str(tmp_path / "root"))


def test_a_cifar_pickle_cannot_call_a_function(prepare, tmp_path):
    class Call:
        def __reduce__(self):
            return Path.touch, (tmp_path / "called",)

    folder, _ = write_cifar(tmp_path, "cifar10")
    (folder / "test_batch").write_bytes(pickle.dumps(Call()))
    with pytest.raises(InputError, match="only arrays are read"):
        prepare("cifar10", root=str(tmp_path))
    assert not (tmp_path / "called").exists()


def test_a_download_is_kept_only_with_the_right_checksum(prepare, tmp_path, served, monkeypatch):
    archive, images = write_cifar(served, "cifar10", packed=True)
    root = tmp_path / "root"
    with pytest.raises(InputError, match="wrong checksum"):
        prepare("cifar10", root=str(root))
    assert not list(root.iterdir())
    checksum = hashlib.md5(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(named.NAMED, "cifar10", replace(named.NAMED["cifar10"], checksum=checksum))
    prepare("cifar10", root=str(root))
    archive.unlink()
    assert torch.equal(whole(prepare("cifar10", root=str(root)), "test")[0], as_inputs(images))


@pytest.mark.parametrize(
    ("name", "file"),
    [("cifar100", "cifar-100-python.tar.gz"), ("fashion_mnist", "t10k-labels-idx1-ubyte.gz")],
)
def test_offline_says_what_to_put_where(prepare, tmp_path, name, file):
    with pytest.raises(InputError) as error:
        prepare(name, root=str(tmp_path))
    assert f"Put these in {tmp_path}" in str(error.value)
    assert file in str(error.value)
