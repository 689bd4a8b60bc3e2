"""Replaced results. They move, whole, to `superseded/TIME/`, which is laid out as the run folder is."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hyperprune.config.paths import STATE
from hyperprune.files import lock, sync
from hyperprune.plan.jobs import BESIDE, BEST, RECORD, REPORT, SUMMARY_FILES, SUPERSEDED


def supersede(run: Path, folder: str) -> None:
    """Move a job's result out of the way, if there is one. A summary that it would outdate goes with it."""
    with lock(run / STATE / "superseded.lock", wait=True):
        names = [REPORT, *BESIDE] if folder == REPORT else _summarising(run, folder)
        names = [name for name in dict.fromkeys([*names, folder]) if _holds_anything(run / name)]
        home = _home(run, names) if names else run
        for name in names:
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (run / name).rename(home / name)
            sync((home / name).parent)


def _summarising(run: Path, folder: str) -> list[str]:
    """What the last report wrote, if it tells of this model folder."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((run / SUMMARY_FILES[0]).read_bytes())
        if folder in {row["model"] for row in summary["rows"]}:
            return [REPORT, *(BESIDE if summary.get("best") else SUMMARY_FILES)]
    return []


def _holds_anything(path: Path) -> bool:
    return path.is_file() or any(path.glob("*"))


def _home(run: Path, names: list[str]) -> Path:
    """The newest folder, unless it has one of `names`, or belongs to a report before the present one."""
    newest = max((run / SUPERSEDED).glob("[0-9]*Z"), default=None)
    taken = [*names, REPORT] if (run / REPORT).exists() else names
    if newest and not any((newest / name).exists() for name in taken):
        return newest
    while (new := run / SUPERSEDED / time.strftime("%Y-%m-%dT%H%M%SZ", time.gmtime())).exists():
        time.sleep(0.2)
    return new


def written_by_us(run: Path) -> Iterator[Path]:
    """The files under `superseded/` that a job wrote, and that still have the size that it gave them."""
    for record in list((run / SUPERSEDED).rglob(RECORD)):
        folder, stamps = record.parent, list(record.parent.glob(".done-*"))
        for listing in (record, *stamps):  # a forced job loses its stamp; release 0.1 listed files only there
            with suppress(OSError, ValueError, KeyError, TypeError):
                content = json.loads(listing.read_bytes())
                sizes = {folder / name: size for name, size in content["sizes"].items()}
                sizes |= {folder.parent / name: size for name, size in content.get("beside", {}).items()}
                files = [*folder.rglob("*"), *(folder.parent / BEST).rglob("*")]
                files += [folder.parent / name for name in SUMMARY_FILES]
                yield from (
                    path for path in files if path.is_file() and sizes.get(path) == path.stat().st_size
                )
                yield from (record, *stamps)
                break
