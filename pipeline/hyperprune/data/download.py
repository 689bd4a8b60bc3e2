"""Fetching a named set's files."""

import hashlib
import logging
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from hyperprune.errors import InputError, gist, some
from hyperprune.files import replacing

TIMEOUT_S = 10
log = logging.getLogger("hyperprune")


def download(name: str, address: str, checksums: dict[str, str], folder: Path) -> None:
    """Fetch from `address` those files that `folder` lacks. Only a file with the right MD5 is kept."""
    for file, checksum in checksums.items():
        if (folder / file).is_file():
            continue
        log.info("Downloading %s%s", address, file)
        try:
            _fetch(address + file, checksum, folder / file)
        except (OSError, HTTPException) as error:
            raise InputError(
                f"data.source: {name} is not in {folder}, and could not be downloaded ({gist(error)}).\n"
                f"Put these in {folder}, or set data.root to where they are:\n"
                f"{some(address + wanted for wanted in checksums)}\nA file {name}.npz there will also do."
            ) from None


def _fetch(address: str, checksum: str, path: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with urlopen(address, timeout=TIMEOUT_S) as reply, replacing(path) as scratch, scratch.open("wb") as file:
        with tqdm(total=reply.length, desc=path.name, unit="B", unit_scale=True, disable=None) as bar:
            while block := reply.read(2**18):
                digest.update(block)
                bar.update(file.write(block))
        if digest.hexdigest() != checksum:
            raise OSError(f"{path.name} arrived with the wrong checksum")
