"""The data sets that `data.source` knows by name, and where each is looked for."""

import pickle
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.data.arrays import array_collection
from hyperprune.data.download import download
from hyperprune.data.examples import Collection
from hyperprune.data.formats import cifar_pickle, cifar_records, read_idx, read_members
from hyperprune.data.npz import read_npz
from hyperprune.errors import InputError, gist

FASHION_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
FASHION_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
FASHION_FILES = {
    "x_train": ("train-images-idx3-ubyte", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
    "y_train": ("train-labels-idx1-ubyte", "25c81989df183df01b3e8a0aad5dffbe"),
    "x_test": ("t10k-images-idx3-ubyte", "bef4ecab320f06d8554ea6380940ec79"),
    "y_test": ("t10k-labels-idx1-ubyte", "bb300cfdad3c16e7a12a480ee83cd310"),
}
CIFAR_ADDRESS = "https://www.cs.toronto.edu/~kriz/"

_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel
    can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
    dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion
    lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree
    pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea
    seal shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank
    telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""


def digits(root: Path, scratch: Path) -> Collection:
    from sklearn.datasets import load_digits  # slow to import

    bunch = load_digits()
    images = (bunch.images * 255 / 16).round().astype(np.uint8)
    return array_collection({"x_train": images, "y_train": bunch.target}, "digits")


def fashion_mnist(root: Path, scratch: Path) -> Collection:
    folders = [root / name for name in ("fashion_mnist", "fashion-mnist", "FashionMNIST/raw", "fashion", "")]
    if packed := _first([folder / "fashion_mnist.npz" for folder in folders]):
        source = read_npz(packed, scratch, DataConfig())
    else:
        files = next(filter(None, map(_idx_files, [*folders, FASHION_DEBIAN])), {})
        if not files:
            checksums = {f"{stem}.gz": checksum for stem, checksum in FASHION_FILES.values()}
            download("fashion_mnist", FASHION_ADDRESS, checksums, folders[0])
            files = _idx_files(folders[0])
        arrays = {}
        for key, path in files.items():
            with _reading(path):
                arrays[key] = read_idx(path)
        source = array_collection(arrays, str(files["x_train"].parent))
    return replace(source, classes=_FASHION_CLASSES.split(","), flip=True)


def _idx_files(folder: Path) -> dict[str, Path]:
    """All four files, packed or not, or none."""
    found = {
        key: path
        for key, (stem, _) in FASHION_FILES.items()
        if (path := _first([folder / stem, folder / f"{stem}.gz", folder / stem.replace("-idx", ".idx")]))
    }
    return found if len(found) == len(FASHION_FILES) else {}


@dataclass(frozen=True)
class Cifar:
    name: str
    stem: str  # of the archives
    checksum: str  # of the Python archive
    folders: tuple[str, str]  # that the Python and the binary archive unpack to
    batches: dict[str, list[str]]
    label_key: str
    label_bytes: int
    classes: list[str]

    def __call__(self, root: Path, scratch: Path) -> Collection:
        archive = f"{self.stem}-python.tar.gz"
        forms = [f"{self.name}.npz", *self.folders, archive, f"{self.stem}-binary.tar.gz"]
        places = [root / folder / form for folder in ("", self.name, self.stem) for form in forms]
        path = root if root.name in self.folders else _first(places)
        if path is None:
            download(self.name, CIFAR_ADDRESS, {archive: self.checksum}, root)
            path = root / archive
        source = read_npz(path, scratch, DataConfig()) if path.suffix == ".npz" else self._read(path)
        return replace(source, classes=self.classes, flip=True)

    def _read(self, path: Path) -> Collection:
        names = [name + end for batches in self.batches.values() for name in batches for end in ("", ".bin")]
        arrays = {}
        with _reading(path):
            members = read_members(path, names)
            for split, batches in self.batches.items():
                images, labels = zip(*(self._batch(members, name) for name in batches), strict=True)
                arrays[f"x_{split}"], arrays[f"y_{split}"] = np.concatenate(images), np.concatenate(labels)
        return array_collection(arrays, str(path))

    def _batch(self, members: dict[str, bytes], name: str) -> tuple[np.ndarray, np.ndarray]:
        if name in members:
            return cifar_pickle(members.pop(name), self.label_key)
        if f"{name}.bin" in members:
            return cifar_records(members.pop(f"{name}.bin"), self.label_bytes)
        raise ValueError(f"it has no {name}")


def _first(paths: list[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    damage = (EOFError, ValueError, LookupError, TypeError, AttributeError)
    try:
        yield
    except (OSError, zlib.error, tarfile.TarError, pickle.UnpicklingError, *damage) as error:
        raise InputError(
            f"{path}: is damaged, or is not this data set ({gist(error)}). "
            "Replace it, or delete it to have it downloaded."
        ) from None


NAMED: dict[str, Callable[[Path, Path], Collection]] = {
    "digits": digits,
    "fashion_mnist": fashion_mnist,
    "cifar10": Cifar(
        name="cifar10",
        stem="cifar-10",
        checksum="c58f30108f718f92721af3b95e74349a",
        folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
        batches={"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
        label_key="labels",
        label_bytes=1,
        classes=_CIFAR10_CLASSES.split(),
    ),
    "cifar100": Cifar(
        name="cifar100",
        stem="cifar-100",
        checksum="eb9058c3a382ffc7106e4002c42a8d85",
        folders=("cifar-100-python", "cifar-100-binary"),
        batches={"train": ["train"], "test": ["test"]},
        label_key="fine_labels",
        label_bytes=2,
        classes=_CIFAR100_CLASSES.split(),
    ),
}
