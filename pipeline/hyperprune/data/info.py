"""What a prepared data folder holds: `data.json`, and each split's labels and images, or their names."""

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from hyperprune.config.data import BY_COLUMN, SPATIAL
from hyperprune.config.paths import split_function
from hyperprune.data.balance import Balance
from hyperprune.datasets.table import TABLE_SUFFIXES
from hyperprune.files import read_json, write_json

FORMAT = 1
_LATER_FORMAT = 2  # of a `data.json` of another task, or whose pictures stay in their own files
_VALUES_FORMAT = 3  # of arrays as they are
_SPATIAL_FORMAT = 4  # of pictures with masks or boxes
SPLITS = ("train", "val", "test")
UNLABELLED = "unlabelled"  # the name under which the images of `data.unlabelled` are stored
SURVEY = "survey.npz"  # if the source is picture files: what a look at each told
NAMES = "test-names.json"  # what the source calls each test example
_SPATIAL_PIXELS = 400_000  # in a batch for inference

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    padding: int = 0  # largest shift of a small image
    min_area: float | None = None  # least share of a photo that a random resized crop keeps
    scales: list[float] | None = None  # the range of scale jitter, for pictures with masks or boxes


@dataclass(frozen=True)
class Client:
    name: str  # the data's own text, so never part of a path
    counts: dict[str, int]  # by split
    labels: list[int]  # training examples of each class, or its pixels in masks

    @property
    def evidence(self) -> list[float]:
        """`labels`, with each example counted once. The pixels of a picture are no independent draws."""
        return [count * (self.counts["train"] / sum(self.labels)) for count in self.labels]


@dataclass(frozen=True)
class InPlace:
    """Where pictures lie that are not copied, and how their files give the bytes that a copy would hold."""

    root: str
    side: int
    range: list[float] | None
    alpha: str | None


@dataclass(frozen=True)
class DataInfo:
    classes: list[str]
    shape: Any  # of one input: C×H×W, frames×C×H×W for video, or an array's own
    mean: list[float]
    std: list[float]
    counts: dict[str, int]
    # An image is scaled to cover "stored" (H, W, C), and its middle "crop" (H, W) is resized to `shape`.
    # For pictures, "framing" says exactly how. "range" and "alpha" are the set's `Tones`.
    # Arrays as they are have "values" instead: their stored type, and each channel's range and moments.
    preprocess: dict[str, Any]
    augmentation: Augmentation
    cache_mb: int
    workers: int | None
    # Empty for pooled data. Each split holds its clients' rows one after another, in this order.
    clients: list[Client] = field(default_factory=list)
    unlabelled: int = 0  # images stored beside the splits, which only two-view feeds draw from
    labelled: bool = True  # if not, every image is stored with the label 0
    drawn: list[str] = field(
        default_factory=list
    )  # the splits that were held out of the source's training split
    reading: list[str] = field(default_factory=list, compare=False)  # what was understood, as lines to print
    in_place: dict[str, InPlace] = field(default_factory=dict)  # by `setting_of` their splits
    task: str = "classification"  # in `TASKS`
    balance: Balance = field(default_factory=Balance)
    units: dict[str, list[float]] | None = None  # of regression: each target's "mean" and "std" in training
    defaults: dict[str, Any] = field(default_factory=dict)  # of the training settings
    class_sizes: list[int] = field(default_factory=list)  # each class's training pixels, or boxes
    most_objects: int = 0  # boxes in one training picture
    native_size: list[int] = field(default_factory=list)  # the median height and width of the training files

    @property
    def has_unlabelled_pixels(self) -> bool:
        """Whether masks in a training batch may have some: their own, or from beyond a shifted picture."""
        every = self.counts["train"] * math.prod(self.shape[1:])
        return self.task == "segmentation" and bool(self.augmentation.scales or sum(self.class_sizes) < every)

    @property
    def imitates(self) -> bool:
        """Whether batches come without labels, for which the dense network's outputs then stand in."""
        return self.task in ("agreement", "imitation")

    @property
    def named(self) -> str:
        """What `classes` holds, in a word."""
        return "labels" if self.task in BY_COLUMN else "classes"

    @property
    def head(self) -> str | None:
        """The task that the network's head must be for, if any."""
        return {"agreement": "classification", "imitation": None}.get(self.task, self.task)

    @property
    def as_is(self) -> bool:
        """Whether the inputs are the user's arrays as they are, and no pictures."""
        return "values" in self.preprocess

    @property
    def noun(self) -> str:
        return "example" if self.as_is else "picture"

    @property
    def inference_batch(self) -> int:
        """Depends on the input's size alone, so that a model's scores do not depend on other settings."""
        if self.as_is:
            return min(max(2**22 // math.prod(self.shape), 2), 128)
        *frames, _, height, width = self.shape
        if self.task in SPATIAL:  # their networks keep many large maps
            return min(max(2 ** round(math.log2(_SPATIAL_PIXELS / (height * width))), 4), 16)
        images = 128 if height * width <= 64 * 64 else 32
        return max(4, images // self.preprocess["video"]["segments"]) if frames else images

    def precision(self, given: str) -> str:
        """A layer in bf16 rounds its input to 8 bits, and fp16 cannot hold all values of 16."""
        return "fp32" if self.as_is and given == "auto" else given

    def save(self, folder: Path) -> None:
        later = self.in_place or self.task != "classification"
        version = _VALUES_FORMAT if self.as_is else _LATER_FORMAT if later else FORMAT
        content = asdict(self)
        if self.task in SPATIAL:
            version = _SPATIAL_FORMAT
        else:  # whose formats have none of these
            del content["class_sizes"], content["most_objects"], content["native_size"]
            del content["augmentation"]["scales"]
        write_json(folder / "data.json", content, version)

    @classmethod
    def load(cls, folder: Path) -> "DataInfo":
        content = read_json(folder / "data.json", _SPATIAL_FORMAT)
        content["shape"] = tuple(content["shape"])
        content["augmentation"] = Augmentation(**content["augmentation"])
        content["balance"] = Balance(**content.get("balance", {}))
        content["clients"] = [Client(**client) for client in content.get("clients", [])]
        content["in_place"] = {key: InPlace(**how) for key, how in content.get("in_place", {}).items()}
        return cls(**{entry.name: content[entry.name] for entry in fields(cls) if entry.name in content})


def setting_of(split: str) -> str:
    """The key of `data` that names the split's pictures."""
    return UNLABELLED if split == UNLABELLED else "source"


def root_of(value: str) -> str:
    """The folder at which the names begin of the files that such a key gives."""
    function = split_function(value)
    path = Path(function[0] if function else value).absolute()
    is_file = function or (path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir())
    return str(path.parent if is_file else path)


def files_path(folder: Path, split: str) -> Path:
    """For pictures that stay in place: each one's name, and the checksum of its file."""
    return folder / f"{split}-files.npy"


def images_path(folder: Path, split: str) -> Path:
    """Each image's H×W×C bytes, or each array's values, with no header."""
    return folder / f"{split}-images.bin"


def sizes_path(folder: Path, split: str) -> Path:
    """For whole pictures: each one's height and width in its file, and its H, W and C as stored."""
    return folder / f"{split}-sizes.npy"


def labels_path(folder: Path, split: str) -> Path:
    return folder / f"{split}-labels.npy"
