"""The run folder: seeing that it is ours, holding it, and standing in for it where nothing may change."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from hyperprune.config.paths import PLAN, STATE
from hyperprune.config.schema import Config
from hyperprune.errors import InputError, some
from hyperprune.files import lock
from hyperprune.plan.jobs import PREPARE, RECORD, Plan

_SNAKEMAKE = ".snakemake"
_LITTER = {str(STATE), _SNAKEMAKE, ".DS_Store"}
_ELSEWHERE = "Choose another `name` or `output`"


def is_run(folder: Path) -> bool:
    records = ((folder / PLAN), (folder / PREPARE / RECORD))
    return any(os.path.isfile(path) for path in records) or any(folder.glob("seed*/*/*/.done-*"))  # noqa: PTH113


def run_folder(config: Config) -> Path:
    """Where the run goes: a folder that we made, an empty one, or none yet."""
    folder = Path(config.output, config.name)
    with suppress(FileNotFoundError, NotADirectoryError):
        if (found := sorted({path.name for path in folder.iterdir()} - _LITTER)) and not is_run(folder):
            raise InputError(
                f"{folder}: holds files, and hyperprune did not make it:\n{some(found, 3)}\n{_ELSEWHERE}."
            )
    return folder


def check_places(folder: Path, plan: Plan) -> None:
    """Refuse to put a result where something lies that is not an earlier one."""
    for place in (folder / name for name in plan.jobs):
        names = [path.name for path in place.glob("*")]
        if place.is_file() or (names and not any(n == RECORD or n.startswith(".done-") for n in names)):
            raise InputError(f"{place}: is not a result of hyperprune's. Move it. Or else: {_ELSEWHERE}.")


def make(folder: Path) -> bool:
    """Whether the folder, which exists afterwards, can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if writable := os.access(folder, os.W_OK):
            (folder / STATE).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"output: {folder} cannot be made ({error.strerror}). Choose another.") from None
    return writable


def holding(folder: Path) -> IO[str]:
    """The lock that lets one command at a time change the folder."""
    try:
        return lock(folder / STATE / "run.lock", wait=False)
    except BlockingIOError:
        raise InputError(
            f"{folder}: another run is working here. Wait for it, or use another `name`."
        ) from None
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be written ({error.strerror}). Make it writable, or copy it and set `output`."
        ) from None


def stand_in(folder: Path) -> Path:
    """A temporary folder that shows what `folder` holds, and takes Snakemake's bookkeeping in its place."""
    scratch = Path(tempfile.mkdtemp(prefix="hyperprune-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (scratch / STATE).mkdir()
    for path in folder.glob("*"):
        if path.name not in _LITTER:
            (scratch / path.name).symlink_to(path)
    (scratch / _SNAKEMAKE / "metadata").mkdir(parents=True)
    for path in filter(Path.is_file, folder.glob(f"{_SNAKEMAKE}/metadata/*")):  # users' own rules need it
        shutil.copyfile(path, scratch / path.relative_to(folder))
    return scratch
