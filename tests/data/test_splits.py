"""Splits are drawn by content, and no image is both trained on and scored."""

import shutil

import numpy as np
import pytest
from PIL import Image

from commands import unmanaged
from data.samples import arrays, class_folders, noise, save_image, save_npz, stored, whole
from hyperprune.config.federated import PartitionConfig
from hyperprune.data.info import SPLITS
from hyperprune.data.splits import held_out
from hyperprune.errors import InputError

SIZE = (4, 4)
PARTITIONS = {"pooled": None, "dealt": PartitionConfig(3, "iid"), "own": PartitionConfig(partition="own")}


def split_of(data):
    """Each different image's split, of which it must have only one."""
    found = {}
    for split in SPLITS:
        for image in stored(data, split):
            assert found.setdefault(image, split) == split
    return found


def digests(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)


@pytest.mark.parametrize("kind", PARTITIONS)
def test_copies_stay_together_and_no_image_moves_another(prepare, tmp_path, kind):
    paths = class_folders(tmp_path, ["site1", "site2"] if kind == "own" else [""], each=60, size=SIZE)
    before = split_of(prepare(tmp_path, partition=PARTITIONS[kind]))
    for number, path in enumerate(paths[::2]):
        with Image.open(path) as image:  # another name and format, and with clients, another owner
            copy = str(path.with_name(f"copy{number}.bmp")).replace("site1", "site2")
            image.save(copy)
    paths[1].rename(paths[1].with_name("renamed.png"))
    paths[3].unlink()
    for seed in range(5):
        save_image(paths[0].with_name(f"000{seed}.png"), noise(*SIZE, 3, seed=seed))
    after = split_of(prepare(tmp_path, partition=PARTITIONS[kind]))
    assert len(after) == len(before) + 4
    assert {image: after.get(image, split) for image, split in before.items()} == before


def test_every_kind_of_source_draws_the_same_splits(prepare, tmp_path):
    paths = class_folders(tmp_path / "set", each=30, size=SIZE)[::-1]
    rows = "".join(f"{path},{path.parent.name}\n" for path in paths)
    (tmp_path / "set.csv").write_text(f"path,label\n{rows}")
    np.save(tmp_path / "x.npy", np.stack([Image.open(path) for path in paths]))
    (tmp_path / "own.py").write_text(
        f"import numpy\ndef load(): return numpy.load('{tmp_path}/x.npy'), ['dog'] * 30 + ['cat'] * 30"
    )
    folder, *others = (split_of(prepare(tmp_path / name)) for name in ("set", "set.csv", "own.py:load"))
    assert others == [folder, folder]
    assert split_of(prepare(tmp_path / "set", split_seed=1)) != folder
    more = split_of(prepare(tmp_path / "set", validation=0.4, image_size=4))
    assert [split == "test" for split in map(more.get, folder)] == [
        split == "test" for split in folder.values()
    ]


def test_large_classes_give_their_share():
    labels = np.repeat([0, 1], [20_000, 5_000])
    held = held_out(digests(len(labels)), labels, 0.2, [0, 0])
    assert np.bincount(labels, held) / np.bincount(labels) == pytest.approx([0.2, 0.2], abs=0.02)


@pytest.mark.parametrize("share", [0.1, 0.2, 0.9])
def test_small_classes_are_scored_and_trained_on(share):
    labels = np.repeat(np.arange(300), np.arange(300) % 12 + 1)
    held = np.bincount(labels, held_out(digests(len(labels)), labels, share, [0, 0]))
    sizes = np.bincount(labels)
    assert (held < sizes).all() and (held[sizes >= 5] > 0).all()


def test_in_a_small_set_an_added_image_seldom_moves_one():
    moved = []
    for seed in range(300):
        some, labels = digests(21, seed), np.arange(21) % 2
        after, before = (held_out(some[:count], labels[:count], 0.2, [0, 0])[:20] for count in (21, 20))
        moved.append((after != before).sum())
    assert max(moved) <= 1 and np.mean(moved) < 0.1


@pytest.mark.parametrize("each", [2, 3, 8])
def test_the_smallest_sets_get_every_split_whatever_their_luck(prepare, tmp_path, each):
    class_folders(tmp_path, each=each, size=SIZE)
    for seed in range(12):
        data = prepare(tmp_path, split_seed=seed)
        classes = [len(whole(data, split)[1].unique()) for split in SPLITS]
        assert classes[0] == 2 and min(classes) >= (2 if each > 3 else 1)


