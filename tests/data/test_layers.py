"""Masks and boxes in batches: they follow their pictures."""

import itertools
from contextlib import chdir

import numpy as np
import pytest
import torch

from hyperprune.config.data import DataConfig
from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.data import Data
from hyperprune.data.batchwise import changed, changes_for
from hyperprune.data.info import Augmentation
from hyperprune.data.jitter import jittered
from hyperprune.data.layers import LAYERS, Move
from hyperprune.data.prepare import prepare_data
from hyperprune.errors import InputError
from hyperprune.protocols import Batch, Replica

TASKS = ("segmentation", "detection")
SIZE = (48, 64)
CORNERS = (14, 12, 40, 30)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folders = {task: tmp_path_factory.mktemp(task) / "data" for task in TASKS}
    for task, folder in folders.items():
        prepare_data(DataConfig(source="shapes", limit=40), folder, 224, task=task)
    return folders


def painted(task, count):
    """Black pictures with one white rectangle, of the class 1."""
    left, top, right, bottom = CORNERS
    inputs = torch.zeros(count, 3, *SIZE)
    inputs[..., top:bottom, left:right] = 1
    boxes = torch.tensor([[*CORNERS, 1, 0], [0, 0, 0, 0, -1, 0]]).float().repeat(count, 1, 1)
    return inputs, inputs[:, 0].long() if task == "segmentation" else boxes


