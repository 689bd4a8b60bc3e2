"""Pictures that are decoded from their own files give what a stored copy gives, or an error."""

import json
import os
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from commands import one_job, unmanaged
from data.samples import arrays, class_folders, noise, same, save_image, save_npz, whole
from data.test_values import png, tiff
from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig
from hyperprune.data import Data, Views, decoding, storing
from hyperprune.data.images import load_input
from hyperprune.data.prepare import prepare_data
from hyperprune.errors import InputError
from hyperprune.protocols import Replica

VIEWS = Views(0.35, (0.4, 0.4, 0.4, 0.1), (0.5, 0.5), (0, 0), True)


def mixed(root):
    """Every kind of file, in several sizes, and copies in two splits. Returns the test split's files."""
    turned = Image.Exif()
    turned[0x0112] = 6
    for number, folder in enumerate(root / split / name for split in ("train", "test") for name in "ab"):
        colour, large = noise(70, 90, 3, seed=number), noise(600, 700, 3, seed=number)
        deep = colour.astype(np.uint16) * 16
        save_image(folder / "turned.jpg", colour, exif=turned)
        save_image(folder / "large.jpg", large, exif=turned)
        save_image(folder / "cmyk.jpg", Image.fromarray(colour).convert("CMYK"))
        save_image(folder / "grey é.bmp", colour[:50, :, 0])
        save_image(folder / "palette.gif", colour[:, :60])
        save_image(folder / "packed.tif", colour[1:], compression="tiff_lzw")
        save_image(folder / "lossy.webp", colour)
        save_image(folder / "cut out.png", np.dstack([colour, 255 * (colour[..., :1] > 99).astype(np.uint8)]))
        (folder / "deep.png").write_bytes(png(deep))
        (folder / "deep.tif").write_bytes(tiff(deep[2:], packed=True))
    shutil.copy(root / "test/a/turned.jpg", root / "train/a/copy.jpg")
    return sorted(root.glob("test/*/*"))


def assert_alike(stored, in_place):
    assert in_place.info.in_place and not stored.info.in_place
    for name in ("mean", "std", "counts", "preprocess", "clients", "unlabelled"):
        assert getattr(in_place.info, name) == getattr(stored.info, name)
    for split in ("train", "val", "test"):
        assert same(stored.batches(split, 5), in_place.batches(split, 5))
    for change in (lambda data: data, Data.unaugmented, lambda data: data.views(VIEWS)):
        assert same(*(islice(change(data).feed(6, 1, start=2), 5) for data in (stored, in_place)))


@pytest.mark.parametrize(
    "settings",
    [
        {"image_size": 72, "augment": ["crop", "flip"]},
        {"image_size": [20, 24], "alpha": "channel", "value_range": [500, 3000]},
        {"image_size": 16, "channels": 1, "alpha": "black", "augment": [], "limit": 9},
    ],
)
def test_every_kind_of_file_gives_the_batches_of_a_copy(prepare, tmp_path, settings):
    paths = mixed(tmp_path)
    data = prepare(tmp_path, store_mb=0, workers=3, **settings)
    assert_alike(prepare(tmp_path, **settings), data)
    assert not list(data.folder.glob("*.bin"))
    assert any("as copies of test images (1)" in line for line in data.info.reading)
    if "alpha" not in settings:
        predicted = [load_input(path, data.info.preprocess, data.info.shape) for path in paths]
        assert torch.equal(whole(data, "test")[0], torch.stack(predicted))


