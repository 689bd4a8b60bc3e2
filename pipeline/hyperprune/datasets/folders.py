"""Looking into the user's folders."""

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path

from hyperprune.config.paths import STATE
from hyperprune.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm"),
)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found", "mlflow-artifacts")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) not in above:
        folders, files = contents(folder)
        yield from files
        for inner in folders:
            yield from walk(inner, (*above, real))


def contents(folder: Path) -> tuple[list[Path], list[str]]:
    """The visible subfolders and files. A run's folder is left out, since its plots are images too."""
    try:
        folders, files, links = [], [], []
        with os.scandir(folder) as found:
            for entry in (entry for entry in found if entry.name[0] != "."):
                if not entry.is_dir():
                    files.append(entry.path)
                elif entry.name not in _SYSTEM_FOLDERS:
                    folders.append(entry.path)
                if entry.is_symlink() and _may_be_folder(entry.name):
                    links.append(entry.path)
        for link in map(Path, sorted(links)):
            if not link.exists():
                raise InputError(
                    f"{link}: is a link to {link.readlink()}, which does not exist. "
                    "Mount or restore that, or remove the link."
                )
        inside = map(Path, sorted(folders))
        return [inner for inner in inside if not os.path.lexists(inner / STATE)], sorted(files)
    except OSError as error:
        place = error.filename or folder
        raise InputError(f"{place}: cannot be read ({error.strerror}). Check the path.") from None


def _may_be_folder(name: str) -> bool:
    """Dead links to images and videos are named later, with the other broken ones."""
    return not is_image(name) and mimetypes.guess_type(name)[0] is None
