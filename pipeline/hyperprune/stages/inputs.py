"""Seeing to it that a job uses the inputs that its key stands for, whatever the user edits meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from hyperprune.errors import HyperpruneError
from hyperprune.plan import contents, usercode, watched
from hyperprune.plan.dependencies import Dependencies
from hyperprune.plan.fingerprints import fingerprint
from hyperprune.plan.jobs import PREPARE, Job, Plan
from hyperprune.plan.revisions import REVISIONS

_AGAIN = "Run the same command again."


@contextmanager
def recording(plan: Plan, job: Job) -> Iterator[None]:
    """Around `prepare`, which reads the user's files, and first runs their code."""
    from hyperprune.config.merge import merge
    from hyperprune.config.schema import Config
    from hyperprune.plan.families import plan_one

    run = Path.cwd()
    contents.recall(run)
    record = Dependencies.load(run / job.prepared)
    if record.token != job.origin["code"] or not record.covers(plan.functions):
        record = Dependencies(job.origin["code"])
    record.freeze(plan.functions)
    if plan.functions or job.parts:
        usercode.note_reads()
    yield
    if plan_one(merge(Config, [plan.config])).jobs[PREPARE].key != job.key:
        raise HyperpruneError(
            f"the data, the model or hyperprune changed while they were being read. {_AGAIN}"
        )
    if plan.functions:
        record.add_activity(plan.functions, run)
        record.save(job.staged)
    watched.record(job.parts, run / job.prepared, job.staged, run)


@contextmanager
def unchanging(plan: Plan, job: Job) -> Iterator[None]:
    """Around a stage. It gets the code that `prepare` recorded, and fails if a file that it reads differs."""
    if job.revision != REVISIONS[job.stage].number:
        raise HyperpruneError(f"hyperprune was upgraded during the run. {_AGAIN}")
    contents.recall(Path())
    record = Dependencies.load(Path(job.prepared))
    record.freeze(plan.functions)
    watched.freeze(job.parts, Path(job.prepared))

    def changed() -> str | None:
        models = (path for known, path in job.files.items() if fingerprint("model", path) != known)
        read = chain(
            record.changed_for_model(plan.functions), watched.changed_files(job.parts, Path(job.prepared))
        )
        return next(models, None) or next(map(str, read), None)

    if not (path := changed()):
        yield
        if path := changed():
            for state in list(job.work.rglob("state-*.pt")):  # it may come from either
                state.unlink(missing_ok=True)
    if path:
        raise HyperpruneError(f"{path} changed during the run, so no result was written. {_AGAIN}")
