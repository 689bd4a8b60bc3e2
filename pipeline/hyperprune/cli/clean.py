"""`hyperprune clean`: delete superseded results, and the stored pictures that no run uses."""

import os
from contextlib import suppress
from pathlib import Path

from hyperprune.errors import InputError, some
from hyperprune.plan.jobs import SUPERSEDED
from hyperprune.stages.superseded import written_by_us
from hyperprune.workflow.folder import holding, is_run


def clean(folder: Path, everything: bool) -> int:
    """`folder` is a run folder, or holds some. Files that no job wrote stay, unless `everything` is to go."""
    from hyperprune.data.shared import STORE, free_unused

    runs = [folder] if is_run(folder) else sorted(filter(is_run, folder.glob("*/")))
    if not runs and not (folder / STORE).is_dir():
        raise InputError(f"{folder}: is no run folder, and holds none. Name one, such as results/demo.")
    for run in runs:
        with holding(run):
            _clean(run, everything)
    output = folder.resolve().parent if is_run(folder) else folder
    if freed := free_unused(output):
        print(f"{output / STORE}: freed {freed / 1e6:.1f} MB of pictures that no run uses.")
    return 0


def _clean(run: Path, everything: bool) -> None:
    top, freed = run / SUPERSEDED, 0
    for path in set(_files(top) if everything else written_by_us(run)):
        status = path.lstat()
        freed += status.st_size * (status.st_nlink == 1)
        path.unlink()
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):  # it is not empty
            Path(folder).rmdir()
    print(f"{top}: freed {freed / 1e6:.1f} MB.")
    if kept := sorted(map(str, _files(top))):
        print(
            f"These stay, as they may be yours, or hold your changes. --all deletes them too.\n{some(kept)}"
        )


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
