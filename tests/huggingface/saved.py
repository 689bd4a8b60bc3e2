"""Tiny transformers models as `save_pretrained` writes them, and pictures that they tell apart."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from hyperprune.config.load import load_config
from hyperprune.data.prepare import prepare_data
from hyperprune.given.hf_source import HfSource

COLOURS = {"blue": (40, 60, 210), "green": (50, 200, 60), "red": (210, 50, 40)}
LABELS = ["red", "blue", "green"]
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VIT |= {"image_size": 32, "patch_size": 8}


def resnet(labels=LABELS):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(labels)))
    return transformers.ResNetForImageClassification(config)


def vit(labels=LABELS):
    config = transformers.ViTConfig(**VIT, id2label=dict(enumerate(labels)))
    return transformers.ViTForImageClassification(config)


def processor():
    return transformers.ConvNextImageProcessor(
        size={"shortest_edge": 32}, crop_pct=0.8, image_mean=[0.2, 0.4, 0.6], image_std=[0.5, 0.3, 0.2]
    )


def picture(colour, random):
    size = random.integers(44, 64, 2)
    return Image.fromarray((COLOURS[colour] + random.integers(-40, 40, (*size, 3))).astype(np.uint8))


def photos(folder, names=None, count=8):
    """`names` gives each class's folder, by its colour."""
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for colour, name in (names or {colour: colour for colour in COLOURS}).items():
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                picture(colour, random).save(folder / split / name / f"{index}.png")
    return folder


def trained(net):
    """Its outputs come to be for `LABELS`, whatever its config calls them."""
    random = np.random.default_rng(1)
    inputs = processor()([picture(colour, random) for colour in LABELS * 4], return_tensors="pt")
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        net.train()(**inputs, labels=torch.arange(12) % 3).loss.backward()
        optimiser.step()
    return net.eval()


def save(net, folder, feeding=None, **options):
    net.save_pretrained(folder, **options)
    (feeding or processor()).save_pretrained(folder)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def fitted(folder, source, into, data=None, **model):
    """The classifier that `prepare` starts from, and the given weights that it takes."""
    given = {"model": {"name": f"hf:{folder}", **model}, "data": {"source": str(source), **(data or {})}}
    config = load_config([], [given])
    origin = HfSource(config.model, config.data)
    return origin.fit(prepare_data(config.data, into / "data", origin.intake()), config.data)
