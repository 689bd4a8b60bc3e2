import colorsys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as reference

from hyperprune.data import Data, Views, distortions, views
from hyperprune.protocols import Replica

from .samples import arrays, as_inputs, class_folders, noise, save_npz, whole

STRONG = Views(0.2, (0.8, 0.8, 0.8, 0.2), (1.0, 0.1), (0.0, 0.2), flip=True)
NOTHING = Views(1.0, (0, 0, 0, 0), (0, 0), (0, 0), flip=False)


def close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=0)


def drawn(count):
    draws = np.random.default_rng(0).random((count, 2, views.VIEW_DRAWS), np.float32)
    return draws, draws.view(views._DRAWN)[..., 0]


def blurred(image, sigma):
    return reference.gaussian_blur(image, [min(13, 2 * side - 1) for side in image.shape[:0:-1]], sigma)


@pytest.mark.parametrize(
    ("ours", "theirs", "low", "high", "channels"),
    [
        *((distortions.brightness, reference.adjust_brightness, 0, 2, count) for count in (1, 3)),
        *((distortions.contrast, reference.adjust_contrast, 0, 2, count) for count in (1, 3)),
        (distortions.saturation, reference.adjust_saturation, 0, 2, 3),
        (distortions.hue, reference.adjust_hue, -0.5, 0.5, 3),
        (distortions.blur, blurred, 0.1, 2, 3),
    ],
)
def test_each_operation_matches_torchvision(ours, theirs, low, high, channels):
    pixels = noise(9, 5, 16, channels)
    pixels[:, 0] = pixels[:, 0] // 128 * 255  # black, white and channels that tie
    images, amounts = as_inputs(pixels).contiguous(), torch.linspace(low, high, 9)
    wanted = [theirs(image, amount) for image, amount in zip(images, amounts.tolist(), strict=True)]
    close(ours(images, amounts), torch.stack(wanted))


@pytest.mark.parametrize(("channels", "size"), [(3, (20, 24)), (3, (7, 9)), (1, (30, 30))])
def test_views_are_torchvisions_operations_in_order(channels, size):
    pixels, (draws, named) = noise(24, 20, 24, channels), drawn(24)
    found = views.two_views(torch.tensor(pixels), draws, STRONG, (3, *size))
    jitters = [getattr(reference, f"adjust_{x}") for x in ("brightness", "contrast", "saturation", "hue")]
    for view in range(2):
        boxes = views._boxes(named[:, view], 0.2, 20, 24).astype(int).tolist()
        for row, (image, own) in enumerate(zip(as_inputs(pixels), named[:, view], strict=True)):
            image = reference.resized_crop(image, *boxes[row], size, antialias=True).clamp(0, 1)
            for kind in own["order"].argsort() if own["jitter"] < 0.8 else ():
                amount = (kind < 3) + STRONG.jitter[kind] * (2 * own["amounts"][kind] - 1)
                image = jitters[kind](image, float(amount))
            if own["grey"] < 0.2:
                image = reference.rgb_to_grayscale(image)
            if own["blur"] < STRONG.blur[view]:
                image = blurred(image, float(0.1 + 1.9 * own["sigma"]))
            if own["solar"] < STRONG.solarise[view]:
                image = reference.solarize(image, 0.5)
            image = reference.hflip(image) if own["flip"] < 0.5 else image
            close(found[row, view], image.expand(3, -1, -1))


@pytest.mark.parametrize(("height", "width"), [(32, 32), (10, 60)])
def test_crops_are_distributed_as_torchvisions(height, width):
    boxes = views._boxes(drawn(4000)[1][:, 0], 0.2, height, width)
    assert boxes.min() >= 0
    assert (boxes[:, :2] + boxes[:, 2:] <= (height, width)).all()
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    wanted = np.array([RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    np.testing.assert_allclose(boxes.mean(0), wanted.mean(0), atol=0.7)
    np.testing.assert_allclose(boxes[:, 2:].std(0), wanted[:, 2:].std(0), atol=0.4)


def test_each_image_and_view_has_its_own_draws():
    pixels = torch.tensor([200, 90, 40], dtype=torch.uint8).expand(2000, 2, 2, 3)
    how = replace(NOTHING, jitter=(0, 0, 0, 0.1))
    colours = views.two_views(pixels, drawn(2000)[0], how, (3, 2, 2))[..., 0, 0]
    grey = colours.std(2) < 1e-6
    assert grey.float().mean() == pytest.approx(0.2, abs=0.02)
    assert grey.all(1).float().mean() == pytest.approx(0.04, abs=0.015)
    hues = np.array([colorsys.rgb_to_hsv(*colour)[0] for colour in colours[~grey].tolist()])
    turns = (hues - colorsys.rgb_to_hsv(200, 90, 40)[0] + 0.5) % 1 - 0.5
    assert (abs(turns) > 1e-5).mean() == pytest.approx(0.8, abs=0.03)
    assert (turns.min(), turns.max()) == pytest.approx((-0.1, 0.1), abs=0.002)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_a_feed_depends_on_the_position_and_not_on_the_processes(prepare, tmp_path, channels):
    data = prepare(save_npz(tmp_path, arrays((12, 10, channels))))
    alone = list(islice(data.views(STRONG).feed(2, seed=3), 3))[2]
    assert alone.inputs.shape == (2, 2, channels, 12, 10)
    assert alone.inputs[:, 1].is_contiguous(memory_format=torch.channels_last)
    assert 0 <= alone.inputs.min() < alone.inputs.max() <= 1
    replicas = [Data(data.folder, Replica(rank, 3)) for rank in range(3)]  # the last gets no image
    shares = [next(own.views(STRONG).feed(2, seed=3, start=2)) for own in replicas]
    close(torch.cat([share.inputs for share in shares]), alone.inputs)
    assert torch.equal(torch.cat([share.labels for share in shares]), alone.labels)
    assert {share.total for share in shares} == {2}
    assert torch.equal(whole(data.views(STRONG), "test")[0], whole(data, "test")[0])


def test_views_are_made_on_the_replicas_device(prepare, tmp_path):
    data = Data(prepare(save_npz(tmp_path, arrays())).folder, Replica(device=torch.device("meta")))
    assert next(data.views(STRONG).feed(8, 0)).inputs.is_meta


def test_an_unaugmented_feed_shuffles_what_evaluation_sees(prepare, tmp_path):
    class_folders(tmp_path, size=(90, 100))
    data = prepare(tmp_path, image_size=72)
    inputs, labels = whole(data, "train")
    batch = next(data.unaugmented().feed(len(labels), 0))
    order = [next(i for i, row in enumerate(inputs) if torch.equal(row, one)) for one in batch.inputs]
    assert order != sorted(order) == list(range(len(labels)))
    assert torch.equal(batch.labels, labels[order])
    assert not torch.equal(next(data.feed(len(labels), 0)).inputs, batch.inputs)