def assert_aligned(task, inputs, labels):
    """By where the pictures are white."""
    for picture, own in zip(inputs[:, 0], labels, strict=True):
        if task == "segmentation":
            assert (own[picture > 0.9] == 1).all() and (own[picture < 0.1] != 1).all()
        else:
            rows, columns = (picture > 0.5).nonzero().T
            seen = torch.tensor([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (own[0, :4] - seen).abs().max() < 0.75
            assert own[:, 4:].tolist() == [[1, 0], [-1, 0]]


@pytest.mark.parametrize("task", TASKS)
def test_labels_follow_their_pictures(task):
    draws, how = np.random.default_rng(0).random((64, 5), np.float32), Augmentation(True, scales=[0.75, 1.5])
    inputs, labels = jittered(*painted(task, 64), draws, how, LAYERS[task], [0, 0, 0])
    assert_aligned(task, inputs, labels)
    areas = inputs[:, 0].sum((1, 2)) / (26 * 18)
    assert 0.55 < areas.min() < 0.7 and 1.9 < areas.max() < 2.26


def test_what_comes_from_outside_is_unlabelled_and_filled():
    draws, how = np.full((1, 5), 0.5, np.float32), Augmentation(scales=[0.5, 0.5])
    given = torch.ones(1, 3, *SIZE), torch.ones(1, *SIZE).long()
    inputs, masks = jittered(*given, draws, how, LAYERS["segmentation"], [0.25, 0.5, 0.75])
    expected = torch.full(SIZE, 255)
    expected[12:36, 16:48] = 1
    assert torch.equal(masks[0], expected)
    assert inputs[0][:, expected == 255].unique(dim=1).tolist() == [[0.25], [0.5], [0.75]]


def test_boxes_are_clipped_and_dropped_when_little_is_left():
    boxes = torch.tensor(
        [[[4, 2, 14, 30, 2, 0], [0, 0, 8, 8, 1, 0], [0, 0, 8, 8, 1, 1], [0, 0, 0, 0, -1, 0]]]
    )
    move = Move(torch.tensor([[2.0, 2.0]]), torch.tensor([[1.0, -14.0]]))
    assert LAYERS["detection"].moved(boxes.float(), move, SIZE)[0].tolist() == [
        [0, 5, 14, 48, 2, 0],
        [0, 0, 0, 0, -1, 0],
        [0, 1, 2, 17, 1, 1],
        [0, 0, 0, 0, -1, 0],
    ]


def test_the_generated_boxes_are_those_of_the_generated_masks(shapes):
    masks, boxes = (next(Data(shapes[task]).batches("test", 64)) for task in TASKS)
    assert torch.equal(masks.inputs, boxes.inputs) and masks.labels.dtype == torch.int64
    for picture, mask, rows in zip(
        masks.inputs, masks.labels.clone(), boxes.labels.int().tolist(), strict=True
    ):
        for left, top, right, bottom, kind, _ in (row for row in rows if row[4] >= 0):
            inside = mask[top:bottom, left:right] == kind + 1
            assert all(edge.any() for edge in (inside[0], inside[-1], inside[:, 0], inside[:, -1]))
            assert picture[:, top:bottom, left:right][:, inside].mean(1).argmax() == kind
            mask[top:bottom, left:right] = 0
        assert not mask.any()


@pytest.mark.parametrize("task", TASKS)
def test_class_sizes_count_the_training_split(shapes, task):
    data = Data(shapes[task])
    labels = next(data.batches("train", 40)).labels
    classes = labels if task == "segmentation" else labels[..., 4]
    assert data.info.class_sizes == [(classes == k).sum() for k in range(len(data.info.classes))]
    assert data.info.most_objects == (task == "detection") * labels.shape[1]
    assert "generated" in data.info.reading[0]


def rows_of(batch):
    """Each example's picture and labels, without padding."""
    labels = (own[own[:, 4] >= 0] if own.is_floating_point() else own for own in batch.labels)
    return [(x.numpy().tobytes(), own.numpy().tobytes()) for x, own in zip(batch.inputs, labels, strict=True)]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("size", [1, 7])
def test_two_processes_and_a_resumed_run_get_what_one_does(shapes, task, size):
    alone = list(itertools.islice(Data(shapes[task]).feed(size, 3), 8))
    ranks = [Data(shapes[task], Replica(rank, 2)) for rank in range(2)]
    for whole, first, second in zip(
        alone[4:], *(data.feed(size, 3, start=4) for data in ranks), strict=False
    ):
        assert rows_of(whole) == rows_of(first) + rows_of(second)
    shared = [row for data in ranks for batch in data.batches("val", 5) for row in rows_of(batch)]
    assert sorted(shared) == sorted(rows_of(next(Data(shapes[task]).batches("val", 64))))


@pytest.mark.parametrize("task", TASKS)
def test_an_unaugmented_feed_gives_what_evaluation_sees(shapes, task):
    data = Data(shapes[task])
    plain = sorted(rows_of(next(data.batches("train", 40))))
    assert sorted(rows_of(next(data.unaugmented().feed(40, 0)))) == plain
    assert not set(rows_of(next(data.feed(40, 0)))) & set(plain)


@pytest.mark.parametrize("task", TASKS)
def test_vflip_turns_the_labels_too(task):
    inputs, labels, _ = changed(changes_for(["vflip"], 2, task=task), Batch(*painted(task, 16), 16), 0)
    assert_aligned(task, inputs, labels)
    assert len(inputs.unique(dim=0)) == 2


def test_cutmix_pastes_the_mask_with_the_picture():
    masks = torch.arange(4).view(4, 1, 1).repeat(1, *SIZE)
    batch = Batch(masks[:, None].repeat(1, 3, 1, 1) / 4, masks, 4)
    inputs, labels, _ = changed(changes_for(["cutmix"], 4, task="segmentation"), batch, 0)
    assert torch.equal(inputs[:, 0] * 4, labels.float())
    assert [own.unique().tolist() for own in labels] == [[0, 3], [0, 1], [1, 2], [2, 3]]


OWN = """
import torch
from torchvision import transforms
from torchvision.transforms import v2

shifted = v2.RandomAffine(0, translate=(0.15, 0.15))
old = transforms.RandomHorizontalFlip(0.2)
tints = [transforms.ColorJitter(0.5, 0.5), transforms.GaussianBlur(9, 2), transforms.RandomErasing()]
colours = transforms.Compose(tints)
def noisy(images): return 1 - images + 0.2 * torch.randn_like(images)
def rolled(images): return images.roll(2, 3)
def forgetful(images, labels): return images.flip(2), labels
def spoiling(images, labels): return images, labels + 7
"""


def own_change(folder, name, task):
    (folder / "mine.py").write_text(OWN)
    return changes_for([f"{folder / 'mine.py'}:{name}"], 2, task=task)[0]


@pytest.mark.parametrize("task", TASKS)
def test_a_torchvision_transform_moves_the_labels(tmp_path, task):
    change, batch = own_change(tmp_path, "shifted", task), Batch(*painted(task, 2), 2)
    change.check_layer(batch)
    inputs, labels, _ = changed([change], batch, 1)
    assert_aligned(task, inputs, labels)
    assert not torch.equal(inputs, batch.inputs) and (labels == 255).any() == (task == "segmentation")


@pytest.mark.parametrize("task", TASKS)
def test_a_function_may_change_colours_and_not_leave_the_labels_behind(tmp_path, task):
    batch = Batch(*painted(task, 2), 2)
    for name in ("colours", "noisy"):
        own_change(tmp_path, name, task).check_layer(batch)
    for name in ("old", "rolled", "forgetful"):
        with pytest.raises(InputError, match=f"{name}.* moves the pictures and not their"):
            own_change(tmp_path, name, task).check_layer(batch)
    with pytest.raises(InputError, match="cannot be learnt from"):
        own_change(tmp_path, "spoiling", task).check_layer(batch)


def loaded(folder, *settings):
    with chdir(folder):
        return load_config([], map(read_override, settings))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("task=segmentation data.augment=[mixup]", "data.augment: mixup"),
        ("task=detection data.augment=[crop,cutmix]", "data.augment: cutmix"),
        ("task=detection data.ignore_index=0", "data.ignore_index"),
        ("task=segmentation data.ignore_index=void", "data.ignore_index"),
        ("task=segmentation data.ignore_index=1", "data.ignore_index: is for your own files"),
        ("task=segmentation data.min_area=0.5", "data.min_area"),
        ("task=segmentation data.padding=0", "data.padding"),
        ("task=detection data.centre_crop=0.9", "data.centre_crop"),
        ("task=detection data.scale_range=[2,1]", "data.scale_range"),
        ("task=detection data.scale_range=[1,2] data.augment=[flip]", "data.scale_range"),
        ("data.scale_range=[1,2]", "data.scale_range"),
    ],
)
def test_settings_that_do_not_apply_are_refused(tmp_path, settings, key):
    with pytest.raises(InputError, match=key):
        loaded(tmp_path, "data.source=shapes", *settings.split())


def test_a_folder_named_shapes_is_the_users(tmp_path):
    assert loaded(tmp_path, "task=detection", "data.source=shapes").data.source == "shapes"
    (tmp_path / "shapes" / "round").mkdir(parents=True)
    assert loaded(tmp_path, "data.source=shapes").data.source == str(tmp_path / "shapes")
    assert loaded(tmp_path, "task=detection", "data.source=named:shapes").data.source == "shapes"
