"""Following jobs with the executor's own status check, and a `squeue` that prints what a test tells it to."""

import asyncio
import os
from unittest.mock import MagicMock

import pytest
from snakemake_executor_plugin_slurm import Executor
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from hyperprune.workflow.executor import follow_lost_jobs


@pytest.mark.parametrize(
    ("squeue", "finished", "outcome"),
    [
        ("echo '7|RUNNING'", False, "waits"),
        ("echo '7|PENDING'", False, "waits"),  # as after a requeue
        ("exit 1", False, "waits"),
        ("echo '7|PREEMPTED'", False, "run_job"),
        ("echo '7|PREEMPTED'", True, "report_job_success"),
        ("[ $1 = --all ] && [ -z $SQUEUE_PARTITION ] && echo '7|RUNNING'; true", False, "waits"),  # hidden
        ("echo '7|FAILED'", False, "report_job_error"),
        ("echo '7|COMPLETED'", True, "report_job_success"),
        ("echo '8|RUNNING'", False, "report_job_error"),  # it ended so long ago that Slurm has forgotten it
        ("echo '8|RUNNING'", True, "report_job_success"),
    ],
)
def test_no_job_that_has_ended_is_waited_on(tmp_path, monkeypatch, squeue, finished, outcome):
    for name, script in {"squeue": squeue, "scontrol": "echo MinJobAge = 300 sec"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    (tmp_path / (".done-1" if finished else ".done-earlier")).touch()
    job = MagicMock(output=[str(tmp_path / ".done-1")], resources={})
    executor = MagicMock(run_uuid="run", next_seconds_between_status_checks=5, _preemption_warning=False)
    for name in ("calls", "failures", "total_seconds", "min_seconds", "max_seconds"):
        setattr(executor, f"_status_query_{name}", 0)
    executor.workflow.executor_settings = MagicMock(init_seconds_before_status_checks=5, status_attempts=1)
    executor.get_status_command.return_value = "squeue"
    executor.status_rate_limiter = asyncio.Lock()
    executor.check_active_jobs = Executor.check_active_jobs.__get__(executor)
    actions = {
        name: getattr(executor, name) for name in ("run_job", "report_job_error", "report_job_success")
    }
    follow_lost_jobs(executor)

    async def waited_on():
        submitted = SubmittedJobInfo(job, "7", {"slurm_logfile": tmp_path / "7.log"})
        return ["waits" async for _ in executor.check_active_jobs([submitted])]

    waits = asyncio.run(waited_on())
    assert waits + [name for name, action in actions.items() for _ in action.call_args_list] == [outcome]
