"""Running the real commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}


def command(module, *arguments, cwd=ROOT, status=0):
    words = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        words, cwd=cwd, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def unmanaged(*arguments, cwd):
    """As `hyperprune run`, without Snakemake and torchrun."""
    script = Path(__file__).with_name("unmanaged.py")
    subprocess.run([sys.executable, script, *arguments], cwd=cwd, env=ENVIRONMENT, check=True)


def in_two_processes(script, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = ENVIRONMENT | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, *torchrun, script, *arguments], env=environment, check=True)


def rows_of(run):
    return {row["method"]: row for row in json.loads((run / "summary.json").read_text())["rows"]}


def results_of(run):
    """When each file of a finished result was written."""
    files = [*run.glob("seed*/*/*/*"), *run.glob("prepare/**/*"), *run.glob("summary.*")]
    return {path: path.stat().st_mtime_ns for path in files if path.is_file() and path.parent.name != "logs"}