def test_a_limit_keeps_every_class_in_proportion_and_moves_nothing(prepare, tmp_path):
    content = arrays(SIZE, train=301, classes=2) | {"y_train": np.repeat([0, 1, 2], [200, 100, 1])}
    path = save_npz(tmp_path, content)
    full, limited = prepare(path), prepare(path, limit=31)
    assert np.bincount(whole(limited, "train")[1]) == pytest.approx([20, 10, 1], abs=1)
    assert limited.info.counts["train"] == 31 and split_of(limited).items() < split_of(full).items()
    assert stored(limited, "val") == stored(full, "val")
    assert whole(prepare(path, limit=3), "train")[1].tolist() == [0, 1, 2]
    with pytest.raises(InputError, match=r"data\.limit: 2 examples cannot hold all 3 classes"):
        prepare(path, limit=2)


def test_a_few_copies_of_scored_images_leave_training(prepare, tmp_path):
    class_folders(tmp_path, SPLITS, size=SIZE)
    clean = prepare(tmp_path)
    shutil.copy(tmp_path / "test/cat/0.png", tmp_path / "train/cat/a.png")
    (tmp_path / "train/dog/b.png").symlink_to(tmp_path / "val/dog/1.png")
    (tmp_path / "val/dog/c.png").hardlink_to(tmp_path / "test/dog/2.png")
    data = prepare(tmp_path)
    assert all(stored(data, split) == stored(clean, split) for split in SPLITS)
    said = "\n".join(data.info.reading)
    assert all(f"{name}.png = " in said for name in "abc") and said.count("Left out") == 3


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("link", [False, True])
def test_a_split_that_repeats_training_is_refused(prepare, tmp_path, split, link):
    class_folders(tmp_path, {"train", "test"} - {split}, size=SIZE)
    if link:
        (tmp_path / split).symlink_to("train")
    else:
        shutil.copytree(tmp_path / "train", tmp_path / split)
    with pytest.raises(InputError, match=f"10 of the 10 .* are training images too.*\n.*{split}/cat/0.png"):
        prepare(tmp_path)


def test_a_validation_split_that_repeats_the_test_split_is_drawn_anew(prepare, tmp_path):
    content = arrays()
    data = prepare(save_npz(tmp_path, content | {"x_val": content["x_test"], "y_val": content["y_test"]}))
    assert split_of(data) == split_of(prepare(save_npz(tmp_path, content))) and data.info.drawn == ["val"]


def test_an_image_with_two_labels_is_left_out_and_a_copied_class_refused(prepare, tmp_path):
    paths = class_folders(tmp_path, size=SIZE)
    shutil.copy(paths[0], tmp_path / "dog/twin.png")
    data = prepare(tmp_path)
    assert sum(data.info.counts.values()) == 9 and Image.open(paths[0]).tobytes() not in split_of(data)
    assert "dog/twin.png (dog)" in "".join(data.info.reading)
    shutil.copytree(tmp_path / "cat", tmp_path / "cat - Copy")
    with pytest.raises(InputError, match="most of a class, are in two classes"):
        prepare(tmp_path)


def test_copies_of_scored_arrays_are_no_unlabelled_images(prepare, tmp_path):
    content = arrays(SIZE)
    for number, image in enumerate([*content["x_test"][:3], noise(*SIZE, seed=9)]):
        save_image(tmp_path / f"more/{number}.png", Image.fromarray(image).convert("RGB"))
    assert prepare(save_npz(tmp_path, content), unlabelled=str(tmp_path / "more")).info.unlabelled == 1


def test_the_command_says_what_it_understood(tmp_path):
    class_folders(tmp_path / "pets", ["train", "val"], each=10)
    save_image(tmp_path / "pets/train/eel/0.png", noise(20, 24, 3))
    printed = unmanaged("data.source=pets", "model.name=convnet", cwd=tmp_path, until="prepare")
    for words in (
        "Classes (3): cat, dog, eel.",
        "Classes with no validation example: eel.",
        "Classes with no test example: eel.",
        "val (held out of the source's train by content), 20 test (from the source's val).",
        "Values: 8 bits, 0 to 255.",
        "cropped to the middle 20×20, as inputs of 3×20×20. Augmentation: shifts of up to 2 px, no flips",
    ):
        assert words in printed
