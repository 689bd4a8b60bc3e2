"""The background process that delivers events to MLflow while the workflow runs.

`Uploader` is the workflow's handle on it, and `python -m` of this module is the process itself.
"""

import os
import select
import subprocess
import sys
import threading
import time
from pathlib import Path

from hyperprune.files import modified
from hyperprune.plan.jobs import REPORT, Plan
from hyperprune.processes import collect_less
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.sources import activity
from hyperprune.tracking.store import tracking_uri

LOG = Path("logs", "tracking.log")
_INTERVAL = 5.0  # seconds between looks at the run folder, at least
_REST = 30  # seconds of rest for each second of processor time that a pass took
_GRACE = 20.0  # seconds for the last pass


class Uploader:
    """The store is the one that the environment names: see `store.environment`."""

    def __init__(self, run: Path) -> None:
        self._run = run.absolute()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process:
            return
        log = self._run / LOG
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "hyperprune.tracking.uploader",
                    str(self._run),
                    str(os.getpid()),
                ],
                stdin=subprocess.PIPE,  # closing it, or dying, asks for the last pass
                stdout=output,
                stderr=output,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C must leave it time to mark the runs as killed
            )

    def stop(self) -> None:
        """Wait for the last pass, which is bounded."""
        process, self._process = self._process, None
        if process:
            try:
                process.communicate(b"stop", timeout=_GRACE + 5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _watch(parent: int, over: threading.Event) -> None:
    """Notice the end of the workflow, and end this process soon after, even inside a stuck call."""
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    over.set()
    time.sleep(_GRACE)
    _say("the last pass ran out of time; the next run delivers the rest")
    os._exit(1)


def _say(message: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), message, flush=True)


def _serve(run: Path, parent: int) -> None:
    os.nice(10)  # not the lowest priority: the report may have to wait for a pass to end
    collect_less()
    over = threading.Event()
    threading.Thread(target=_watch, args=(parent, over), daemon=True).start()
    plan, uri = Plan.load(run), tracking_uri(None, run.parent)
    stamp, staged = run / plan.jobs[REPORT].stamp, run / plan.jobs[REPORT].staged
    earlier = {None, modified(stamp), modified(staged)}
    pause, delivered, problem = 1.0, None, None
    while True:
        last = over.wait(pause)
        if modified(stamp) not in earlier:
            return  # the report has made the last pass
        if not all((run / job.stamp).exists() for job in plan.prepares):  # a refusal does not wait for MLflow
            if last:
                return
            continue
        if modified(staged) not in earlier and not last:
            continue  # the report is about to
        seen, spent = activity(run, plan), time.process_time()
        if last or seen != delivered:
            receipt = deliver(run, plan, uri, abandoned=last)
            if receipt.problem != problem:
                _say(receipt.problem or "MLflow is up to date again")
            # The first pass is mostly imports, which say nothing of the next one's cost.
            rest = 0 if delivered is None else _REST * (time.process_time() - spent)
            pause = max(_INTERVAL, min(rest, 60))
            delivered, problem = ([] if receipt.problem else seen), receipt.problem
        if last:
            return


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
