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
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

from hyperprune.config.jobs import ERRORS, FORMAT, RECORD, Job
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.files import replace_folder, write_json
from hyperprune.processes import print_any_text

log = logging.getLogger("hyperprune")
_AGAIN = "Run the same command again to go on."
_PEER_GONE = re.compile(r"(closed|reset) by (remote )?peer|remote process exited")  # gloo's and NCCL's words


class _Terminal(logging.Handler):
    """Standard output, around any progress bar. torchrun's own noise goes to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        notice = "notice: " if record.levelno == logging.WARNING else ""
        tqdm.write(f"{self.name}: {notice}{record.getMessage()}", file=sys.stdout)
        sys.stdout.flush()


def start_logging(job: Job, path: Path, rank: int = 0) -> None:
    """The first process tells the user and the log. The others log only their failures."""
    print_any_text()
    logging.raiseExceptions = False  # a log that cannot be written is no reason for a traceback
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    terminal = _Terminal()
    terminal.name = job.folder
    terminal.addFilter(lambda record: record.levelno < logging.ERROR)
    log.handlers, log.propagate = [file, terminal], False
    log.setLevel(logging.ERROR if rank else logging.INFO)


@contextmanager
def reporting_failure(job: Job, log_path: Path, rank: int = 0) -> Iterator[None]:
    """Leave the message of any failure where the workflow finds it, and exit."""
    note, silent = ERRORS / f"{job.key}-{rank}.json", ERRORS / f"{job.key}-killed.json"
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
        return str(error) if job.stage == "prepare" else f"{job.folder}: {error}"
    if isinstance(error, KeyboardInterrupt):
        return f"{job.folder}: stopped. {_AGAIN}"
    if isinstance(error, OSError) and error.strerror:
        return f"{job.folder}: {error}. Put that right, and run the same command again."
    log.error(traceback.format_exc())
    if isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)):
        return _killed(job, log_path)
    return f"{job.folder}: {gist(error)}\nThe details are in {log_path.resolve()}"


def publish(job: Job, run: Path = Path()) -> None:
    """Make the staged folder the job's result. Its stamp lists the files, so that a lost one is noticed."""
    staged = run / job.staged
    write_json(staged / RECORD, {"hyperprune": version("hyperprune"), **asdict(job)}, FORMAT)
    files = [path for path in staged.rglob("*") if path.is_file() and not path.name.startswith(".")]
    sizes = {str(path.relative_to(staged)): path.stat().st_size for path in files}
    # Snakemake takes an input with the same bytes for unchanged, so no two stamps are alike.
    (staged / job.stamp.name).write_text(json.dumps({"id": uuid.uuid4().hex, "sizes": sizes}))
    replace_folder(staged, run / job.folder)
    shutil.rmtree(run / job.work.parent, ignore_errors=True)  # also what other settings left unfinished


def is_whole(stamp: Path) -> bool:
    """Whether the result that holds `stamp` still has all of its files."""
    try:
        sizes = json.loads(stamp.read_bytes())["sizes"]
        return all((stamp.parent / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False
