"""The chain through real `sbatch` jobs."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from commands import ROOT, command, rows_of

pytestmark = pytest.mark.slow
DENSE_ONLY = "{extends: demo, name: run, model: {name: convnet}, search: {methods: []}, %s}"
ON_CPU = "engine.device=cpu"  # the cluster's GPUs are pretend ones


def start(cluster, folder, module, *words):
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, words)],
        cwd=folder,
        env=cluster.environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def submit(cluster, folder, *words):
    return start(cluster, folder, "hyperprune", "run", *words, "--profile", "slurm")


def jobs_since(cluster, count, rule):
    return [job for job in cluster.jobs()[count:] if job["Comment"].startswith(f"rule_{rule}")]


def weights(folder):
    return load_file(folder / "results/run/seed0/dense/pretrain/model.safetensors")


def test_the_demo_runs_with_each_rules_own_request_on_the_config_as_it_was(cluster, tmp_path):
    (folder := tmp_path / "my work").mkdir()
    config, before = folder / "demo.yaml", len(cluster.jobs())
    config.write_text(
        "extends: demo\nengine: {device: cpu}\nsearch: {methods: [hypernet], budgets: [speedup=1.5x]}\n"
        "slurm: {minutes: 50, gpus: 1, rules: {export: {partition: short, minutes: 20, gpus: 0}}}"
    )
    profile = ROOT / "workflow/profiles/slurm"
    process = start(
        cluster,
        ROOT,
        "snakemake",
        "--profile",
        profile,
        "--configfile",
        config,
        "--config",
        f"output={folder}",
    )
    cluster.wait_until(lambda: cluster.jobs()[before:] or process.poll() is not None)
    config.write_text("extends: demo\nname: edited\nretrain: {epochs: 1}")
    output = finish(process)

    rows = rows_of(folder / "demo")
    assert list(rows) == ["dense", "int8", "hypernet"] and all(row["top1"] >= 97 for row in rows.values())
    assert [job["JobState"] for job in cluster.jobs()[before:]] == ["COMPLETED"] * 10
    assert "Stage 11 of 11" in output and "Waits in the queue come on top" in output

    def request(rule):
        job = jobs_since(cluster, before, rule)[0]
        return (
            job["Partition"],
            job["TimeLimit"],
            job["CPUs/Task"],
            job["MinMemoryNode"],
            job.get("TresPerNode"),
        )

    assert request("retrain") == ("usual", "00:50:00", "1", "4000M", "gres:gpu:1")
    assert request("export") == ("short", "00:20:00", "1", "4000M", None)
    assert [jobs_since(cluster, before, rule)[0]["OverSubscribe"] for rule in ("retrain", "search")] == [
        "OK",
        "NO",
    ]


def test_two_nodes_train_as_two_processes_do_through_a_warning_and_a_killed_workflow(cluster, tmp_path):
    (local := tmp_path / "local").mkdir()
    (tmp_path / "run.yaml").write_text(DENSE_ONLY % "pretrain: {epochs: 30}")
    command("hyperprune", "run", tmp_path / "run.yaml", "launch.processes=2", "launch.threads=2", cwd=local)
    before, logs = len(cluster.jobs()), tmp_path / "results/run/seed0/dense/logs"

    def logged(text):
        return any(text in path.read_text() for path in logs.glob("pretrain-*.log"))

    first = submit(cluster, tmp_path, "run.yaml", ON_CPU, "launch.nodes=2")
    cluster.wait_until(lambda: logged("epoch 1/"))
    (job,) = jobs_since(cluster, before, "pretrain")
    assert job["NumNodes"] == "2"
    cluster.ask("scancel", "--signal=TERM", job["JobId"])  # what the warning does
    cluster.wait_until(lambda: logged("resumed at step"))
    first.kill()
    first.communicate()
    assert jobs_since(cluster, before, "pretrain")[1]["JobState"] == "RUNNING"

    assert "Stopping Slurm jobs" in finish(submit(cluster, tmp_path, "run.yaml", ON_CPU, "launch.nodes=2"))
    states = [job["JobState"] for job in jobs_since(cluster, before, "pretrain")]
    assert states == ["FAILED", "CANCELLED", "COMPLETED"] and logged("resumed at step")
    torch.testing.assert_close(weights(tmp_path), weights(local), atol=0, rtol=0)


def test_a_job_saves_before_its_time_limit_and_goes_on_in_the_next(cluster, tmp_path):
    # Slurm looks at time limits every 30 s, and warns up to a minute early.
    limits = (
        "slurm: {warning_seconds: 50, rules: {pretrain: {minutes: 2}}}, engine: {checkpoint_seconds: 1e6}"
    )
    (tmp_path / "run.yaml").write_text(DENSE_ONLY % f"pretrain: {{epochs: 100000}}, {limits}")
    process, logs = submit(cluster, tmp_path, "run.yaml", ON_CPU), tmp_path / "results/run/seed0/dense/logs"
    cluster.wait_until(lambda: any("resumed at step" in path.read_text() for path in logs.glob("*.log")), 600)
    process.terminate()
    assert "Traceback" not in process.communicate()[0]
    assert not cluster.ask("squeue", "-h")


def test_a_job_that_cannot_use_the_gpu_that_it_was_granted_stops(cluster, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    (tmp_path / "run.yaml").write_text(DENSE_ONLY % "pretrain: {epochs: 1}")
    process = start(
        cluster, tmp_path, "hyperprune", "run", "run.yaml", "--profile", "slurm", "--", "--retries", 0
    )
    assert "this job was granted GPUs" in finish(process, status=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.partition=shrot", "no partition 'shrot'. Did you mean 'short'?"),
        ("launch.nodes=3", "launch.nodes: 3 is more than the 2 of usual"),
        ("slurm.minutes=2000", "Use at most 1440"),
        ("name=$(true)x", "a path with $ in it"),
        ("search.budgets=macs=1%", "macs=1% is out of reach"),
    ],
)
def test_bad_input_is_named_and_nothing_trains(cluster, tmp_path, override, message):
    before = len(cluster.jobs())
    assert message in finish(submit(cluster, tmp_path, "demo", override), status=2)
    assert len(cluster.jobs()) - before == len(jobs_since(cluster, before, "prepare")) <= 1
