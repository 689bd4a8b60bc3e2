import numpy as np
import pytest
import torch
from PIL import Image

from data.samples import arrays, as_inputs, noise, save_npz, whole
from hyperprune.config.data import DataConfig
from hyperprune.data.splits import make_splits
from hyperprune.errors import InputError


@pytest.mark.parametrize("size", [(12, 10), (12, 10, 1), (12, 10, 3), (12, 10, 5)])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_pixels_labels_and_moments_are_the_files(prepare, tmp_path, size, save):
    content = arrays(size)
    content["x_test"] = np.asfortranarray(content["x_test"])
    save(tmp_path / "set.npz", **content)
    data = prepare(tmp_path / "set.npz")
    inputs, labels = whole(data, "test")
    assert torch.equal(inputs, as_inputs(content["x_test"]))
    assert labels.tolist() == content["y_test"].tolist()
    trained = whole(data, "train")[0].double()
    assert data.info.mean == pytest.approx(trained.mean((0, 2, 3)).tolist(), abs=1e-6)
    assert data.info.std == pytest.approx(trained.std((0, 2, 3), correction=0).tolist(), abs=1e-6)
    assert data.info.counts == {"train": 54, "val": 6, "test": 23}
    assert data.info.augmentation.flip == (size[-1] == 3)


def test_a_given_validation_split_is_kept(prepare, tmp_path):
    content = arrays() | {"x_val": noise(4, 12, 10, 3, seed=2), "y_val": [0, 1, 2, 0]}
    data = prepare(save_npz(tmp_path, content))
    assert data.info.counts["train"] == 60
    assert torch.equal(whole(data, "val")[0], as_inputs(content["x_val"]))


def test_no_validation(prepare, tmp_path):
    data = prepare(save_npz(tmp_path, arrays()), validation=0)
    assert data.info.counts == {"train": 60, "val": 0, "test": 23}
    assert not list(data.batches("val", 8))


def test_a_constant_channel_has_a_usable_deviation(prepare, tmp_path):
    content = arrays()
    content["x_train"][..., 1] = 77
    assert prepare(save_npz(tmp_path, content)).info.std[1] == 1


def test_colour_turns_grey_as_in_pillow(prepare, tmp_path):
    content = arrays()
    grey = np.stack([Image.fromarray(image).convert("L") for image in content["x_test"]])
    assert torch.equal(whole(prepare(save_npz(tmp_path, content), channels=1), "test")[0], as_inputs(grey))


@pytest.mark.parametrize(
    ("values", "classes", "indices"),
    [
        ([[0], [1], [2]], ["0", "1", "2"], [0, 1, 2]),
        ([2.0, 0.0, 1.0], ["0", "1", "2"], [2, 0, 1]),
        ([[0, 0, 1], [1, 0, 0], [0, 1, 0]], ["0", "1", "2"], [2, 0, 1]),
        ([0, 3, 1], ["0", "1", "2", "3"], [0, 3, 1]),
        ([1, 2, 3], ["1", "2", "3"], [0, 1, 2]),
        ([100, 0, 20], ["0", "20", "100"], [2, 0, 1]),
        (["ox", "cat", "dog"], ["cat", "dog", "ox"], [2, 0, 1]),
    ],
)
def test_forms_of_label(prepare, tmp_path, values, classes, indices):
    content = {key: np.array(values)[x] if key[0] == "y" else x for key, x in arrays().items()}
    data = prepare(save_npz(tmp_path, content))
    assert data.info.classes == classes
    assert whole(data, "test")[1][:3].tolist() == indices


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "has no y_test; it holds x_train"),
        ({"x_val": noise(2, 12, 10, 3)}, "has no y_val"),
        ({"x_train": np.zeros((60, 12, 10, 3), "f4")}, "x_train: holds float32, not uint8"),
        ({"x_train": noise(60, 3, 12, 10)}, "looks like N×C×H×W"),
        ({"x_train": noise(60, 360)}, r"has shape \(60, 360\)"),
        ({"x_train": noise(1, 1, 5000)}, "limit is 4096"),
        ({"x_test": noise(0, 12, 10, 3)}, "at least one image"),
        ({"x_test": noise(23, 8, 8, 3)}, "x_test: has images of 8×8×3"),
        ({"y_train": np.arange(59) % 3}, "59 labels for 60 images"),
        ({"y_train": np.arange(60) - 1}, "label 0 is -1"),
        ({"y_train": np.arange(60) / 2}, "label 1 is 0.5"),
        ({"y_train": np.full(60, np.nan)}, "label 0 is nan"),
        ({"y_train": np.ones((60, 3))}, "one class for each image"),
        ({"y_train": np.zeros(60)}, "only the class '0'"),
        ({"y_test": np.full(23, 255)}, "test split have no training images:\n  '255'"),
        ({"y_train": np.array([None] * 60)}, "holds Python objects"),
    ],
)
def test_bad_arrays_are_refused_by_name(prepare, tmp_path, change, message):
    content = {key: value for key, value in (arrays() | change).items() if value is not None}
    with pytest.raises(InputError, match=message):
        prepare(save_npz(tmp_path, content))


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-900], lambda raw: b"", lambda raw: raw[:999] + b"oops" + raw[1003:]]
)
def test_damaged_files_are_refused(prepare, tmp_path, damage):
    path = save_npz(tmp_path, arrays())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"set\.npz: is cut short, damaged"):
        prepare(path)


@pytest.mark.parametrize(
    ("settings", "message"), [({"padding": 10}, "padding"), ({"channels": 2}, "channels")]
)
def test_settings_that_do_not_suit_the_data_are_refused(prepare, tmp_path, settings, message):
    with pytest.raises(InputError, match=f"data.{message}"):
        prepare(save_npz(tmp_path, arrays()), **settings)


def test_splits_are_disjoint_stratified_and_seeded():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [500, 250, 50]))

    def split(**settings):
        return {
            name: part.indices
            for name, part in make_splits({"train": labels}, DataConfig(**settings)).items()
        }

    parts, limited = split(), split(limit=32)
    assert sorted(np.concatenate(list(parts.values()))) == list(range(800))
    assert np.bincount(labels[parts["test"]]).tolist() == [100, 50, 10]
    assert np.bincount(labels[parts["val"]]).tolist() == [40, 20, 4]
    assert np.bincount(labels[limited["train"]]).tolist() == [20, 10, 2]
    assert set(limited["train"]) < set(parts["train"])
    assert np.array_equal(limited["val"], parts["val"])
    assert np.array_equal(split(validation=0.3)["test"], parts["test"])
    assert not np.array_equal(split(split_seed=1)["test"], parts["test"])


def test_a_rare_class_stays_in_training():
    labels = np.array([0] * 50 + [1])
    parts = make_splits({"train": labels}, DataConfig(validation=0.9, limit=2))
    assert labels[parts["train"].indices].tolist() == [0, 1]
