"""A small set of pictures with masks, and the network that `prepare` starts from."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from spatial_models import fitted_for

CLASSES = ["ground", "red", "blue"]
COLOURS = np.array([(90, 110, 90, 20), (210, 50, 40, 120), (40, 60, 210, 220)])
OWN = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, outputs, finish):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.head, self.finish = nn.Conv2d(16, outputs, 1), finish

    def forward(self, x):
        return self.finish(self.head(self.body(x)))

def build(num_classes):
    return Net(num_classes, lambda x: {"aux": x[:, :1], "out": x})

def binary():
    return Net(1, lambda x: (x, x.mean()))

def sigmoid():
    return Net(1, torch.sigmoid)

def pooled(num_classes):
    return Net(num_classes, lambda x: x.mean((2, 3)))
"""


def scene(random, classes=3, size=(36, 44), channels=3):
    mask = np.zeros(size, np.uint8)
    for k in range(1, classes):
        top, left = random.integers(0, np.array(size) // 2)
        mask[top : top + size[0] // 3, left : left + size[1] // 3] = k
    picture = (COLOURS[mask] + random.integers(-20, 20, (*size, 4))).astype(np.uint8)
    return picture[..., 0] if channels == 1 else picture[..., :channels], mask


def masked(folder, names=CLASSES, count=12, **options):
    random, classes = np.random.default_rng(0), options.pop("classes", len(names or CLASSES))
    for split in ("train", "val", "test"):
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True)
        for index in range(count if split == "train" else 6):
            for kind, pixels in zip(("images", "masks"), scene(random, classes, **options), strict=True):
                Image.fromarray(pixels).save(folder / split / kind / f"{index}.png")
    if names:
        (folder / "classes.txt").write_text("\n".join(names))
    return folder


def miou(guesses, masks):
    guesses, masks = guesses[masks != 255], masks[masks != 255]
    pairs = [(guesses == k, masks == k) for k in np.unique(masks)]
    return 100 * np.mean([(ours & true).sum() / (ours | true).sum() for ours, true in pairs])


def trained(net, logits, classes=3, mean=0.5, std=0.5, order=None, steps=40):
    """`logits` gives those of `net` for its inputs. Output k comes to stand for the class `order[k]`."""
    random = np.random.default_rng(1)
    pictures, masks = (
        torch.tensor(np.stack(x)) for x in zip(*(scene(random, classes) for _ in range(4)), strict=True)
    )
    inputs, masks = (pictures.permute(0, 3, 1, 2) / 255 - mean) / std, masks.long()
    masks = torch.tensor(order).argsort()[masks] if order else masks
    optimiser = torch.optim.Adam(net.train().parameters(), 0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        outputs = F.interpolate(logits(inputs), masks.shape[1:], mode="bilinear")
        F.cross_entropy(F.pad(outputs, (0, 0, 0, 0, classes - outputs.shape[1], 0)), masks).backward()
        optimiser.step()
    return net.eval()


def fitted(source, into, data=None, **model):
    """The checked network, and those of the given weights that it takes."""
    return fitted_for("segmentation", source, into, data, True, model)
