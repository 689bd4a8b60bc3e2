"""Faults around the real command: each gives a clear message, and loses nothing that was finished."""

import re
import resource
import socket
import subprocess
from contextlib import suppress

import pytest

from commands import results_of
from disturbing import Run

pytestmark = pytest.mark.slow

PRETRAIN, RETRAIN = "seed0/dense/pretrain", "seed0/control/retrain"
SHORT = ("search.methods=[]", "retrain.control=true")
DENSE_ONLY = ("search.methods=[]",)
SECRETS = ("alice-7f3a", "hunter-91c2")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("undisturbed"), *SHORT) as run:
        run.complete()
    return run


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**20))


def finished(run):
    return {path: time for path, time in results_of(run.folder).items() if "pretrain" in path.parts}


def same_weights(run, undisturbed):
    return run.weights().items() <= undisturbed.weights().items()


def test_a_full_disk_stops_the_run_and_space_lets_it_go_on(tmp_path, small_disk, undisturbed):
    with Run(tmp_path, *SHORT, output=small_disk) as run:
        attempt = run.start()
        attempt.until(lambda: max(run.states(RETRAIN), default=0) >= 10)
        before, worker = finished(run), attempt.workers()[0]
        worker.suspend()  # or it might free an old state just as the disk fills
        fill(small_disk)
        worker.resume()
        while attempt.process.poll() is None and worker.is_running():
            fill(small_disk)
        assert re.search("error: .*No space left", attempt.end(succeeds=False))

        fill(small_disk)
        assert re.search("error: .*No space left", run.start().end(succeeds=False))

        (small_disk / "filler").unlink()
        assert f"{RETRAIN}: resumed at step" in run.complete()
    assert before and finished(run) == before
    assert run.differences(undisturbed) == []
    assert run.tracked() == undisturbed.tracked()


def test_a_file_size_limit_is_named(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))  # under one checkpoint

    with Run(tmp_path, *DENSE_ONLY) as run:
        output = run.start(preexec_fn=limit).end(succeeds=False)
    assert re.search(rf"error: {PRETRAIN}: .*state-\d+\.pt: cannot be written .*File too large", output)
    assert list(run.folder.glob("prepare/.done-*"))
    assert not list(run.work(PRETRAIN).rglob("*.partial"))


def test_sigterm_saves_first_and_a_truncated_checkpoint_costs_one_interval(tmp_path, undisturbed):
    with Run(tmp_path, *DENSE_ONLY, "engine.checkpoint_seconds=3600") as run:

        def epochs():
            return sum(
                log.read_text().count(" epoch ") for log in run.folder.glob("seed0/dense/logs/pre*.log")
            )

        steps = []
        for _ in range(2):
            before, attempt = epochs(), run.start()
            attempt.until(lambda before=before: epochs() > before)
            assert sorted(run.states(PRETRAIN)) == steps
            attempt.process.terminate()
            stopped = re.search(rf"error: {PRETRAIN}: stopped at step (\d+)", attempt.end(succeeds=False))
            assert stopped, attempt.output
            steps.append(int(stopped[1]))
        states = run.states(PRETRAIN)
        assert sorted(states) == steps

        newest = states[steps[1]]
        newest.write_bytes(newest.read_bytes()[:100_000])
        output = run.complete()
    assert f"{newest.name} is damaged" in output and f"resumed at step {steps[0]}\n" in output
    assert same_weights(run, undisturbed)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A run whose tracking server is down, and a second one that is started while it trains."""
    with socket.socket() as closed:  # bound, so nobody else has it, but not listening
        closed.bind(("127.0.0.1", 0))
        uri = f"http://{':'.join(SECRETS)}@127.0.0.1:{closed.getsockname()[1]}"
        with Run(tmp_path_factory.mktemp("crowded"), *DENSE_ONLY, f"tracking.uri={uri}") as run:
            first = run.start()
            first.until(lambda: run.states(PRETRAIN))
            worker = first.workers()[0]
            worker.suspend()  # so that the first cannot finish meanwhile
            run.start().end(succeeds=False)
            worker.resume()
            first.end(succeeds=True)
            run.complete()
    return run


def test_a_second_run_is_refused_while_the_first_goes_on(crowded, undisturbed):
    _, second, afterwards = crowded.attempts
    assert "another run is working here" in second.output and second.process.returncode == 2
    assert "pretrain" not in afterwards.output
    assert same_weights(crowded, undisturbed)


def test_credentials_in_a_tracking_uri_reach_no_file_and_no_output(crowded):
    assert re.search(r"MLflow at http://127.0.0.1:\d+ is not up to date", crowded.attempts[0].output)
    files = [path for path in crowded.home.rglob("*") if path.is_file()]  # the output is among them
    assert crowded.folder / "logs/tracking.log" in files
    assert [path for path in files if any(secret.encode() in path.read_bytes() for secret in SECRETS)] == []
