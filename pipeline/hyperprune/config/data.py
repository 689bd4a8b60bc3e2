"""The `data` section."""

from dataclasses import dataclass
from typing import NamedTuple

from hyperprune.config.fields import setting

NAMED_SETS = ("digits", "fashion_mnist", "cifar10", "cifar100")
GENERATED_VIDEOS = "moving_shapes"
AUGMENTATIONS = ("crop", "flip")
MAX_SIDE = 4096


class Columns(NamedTuple):
    """The headers that the user has named in a table."""

    path: str | None = None
    label: str | None = None
    split: str | None = None


UNNAMED = Columns()


@dataclass
class DataConfig:
    source: str = setting(
        "digits",
        "`digits`, `fashion_mnist`, `cifar10`, `cifar100`, a folder of class folders, `FILE.npz`, "
        "`FILE.csv` or `FILE.py:function`. For video: `moving_shapes`, a folder or a list file.",
    )
    path_column: str | None = setting(None, "In a table: the header of the files' paths.")
    label_column: str | None = setting(None, "In a table: the header of the labels.")
    split_column: str | None = setting(
        None, "In a table: the header of the splits, or `none` to use no column."
    )
    unlabelled: str | None = setting(
        None, "A folder of further images, at any depth, which contrastive pretraining uses without labels."
    )
    root: str = setting("data", "Where named data sets are found, or downloaded to.")
    image_size: int | None = setting(
        None, "Side of the network's input. Default: the data's own, or the model's.", least=1, most=MAX_SIDE
    )
    channels: int | None = setting(
        None, "1 or 3 channels in the network's input. Default: the data's own.", least=1, most=3
    )
    mean: list[float] | None = setting(
        None, "Per channel, on the [0, 1] scale. Default: the weights' own, else measured.", least=0, most=1
    )
    std: list[float] | None = setting(None, "As `mean`.", above=0, most=10)
    validation: float = setting(
        0.1, "Share of the training split held out, where the data has no validation split.", least=0, below=1
    )
    limit: int | None = setting(None, "At most this many training examples.", least=2)
    split_seed: int = setting(0, "Seed of the splits, which all `seeds` share.", least=0)
    augment: list[str] | None = setting(
        None,
        "Any of `crop` and `flip`. Default: `crop`, and `flip` for colour images and Fashion-MNIST.",
        choices=AUGMENTATIONS,
    )
    padding: int | None = setting(
        None, "Largest shift of `crop` on small images. Default: an eighth of the side.", least=0
    )
    min_area: float = setting(0.35, "Least share of a photo that `crop` keeps.", above=0, most=1)
    centre_crop: float | None = setting(
        None,
        "Share of an image file's shorter side that evaluation sees. Default: 0.875 for photos, else 1.",
        least=0.5,
        most=1,
    )
    cache_mb: int = setting(
        1024,
        "A set up to this size is kept on the device; a larger one streams from disk. "
        "For video, the most decoded frames that are kept on disk.",
        least=0,
    )
    workers: int = setting(2, "Processes that read ahead when a set streams.", least=0, most=64)

    @property
    def columns(self) -> Columns:
        return Columns(self.path_column, self.label_column, self.split_column)
