"""The `data` section."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from hyperprune.config.fields import FUNCTION, SettingError, setting

NAMED_SETS = ("digits", "fashion_mnist", "cifar10", "cifar100")
GENERATED_VIDEOS = "moving_shapes"
GENERATED_SHAPES = "shapes"  # with masks or boxes
AUGMENTATIONS = ("crop", "flip")
BATCHWISE = ("vflip", "mixup", "cutmix")  # these, and the user's own, act only where weights are trained
MAX_SIDE = 4096
BY_COLUMN = ("multilabel", "regression")  # the tasks whose labels are a row of numbers for each example
SPATIAL = ("segmentation", "detection")  # those whose labels lie in the picture, and move with it
IGNORED = 255  # in a mask: a pixel without a label
SCALES = (0.75, 1.5)  # of scale jitter
MAX_VALUES, MAX_AXES = 10**8, 8  # of an array that is one example


class Columns(NamedTuple):
    """What the user has named in the data: a table's columns, and the folders of the splits."""

    path: str | None = None
    label: str | list[str] | None = None
    split: str | None = None
    folders: list[str] | None = None
    labelled: bool | None = None
    tag_separator: str | None = None
    decimal: str | None = None
    missing: str | None = None
    task: str = "classification"
    box_format: str | None = None


UNNAMED = Columns()


