"""Our input must be the one that the model's own processor makes."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

from hyperprune.models.hf.processor import follow

SMALL = {"size": {"shortest_edge": 72}, "crop_size": {"height": 61, "width": 61}}
COLOURED = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.3, 0.2]}
TIMM = {"input_size": [3, 64, 64], "crop_pct": 0.9, "interpolation": "bicubic"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 48, "width": 80}}),
        ("ViT", {"do_normalize": False, "resample": 3}),
        ("ViT", {"do_normalize": False, "do_rescale": False}),
        ("ConvNext", {"size": {"shortest_edge": 224}, **COLOURED}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Bit", SMALL),
        ("CLIP", {}),
        ("DeiT", {}),
        ("Beit", {"do_center_crop": False}),
        ("MobileViT", SMALL),
        ("MobileNetV2", {}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, **COLOURED}),
        ("EfficientNet", {"resample": 0, "size": {"height": 224, "width": 224}}),
        ("TimmWrapper", {"pretrained_cfg": TIMM}),
        ("TimmWrapper", {"pretrained_cfg": TIMM | {"crop_mode": "squash"}}),
        ("TimmWrapper", {"pretrained_cfg": TIMM | {"crop_mode": "border"}}),
    ],
)
def test_a_photo_becomes_what_the_processor_makes_of_it(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    feed = follow(processor, 3)
    for photo in (load_sample_image("china.jpg")[:300, :411], load_sample_image("china.jpg")[:, :290]):
        ours = (feed.framing.applied(photo, photo.shape[:2]) / 255 - feed.mean) / feed.std
        theirs = processor(Image.fromarray(photo), return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
        theirs = theirs.flip(2) if feed.bgr else theirs
        assert np.abs((ours - theirs.numpy()) * feed.std * 255).mean() < 0.5
    assert feed.bgr == (kind == "MobileViT")


def test_sizes_that_follow_the_pictures_are_not_taken_for_a_crop():
    feed = follow(transformers.BitImageProcessor(do_center_crop=False, **COLOURED), 3)
    assert feed.framing is None
    assert feed.mean + feed.std == pytest.approx([0.2, 0.4, 0.6, 0.5, 0.3, 0.2], abs=1e-5)


def test_a_processor_that_bends_values_is_refused():
    def gamma(images, return_tensors):
        return {"pixel_values": torch.tensor(np.array(images) / 255).permute(2, 0, 1)[None] ** 2.2}

    with pytest.raises(ValueError, match="more to colours"):
        follow(gamma, 3)
