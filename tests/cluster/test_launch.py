import re
import subprocess
import sys
import threading

import pytest

from commands import ENVIRONMENT, ROOT, command
from hyperprune.workflow import launch, machine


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


def test_variants_spread_over_the_gpus_of_a_machine_but_timings_run_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "CUDA_VISIBLE_DEVICES", "0,1,2,3")
    variants = ("search.methods=[hypernet]", "search.budgets=[macs=30%,macs=40%,macs=50%,macs=60%,macs=70%]")
    words = ("run", "demo", *variants, "launch.threads=null", "--cores", 120, "--", "-np")
    shown = command("hyperprune", *words, cwd=tmp_path)
    jobs = set(re.findall(r"workflow.launch 1 1 (\w+) 30 \S+/(\w+) (\d+)", shown))
    shared = {("auto", rule, "30") for rule in ("search", "export", "retrain")}
    assert jobs == shared | {("auto", "pretrain", "120"), ("cpu", "evaluate", "120")}
    assert set(re.findall(r" mem_mb=(\d+)", shown)) == {"4000", "16000"}


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/task", {"pod/cpu.max": "400000 100000", "pod/task/cpu.max": "max 100000"}, 4),
        (
            "3:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cpu_quota_is_found_in_either_version_of_cgroups(tmp_path, monkeypatch, group, files, cores):
    for name, text in {"own": f"4:memory:/other\n{group}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.within_quota(64) == cores


def test_all_cores_are_those_of_the_quota(tmp_path):
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text("300000 100000\n")
    (tmp_path / "container.py").write_text(
        "import pathlib, snakemake.utils, hyperprune.workflow.machine as machine\n"
        "machine._OWN_GROUPS, machine._CGROUPS = pathlib.Path('own').absolute(), pathlib.Path.cwd()\n"
        "snakemake.utils.available_cpu_count = lambda: 64\n"
        "import snakemake.cli; snakemake.cli.main()"
    )
    (tmp_path / "run.yaml").write_text("{extends: demo, launch: {threads: null}}")
    words = ("-np", "--cores", "all", "--snakefile", ROOT / "Snakefile", "--configfile", "run.yaml")
    assert set(re.findall(r"threads: (\d+)", command("container", *words, cwd=tmp_path))) == {"3"}


def test_torchrun_gives_a_worker_the_time_to_save_that_it_is_told_to(tmp_path):
    """One second, so that the worker's last word is missing. With torchrun's own 30 it would be there."""
    (tmp_path / "worker.sh").write_text(
        "if [ $RANK = 1 ]; then until [ -e ready ]; do sleep 0.1; done; exit 1; fi\n"
        "trap 'echo saving; sleep 20; echo saved; exit' TERM\n"
        "touch ready; for _ in $(seq 600); do sleep 0.1; done\n"
    )
    meeting = (
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--no-python",
        "sh",
        "worker.sh",
    )
    words = [sys.executable, "-m", "hyperprune.workflow.torchrun", "1", *meeting]
    assert subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout == "saving\n"


def test_several_nodes_need_slurm(tmp_path):
    assert "--profile slurm" in command("hyperprune", "run", "demo", "launch.nodes=2", cwd=tmp_path, status=2)
