"""The life of a job around its stage: log, lock, an atomic result, and failure without a traceback."""

import json
import logging
import shutil
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

from hyperprune.config.jobs import ERRORS, FORMAT, RECORD, Job
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.files import replace_folder, write_json
from hyperprune.processes import print_any_text

log = logging.getLogger("hyperprune")


class _Terminal(logging.Handler):
    """Standard output, around any progress bar. torchrun's own noise goes to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        notice = "notice: " if record.levelno == logging.WARNING else ""
        tqdm.write(f"{self.name}: {notice}{record.getMessage()}", file=sys.stdout)
        sys.stdout.flush()


def start_logging(job: Job, path: Path, rank: int = 0) -> None:
    """The first process tells the user and the log. The others log only their failures."""
    print_any_text()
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
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        status = 2 if isinstance(error, InputError) else 1
        if isinstance(error, HyperpruneError):
            message = str(error) if job.stage == "prepare" else f"{job.folder}: {error}"
        elif isinstance(error, KeyboardInterrupt):
            message = f"{job.folder}: stopped. Run the same command again to go on."
        elif isinstance(error, OSError) and error.strerror:
            message = f"{job.folder}: {error}. Put that right, and run the same command again."
        else:
            message = f"{job.folder}: {gist(error)}\nThe details are in {log_path.resolve()}"
            log.error(traceback.format_exc())
        log.error("error: %s", message)
        try:
            write_json(ERRORS / f"{job.key}-{rank}.json", {"message": message, "status": status}, FORMAT)
        except OSError:
            print(f"error: {message}", flush=True)
        sys.exit(status)


def publish(job: Job) -> None:
    """Make the staged folder the job's result. Its stamp lists the files, so that a lost one is noticed."""
    write_json(job.staged / RECORD, {"hyperprune": version("hyperprune"), **asdict(job)}, FORMAT)
    files = [path for path in job.staged.rglob("*") if path.is_file() and not path.name.startswith(".")]
    sizes = {str(path.relative_to(job.staged)): path.stat().st_size for path in files}
    # Snakemake takes an input with the same bytes for unchanged, so no two stamps are alike.
    (job.staged / job.stamp.name).write_text(json.dumps({"id": uuid.uuid4().hex, "sizes": sizes}))
    replace_folder(job.staged, Path(job.folder))
    shutil.rmtree(job.work.parent, ignore_errors=True)  # also what other settings left unfinished


def is_whole(stamp: Path) -> bool:
    """Whether the result that holds `stamp` still has all of its files."""
    try:
        sizes = json.loads(stamp.read_bytes())["sizes"]
        return all((stamp.parent / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False
