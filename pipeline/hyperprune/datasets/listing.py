"""Finding the images in a folder, and the class, split and client that its subfolders give each."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from hyperprune.config.data import UNNAMED, Columns
from hyperprune.config.federated import PartitionConfig
from hyperprune.config.paths import STATE
from hyperprune.datasets.entries import Entries, Paths
from hyperprune.datasets.folders import contents, is_image, walk
from hyperprune.datasets.splits import SPLIT_NAMES, find_splits, said, splits_of
from hyperprune.errors import InputError, some

UNLABELLED = "unlabelled"  # the one class of images without labels
MAX_IMAGES = 5_000_000
CLIENT_WORDS = (
    "client",
    "device",
    "site",
    "hospital",
    "institution",
    "centre",
    "center",
    "node",
    "user",
    "silo",
)
_CLIENT_NAME = re.compile(rf"({'|'.join(CLIENT_WORDS)})([\W_]*\d+|[\W_]+\w)", re.IGNORECASE)
_UNREAD_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg")


class NoLabelsError(InputError):
    """A folder has images, and no classes to tell apart."""


@dataclass
class Listing:
    """Each split's image files, with their labels as written."""

    splits: dict[str, Entries] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    clients: dict[str, str] = field(default_factory=dict)  # by file, where the data's own are used
    reading: str = ""  # for the log: what was taken for the classes, splits and clients
    labelled: bool = True
    names: list[str] = field(default_factory=list)  # where each example has several labels
    flags: bool = False  # whether those are 0 or 1
    sidecars: Paths = field(default_factory=Paths)  # the files that hold the pictures' masks or boxes

    def paths(self) -> Paths:
        """Of all splits, in the order of the splits' names."""
        return Paths(path for split in sorted(self.splits) for path in self.splits[split].paths)


def images_in(folder: Path) -> list[Path]:
    """The image files at any depth, in a fixed order, without hidden files and hyperprune's results."""
    return [Path(path) for path in walk(folder) if is_image(path)]


def list_folder(
    root: Path, partition: PartitionConfig | None = None, named: list[str] | None = None
) -> Listing:
    """`root/CLASS/...`, or `root/SPLIT/CLASS/...`. With a `partition`, CLIENT/ may come before CLASS/.

    `named` is `data.split_folders`.
    """
    listing = Listing()
    if partition:
        left_out: list[str] = []
        outer = _outer_splits(root, named, left_out)
        if _holds_clients(root, outer.get("train", root), partition, listing.notices):
            listing.notices += left_out
            _list_clients(root, outer, named, partition, listing)
            return listing
    splits = find_splits(root, listing.notices, _has_images, named)
    listing.reading = said(root, splits)
    for split, folder in sorted(splits.items()):
        if entries := _classes(folder, listing.notices):
            listing.splits[split] = entries
        check_count(sum(map(len, listing.splits.values())), root)
    labels = set(listing.splits.get("train", Entries()).labels)
    if len(labels) < 2:
        found = f"only the class folder {min(labels)}/" if labels else "no class folder with images"
        advice = (
            f"{splits['train']}: has {found}. Name a folder with a subfolder for each class (cat/1.jpg, "
            "dog/2.jpg), or a CSV of paths and labels."
        )
        if splits["train"] != root:
            advice += f" If {splits['train'].name}/ is a class, set data.split_folders=[]."
        notices = "".join(f"\n{text}" for text in listing.notices)
        anywhere = {label for entries in listing.splits.values() for _, label in entries}
        if len(anywhere) > 1 or partition or not _has_images(root):
            ignore = " To prune a trained model without labels, set data.labelled=false." * (
                len(anywhere) > 1
            )
            raise InputError(advice + ignore + notices)
        raise NoLabelsError(
            f"{advice} Without labels, trained `model.weights` can be pruned on it, or "
            f"`pretrain.task: simclr` can learn from it.{notices}"
        )
    return listing


def lacks_classes(root: Path, named: list[str] | None) -> bool:
    """Whether it has images, and no two class folders. It does not list them all."""
    folders = (contents(split)[0] for split in find_splits(root, [], _has_images, named).values())
    classes = {each.name for inner in folders for each in inner if _has_images(each)}
    return len(classes) < 2 and _has_images(root)


