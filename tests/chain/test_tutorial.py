"""The tutorial's serving code, as it is written."""

import re
from contextlib import chdir

import numpy as np
import pytest
import torch
from PIL import Image

from commands import ROOT, unmanaged
from hyperprune.data.images import load_input

(CODE,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.S)


def photos(folder, size):
    for number in range(24):
        path = folder / "photos" / ("train", "test")[number >= 20] / ("daisy", "roses")[number % 2]
        path.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(number).integers(0, 256, (3, 3, 3), np.uint8)
        Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path / f"{number}.png")


def train(folder, *settings):
    common = ["data.source=photos", "model.name=convnet", "pretrain.epochs=1", "search.methods=[]"]
    return unmanaged(*common, *settings, cwd=folder, until="pretrain")


@pytest.mark.parametrize(
    ("size", "settings"), [((96, 72), []), ((64, 16), []), ((16, 16), ["data.image_size=32"])]
)
def test_it_feeds_the_model_what_predict_does(tmp_path, size, settings):
    photos(tmp_path, size)
    train(tmp_path, *settings)
    code = re.sub(r"results/flowers/[^\"]+", "results/run/seed0/dense/pretrain", CODE)
    with chdir(tmp_path):
        exec(code, served := {})
    card, path = served["card"], next((tmp_path / "photos/test/roses").iterdir())
    expected = load_input(path, card["preprocess"], tuple(card["input_shape"]))
    torch.testing.assert_close(torch.tensor(served["pixels"]).permute(2, 0, 1), expected, atol=0.02, rtol=0)


def test_a_model_that_enlarged_its_images_does_not_shrink_larger_ones(tmp_path):
    photos(tmp_path, (8, 8))
    train(tmp_path, "name=small", "data.image_size=32")
    photos(tmp_path, (48, 48))
    weights = "model.weights=results/small/seed0/dense/pretrain"
    assert "8×8" not in train(tmp_path, weights, "model.head=new")
    assert '"crop": [32,32]' in re.sub(r"\n *", "", (tmp_path / "results/run/prepare/model.json").read_text())
