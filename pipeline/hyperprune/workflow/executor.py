"""Follows the jobs that Snakemake's Slurm executor would wait on for ever.

It takes a pre-empted job for one that Slurm will requeue, and a job that Slurm has forgotten for a new one.
When a status query fails, it drops all jobs from its list, and never reports their end.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from hyperprune.workflow.slurm import job_states

_ELSEWHERE = ("cluster", "clusters", "slurm_cluster")  # resources that send a user's job to another cluster


def _finished(job: Any) -> bool:
    return any(path.name.startswith(".done-") and path.exists() for path in map(Path, job.output))


def follow_lost_jobs(executor: Any) -> None:
    """`executor` is the plugin's, before its first job."""
    check, reported = executor.check_active_jobs, set()

    def noting(report: Callable[..., None]) -> Callable[..., None]:
        def noted(each: Any, *words: Any, **options: Any) -> None:
            reported.add(each.external_jobid)
            report(each, *words, **options)

        return noted

    async def still_active(submitted: list[Any]) -> AsyncIterator[Any]:
        # First, so that the executor has seen at least as much of each job's end.
        states = job_states(executor.run_uuid) if submitted else {}
        known = states or {}
        # A job that Slurm requeues is never in this state.
        preempted = [each for each in submitted if known.get(each.external_jobid) == "PREEMPTED"]
        for each in preempted:
            if _finished(each.job):  # within its grace time
                executor.report_job_success(each)
                continue
            print(f"Slurm job {each.external_jobid} was pre-empted, and is submitted again.", file=sys.stderr)
            await asyncio.to_thread(executor.run_job, each.job)  # no failure, so it uses up no retry
        others = [each for each in submitted if each not in preempted]
        async for _ in check(others):
            pass
        for each in (each for each in others if each.external_jobid not in reported):
            if states is None or each.external_jobid in known or any(map(each.job.resources.get, _ELSEWHERE)):
                yield each
            elif _finished(each.job):
                executor.report_job_success(each)
            else:
                executor.report_job_error(each, msg=f"Slurm job {each.external_jobid} has left no result. ")

    executor.report_job_success = noting(executor.report_job_success)
    executor.report_job_error = noting(executor.report_job_error)
    executor.check_active_jobs = still_active
