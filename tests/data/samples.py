"""Small sources for the data tests."""

import zlib

import numpy as np
import torch
from PIL import Image

from hyperprune.data.info import images_path


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def arrays(size=(12, 10, 3), train=60, test=23, classes=3):
    return {
        "x_train": noise(train, *size),
        "y_train": np.arange(train) % classes,
        "x_test": noise(test, *size, seed=1),
        "y_test": np.arange(test) % classes,
    }


def save_npz(folder, content, name="set.npz"):
    np.savez(folder / name, **content)
    return folder / name


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def class_folders(root, splits=("",), classes=("cat", "dog"), each=5, size=(20, 24)):
    """Write noise images, and return their paths in the order in which they are listed."""
    paths = [root / split / name / f"{n}.png" for split in splits for name in classes for n in range(each)]
    seeds = [zlib.crc32(path.relative_to(root).as_posix().encode()) for path in paths]
    return [save_image(path, noise(*size, 3, seed=seed)) for seed, path in zip(seeds, paths, strict=True)]


def whole(data, split):
    """A split's inputs and labels."""
    batches = list(data.batches(split, 7))
    return torch.cat([batch.inputs for batch in batches]), torch.cat([batch.labels for batch in batches])


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a.inputs, b.inputs) and torch.equal(a.labels, b.labels) for a, b in pairs)


def stored(data, split):
    """The bytes of each of a split's images."""
    rows = np.fromfile(images_path(data.folder, split), np.uint8)
    return list(map(bytes, rows.reshape(-1, np.prod(data.info.preprocess["stored"]))))


def as_inputs(images):
    return torch.tensor(images).reshape(*images.shape[:3], -1).permute(0, 3, 1, 2) / 255
