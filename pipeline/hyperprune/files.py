"""Writing files so that a crash leaves the old one or the new one, and reading versioned JSON."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hyperprune.errors import InputError


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    windows = sys.platform == "win32"  # it opens no folder, and flushes only what is open for writing
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def modified(path: Path) -> int | None:
    """When the file was last written, if it exists."""
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    write_text(path, json.dumps({"format": version, **content}, indent=1) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Read a file from `write_json` whose format is at most `version`."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}). Restore it, or make it again.") from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path}: has no format version, so hyperprune did not write it. Check the path.")
    if content["format"] > version:
        raise InputError(
            f"{path}: has format {content['format']}, and this release reads up to {version}. "
            "Upgrade hyperprune."
        )
    return content


def inert(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and (
        value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value


def digest(content: Any) -> str:
    """A short stable name for any JSON value."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def seed_of(*keys: object) -> int:
    return int(digest(keys), 16) >> 1


def lock(path: Path, wait: bool) -> IO[str]:
    """Take an exclusive lock, held until the returned file is closed or the process ends.

    Raises BlockingIOError if another process has it and `wait` is false.
    """
    from filelock import lock_descriptor  # only now, as most jobs' launchers take no lock

    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        if not lock_descriptor(file.fileno(), blocking=wait):
            raise BlockingIOError(f"{path} is locked")
    except OSError:
        file.close()
        raise
    return file