@pytest.mark.parametrize("kind", ["table", "function", "unlabelled", "unlabelled beside arrays"])
def test_whatever_names_files_needs_no_copy(prepare, tmp_path, kind):
    paths, source, more = class_folders(tmp_path / "set", each=12), tmp_path / "set", {}
    if kind == "table":  # with relative paths, and absolute ones outside its folder
        paths = [path.relative_to(source) for path in paths] + class_folders(tmp_path / "far", ["away"])
        source = source / "labels.csv"
        source.write_text("path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
    elif kind == "function":
        pairs = [(str(path), path.parent.name) for path in paths]
        (tmp_path / "mine.py").write_text(f"def load():\n    return {pairs}")
        source = f"{tmp_path}/mine.py:load"
    else:  # these have a range of their own
        for number in range(9):
            save_image(tmp_path / f"more/{number}.png", noise(30, 20, seed=number).astype(np.uint16) * 4)
        more = {"unlabelled": str(tmp_path / "more")}
        source = save_npz(tmp_path, arrays()) if "arrays" in kind else source
    data = prepare(source, store_mb=0, **more)
    assert_alike(prepare(source, **more), data)
    assert len(list(data.folder.glob("*.bin"))) == (3 if "arrays" in kind else 0)


def test_a_client_decodes_only_its_own_files(prepare, tmp_path):
    paths = class_folders(tmp_path, ["site1/train", "site1/test", "site2/train", "site2/test"], each=6)
    stored, data = (prepare(tmp_path, partition=PartitionConfig(), store_mb=size) for size in (9, 0))
    assert_alike(stored, data)
    shutil.rmtree(paths[0].parents[2])
    theirs, ours = stored.client(1), Data(data.folder, Replica(1, 2)).client(1)
    assert same(islice(theirs.feed(4, 0), 6), islice(ours.feed(4, 0), 6))
    assert same(theirs.batches("test", 5), ours.batches("test", 5))


def test_a_small_model_gets_its_rows_where_those_fit(prepare, tmp_path):
    class_folders(tmp_path / "set", size=(200, 240))
    stored, data = (prepare(tmp_path / "set", model_size=16, store_mb=size) for size in (9, 1))
    assert_alike(stored, data)
    assert 0 < sum(path.stat().st_size for path in data.folder.glob("*.bin")) < 10_000
    shutil.rmtree(tmp_path / "set")
    assert same(islice(stored.feed(4, 0), 3), islice(data.feed(4, 0), 3))


def test_a_large_set_is_decoded_once_and_a_sample_again(tmp_path, monkeypatch):
    paths, decode, decoded = class_folders(tmp_path / "set", each=50), decoding._values, []
    monkeypatch.setattr(decoding, "_values", lambda image: decoded.append(1) or decode(image))
    monkeypatch.setattr(storing, "_MEASURED_BYTES", 20 * (20 * 24 * 3))

    def prepared(name, store_mb):
        decoded.clear()
        config = DataConfig(str(tmp_path / "set"), store_mb=store_mb)
        return prepare_data(config, tmp_path / name, 32, output=tmp_path), len(decoded)

    (first, once), (second, again), (stored, _) = prepared("a", 0), prepared("b", 0), prepared("c", 9)
    assert (once, again) == (100 + 20, 0)
    assert (first.mean, first.std) == (second.mean, second.std) == (stored.mean, stored.std)
    pixels = np.stack([Image.open(path) for path in paths]) / 255
    assert first.mean == pytest.approx(pixels.mean((0, 1, 2)), abs=0.01)
    assert first.std == pytest.approx(pixels.std((0, 1, 2)), abs=0.01)


def another_of_its_size(path):
    status = path.stat()
    save_image(path, noise(20, 24, 3, seed=99))
    assert path.stat().st_size == status.st_size
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (another_of_its_size, "has changed since"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "has changed since"),
        (lambda path: path.write_bytes(b""), "has changed since"),
        (lambda path: path.unlink(), r"can no longer be read \(No such file"),
    ],
)
def test_a_file_that_is_not_what_prepare_saw_is_named(prepare, tmp_path, harm, cause, workers):
    path = class_folders(tmp_path, ["train", "test"])[-1]
    data, content = prepare(tmp_path, store_mb=0, workers=workers), path.read_bytes()
    expected, batches = whole(data, "test")[0], data.batches("test", 3)
    harm(path)
    assert torch.equal(torch.cat([batch.inputs for batch in islice(batches, 3)]), expected[:9])
    with pytest.raises(InputError, match=f"{path}: {cause}.*Restore it"):
        next(batches)
    path.write_bytes(content)
    assert torch.equal(whole(data, "test")[0], expected)


def test_a_file_that_changes_between_its_survey_and_its_copy_is_named(prepare, tmp_path, monkeypatch):
    path, check = class_folders(tmp_path)[0], storing.check_room
    monkeypatch.setattr(storing, "check_room", lambda *given: another_of_its_size(path) or check(*given))
    with pytest.raises(InputError, match=f"{path}: has changed since"):
        prepare(tmp_path)


def test_a_broken_file_stops_prepare_whatever_its_split(prepare, tmp_path):
    paths = class_folders(tmp_path, ["train", "test"], each=20)
    for path in (paths[3], paths[-1]):
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="2 of 80 images cannot be used"):
        prepare(tmp_path, store_mb=0)


def test_a_function_finds_its_files_whether_they_moved_with_it_or_not(prepare, tmp_path):
    class_folders(tmp_path / "here/set")
    lines = f"from pathlib import Path\nFILES = sorted(Path('{tmp_path}/here').glob('set/*/*'))\n"
    (tmp_path / "here/mine.py").write_text(
        lines + "def load():\n    return [(p, p.parent.name) for p in FILES]"
    )
    data = prepare(f"{tmp_path}/here/mine.py:load", store_mb=0)
    expected, today = whole(data, "train")[0], {"source": f"{tmp_path}/there/mine.py:load"}
    assert torch.equal(whole(Data(data.folder, settings=today), "train")[0], expected)
    (tmp_path / "here").rename(tmp_path / "there")
    assert torch.equal(whole(Data(data.folder, settings=today), "train")[0], expected)


def test_a_run_goes_on_when_it_and_its_pictures_have_moved_and_starts_anew_when_one_has_changed(tmp_path):
    words = ["model.name=tinynet", "latency.runtime=pytorch", "search.methods=[]", "pretrain.epochs=2"]
    in_place, weights = [*words, "data.store_mb=0"], "results/run/seed0/dense/pretrain/model.safetensors"
    first, second = tmp_path / "first", tmp_path / "second"
    class_folders(first / "set", ["train", "test"], each=8, size=(12, 12))
    unmanaged(*words, "data.source=set", f"output={tmp_path}/results", cwd=first, until="pretrain")
    assert "own files" in unmanaged(*in_place, "data.source=set", cwd=first, until="prepare")
    assert json.loads((first / "results/run/prepare/pace.json").read_text())["decoded"] > 0

    first.rename(second)
    (second / "set").rename(second / "moved")
    printed = unmanaged(*in_place, "data.source=moved", cwd=second, until="pretrain")
    assert "prepare:" not in printed and (second / weights).read_bytes() == (tmp_path / weights).read_bytes()

    save_image(second / "moved/test/cat/0.png", noise(12, 12, 3))
    failure = one_job(second / "results/run", "seed0/dense/evaluate", status=2)
    assert "moved/test/cat/0.png: has changed since" in failure
    printed = unmanaged(*in_place, "data.source=moved", cwd=second, until="prepare")
    assert "the data or its settings changed" in printed
