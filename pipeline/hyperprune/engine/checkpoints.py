"""Resume state on disk. The two newest are kept, so a damaged one costs only one interval."""

import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from hyperprune.errors import HyperpruneError, gist
from hyperprune.files import replacing

FORMAT = 1
log = logging.getLogger("hyperprune")


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("state-*.pt"), reverse=True)


def save_state(folder: Path, step: int, state: dict[str, Any]) -> None:
    path = folder / f"state-{step:010d}.pt"
    try:
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save({"format": FORMAT, "step": step, **state}, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as RuntimeError
        raise HyperpruneError(
            f"{path.resolve()}: cannot be written ({gist(error.__context__ or error)}). "
            "Free some disk space and run the same command again."
        ) from None
    earlier = [other for other in _newest_first(folder) if other < path]
    for other in set(_newest_first(folder)) - {path, *earlier[:1]}:
        other.unlink()


def load_state(folder: Path) -> dict[str, Any] | None:
    """The newest state that is whole, if there is one."""
    for path in _newest_first(folder):
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum does not match")
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
            log.warning("%s is damaged (%s); going back to the state before it", path, gist(error))
            continue
        if state["format"] > FORMAT:
            raise HyperpruneError(f"{path.resolve()}: was written by a later release. Upgrade hyperprune.")
        return state
    return None