def list_pictures(root: Path, named: list[str] | None) -> Listing:
    """The images at any depth of `root`, or of its split folders, without labels."""
    listing = Listing(labelled=False)
    splits = find_splits(root, listing.notices, _has_images, named)
    for split, folder in splits.items():
        own = list_unlabelled(folder, "data.source")
        listing.splits[split] = own.splits["train"]
        listing.notices += own.notices
    inner = [f"{each.name}/" for each in contents(splits["train"])[0] if _has_images(each)]
    listing.reading = f"{root}: read as pictures without labels"
    listing.reading += f", those in {', '.join(inner[:5] + ['...'] * bool(inner[5:]))} too" * bool(inner)
    if splits["train"] != root:
        listing.reading += "; " + ", ".join(f"{split} is {folder.name}/" for split, folder in splits.items())
    listing.reading += "."
    return listing


def list_source(
    root: Path, partition: PartitionConfig | None, labels_optional: bool, named: Columns = UNNAMED
) -> Listing:
    """As `list_folder`. With `labels_optional`, a folder without classes is one training split."""
    if named.labelled is False:
        return list_pictures(root, named.folders)
    try:
        return list_folder(root, partition, named.folders)
    except NoLabelsError:
        if named.labelled or not labels_optional:
            raise
    return list_unlabelled(root, "data.source")


def list_unlabelled(root: Path, key: str) -> Listing:
    """The images at any depth, as a training split of one class. `key` is the setting that names `root`."""
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{key}: {root} {problem}. Name a folder of images.")
    unread = _add_images(entries := Entries(), root, UNLABELLED, root)
    notices = [_unread(unread)] if unread else []
    if not entries:
        raise InputError("\n".join([f"{key}: {root} has no images. Name a folder of images.", *notices]))
    return Listing({"train": entries}, notices, labelled=False)


def check_count(count: int, place: Path) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{place}: has over {MAX_IMAGES:,} images, which is the limit. Use a part of them.")


def check_clients(listing: Listing, partition: PartitionConfig, place: Path) -> None:
    """The data's own clients must all have something to train on, and be as many as the settings say."""
    names = set(listing.clients.values())
    if idle := names - {listing.clients[file] for file in listing.splits.get("train", Entries()).paths}:
        raise InputError(
            f"{place}: these clients have no training images:\n{some(map(repr, sorted(idle)))}\n"
            "Add some, correct the names, or remove these clients."
        )
    if partition.clients not in (None, len(names)):
        raise InputError(
            f"federated.clients: is {partition.clients}, and {place} has {len(names)} clients of its own. "
            "Set federated.clients=null to use those, or federated.partition=dirichlet to deal them anew."
        )


def no_clients(source: str | Path) -> InputError:
    return InputError(
        f"federated.partition: is own, and {source} names no clients. Give a folder for each client "
        "(site1/cat/1.jpg) or a CSV with a client column, or use iid, dirichlet or shards."
    )


def _holds_clients(root: Path, top: Path, partition: PartitionConfig, notices: list[str]) -> bool:
    """Whether the folders in `top` are clients. They are if named so, or if classes recur in them."""
    outer = [folder for folder in contents(top)[0] if _has_images(folder)]
    nested = [names for folder in outer if (names := _inner_names(folder))]
    if partition.partition == "own":
        if not nested:
            raise no_clients(root)
        return True
    if not nested or 2 * len(nested) < len(outer):
        return False
    uses = Counter(name for names in nested for name in names)
    named = all(_CLIENT_NAME.fullmatch(folder.name) for folder in outer)
    if named or (len(uses) > 1 and max(uses.values()) > 1):
        return True
    doubt = f"the folders in {top} hold further folders, so may be clients or classes"
    if partition.partition is None:
        raise InputError(
            f"federated.partition: {doubt}. Set it to own if they are clients, "
            "or to iid, dirichlet or shards if they are classes."
        )
    notices.append(f"Read as classes, though {doubt}. If they are clients, set federated.partition=own.")
    return False


