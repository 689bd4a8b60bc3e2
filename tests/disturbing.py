"""A small run of the real command, which a test can watch, disturb and start again."""

import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

from commands import ENVIRONMENT

SMALL = """
extends: demo
data: {limit: 320}
model: {name: convnet}
pretrain: {epochs: 6, batch_size: 32, keep: best}
search: {methods: [hypernet], budgets: [macs=50%], steps: 40, batch_size: 16, recalibrate: 2}
retrain: {epochs: 6, batch_size: 32}
engine: {checkpoint_seconds: 0, device: cpu}
"""
WORKERS = ("hyperprune.stages", "hyperprune.stages.report")
PATIENCE = 600  # seconds, for a busy machine


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def kill(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Attempt:
    """One start of the command."""

    def __init__(self, words, log, **options):
        self.log, self.started = log, time.time()
        with log.open("w") as output:
            self.process = psutil.Popen(
                words, cwd=log.parent, env=ENVIRONMENT, stdout=output, stderr=subprocess.STDOUT, **options
            )

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        def met():
            assert self.process.poll() is None, f"the command ended too soon:\n{self.output}"
            return condition()

        return wait_for(met)

    def tree(self):
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def workers(self):
        """The processes that do the jobs' work, by rank."""
        found = {}
        for process in self.tree():
            with suppress(psutil.Error):
                words = process.cmdline()
                if "-m" in words and words[words.index("-m") + 1] in WORKERS:
                    found[int(process.environ().get("RANK", 0))] = process
        return found

    def end(self, succeeds):
        status = self.process.wait(PATIENCE)
        assert (status == 0) == succeeds and "Traceback" not in self.output, self.output
        return self.output


class Run:
    """Use it in a `with` block, at whose end none of its processes may be left."""

    def __init__(self, home, *overrides, config=SMALL, output=None):
        home.mkdir(exist_ok=True)
        (home / "small.yaml").write_text(config)
        self.home, self.output, self.attempts = home, output or home / "results", []
        self.folder = self.output / "small"
        self.words = [sys.executable, "-m", "hyperprune", "run", "small.yaml", f"output={self.output}"]
        self.words += [*overrides, "--cores", "1"]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for attempt in self.attempts:
            kill(*attempt.tree())
        if failure is None:
            wait_for(lambda: not self.processes(), 30)

    def start(self, **options):
        self.attempts.append(Attempt(self.words, self.home / f"attempt{len(self.attempts)}.txt", **options))
        return self.attempts[-1]

    def complete(self):
        return self.start().end(succeeds=True)

    def processes(self):
        """Orphans too, which are known by the folder that they work in."""
        places = (str(self.home), str(self.folder))
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] in places]

    def work(self, job):
        return self.folder / ".state/work" / job

    def states(self, job):
        """A job's checkpoints, by step."""
        with suppress(FileNotFoundError):
            return {int(path.stem[6:]): path for path in self.work(job).rglob("state-*.pt")}
        return {}

    def weights(self):
        kinds = ("*.safetensors", "*.onnx", "structure.json")
        files = [path for kind in kinds for path in self.folder.glob(f"seed0/**/{kind}")]
        assert files
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in files}

    def differences(self, other):
        ours, theirs = self.weights(), other.weights()
        return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))

    def tracked(self):
        """MLflow's runs, each as its name, its status and how often each point was logged."""
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{self.output}/mlflow.db")
        found = []
        for run in client.search_runs([client.get_experiment_by_name("small").experiment_id]):
            curves = [client.get_metric_history(run.info.run_id, name) for name in run.data.metrics]
            points = Counter((point.key, point.step) for curve in curves for point in curve)
            found.append((run.info.run_name, run.info.status, points))
        return sorted(found, key=lambda each: each[0])


def events_in(folder):
    with suppress(FileNotFoundError):
        for path in (*folder.glob("*/result/events.jsonl"), *folder.glob("events.jsonl")):
            return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    return []
