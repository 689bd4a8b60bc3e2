"""The chain through real `sbatch` jobs."""

import re
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from cluster.submissions import GOAL, PLAIN, requests, sbatch_line
from commands import ROOT, command, rows_of
from hyperprune.processes import die_with_parent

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
        preexec_fn=die_with_parent,
    )


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def submit(cluster, folder, *words, retries=None):
    extra = () if retries is None else ("--", "--retries", retries)
    return start(cluster, folder, "hyperprune", "run", *words, "--profile", "slurm", *extra)


def jobs_since(cluster, count, rule):
    return [job for job in cluster.jobs()[count:] if job["Comment"].startswith(f"rule_{rule}")]


def weights(folder):
    return load_file(folder / "results/run/seed0/dense/pretrain/model.safetensors")


def test_slurm_grants_each_job_its_gpus_and_empties_only_a_node_without_any(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", cluster.environment["PATH"])

    def granted(*overrides):
        """By rule: the node, the GPUs that a step sees there, and whether the job has it to itself."""
        before, asked = len(cluster.jobs()), requests(*overrides)
        wrapped = "--wrap='srun -n1 sh -c \"echo \\$SLURMD_NODENAME \\$CUDA_VISIBLE_DEVICES\"'"
        for rule, needs in asked.items():
            cluster.ask("sh", "-c", f"{sbatch_line(needs, tmp_path / rule)} {wrapped}")
        cluster.wait_until(lambda: not cluster.ask("squeue", "-h"))
        return {
            rule: (*(tmp_path / rule).read_text().split(), *["alone"] * (job["OverSubscribe"] == "NO"))
            for rule, job in zip(asked, cluster.jobs()[before:], strict=True)
        }

    found = granted(PLAIN, "launch.processes=2")
    assert {found[rule][1:] for rule in ("pretrain", "search", "retrain")} == {("0,1",)}
    assert (found["export"][1:], found["prepare"][1:], found["evaluate"]) == (("0",), (), ("c", "alone"))

    found = granted(GOAL, "launch.processes=2", "slurm.gpu_type=v100-32")
    assert (found["search"], found["export"]) == (("b", "0,1"), ("b", "0"))
    assert found["prepare"] == found["quantise"] == found["evaluate"] == ("b",)


def test_the_demo_runs_with_each_rules_own_request_on_the_config_as_it_was(cluster, tmp_path, monkeypatch):
    (folder := tmp_path / "my work").mkdir()
    config, before = folder / "demo.yaml", len(cluster.jobs())
    config.write_text(
        "extends: demo\nengine: {device: cpu}\nsearch: {methods: [hypernet], budgets: [speedup=1.5x]}\n"
        "slurm: {minutes: 50, extra: [--mail-user=ML-July], rules: {export: {partition: short, minutes: 20},"
        " retrain: {gpus: 1, gpu_type: v100-32}}}"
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

    assert request("retrain") == ("usual", "00:50:00", "1", "4000M", "gres:gpu:v100-32:1")
    assert request("export") == ("short", "00:20:00", "1", "4000M", None)
    shared = {rule: jobs_since(cluster, before, rule)[0]["OverSubscribe"] for rule in ("retrain", "search")}
    assert shared == {"retrain": "OK", "search": "NO"}
    assert {job["NodeList"] for job in jobs_since(cluster, before, "evaluate")} == {"c"}

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    stages = client.search_runs(
        [client.get_experiment_by_name("demo").experiment_id], "tags.kind != 'variant'"
    )
    assert len(stages) == 9
    for stage in stages:
        assert stage.data.params["device"] == "cpu" and stage.data.params["precision"] in ("fp32", "bf16")
        assert 100 < stage.data.metrics["peak_memory_mb"] < 4000


def logged(folder):
    """By the latest attempt at pretraining."""
    with suppress(FileNotFoundError):
        return "".join(log.read_text() for log in folder.glob("results/run/*/*/logs/pretrain-*.log"))
    return ""


def resumed_at(folder):
    return max(map(int, re.findall(r"resumed at step (\d+)", logged(folder))), default=0)


def test_two_nodes_train_as_two_processes_do_through_a_preemption_and_a_killed_workflow(cluster, tmp_path):
    (local := tmp_path / "local").mkdir()
    (tmp_path / "run.yaml").write_text(DENSE_ONLY % "pretrain: {epochs: 30}")
    on_two = ("launch.processes=2", "launch.threads=2", "--cores", 2)
    command(
        "hyperprune", "run", tmp_path / "run.yaml", ON_CPU, *on_two, "--", "--until", "pretrain", cwd=local
    )
    before = len(cluster.jobs())

    first = submit(cluster, tmp_path, "run.yaml", ON_CPU, "launch.nodes=2", retries=0)
    cluster.wait_until(lambda: "epoch 1/" in logged(tmp_path))
    (job,) = jobs_since(cluster, before, "pretrain")
    assert job["NumNodes"] == "2"
    cluster.preempt(job)
    cluster.wait_until(lambda: resumed_at(tmp_path))
    first.kill()
    assert f"Slurm job {job['JobId']} was pre-empted" in first.communicate()[0]
    assert jobs_since(cluster, before, "pretrain")[1]["JobState"] == "RUNNING"

    assert "Stopping Slurm jobs" in finish(submit(cluster, tmp_path, "run.yaml", ON_CPU, "launch.nodes=2"))
    states = [job["JobState"] for job in jobs_since(cluster, before, "pretrain")]
    assert states == ["PREEMPTED", "CANCELLED", "COMPLETED"]
    torch.testing.assert_close(weights(tmp_path), weights(local), atol=0, rtol=0)


def test_a_job_saves_when_it_is_preempted_and_before_its_time_limit(cluster, tmp_path):
    limits = "slurm: {warning_seconds: 100}, engine: {checkpoint_seconds: 1e6}"
    (tmp_path / "run.yaml").write_text(DENSE_ONLY % f"pretrain: {{epochs: 100000}}, {limits}")
    before, process = len(cluster.jobs()), submit(cluster, tmp_path, "run.yaml", ON_CPU, retries=1)
    cluster.wait_until(lambda: "epoch 1/" in logged(tmp_path))
    cluster.preempt(jobs_since(cluster, before, "pretrain")[-1])
    step = cluster.wait_until(lambda: resumed_at(tmp_path))
    second = jobs_since(cluster, before, "pretrain")[-1]["JobId"]
    cluster.ask("scontrol", "update", f"JobId={second}", "EndTime=now+100")  # Slurm looks every 30 s
    cluster.wait_until(lambda: resumed_at(tmp_path) > step)
    process.terminate()
    assert "Traceback" not in process.communicate()[0]
    assert not cluster.ask("squeue", "-h")
    states = [job["JobState"] for job in jobs_since(cluster, before, "pretrain")]
    assert states == ["PREEMPTED", "FAILED", "CANCELLED"]


def test_a_job_that_cannot_use_the_gpu_that_it_was_granted_stops(cluster, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    (tmp_path / "run.yaml").write_text(DENSE_ONLY % "pretrain: {epochs: 1}")
    process = submit(cluster, tmp_path, "run.yaml", retries=0)
    assert "this job was granted GPUs" in finish(process, status=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.partition=shrot", "no partition 'shrot'. Did you mean 'short'?"),
        ("launch.nodes=3", "launch.nodes: 3 is more than the 2 of usual"),
        (
            "slurm.extra=[--reservation=ML-July]",
            "sbatch refuses it (allocation failure: Requested reservation",
        ),
        ("slurm.extra=[--reservatoin=x]", "unrecognized option '--reservatoin=x'"),
        ("slurm.minutes=2000", "Use at most 1440"),
        ("name=$(true)x", "a path with $ in it"),
        ("search.budgets=macs=1%", "macs=1% is out of reach"),
    ],
)
def test_bad_input_is_named_and_nothing_trains(cluster, tmp_path, override, message):
    before = len(cluster.jobs())
    assert message in finish(submit(cluster, tmp_path, "demo", override), status=2)
    assert len(cluster.jobs()) - before == len(jobs_since(cluster, before, "prepare")) <= 1