def _inner_names(folder: Path) -> set[str]:
    """The classes that `folder` would have as a client, or none if it looks like a class itself."""
    inner, files = contents(folder)
    splits = splits_of(item.name for item in inner)
    if classes := [one for item in inner if item.name in splits for one in contents(item)[0]]:
        inner = classes
    names = {item.name for item in inner if _has_images(item)}
    if all(name.lower() in SPLIT_NAMES for name in names) or (len(names) == 1 and any(map(is_image, files))):
        return set()
    return names


def _list_clients(
    root: Path, outer: dict[str, Path], named: list[str] | None, partition: PartitionConfig, listing: Listing
) -> None:
    notices, own = listing.notices, partition.partition in (None, "own")
    if outer:
        places = [
            (client, {split: client}) for split in sorted(outer) for client in contents(outer[split])[0]
        ]
    else:
        places = [(client, find_splits(client, notices, _has_images, named)) for client in contents(root)[0]]
    empty = {}
    for client, splits in places:
        name = unicodedata.normalize("NFC", client.name)
        for split, folder in sorted(splits.items()):
            if entries := _classes(folder, notices):
                own_split = listing.splits.setdefault(split, Entries())
                for file, label in entries:
                    own_split.append(file, label)
                    listing.clients[file] = name
            check_count(len(listing.clients), root)
        if not any(client.glob(f"*/{STATE}")):
            empty[name] = client
    names = set(listing.clients.values())
    folders = [str(folder) for name, folder in empty.items() if name not in names]
    if own and folders:
        raise InputError(
            f"{root}: these clients are empty, with no images in a class folder:\n{some(folders)}\n"
            "Add some, as CLIENT/cat/1.jpg, or remove these folders."
        )
    if loose := [Path(path).name for path in contents(root)[1] if is_image(path)]:
        notices.append(f"{root}: these images are in no client's folder, so are left out:\n{some(loose, 3)}")
    if "train" not in listing.splits:
        raise InputError(f"{root}: no client has training images. Add some, as CLIENT/train/cat/1.jpg.")
    listing.reading = f"{root}: read as {len(names)} client folders, each holding class folders."
    if outer:
        listing.reading += f" The splits are {', '.join(f'{folder.name}/' for folder in outer.values())}."
    if own:
        check_clients(listing, partition, root)
    else:
        listing.reading += f" Their images are pooled and dealt anew ({partition.partition})."
        listing.clients.clear()


def _outer_splits(root: Path, named: list[str] | None, notices: list[str]) -> dict[str, Path]:
    """The split folders that lie around the clients', if any. Without train/, test/ is a client's name."""
    names = [folder.name for folder in contents(root)[0]]
    if not ((root / named[0]).is_dir() if named else "train" in splits_of(names).values()):
        return {}
    splits = find_splits(root, notices, _has_images, named)
    return {} if splits["train"] == root else splits


def _classes(parent: Path, notices: list[str]) -> Entries:
    folders, files = contents(parent)
    if loose := [Path(path).name for path in files if is_image(path)]:
        notices.append(f"{parent}: these images are in no class folder, so are left out:\n{some(loose, 3)}")
    entries, unread = Entries(), []
    for folder in folders:
        before = len(entries)
        others = _add_images(entries, folder, unicodedata.normalize("NFC", folder.name), parent)
        found = len(entries) > before
        unread += others
        if others and not found:
            raise InputError(f"{folder}: has no image that can be read. {_unread(others)}")
        if not found and not any(folder.glob(f"*/{STATE}")):
            notices.append(f"{folder}: has no images, so is left out.")
    if unread:
        notices.append(_unread(unread))
    return entries


def _add_images(entries: Entries, folder: Path, label: str, place: Path) -> list[str]:
    """Add the images, each with `label`. Returns those in formats that are not read."""
    unread = []
    for path in walk(folder):
        if is_image(path):
            entries.append(path, label)
            check_count(len(entries), place)
        elif path.lower().endswith(_UNREAD_SUFFIXES):
            unread.append(path)
    return unread


def _unread(paths: list[str]) -> str:
    return f"These formats are not read. Convert them to JPEG or PNG:\n{some(paths, 3)}"


def _has_images(folder: Path) -> bool:
    return any(map(is_image, walk(folder)))
