"""Running the real commands."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import forked

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
WITH_HELPERS = ENVIRONMENT | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/pipeline"}
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(forked.IMPORTS)


def command(module, *arguments, cwd=ROOT, status=0):
    words = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        words, cwd=cwd, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def unmanaged(*arguments, cwd, until="report", status=0):
    """As `hyperprune run`, up to the jobs of the stage `until`, without Snakemake and torchrun."""
    return _forked(forked.chain, [list(map(str, arguments)), until], cwd, status)


def quick(*arguments, cwd=ROOT, status=0):
    """Any other `hyperprune` command, without the wait for its imports."""
    return _forked(forked.command, [list(map(str, arguments))], cwd, status)


def one_job(run, folder, status=0):
    """A job of the plan that the run folder holds, as if that run were still under way."""
    return _forked(forked.job, [folder], run, status)


def _forked(function, arguments, cwd, status):
    with tempfile.NamedTemporaryFile() as screen:
        process = _SERVER.Process(
            target=forked.main, args=(function, arguments, cwd, ENVIRONMENT, screen.name)
        )
        process.start()
        process.join()
        printed = screen.read().decode()
    assert process.exitcode == status and "Traceback" not in printed, printed
    return printed


def in_two_processes(script, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, script, *arguments], env=WITH_HELPERS, check=True)


def rows_of(run):
    return {row["method"]: row for row in json.loads((run / "summary.json").read_text())["rows"]}


def results_of(run):
    """When each file of a finished result was written."""
    files = [*run.glob("seed*/*/*/*"), *run.glob("prepare/**/*"), *run.glob("summary.*")]
    return {path: path.stat().st_mtime_ns for path in files if path.is_file() and path.parent.name != "logs"}
