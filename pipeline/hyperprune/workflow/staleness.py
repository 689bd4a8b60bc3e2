"""Which of a run folder's results still stand, and why the others are redone."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from hyperprune.errors import InputError
from hyperprune.files import read_json
from hyperprune.plan.dependencies import Dependencies
from hyperprune.plan.jobs import FORMAT, PREPARE, RECORD, REPORT, SUPERSEDED, Job, Plan
from hyperprune.plan.revisions import REVISIONS
from hyperprune.plan.watched import recorded
from hyperprune.stages.job import altered, input_ids, lost_beside
from hyperprune.tracking.sources import flatten

_ORIGINS = {
    "data": "the data or its settings changed",
    "model": "the model, its weights or its settings changed",
    "code": "your code may have changed, as the record of it is gone",
}


def stale_jobs(run: Path, plan: Plan, is_mirrored: Callable[[], bool]) -> dict[str, str]:
    """By folder, the jobs to be run, each with the reason. That is empty where no result is replaced."""
    stale: dict[str, str] = {}
    edited = {job.folder: _edited(run, plan.of(job), job) for job in plan.prepares}
    for job in plan.jobs.values():
        stamp = run / job.stamp
        if not stamp.exists():
            stale[job.folder] = _other_key(run, job, edited[job.prepared])
        elif files := altered(stamp) or (lost_beside(run) if job.stage == REPORT else []):
            stale[job.folder] = f"{files[0]} is missing, or is not as it was written"
        elif any(folder in stale for folder in job.inputs.values()) or _made_from(stamp) != input_ids(
            job, run
        ):
            stale[job.folder] = "an input is made anew"
        elif job.stage == REPORT and not is_mirrored():
            stale[job.folder] = "its copy in MLflow is incomplete"
    return stale


def explanation(stale: Mapping[str, str]) -> str:
    """A line for each reason. Empty if no earlier result is replaced."""
    folders = defaultdict(list)
    for folder, reason in stale.items():
        if reason:
            folders[reason].append(folder)
    lines = [
        f"  {', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''}: {reason}"
        for reason, names in folders.items()
    ]
    return "\n".join([f"To be redone (earlier results move to {SUPERSEDED}/):", *lines]) if lines else ""


def _edited(run: Path, plan: Plan, prepare: Job) -> str:
    record = Dependencies.load(run / prepare.folder)
    changed = record.changed(plan.functions) if record.token != prepare.origin["code"] else ()
    return ", ".join(path.name for path in islice(changed, 3))


def _made_from(stamp: Path) -> Any:
    return json.loads(stamp.read_bytes()).get("inputs")


def _other_key(run: Path, job: Job, edited: str) -> str:
    """`edited` names what has changed of the user's code and the files that it reads."""
    try:
        earlier = read_json(run / job.folder / RECORD, FORMAT)
    except InputError:
        return ""
    origin, revision = earlier.get("origin", {}), REVISIONS[job.stage]
    if earlier.get("revision", 1) != revision.number:
        return _other_revision(earlier.get("revision", 1), job.stage)
    if origin.get(PREPARE) != job.origin[PREPARE]:
        return _other_revision(origin.get(PREPARE, 1), PREPARE)
    if origin.get("code") != job.origin["code"] and edited:
        return f"{edited} changed"
    for part, reason in _ORIGINS.items():
        if origin.get(part) != job.origin[part]:
            return reason
    if earlier["key"] == job.key:
        return "it was made again by request, which did not finish"
    tokens, made = earlier.get("parts", {}), json.loads(json.dumps(recorded(job)))
    if parts := [label for label, token in made["parts"].items() if tokens.get(label, token) != token]:
        return f"{', '.join(parts)}, or a file that it uses, changed"
    before, now = flatten(earlier["settings"]), flatten(made["settings"])
    # A job's own section, `pretrain` or `retrain`, is "train" among its settings.
    names = sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
    names = [job.stage + name.removeprefix("train") if name.startswith("train.") else name for name in names]
    if names or before.keys() != now.keys():
        return f"{', '.join(names[:4]) or 'its settings'} changed"
    return "the variants or their results changed" if job.stage == REPORT else "an input is made anew"


def _other_revision(earlier: int, stage: str) -> str:
    if earlier > REVISIONS[stage].number:
        return "a later release of hyperprune made it"
    return f"hyperprune was upgraded: {REVISIONS[stage].reason}"
