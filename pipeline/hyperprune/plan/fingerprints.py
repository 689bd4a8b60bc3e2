"""Telling when the files that a setting names have changed."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hyperprune.config.data import BY_COLUMN, UNNAMED, Columns
from hyperprune.config.federated import PartitionConfig
from hyperprune.config.paths import HF, MODEL_FILES, file_named, hf_folder
from hyperprune.config.video import FilesConfig
from hyperprune.datasets.boxes import find_boxes
from hyperprune.datasets.entries import Paths
from hyperprune.datasets.folders import contents
from hyperprune.datasets.listing import Listing, list_source, list_unlabelled
from hyperprune.datasets.masks import list_masks
from hyperprune.datasets.table import TABLE_SUFFIXES, list_table
from hyperprune.datasets.targets import list_targets
from hyperprune.datasets.video_listing import VideoListing, twin
from hyperprune.datasets.video_lists import list_videos
from hyperprune.errors import InputError
from hyperprune.files import digest
from hyperprune.plan.contents import of_files

_LISTERS: dict[str, Callable[[Path, Columns, PartitionConfig | None], Listing]] = {
    "segmentation": list_masks,
}
_memories: list[dict[str, str]] = []


@contextmanager
def remembering() -> Iterator[None]:
    """Inside, the data is listed once, however many combinations are planned."""
    _memories.append({})
    try:
        yield
    finally:
        _memories.pop()


def fingerprint(
    key: str,
    value: str | None,
    partition: PartitionConfig | None = None,
    videos: FilesConfig | None = None,
    columns: Columns = UNNAMED,
) -> str | None:
    """`value`, with any file that it names replaced by something that changes when the file does.

    `partition` says how a federated run reads the data. The data's own clients count where it uses them.
    With `videos`, the data is video.
    """
    if key == "model.name" and value and (folder := hf_folder(value)):
        return HF + _of_pretrained(folder)
    if value is None or not (file := file_named(key, value)):
        return value
    memory, asked = _memories[-1] if _memories else {}, repr((key, value, partition, videos, columns))
    if asked not in memory:
        memory[asked] = _of_named(key, Path(file), value[len(file) :], partition, videos, columns)
    return memory[asked]


def _of_named(
    key: str,
    path: Path,
    rest: str,
    partition: PartitionConfig | None,
    videos: FilesConfig | None,
    columns: Columns,
) -> str:
    try:
        if key == "data.unlabelled":
            return _of_listing(list_unlabelled(path, key), path)
        if key == "data.source" and videos:
            return _of_videos(list_videos(path, videos, columns))
        return (_of_data(path, partition, columns) if key == "data.source" else _of_model(path)) + rest
    except OSError as error:
        place = error.filename or path
        raise InputError(f"{key}: {place} cannot be read ({error.strerror}). Check the path.") from None


def _of_data(path: Path, partition: PartitionConfig | None, columns: Columns) -> str:
    if columns.task == "detection":
        files, base = Paths(find_boxes(path, columns).files()), path if path.is_dir() else path.parent
        return digest([[file.removeprefix(f"{base}/") for file in files], of_files(files)])
    if columns.task in _LISTERS:
        listing = _LISTERS[columns.task](path, columns, partition)
        pictures = _of_listing(listing, path if path.is_dir() else path.parent)
        return digest([listing.names, pictures, of_files(listing.sidecars)])
    if path.is_dir():
        return _of_listing(list_source(path, partition, True, columns), path)
    if path.suffix.lower() in TABLE_SUFFIXES and columns.task in BY_COLUMN:
        listing = list_targets(path, columns)
        return digest([listing.names, _of_listing(listing, path.parent)])
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _of_listing(list_table(path, partition, columns), path.parent)
    return _of_file(path)


def _of_model(path: Path) -> str:
    """A model folder, named by itself or by its weights, counts by all of its files."""
    if path.name == "model.safetensors" and path.with_name("model.json").is_file():
        path = path.parent
    if not path.is_dir():
        return _of_file(path)
    optional = of_files([path / name for name in ("model.onnx", "widths.safetensors")])
    return digest([*(_of_file(path / name) for name in MODEL_FILES), optional])


def _of_pretrained(folder: Path) -> str:
    """Without the state of a training, which its checkpoints hold beside the model."""
    patterns = ("*config.json", "*.index.json", "*.safetensors", "pytorch_model*.bin")
    files = sorted({file for pattern in patterns for file in folder.glob(pattern)})
    return digest([[file.name for file in files], of_files(files)])


def _of_file(path: Path) -> str:
    path.stat()  # the caller names what is missing
    return of_files([path])


def _of_listing(listing: Listing, base: Path) -> str:
    total = hashlib.sha256()
    for split, entries in sorted(listing.splits.items()):
        for file, label in entries:
            client = listing.clients[file] if listing.clients else None
            total.update(ascii((split, label, file.removeprefix(f"{base}/"), client)).encode())
    return digest([total.hexdigest(), of_files(listing.paths())])


def _of_videos(listing: VideoListing) -> str:
    total, files = hashlib.sha256(ascii(listing.classes).encode()), []
    for split, entries in sorted(listing.splits.items()):
        for entry in entries:
            places = filter(None, (Path(entry.path), twin(entry)))
            own = [Path(file) for each in places for file in (contents(each)[1] if each.is_dir() else [each])]
            total.update(
                ascii((split, entry.name, entry.label, entry.frames, [f.name for f in own])).encode()
            )
            files += own
    return digest([total.hexdigest(), of_files(files)])
