"""Asking Slurm about its partitions, and ending the jobs that a killed run left in its queue."""

import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hyperprune.errors import HyperpruneError, InputError, suggest

_PATIENCE = 300  # seconds for cancelled jobs to save and leave


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: int
    cpus: int  # of its smallest node
    gpus: bool
    minutes: int | None  # the longest that a job may take


def _ask(*words: str) -> list[str]:
    if not shutil.which(words[0]):
        raise InputError(f"--profile: {words[0]} is not on the PATH. Start the run on a Slurm login node.")
    done = subprocess.run(words, capture_output=True, text=True, errors="surrogateescape")
    if done.returncode:
        raise HyperpruneError(
            f"{words[0]} failed ({done.stderr.strip()}). Run the command again once Slurm is up."
        )
    return done.stdout.splitlines()


@cache
def partition(wanted: str | None) -> Partition:
    """The default one if `wanted` is None. Of a list, what all of its partitions offer."""
    rows = [
        line.split("|") for line in _ask("sinfo", "--all", "--noheader", "--exact", "--format=%P|%D|%c|%G|%l")
    ]
    known = {row[0].rstrip("*") for row in rows}
    names = wanted.split(",") if wanted else [row[0][:-1] for row in rows if row[0].endswith("*")][:1]
    if not names or set(names) - known:
        problem = (
            f"the cluster has no partition {wanted!r}" if wanted else "the cluster has no default partition"
        )
        raise InputError(f"slurm.partition: {problem}. {suggest(wanted or '', known)}")
    _, nodes, cpus, resources, limits = zip(
        *(row for row in rows if row[0].rstrip("*") in names), strict=True
    )
    return Partition(
        ",".join(names),
        sum(map(int, nodes)),
        min(int(count.rstrip("+")) for count in cpus),
        all("gpu" in each for each in resources),
        min(filter(None, map(_minutes, limits)), default=None),
    )


def _minutes(limit: str) -> int | None:
    """From `[[days-]hours:]minutes:seconds`; None for `infinite`."""
    parts = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limit)
    return parts and (int(parts[1] or 0) * 24 + int(parts[2] or 0)) * 60 + int(parts[3])


def _jobs_of(run: Path) -> list[str]:
    """They are known by their log, which lies in the run folder."""
    lines = _ask("squeue", "--me", "--noheader", "--Format=JobID:|,STDOUT:")
    jobs = (line.partition("|") for line in lines)
    return [job for job, _, log in jobs if Path(log).is_relative_to(run.resolve() / ".snakemake")]


def cancel_jobs(run: Path) -> None:
    """Cancel the run's jobs, which save their state, and wait until they have gone."""
    if not (jobs := _jobs_of(run)):
        return
    print(f"Stopping Slurm jobs {', '.join(jobs)}; they save first.", file=sys.stderr, flush=True)
    subprocess.run(["scancel", *jobs], capture_output=True)  # one may have ended meanwhile
    deadline = time.monotonic() + _PATIENCE
    while left := set(_jobs_of(run)) & set(jobs):
        if time.monotonic() > deadline:
            raise HyperpruneError(
                f"Slurm jobs {', '.join(left)} do not end. Run the command again once they have."
            )
        time.sleep(2)
