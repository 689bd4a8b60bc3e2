import threading

import pytest

from commands import command
from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.errors import InputError
from hyperprune.workflow import launch, resources, slurm


def test_jobs_on_one_machine_wait_for_gpus_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    gpus, third = launch.visible_gpus(), {}
    first, second = launch.claim(gpus, 1), launch.claim(gpus, 1)
    waiting = threading.Thread(target=lambda: third.update(launch.claim(gpus, 2)), daemon=True)
    waiting.start()
    waiting.join(0.3)
    assert (list(first), list(second), third) == (["4"], ["5"], {})
    first["4"].close()
    waiting.join()
    assert list(third) == ["4", "6"]


def test_a_slurm_job_that_was_granted_no_gpu_takes_none(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert launch.visible_gpus() == []


@pytest.fixture
def needs(monkeypatch):
    listed = [
        "cpu*|10|32|(null)|infinite",
        "big|2|64|gpu:a100:4(S:0-1)|1-02:30:00",
        "big|6|12+|gpu:4|1-02:30:00",
    ]
    monkeypatch.setattr(slurm, "_ask", lambda *_: listed)
    slurm.partition.cache_clear()
    yield lambda *overrides: resources.slurm_needs(load_config(["demo"], map(read_override, overrides)), [])
    slurm.partition.cache_clear()


def test_a_training_job_asks_for_a_gpu_for_each_process_on_each_node(needs):
    launching = ("launch.nodes=3", "launch.processes=4", "launch.threads=null")
    found = needs(
        *launching, "slurm={partition: big, account: lab, gpu_type: a100, extra: [--qos=long, --nice=5]}"
    )
    assert found["retrain"] == {
        **{"nodes": 3, "tasks": 3, "mpi": "srun", "processes": 4, "gres": "gpu:a100:4", "tasks_per_gpu": 0},
        **{"threads": 12, "cpus_per_task": 12, "mem_mb": 16000, "runtime": 720, "qos": "long"},
        **{"slurm_partition": "big", "slurm_account": "lab", "slurm_extra": "--signal=TERM@120 --nice=5"},
    }
    assert (found["export"]["nodes"], found["export"]["gres"]) == (1, "gpu:a100:1")
    assert "gres" not in found["prepare"] | needs()["retrain"]
    assert "--exclusive" in found["search timed"]["slurm_extra"]
    assert (found["quantise timed"]["processes"], found["quantise timed"].get("gres")) == (1, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.rules.train.minutes=5", "slurm.rules.train: is not a rule"),
        ("slurm.rules.retrain.minute=5", "slurm.rules.retrain.minute: unknown key. Did you mean 'minutes'"),
        ("slurm={partition: big, minutes: 1591}", "at most 1590"),
        ("slurm.minutes=3", "no time before its warning"),
    ],
)
def test_a_bad_request_is_named(needs, override, message):
    with pytest.raises(InputError, match=message):
        needs(override)


def test_several_nodes_need_slurm(tmp_path):
    assert "--profile slurm" in command("hyperprune", "run", "demo", "launch.nodes=2", cwd=tmp_path, status=2)
