"""Asking Slurm about its partitions and jobs, and ending the jobs that a killed run left in its queue."""

import os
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
class Nodes:
    """Those of a partition that are alike."""

    names: str  # as Slurm abbreviates them, such as `gpu[01-04]`
    count: int
    up: bool  # whether any is neither down nor drained
    cpus: int  # of each, as are the next two
    memory_mb: int
    gpus: tuple[tuple[str, int], ...]  # how many of each type, which may be empty

    def gpu_count(self, wanted: str | None = None) -> int:
        return sum(count for kind, count in self.gpus if wanted in (None, kind))


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: tuple[Nodes, ...]
    minutes: int | None  # the longest that a job may take


def _ask(*words: str) -> list[str]:
    if not shutil.which(words[0]):
        raise InputError(f"--profile: {words[0]} is not on the PATH. Start the run on a Slurm login node.")
    unfiltered = {
        name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SQUEUE_"))
    }
    done = subprocess.run(
        [words[0], "--all", *words[1:]],  # hidden partitions too
        capture_output=True,
        text=True,
        errors="surrogateescape",
        env=unfiltered,
    )
    if done.returncode:
        raise HyperpruneError(
            f"{words[0]} failed ({done.stderr.strip()}). Run the command again once Slurm is up."
        )
    return done.stdout.splitlines()


@cache
def partition(wanted: str | None) -> Partition:
    """The default one if `wanted` is None. Of a list, all nodes and the shortest time limit."""
    listed = _ask("sinfo", "--noheader", "--exact", "--format=%P|%l|%N|%D|%A|%c|%m|%G")
    rows = [line.split("|") for line in listed]
    known = {row[0].rstrip("*") for row in rows}
    names = wanted.split(",") if wanted else [row[0][:-1] for row in rows if row[0].endswith("*")][:1]
    if not names or set(names) - known:
        problem = (
            f"the cluster has no partition {wanted!r}" if wanted else "the cluster has no default partition"
        )
        raise InputError(f"slurm.partition: {problem}. {suggest(wanted or '', known)}")
    rows = [row for row in rows if row[0].rstrip("*") in names]
    return Partition(
        ",".join(names),
        tuple(dict.fromkeys(_nodes(*row[2:]) for row in rows if row[2])),
        min(filter(None, (_minutes(row[1]) for row in rows)), default=None),
    )


def _nodes(names: str, count: str, working: str, cpus: str, memory: str, resources: str) -> Nodes:
    """`working` counts those in use and idle, like `3/1`.

    `resources` are like `gpu:a100:4(S:0-1),shard:gpu:8`.
    """
    entries = [each.split(":") for each in re.sub(r"\(.*?\)", "", resources).split(",")]
    counted = (each if each[-1].isdigit() else [*each, "1"] for each in entries)
    gpus = [
        (next((word for word in rest if word != "no_consume"), ""), int(number))
        for name, *rest, number in counted
        if name == "gpu" and number != "0"
    ]
    return Nodes(
        names, int(count), working != "0/0", int(cpus.rstrip("+")), int(memory.rstrip("+")), tuple(gpus)
    )


def _minutes(limit: str) -> int | None:
    """From `[[days-]hours:]minutes:seconds`; None for `infinite`."""
    parts = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limit)
    return parts and (int(parts[1] or 0) * 24 + int(parts[2] or 0)) * 60 + int(parts[3])


@cache
def objection(name: str, account: str | None, *options: str) -> str | None:
    """What `sbatch` finds misspelt among these options, for the partition `name`. Nothing is submitted."""
    words = ["sbatch", "--test-only", f"--partition={name}", *[f"--account={account}"] * bool(account)]
    done = subprocess.run([*words, *options, "--wrap=true"], capture_output=True, text=True, errors="replace")
    # Other refusals may pass, or be about what this trial leaves out.
    found = re.search(r".*(invalid(?! account)|unrecognized|ambiguous|requires an).*", done.stderr, re.I)
    return found[0].removeprefix("sbatch: ") if done.returncode and found else None


def job_states(name: str) -> dict[str, str] | None:
    """Of the jobs of this name that Slurm still remembers, by their ids. None if it does not answer."""
    try:
        lines = _ask("squeue", "--noheader", "--array", "--states=all", f"--name={name}", "--format=%i|%T")
    except HyperpruneError:
        return None
    return dict(line.partition("|")[::2] for line in lines)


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
