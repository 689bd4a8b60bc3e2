import math
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from data.samples import arrays, as_inputs, noise, save_npz, whole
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
    assert data.info.counts["train"] + data.info.counts["val"] == 60
    assert not data.info.augmentation.flip


@pytest.mark.parametrize("keys", ["x_val y_val", "x_valid y_valid", "X_val y_val", "val_images val_labels"])
def test_a_given_validation_split_is_kept(prepare, tmp_path, keys):
    x, y = keys.split()
    content = arrays() | {x: noise(4, 12, 10, 3, seed=2), y: [0, 1, 2, 0], "names": ["a", "b", "c"]}
    data = prepare(save_npz(tmp_path, content))
    assert data.info.counts["train"] == 60
    assert torch.equal(whole(data, "val")[0], as_inputs(content[x]))
    assert data.info.drawn == [] and "Arrays that are not used: names." in data.info.reading


@pytest.mark.parametrize(
    ("shape", "layout"), [((3, 8, 8), None), ((4, 20, 24), None), ((4, 16, 16), "chw"), ((3, 12, 10), "chw")]
)
def test_channels_may_come_first(prepare, tmp_path, shape, layout):
    content = arrays(shape)
    inputs = whole(prepare(save_npz(tmp_path, content), layout=layout), "test")[0]
    assert torch.equal(inputs, torch.tensor(content["x_test"]) / 255)


@pytest.mark.parametrize("shape", [(16, 16, 4), (8, 8, 13), (4, 4, 4)])
def test_square_images_keep_their_channels_last(prepare, tmp_path, shape):
    assert prepare(save_npz(tmp_path, arrays(shape))).info.shape == (shape[2], *shape[:2])


@pytest.mark.parametrize(
    ("key", "shape", "kind", "message"),
    [
        ("y_train", (2**31,), "|u1", "2147483648 labels for 60 images"),
        ("y_train", (60,), "<U9000000", "unpacks to 2,160 MB"),
        ("y_test", (23, 2**27), "|u1", "the limit for labels"),
        ("x_train", (2**31, 1, 1), "|u1", "over 5,000,000 images"),
        ("x_train", (60, 6000, 6000), "|u1", "limit is 4096"),
    ],
)
def test_sizes_are_refused_from_the_headers(prepare, tmp_path, key, shape, kind, message):
    """The array's values are not in the file at all, so reading them would fail in another way."""
    path = save_npz(tmp_path, {name: value for name, value in arrays().items() if name != key})
    with zipfile.ZipFile(path, "a") as archive:
        with archive.open(f"{key}.npy", "w") as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": kind, "fortran_order": False, "shape": shape}
            )
        archive.getinfo(f"{key}.npy").file_size += math.prod(shape) * np.dtype(kind).itemsize
    with pytest.raises(InputError, match=message):
        prepare(path)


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
        ({"x_extra": noise(2, 12, 10, 3)}, "x_extra holds images, but its name is no split's"),
        ({"X_test": noise(2, 12, 10, 3)}, "both x_test and X_test"),
        ({"x_train": np.full((60, 12, 10, 3), "a")}, "x_train: holds <U1, not numbers"),
        ({"x_train": noise(60, 12, 10, 3) / 127.5 - 1}, "from -1 to 1. Remove Normalize.*data.value_range"),
        ({"x_train": noise(60, 3, 12, 10)}, "data.layout: .* chw for 3 channels of 12×10"),
        ({"x_train": noise(60, 4, 16, 16)}, "data.layout: .* chw for 4 channels of 16×16"),
        ({"y_train": ["a", "b", ""] * 20}, "label 2 is '', which is no class"),
        ({"y_train": [b"a", b" ", b"b"] * 20}, "label 1 is '', which is no class"),
        ({"y_train": ["a", np.nan, "b"] * 20}, "label 1 is 'nan', which is no class"),
        ({"y_train": 18 + np.arange(60) % 20, "y_test": np.full(23, 18)}, "look like measurements"),
        ({"y_train": (np.arange(60) / 8).astype(str)}, "look like measurements"),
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
