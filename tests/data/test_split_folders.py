"""Which folders are splits, and which classes."""

import pytest

from commands import unmanaged
from data.samples import class_folders
from hyperprune.config.federated import PartitionConfig
from hyperprune.datasets.listing import list_folder
from hyperprune.errors import InputError


@pytest.fixture
def tree(tmp_path):
    """`a,b/c,d e` makes a/c, a/d, b/c, b/d and e, each with a picture."""

    def make(layout):
        for branch in layout.split():
            folders = [tmp_path]
            for level in branch.split("/"):
                folders = [folder / name for folder in folders for name in level.split(",")]
            for folder in folders:
                folder.mkdir(parents=True)
                (folder / "1.png").touch()
        return tmp_path

    return make


def outer_folders(root, *arguments):
    listing = list_folder(root, *arguments)
    assert {label for entries in listing.splits.values() for _, label in entries} == {"cat", "dog"}
    return {
        split: {path.removeprefix(f"{root}/").split("/")[0] for path, _ in entries}
        for split, entries in listing.splits.items()
    }


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "seg_train", "test": "seg_test"},
        {"train": "training_set", "test": "test_set"},
        {"train": "TrainImages", "val": "ValidationImages", "test": "holdout"},
        {"train": "trainset", "val": "valset"},
        {"train": "train2017", "val": "eval", "test": "test2017"},
        {"train": "train", "val": "dev", "test": "evaluation"},
    ],
)
@pytest.mark.parametrize("stray", ["", "test_unlabelled_train seg_pred"])
def test_splits_are_known_by_a_word_of_their_name(tree, splits, stray):
    root = tree(f"{','.join(splits.values())}/cat,dog {stray}")
    assert outer_folders(root) == {split: {name} for split, name in splits.items()}
    assert all(f"{split} is {name}/" in list_folder(root).reading for split, name in splits.items())


@pytest.mark.parametrize(
    "layout",
    [
        "bus,train,test_tube",
        "freight_train,passenger_train",
        "valid,invalid",
        "bullet_train,test_tube,vase/images",
        "cat,dog/2023,2024",
        "cat/manx,rex dog/pug,chow",
    ],
)
def test_classes_that_resemble_splits_stay_classes(tree, layout):
    root = tree(layout)
    splits = list_folder(root).splits
    assert list(splits) == ["train"]
    assert {label for _, label in splits["train"]} == {folder.name for folder in root.iterdir()}


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("learn,check/cat,dog", "check/, learn/ hold the same folders, cat/, dog/"),
        ("train,unseen/cat,dog", "what unseen/ is, beside train/"),
        ("train,test,extra/cat,dog", "what extra/ is"),
        ("train/steam,diesel bus/red,green", "what bus/ is"),
        ("train1,train2,test/cat,dog", "both train1/ and train2/"),
        ("cat,dog/train,test", "the splits lie inside the classes"),
    ],
)
def test_folders_that_may_be_either_are_not_guessed(tree, layout, cause):
    with pytest.raises(InputError, match=f"{cause}.*data.split_folders"):
        list_folder(tree(layout))


def test_the_setting_says_which_they_are(tree):
    root = tree("learn,check/cat,dog")
    assert outer_folders(root, None, ["learn", "check/"]) == {"train": {"learn"}, "test": {"check"}}
    assert {label for _, label in list_folder(root, None, []).splits["train"]} == {"learn", "check"}
    with pytest.raises(InputError, match=r"no folder 'chek'.*mean 'check'"):
        list_folder(root, None, ["learn", "chek"])


def test_the_command_asks_for_the_splits_and_says_what_it_took(tmp_path):
    class_folders(tmp_path / "set", ("learn", "check"), each=10)
    settings = ["data.source=set", "model.name=convnet"]
    assert "data.split_folders=" in unmanaged(*settings, cwd=tmp_path, until="prepare", status=2)
    printed = unmanaged(*settings, "data.split_folders=[learn,check]", cwd=tmp_path, until="prepare")
    assert "train is learn/, test is check/" in printed


@pytest.mark.parametrize("layout", ["learn,check/oslo,lima/cat,dog", "oslo,lima/learn,check/cat,dog"])
def test_named_splits_lie_around_or_inside_clients(tree, layout):
    listing = list_folder(tree(layout), PartitionConfig(partition="own"), ["learn", "check"])
    assert set(listing.clients.values()) == {"oslo", "lima"}
    assert ["/check/" in path for path, _ in listing.splits["test"]] == [True] * 4


@pytest.mark.parametrize("link", ["val", "train/bird", "train/cat/more"])
def test_a_dead_link_to_a_folder_is_named(tree, link):
    root = tree("train/cat,dog")
    (root / "notes.txt").symlink_to("gone.txt")
    (root / link).symlink_to("unmounted")
    with pytest.raises(InputError, match=f"{link}: is a link to unmounted"):
        list_folder(root)


def test_a_class_in_an_unread_format_is_not_dropped(tree):
    root = tree("bird,cat,dog")
    (root / "bird/1.png").rename(root / "bird/1.heic")
    with pytest.raises(InputError, match=r"bird: has no image that can be read"):
        list_folder(root)
