import subprocess
import sys
from itertools import islice, product

import pytest
import torch
from torchvision.transforms.v2 import functional as vision

from data.samples import arrays, as_inputs, class_folders, noise, same, save_npz, whole
from hyperprune.data import Data
from hyperprune.data.info import Augmentation, images_path
from hyperprune.data.transforms import augmented
from hyperprune.errors import InputError
from hyperprune.protocols import Replica


@pytest.fixture(params=["arrays", "resized", "photos", "photos in place"])
def source(request, tmp_path):
    """A source and settings for each way of making a batch."""
    if request.param.startswith("photos"):
        class_folders(tmp_path, each=15, size=(90, 120))
        return {"source": tmp_path, "image_size": 72, "store_mb": 0 if "place" in request.param else 4096}
    return {"source": save_npz(tmp_path, arrays()), "image_size": 16 if request.param == "resized" else None}


def test_batches_are_channels_last_floats(prepare, source):
    data = prepare(**source)
    for batch in (next(data.feed(8, 0)), next(data.batches("train", 8))):
        assert batch.inputs.shape == (8, *data.info.shape)
        assert batch.inputs.is_contiguous(memory_format=torch.channels_last)
        assert (batch.inputs.dtype, batch.labels.dtype, batch.total) == (torch.float32, torch.int64, 8)
        assert 0 <= batch.inputs.min() < batch.inputs.max() <= 1


def test_batches_are_made_on_the_replicas_device(prepare, source):
    data = Data(prepare(**source).folder, Replica(device=torch.device("meta")))
    for batch in (next(data.feed(8, 0)), next(data.batches("test", 8))):
        assert batch.inputs.is_meta and batch.labels.is_meta


def test_a_feed_depends_on_seed_stream_and_position_alone(prepare, source):
    data = prepare(**source)
    first = list(islice(data.feed(8, 3), 16))
    torch.manual_seed(99)
    assert same(first[9:], islice(data.feed(8, 3, start=9), 7))
    assert not same(first, islice(data.feed(8, 4), 16))
    assert not same(first, islice(data.feed(8, 3, "other"), 16))
    assert next(data.feed(8, 3, start=10**12)).total == 8


@pytest.mark.parametrize("batch_size", [8, 2])
def test_ranks_share_the_same_global_batch(prepare, source, batch_size):
    data = prepare(**source)
    alone = next(data.feed(batch_size, 0, start=5))
    for rank in range(3):
        share = next(Data(data.folder, Replica(rank, 3)).feed(batch_size, 0, start=5))
        torch.testing.assert_close(share.inputs, alone.inputs.tensor_split(3)[rank], atol=1e-4, rtol=0)
        assert torch.equal(share.labels, alone.labels.tensor_split(3)[rank])
        assert share.total == batch_size


@pytest.mark.parametrize("count", [2, 3, 7])
def test_evaluation_batches_are_the_same_at_any_world_size(prepare, tmp_path, count):
    data = prepare(save_npz(tmp_path, arrays()))
    alone = list(data.batches("test", 5))
    assert [batch.total for batch in alone] == [5, 5, 5, 5, 3]
    for rank in range(count):
        assert same(alone[rank::count], Data(data.folder, Replica(rank, count)).batches("test", 5))


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_streamed_batches_equal_cached_ones(prepare, source, workers):
    cached, streamed = prepare(**source), prepare(**source, cache_mb=0, workers=workers)
    state = torch.get_rng_state()
    assert same(islice(cached.feed(8, 1, start=2), 9), islice(streamed.feed(8, 1, start=2), 9))
    assert same(cached.batches("test", 5), streamed.batches("test", 5))
    assert torch.equal(state, torch.get_rng_state())


def test_an_epoch_shows_each_example_once_with_its_label(prepare, tmp_path):
    content = arrays()
    content["x_train"][:, 0, 0, 0] = range(60)
    feed = prepare(save_npz(tmp_path, content), validation=0, augment=[]).feed(7, 0)
    epochs = []
    for _ in range(2):
        batches = list(islice(feed, 60 // 7))
        seen = torch.cat([batch.inputs[:, 0, 0, 0] * 255 for batch in batches]).round().long()
        assert len(seen.unique()) == 56
        assert torch.equal(seen % 3, torch.cat([batch.labels for batch in batches]))
        epochs.append(seen)
    assert not torch.equal(*epochs)


def test_a_set_smaller_than_a_batch_still_fills_it(prepare, tmp_path):
    batch = next(prepare(save_npz(tmp_path, arrays()), limit=6).feed(12, 0))
    assert batch.labels.bincount().tolist() == [4, 4, 4]


def test_shifts_and_flips_match_torchvision_and_all_occur():
    image = noise(1, 6, 5, 3)
    padded = vision.pad(as_inputs(image)[0], [1])
    crops = [vision.crop(padded, top, left, 6, 5) for top, left in product(range(3), range(3))]
    expected = torch.stack([*crops, *map(vision.horizontal_flip, crops)])
    draws = torch.rand(900, 5, generator=torch.Generator().manual_seed(0))
    images, sizes = torch.tensor(image).expand(900, -1, -1, -1), torch.tensor([[6, 5]])
    inputs = augmented(images, draws, Augmentation(True, 1), {"crop": (6, 5)}, (3, 6, 5), sizes)
    matches = (inputs[:, None] == expected).flatten(2).all(2)
    assert (matches.sum(1) == 1).all()
    assert matches.sum(0).min() > 25


def test_resized_crop_matches_torchvision():
    images = noise(2, 80, 80, 3)
    draws = torch.tensor([[0.9, 0.25, 0.75, 0, 0.5], [0.1, 0.25, 0.75, 0, 0.5]])
    how = Augmentation(True, min_area=0.25)
    inputs = augmented(
        torch.tensor(images), draws, how, {"crop": (70, 70)}, (3, 70, 70), torch.tensor([[80, 80]])
    )
    expected = vision.resized_crop(as_inputs(images), 10, 30, 40, 40, [70, 70], antialias=False)
    expected[1] = vision.horizontal_flip(expected[1])
    inner = (..., slice(1, -1), slice(1, -1))  # at the edge, torchvision cannot see past its crop
    torch.testing.assert_close(inputs[inner], expected[inner], atol=1e-4, rtol=0)


def test_arrays_are_resized_per_batch_not_in_storage(prepare, tmp_path):
    content = arrays(size=(12, 10))
    data = prepare(save_npz(tmp_path, content), model_size=20, fixed_size=True, channels=3)
    assert images_path(data.folder, "test").stat().st_size == content["x_test"].size
    expected = vision.resize(as_inputs(content["x_test"]), [20, 20]).expand(-1, 3, -1, -1)
    torch.testing.assert_close(whole(data, "test")[0], expected)
    assert len(data.info.mean) == 3


def test_only_the_split_that_is_read_is_opened(prepare, tmp_path):
    data = prepare(save_npz(tmp_path, arrays()))
    images_path(data.folder, "test").write_bytes(b"short")
    next(data.feed(4, 0))
    whole(data, "val")
    with pytest.raises(InputError, match="cut short"):
        whole(data, "test")


def test_importing_is_light():
    code = (
        "import sys, hyperprune.config.paths; assert 'torch' not in sys.modules; import hyperprune.data; "
        "assert not {'torchvision', 'sklearn', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