@dataclass
class DataConfig:
    source: str = setting(
        "digits",
        "`digits`, `fashion_mnist`, `cifar10`, `cifar100`, a folder of class folders, `FILE.npz`, "
        "`FILE.csv` or `FILE.py:function`. For video: `moving_shapes`, a folder or a list file. "
        "For [masks](masks.md) and [boxes](boxes.md): `shapes`, or your own.",
    )
    path_column: str | None = setting(
        None, "In a table: the header, or the number from 1, of the files' paths."
    )
    label_column: str | list[str] | None = setting(
        None,
        "In a table: the header, or the number from 1, of the labels. For multilabel and regression, a list.",
    )
    tag_separator: str | None = setting(
        None,
        "In a column of tags: what lies between them, if that leaves doubt.",
        choices=("semicolon", "comma", "pipe", "slash", "plus", "space", "none"),
    )
    decimal: str | None = setting(
        None, "In a table: the numbers' decimal mark, if they leave doubt.", choices=("point", "comma")
    )
    missing_labels: str | None = setting(
        None,
        "For labels that are empty, NaN or −1 in multilabel and regression: `drop` their examples, count "
        "them as `zero`, or `keep` −1 as a value to predict.",
        choices=("drop", "zero", "keep"),
    )
    ignore_index: str | None = setting(
        None, "In masks: a value that marks unlabelled pixels, as 255 does, or `none` if 255 is a class."
    )
    box_format: str | None = setting(
        None, "Which [boxes](boxes.md) to read, where a folder has several.", choices=("voc", "coco", "yolo")
    )
    box_frame: str | None = setting(
        None,
        "Whether pictures that EXIF turns were labelled `upright` or as `stored`, if that leaves doubt.",
        choices=("upright", "stored"),
    )
    clip_boxes: bool = setting(False, "Cut boxes at their picture's edge, however far they reach over it.")
    split_column: str | None = setting(
        None, "In a table: the header, or the number from 1, of the splits, or `none` to use no column."
    )
    split_folders: list[str] | None = setting(
        None,
        "In a folder: its subfolders `[TRAIN]`, `[TRAIN, TEST]` or `[TRAIN, VAL, TEST]`, or `[]` if they are "
        "the classes.",
    )
    labelled: bool | None = setting(
        None,
        "If false, any labels are ignored, and a trained model is pruned to agree with itself. "
        "Default: false for a folder without class folders.",
    )
    balance: bool | None = setting(
        None,
        "Whether every class counts the same, in the loss and in each choice of a network. "
        "Default: where the largest has ten times the examples of the smallest.",
    )
    unlabelled: str | None = setting(
        None, "A folder of further images, at any depth, which contrastive pretraining uses without labels."
    )
    root: str = setting("data", "Where named data sets are found, or downloaded to.")
    image_size: int | list[int] | None = setting(
        None,
        "Side of the network's input, or `[HEIGHT, WIDTH]`. Default: the data's own, or the model's.",
        least=1,
        most=MAX_SIDE,
    )
    channels: int | None = setting(
        None, "1 or 3 channels in the network's input. Default: the data's own.", least=1, most=3
    )
    value_range: list[float] | None = setting(
        None,
        "The values that become black and white, in images and arrays that are not of 8 bits, such as "
        "`[0, 4095]`. Default: one range that holds the whole set's.",
    )
    alpha: str | None = setting(
        None,
        "An image file's alpha or fourth band: laid on `white`, `grey` or `black`, kept as a `channel`, or "
        "left out by `ignore`. Default: a background on which the images show.",
        choices=("white", "grey", "black", "channel", "ignore"),
    )
    arrays: str | None = setting(
        None,
        "Whether arrays reach a `FILE.py:function` model `as_is`, or are `pictures` of 8 bits. "
        "Default: `as_is`, if that model takes them and they are no 8-bit pictures.",
        choices=("as_is", "pictures"),
    )
    copies: bool | None = setting(
        None,
        "Whether equal arrays, read as they are, are copies of one example. Default: they are, but for "
        "feature rows with so few values that they repeat by chance.",
    )
    layout: str | None = setting(
        None, "Where arrays have their channels, if their shape leaves doubt.", choices=("hwc", "chw")
    )
    mean: list[float] | None = setting(
        None,
        "Per channel, on the [0, 1] scale. Default: the weights' own, else measured. "
        "For arrays as they are: in their own units, and by default there is none.",
    )
    std: list[float] | None = setting(None, "As `mean`.", above=0)
    validation: float = setting(
        0.1, "Share of the training split held out, where the data has no validation split.", least=0, below=1
    )
    limit: int | None = setting(None, "At most this many training examples.", least=2)
    split_seed: int = setting(0, "Seed of the splits, which all `seeds` share.", least=0)
    augment: list[str] | None = setting(
        None,
        "Any of `crop`, `flip`, `vflip`, `mixup`, `cutmix` and [`FILE.py:function`](your-parts.md). "
        "Default: `crop`, and `flip` only for CIFAR and Fashion-MNIST. Arrays as they are get none.",
        choices=(*AUGMENTATIONS, *BATCHWISE, FUNCTION),
    )
    padding: int | None = setting(
        None, "Largest shift of `crop` on small images. Default: an eighth of the side.", least=0
    )
    min_area: float = setting(0.35, "Least share of a photo that `crop` keeps.", above=0, most=1)
    scale_range: list[float] | None = setting(
        None,
        "With masks or boxes: the range in which `crop` scales a picture. Default: `[0.75, 1.5]`.",
        least=0.05,
        most=20,
    )
    centre_crop: float | None = setting(
        None,
        "Share of an image file's shorter side that evaluation sees. Default: the weights' own, or 0.875, "
        "for photos; else 1.",
        least=0.5,
        most=1,
    )
    cache_mb: int = setting(
        1024,
        "A set up to this size is kept on the device; a larger one streams from disk. "
        "For video, the most decoded frames that are kept on disk.",
        least=0,
    )
    store_mb: int = setting(
        4096,
        "Picture files are copied, uncompressed, if that takes no more than this. A larger set is decoded "
        "from its own files while training.",
        least=0,
    )
    workers: int | None = setting(
        None,
        "Threads of each process that read ahead when a set streams. Default: its own threads, from 2 to 16.",
        least=0,
        most=64,
    )

    def __post_init__(self) -> None:
        if (span := self.value_range) is not None and not (len(span) == 2 and span[0] < span[1]):
            raise SettingError("data.value_range", f"{span} is no range. Give [LOW,HIGH], as in [0,4095].")
        if (span := self.scale_range) is not None and not (len(span) == 2 and span[0] <= span[1]):
            raise SettingError("data.scale_range", f"{span} is no range. Give [LOW,HIGH], as in [0.5,2].")
        if self.ignore_index is not None and not re.fullmatch(r"none|-?[0-9]{1,10}", str(self.ignore_index)):
            raise SettingError(
                "data.ignore_index", f"{self.ignore_index!r} is no value. Give a whole number, or none."
            )
        if isinstance(self.image_size, list) and len(self.image_size) != 2:
            raise SettingError(
                "data.image_size", f"{self.image_size} is no size. Give a side, or [HEIGHT,WIDTH]."
            )

    @property
    def size(self) -> tuple[int, int] | None:
        """`image_size` as height and width."""
        size = self.image_size
        return (size[0], size[1]) if isinstance(size, list) else (size, size) if size else None

    @property
    def for_pictures(self) -> list[str]:
        """The settings that are given, and that only pictures have."""
        names = ("value_range", "image_size", "channels", "centre_crop", "alpha", "unlabelled")
        given = [name for name in names if getattr(self, name) is not None]
        return [f"data.{name}" for name in given + ["layout"] * (self.layout == "hwc")]

    @property
    def ignored(self) -> int | str | None:
        """`ignore_index`, as a number if it is one."""
        return self.ignore_index if self.ignore_index in (None, "none") else int(str(self.ignore_index))

    def check_spatial(self, task: str) -> None:
        """Refuse what only masks and boxes take without them, and what they cannot take with them."""
        if self.ignore_index is not None and task != "segmentation":
            raise SettingError("data.ignore_index", "is for masks. Remove it, or set task=segmentation.")
        if task not in SPATIAL:
            if self.scale_range:
                raise SettingError("data.scale_range", "is for masks and boxes. Use data.min_area.")
            return
        jitter = "Remove it; data.scale_range sets how `crop` scales and shifts."
        unused = {
            "padding": jitter,
            "min_area": jitter,
            "centre_crop": "Remove it; pictures are seen whole.",
            **dict.fromkeys(("path_column", "label_column", "split_column", "layout"), "Remove it."),
        }
        of_files = "box_format", "box_frame", "clip_boxes", "ignore_index", "split_folders"
        for name in of_files * (self.source == GENERATED_SHAPES):
            if getattr(self, name) != getattr(DataConfig(), name):
                raise SettingError(f"data.{name}", "is for your own files, not generated shapes. Remove it.")
        for name, fix in unused.items():
            if getattr(self, name) != getattr(DataConfig(), name):
                raise SettingError(f"data.{name}", f"does not apply to task={task}. {fix}")
        if self.scale_range and self.augment is not None and "crop" not in self.augment:
            raise SettingError("data.scale_range", "needs `crop` in data.augment. Add that, or remove this.")
        for name in self.augment or ():
            if name == "mixup" or (name == "cutmix" and task != "segmentation"):
                raise SettingError("data.augment", f"{name} is not offered with task={task}. Remove it.")

    def check_picture_scale(self) -> None:
        for name, values, most in (("mean", self.mean, 1), ("std", self.std, 10)):
            for value in values or ():
                if not 0 <= value <= most:
                    raise SettingError(
                        f"data.{name}",
                        f"{value:g} is not from 0 to {most}. For pictures it is on the [0, 1] scale, so "
                        "divide it by 255.",
                    )

    @property
    def columns(self) -> Columns:
        return Columns(
            self.path_column,
            self.label_column,
            self.split_column,
            self.split_folders,
            self.labelled,
            self.tag_separator,
            self.decimal,
            self.missing_labels,
            box_format=self.box_format,
        )
