import json
from itertools import islice

import numpy as np
import pytest
import torch

from hyperprune import InputError
from hyperprune.config.data import DataConfig
from hyperprune.config.paths import anchored
from hyperprune.data import Data, DataInfo, Views
from hyperprune.data.prepare import prepare_data
from hyperprune.plan.fingerprints import fingerprint

from .samples import arrays, class_folders, noise, save_image, save_npz, whole

NOTHING = Views(1.0, (0, 0, 0, 0), (0, 0), (0, 0), flip=False)


def flat(level, *size):
    return np.full(size, level, np.uint8)


@pytest.mark.parametrize("holding", [{}, {"cache_mb": 0, "workers": 1}])
def test_only_two_views_draw_the_unlabelled_images(prepare, tmp_path, holding):
    content = arrays((8, 8), train=6)
    content["x_train"] = np.stack([flat(level, 8, 8) for level in content["y_train"]])
    for level, name in enumerate(["a.png", "deep/er/b.png", "deep/c.bmp"], 100):
        save_image(tmp_path / "more" / name, flat(level, 20, 30, 3))
    data = prepare(save_npz(tmp_path, content), unlabelled=str(tmp_path / "more"), validation=0, **holding)
    assert (data.info.unlabelled, data.info.labelled, data.info.counts["train"]) == (3, True, 6)
    seen = [
        (round(255 * float(views.mean())), int(label))
        for batch in islice(data.views(NOTHING).feed(3, 0), 3)
        for views, label in zip(batch.inputs, batch.labels, strict=True)
    ]
    assert sorted(seen) == [(0, 0), (0, 0), (1, 1), (1, 1), (2, 2), (2, 2), (100, -1), (101, -1), (102, -1)]
    assert next(data.feed(9, 0)).labels.min() == 0
    assert len(whole(data.views(NOTHING), "train")[1]) == 6


def test_held_out_files_are_left_out_under_any_name(prepare, tmp_path):
    (tmp_path / "more").mkdir()
    for number, path in enumerate(class_folders(tmp_path / "set", each=10, size=(8, 8))):
        link = tmp_path / "more" / f"{number}.png"
        (link.symlink_to if number % 2 else link.hardlink_to)(path)
    data = prepare(tmp_path / "set", unlabelled=str(tmp_path / "more"))
    assert data.info.unlabelled == data.info.counts["train"] < 20
    stored = [np.fromfile(data.folder / f"{name}-images.bin", np.uint8) for name in ("train", "unlabelled")]
    assert len({frozenset(map(bytes, rows.reshape(-1, 192))) for rows in stored}) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "does not exist"), ("empty", "has no images"), ("set.npz", "not a folder"), ("bad", "x.png")],
)
def test_an_unusable_folder_is_named(prepare, tmp_path, name, message):
    for folder in ("empty", "bad"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bad" / "x.png").write_text("text")
    with pytest.raises(InputError, match=message):
        prepare(save_npz(tmp_path, arrays()), unlabelled=str(tmp_path / name))


@pytest.mark.parametrize("inner", ["", "all"])
def test_a_source_without_classes_is_one_training_split(prepare, tmp_path, inner):
    pixels = noise(5, 8, 8, 3)
    for number, image in enumerate(pixels):
        save_image(tmp_path / "set" / inner / f"{number}.png", image)
    with pytest.raises(InputError, match=r"pretrain\.task: simclr"):
        prepare(tmp_path / "set")
    prepare_data(DataConfig(source=str(tmp_path / "set")), tmp_path / "out", 32, labels_optional=True)
    data = Data(tmp_path / "out")
    assert (data.info.classes, data.info.labelled) == (["unlabelled"], False)
    assert data.info.counts == {"train": 5, "val": 0, "test": 0}
    inputs, labels = whole(data, "train")
    assert torch.equal(inputs, torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    assert labels.tolist() == [0] * 5
    limited = DataConfig(source=str(tmp_path / "set"), limit=3)
    assert prepare_data(limited, tmp_path / "few", 32, labels_optional=True).counts["train"] == 3


def test_class_folders_keep_their_labels_where_labels_are_optional(prepare, tmp_path):
    class_folders(tmp_path / "set")
    info = prepare_data(DataConfig(source=str(tmp_path / "set")), tmp_path / "out", 224, labels_optional=True)
    assert info == prepare(tmp_path / "set").info


@pytest.mark.parametrize("name", ["source", "unlabelled"])
def test_the_folder_is_anchored_and_watched(tmp_path, name):
    save_image(tmp_path / "more" / "a.png", noise(4, 4))
    folder = anchored({"data": {name: "more"}}, tmp_path)["data"][name]
    before = fingerprint(f"data.{name}", folder)
    moved = (tmp_path / "more").rename(tmp_path / "moved")
    assert fingerprint(f"data.{name}", str(moved)) == before
    save_image(moved / "deep" / "b.png", noise(4, 4))
    assert fingerprint(f"data.{name}", str(moved)) != before


def test_a_folder_prepared_without_these_fields_loads(prepare, tmp_path):
    data = prepare(save_npz(tmp_path, arrays()))
    content = json.loads((data.folder / "data.json").read_text())
    del content["unlabelled"], content["labelled"]
    (data.folder / "data.json").write_text(json.dumps(content))
    assert DataInfo.load(data.folder) == data.info
