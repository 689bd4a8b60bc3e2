"""The life of a job around its stage: log, lock, an atomic result, and failure without a traceback."""

import json
import logging
import re
import shutil
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from hyperprune.config.sweep import blaming
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.files import digest, read_json, sync, sync_all, write_json
from hyperprune.plan.jobs import BESIDE, ERRORS, FORMAT, RECORD, REPORT, SUMMARY_FILES, Job
from hyperprune.plan.watched import recorded
from hyperprune.processes import CLEAR_LINE, print_any_text
from hyperprune.stages.superseded import supersede

log = logging.getLogger("hyperprune")
CHECKPOINTS = "checkpoints"  # in the result of a job that trains weights
_AGAIN = "Run the same command again to go on."
_LESS_CACHE = "Lower data.cache_mb, or stop other programs on that GPU."
_SPARING = {
    "pretrain": "Raise pretrain.accumulate, or lower pretrain.batch_size or data.cache_mb.",
    "search": "Lower search.batch_size or data.cache_mb; where it trains weights, raise pretrain.accumulate.",
    "retrain": "Raise retrain.accumulate, or lower retrain.batch_size or data.cache_mb.",
}
_PEER_GONE = re.compile(r"(closed|reset) by (remote )?peer|remote process exited")  # gloo's and NCCL's words


class _Terminal(logging.Handler):
    """Standard output, in place of any line of progress. torchrun's own noise goes to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        notice = "notice: " if record.levelno == logging.WARNING else ""
        sys.stdout.write(f"{CLEAR_LINE * sys.stdout.isatty()}{self.name}: {notice}{record.getMessage()}\n")
        sys.stdout.flush()


def start_logging(job: Job, path: Path, rank: int = 0) -> None:
    """The first process tells the user the outcome, and the log every step. Others log their failures."""
    print_any_text()
    logging.raiseExceptions = False  # a log that cannot be written is no reason for a traceback
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    terminal = _Terminal(logging.INFO)
    terminal.name = job.folder
    terminal.addFilter(lambda record: record.levelno < logging.ERROR)
    log.handlers, log.propagate = [file, terminal], False
    log.setLevel(logging.ERROR if rank else logging.DEBUG)


@contextmanager
def reporting_failure(job: Job, log_path: Path, rank: int = 0) -> Iterator[None]:
    """Leave the message of any failure where the workflow finds it, and exit."""
    note, silent = ERRORS / f"{job.key}-{rank}.json", job.alive
    try:
        note.unlink(missing_ok=True)  # an earlier attempt's
        if rank == 0:  # a killed process says nothing, so this is said beforehand and taken back
            write_json(silent, {"message": _killed(job, log_path), "status": 1}, FORMAT)
        yield
    except (Exception, KeyboardInterrupt) as error:
        status, message = 2 if isinstance(error, InputError) else 1, _explain(job, log_path, error)
        log.error("error: %s", message)
        with suppress(OSError):
            silent.unlink()  # on a full disk, this also makes room for the note
        try:
            write_json(note, {"message": message, "status": status}, FORMAT)
        except OSError:
            print(f"error: {message}", flush=True)
        sys.exit(status)
    if rank == 0:
        silent.unlink(missing_ok=True)


def _killed(job: Job, log_path: Path) -> str:
    return (
        f"{job.folder}: a process was killed, by a signal, the scheduler or lack of memory. {_AGAIN}\n"
        f"Its logs are in {log_path.resolve().parent}"
    )


def _explain(job: Job, log_path: Path, error: BaseException) -> str:
    if isinstance(error, HyperpruneError):
        return f"{blaming(job.swept)}{error}" if job.stage == "prepare" else f"{job.folder}: {error}"
    if isinstance(error, KeyboardInterrupt):
        return f"{job.folder}: stopped. {_AGAIN}"
    if isinstance(error, OSError) and error.strerror:
        return f"{job.folder}: {error}. Put that right, and run the same command again."
    log.error(traceback.format_exc())
    if isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)):
        return _killed(job, log_path)
    if isinstance(error, RuntimeError) and "CUDA out of memory" in str(error):
        return f"{job.folder}: the GPU ran out of memory. {_SPARING.get(job.stage, _LESS_CACHE)}"
    return f"{job.folder}: {gist(error)}\nThe details are in {log_path.resolve()}"


def publish(job: Job, run: Path = Path()) -> None:
    """Make the staged folder the job's result. Its stamp lists the files, so that a lost one is noticed."""
    staged, target = run / job.staged, run / job.folder
    beside = [name for name in BESIDE if job.stage == REPORT and (staged / name).exists()]
    files = [path for path in staged.rglob("*") if path.is_file() and not path.name.startswith(".")]
    sizes = {str(path.relative_to(staged)): path.stat().st_size for path in files if path.name != RECORD}
    outside = {name: sizes.pop(name) for name in list(sizes) if Path(name).parts[0] in beside}
    made = recorded(job) | {"sizes": sizes, "beside": outside}
    write_json(staged / RECORD, {"hyperprune": version("hyperprune"), **made}, FORMAT)
    sizes[RECORD] = (staged / RECORD).stat().st_size
    # A job that is forced keeps its key, so the id tells its results apart.
    # The epochs that were kept are the user's to delete: no job reads them.
    sizes = {name: size for name, size in sizes.items() if Path(name).parts[0] != CHECKPOINTS}
    stamp = {"id": uuid.uuid4().hex, "inputs": input_ids(job, run), "sizes": sizes}
    (staged / job.stamp.name).write_text(json.dumps(stamp))
    sync_all(staged)
    supersede(run, job.folder)
    for name in beside:
        (staged / name).rename(run / name)
    target.parent.mkdir(parents=True, exist_ok=True)
    staged.rename(target)
    sync(target.parent)
    shutil.rmtree(run / job.work.parent, ignore_errors=True)  # also what other settings left unfinished


def input_ids(job: Job, run: Path) -> list[str]:
    """Tells which results lie in the job's input folders."""
    stamps = [
        stamp for folder in sorted(set(job.inputs.values())) for stamp in (run / folder).glob(".done-*")
    ]
    return [digest(stamp.read_text()) for stamp in stamps]


def altered(stamp: Path) -> list[str]:
    """The files that the result with this stamp has lost, or that have another size by now."""
    try:
        sizes = json.loads(stamp.read_bytes())["sizes"]
    except (OSError, ValueError, KeyError):
        return [stamp.name]
    found = {name: stamp.parent / name for name in sizes}
    return [name for name, path in found.items() if not path.is_file() or path.stat().st_size != sizes[name]]


def lost_beside(run: Path) -> list[str]:
    """The summary's files that are gone, and those of `best/` that are gone or have another size."""
    sizes = read_json(run / REPORT / RECORD, FORMAT)["beside"]
    gone = [name for name in sizes if not (run / name).is_file()]
    copies = [name for name in sizes if name not in (*SUMMARY_FILES, *gone)]
    return gone + [name for name in copies if (run / name).stat().st_size != sizes[name]]


def is_whole(stamp: Path) -> bool:
    return not altered(stamp)
