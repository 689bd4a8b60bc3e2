"""What the workflow costs besides training, in CPU seconds, which other load disturbs little.

    python benchmarks/overhead.py

It plans a sweep, and then runs each stage on a near-empty job, in turns with a bare torchrun job that builds
an optimiser. ONNX export is timed inside the stage, and shown apart.
"""

import argparse
import os
import re
import resource
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.plan.families import make_plan

SWEEP = [
    f"seeds={list(range(10))}",
    "search.methods=[hypernet,logits,magnitude,uniform,nested]",
    "search.budgets=[macs=30%,macs=40%,macs=50%,macs=60%,macs=70%]",
]
NEAR_EMPTY = [
    *("data.limit=32", "model.name=convnet", "engine.device=cpu", "pretrain.epochs=1", "retrain.epochs=1"),
    *("search.methods=[hypernet]", "search.steps=1", "search.recalibrate=1"),
]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
BARE = "import torch; torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)"
STAGE = """
import time
from pathlib import Path

from hyperprune.processes import collect_less

collect_less()  # as the stage does before it imports torch

from hyperprune.stages.__main__ import main
from hyperprune.runtimes import onnx_file


def timed(*arguments, export=onnx_file.to_onnx, **options):
    global spent
    start = time.process_time()
    onnx = export(*arguments, **options)
    spent += time.process_time() - start
    return onnx


spent, onnx_file.to_onnx = 0.0, timed
main()
Path("onnx-seconds").write_text(str(spent))
"""


def python(folder: Path, *words: str) -> tuple[float, str]:
    """The CPU seconds of a command and all of its processes, and what it printed."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout + done.stderr


def planning(folder: Path, turns: int) -> None:
    runs = [python(folder, "-m", "hyperprune", "run", "demo", *SWEEP, "--", "-n") for _ in range(turns)]
    jobs = int(re.findall(r"^total +(\d+)$", runs[0][1], re.M)[0])
    seconds = statistics.median(each for each, _ in runs)
    print(f"Planning {jobs:,} jobs: {seconds:.1f} CPU s (target: under 10)\n", flush=True)


def stages(folder: Path, turns: int) -> None:
    plan = make_plan(load_config(["demo"], [read_override(word) for word in NEAR_EMPTY]))
    plan.save(folder)
    (folder / "bare.py").write_text(BARE)
    (folder / "stage.py").write_text(STAGE)
    python(folder, "-m", "hyperprune.stages", "prepare", "1", "log")
    jobs = {job.stage: job for job in plan.jobs.values() if job.stage not in ("prepare", "report")}

    fixed, onnx = defaultdict(list), defaultdict(list)
    for _ in range(turns):
        fixed["bare"].append(python(folder, *TORCHRUN, "bare.py")[0])
        for stage in ("pretrain", "search", "export", "retrain", "evaluate"):
            seconds = python(folder, *TORCHRUN, "stage.py", jobs[stage].folder, "1", "log")[0]
            onnx[stage].append(float((folder / "onnx-seconds").read_text()))
            fixed[stage].append(seconds - onnx[stage][-1])
    medians = {name: statistics.median(each) for name, each in fixed.items()}
    rows = [
        (name, seconds, f"{seconds / medians['bare']:.2f}×", statistics.median(onnx[name] or [0]))
        for name, seconds in medians.items()
    ]
    headers = ("Job", "CPU s", "Against bare (target: 1.3×)", "ONNX export, CPU s")
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=3, help="each figure is the median of this many")
    args = parser.parse_args()
    for measure in (planning, stages):
        with TemporaryDirectory() as folder:
            measure(Path(folder), args.turns)


if __name__ == "__main__":
    main()
