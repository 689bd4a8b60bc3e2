"""What jobs ask for, on a cluster that only `sinfo` describes."""

import json
import re
import shlex

import pytest
from snakemake_executor_plugin_slurm.validation import get_forbidden_slurm_options

from cluster.submissions import GOAL, PLAIN, requests, sbatch_line
from hyperprune.errors import InputError
from hyperprune.workflow import allocation, sbatch, slurm

SINFO = [
    "cpu*|infinite|c[01-10]|10|0/10|32|128000|(null)",
    "big|1-02:30:00|a[1-2]|2|0/2|64|512000|gpu:a100:4(S:0,1),shard:8",
    "big|1-02:30:00|g[1-6]|6|0/6|12+|48000+|gpu:4",
    "mixed|infinite|c[01-10]|10|0/10|32|128000|(null)",
    "mixed|infinite|thin|1|0/1|2|8000|lscratch:800",
    "mixed|infinite|a[1-2]|2|0/2|64|512000|gpu:a100:4(S:0,1),shard:8",
    "mixed|infinite|v1|1|0/1|16|192000|gpu:v100-32:2(S:0-1)",
    "drained|infinite|c11|1|0/0|32|128000|(null)",
    "drained|infinite|t1|1|1/0|16|192000|gpu:tesla",
    "empty|infinite||0|0/0|0|0|(null)",
]
MIXED = "slurm.partition=mixed"


@pytest.fixture(autouse=True)
def described(monkeypatch):
    monkeypatch.setattr(slurm, "_ask", lambda *_: SINFO)
    monkeypatch.setattr(allocation, "objection", lambda *_: None)


def words(*overrides, **options):
    """By rule, the options that `sbatch` would get from the shell."""
    return {rule: shlex.split(sbatch_line(needs)) for rule, needs in requests(*overrides, **options).items()}


def gpus(*overrides, **options):
    """By rule, for those that get any."""
    asked = words(*overrides, **options)
    return {rule: w for rule in asked for w in asked[rule] if w.startswith(("--gres", "--gpus"))}


def test_a_training_job_asks_for_a_gpu_for_each_process_on_each_node():
    slurm = "slurm={partition: big, account: lab, gpu_type: a100, extra: [--qos=long, --nice=5]}"
    found = requests("launch.nodes=2", "launch.processes=4", slurm)
    assert found["retrain"] == {
        **{"nodes": 2, "tasks": 2, "mpi": "srun", "processes": 4, "gres": "gpu:a100:4", "tasks_per_gpu": 0},
        **{
            "threads": 16,
            "cpus_per_task": 16,
            "mem_mb": 64000,
            "runtime": 720,
            "qos": "long",
            "gpu_count": 4,
        },
        **{"slurm_partition": "big", "slurm_account": "lab", "slurm_extra": "--signal=TERM@120 --nice=5"},
    }
    assert (found["export"]["nodes"], found["export"]["gres"]) == (1, "gpu:a100:1")


@pytest.mark.parametrize("given", [(), ("slurm.gpus=2",), ("slurm.gpus=4",)])
def test_on_a_mixed_partition_just_the_processes_that_use_a_gpu_get_one(given):
    training = dict.fromkeys(("pretrain", "search", "retrain"), "--gres=gpu:2")
    assert gpus(MIXED, GOAL, "launch.processes=2", *given) == training | {"export": "--gres=gpu:1"}
    assert gpus(MIXED, GOAL, "engine.device=cpu", *given) == {}


def test_other_jobs_get_a_gpu_if_they_run_a_network_on_it_or_are_told_to():
    assert gpus(GOAL) == gpus(MIXED, "slurm.gpus=0") == {}
    assert gpus(MIXED, PLAIN, "latency.runtime=pytorch")["evaluate"] == "--gres=gpu:1"
    assert gpus(MIXED, "slurm.rules.prepare.gpus=1")["prepare"] == "--gres=gpu:1"
    assert gpus(MIXED, recipe="demo_slimmable").keys() == {"pretrain", "export", "retrain"}


def test_a_type_with_a_hyphen_passes_the_executor():
    found = gpus(MIXED, "slurm.gpu_type=v100-32", "launch.processes=2")
    assert (found["retrain"], found["export"]) == ("--gpus-per-node=v100-32:2", "--gpus-per-node=v100-32:1")


def test_a_gpu_job_is_sized_by_the_gpu_nodes_and_leaves_the_other_gpus_their_memory():
    def size(rule, *overrides):
        needs = requests(*overrides)[rule]
        return [needs["cpus_per_task"], needs["mem_mb"]]

    assert size("retrain", MIXED) == [4, 16000]
    assert size("retrain", "slurm.partition=big") == [4, 48000 // 4]
    assert size("retrain", MIXED, "launch.memory_mb=3000") == [4, 3000]
    assert (
        size("retrain")
        == size("retrain", MIXED, "engine.device=cpu", "slurm.rules.retrain.gpus=1")
        == [4, 4000]
    )
    assert size("evaluate", "slurm.partition=big", "launch.processes=4") == [12 // 2, 16000]
    assert size("evaluate", "launch.threads=1", "latency.threads=8") == [8, 4000]


def placed(*overrides):
    asked = words(*overrides)
    found = {rule: sorted(w for w in asked[rule] if w.startswith("--exclu")) for rule in asked}
    return {rule: options for rule, options in found.items() if options}


def test_a_timing_empties_only_a_node_without_gpus():
    timed = ("prepare", "search", "quantise", "evaluate")
    assert placed(GOAL) == {rule: ["--exclusive"] for rule in timed}
    assert placed(GOAL, "slurm.partition=big") == placed(GOAL, "slurm.exclusive=false") == {}
    assert placed(MIXED, PLAIN) == {"evaluate": ["--exclude=a[1-2],v1", "--exclusive"]}
    assert placed("slurm.partition=drained", PLAIN) == {}  # it would wait for ever for the CPU node
    assert placed(MIXED, PLAIN, "latency.runtime=pytorch") == {}
    assert placed(MIXED, PLAIN, "slurm.memory_mb=150000") == {}  # more than any CPU node has
    assert placed(MIXED, PLAIN, "slurm.extra=[--constraint=a100]") == {}  # no CPU node may have that
    assert placed("slurm.partition=big", PLAIN, "slurm.exclusive=true") == {"evaluate": ["--exclusive"]}


def test_what_a_search_timed_on_a_gpu_node_is_timed_again_on_one_like_it():
    found = placed(MIXED, GOAL, "slurm.gpu_type=a100")
    assert found == {rule: ["--exclude=c[01-10],thin,v1"] for rule in ("prepare", "quantise", "evaluate")}


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (["--reservation=ML-July"], ["--reservation=ML-July"]),
        (["--reservation", "team-A", "--nice"], ["--reservation=team-A", "--nice"]),
        (["--wckey=it's a--mem=1 -t $HOME"], ["--wckey=it's a--mem=1 -t $HOME"]),
        (["-q", "long", "-C a100|h100", "-Lansys"], ["--qos=long", "-C", "a100|h100", "-Lansys"]),
    ],
)
def test_further_options_pass_the_executor_and_the_shell_intact(extra, expected):
    assert set(expected) <= set(words(f"slurm.extra={json.dumps(extra)}")["retrain"])


def test_two_options_in_one_item_are_not_read_as_one():
    with pytest.raises(InputError, match="holds several options"):
        sbatch.parse(["--qos=long --nice=5"])


def test_whatever_the_executor_refuses_is_refused_before_the_first_job():
    patterns = "|".join(get_forbidden_slurm_options())
    names = re.findall(r"--[a-z-]+|-[A-Za-z]", patterns)
    assert {"--mem", "-J"} < set(names)
    for name in set(names) - {"--qos", "--constraint", "-C"}:
        with pytest.raises(InputError, match=f"slurm.extra: {name} would clash"):
            sbatch.parse([name, "x"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("slurm.rules.train.minutes=5", "slurm.rules.train: is not a rule"),
        ("slurm.rules.retrain.minute=5", "slurm.rules.retrain.minute: unknown key. Did you mean 'minutes'"),
        ("slurm.partition=big slurm.minutes=1591", "at most 1590"),
        ("slurm.minutes=3", "no time before its warning"),
        ("slurm.extra=[--mem=8G]", "--mem=8G would clash with what Snakemake sets. Set slurm.memory_mb"),
        ("slurm.extra=[--signal=USR1@90]", "Set slurm.warning_seconds"),
        ("slurm.extra=[long]", "'long' is no option"),
        ("engine.device=cuda", "cpu has no GPUs, which pretrain asks for"),
        ("slurm.partition=empty", "1 is more than the 0 of empty"),
        (f"{MIXED} slurm.gpu_type=v100", "mixed has no 'v100'. Choose from a100, v100-32, or"),
        (f"{MIXED} slurm.gpu_type=v100-32 launch.processes=4", "those of mixed have at most 2"),
        (f"{MIXED} launch.nodes=4", "4 is more than the 3 of mixed that have such GPUs"),
        (f"{MIXED} launch.processes=2 slurm.gpus=1", "1 is too few for pretrain, which needs 2"),
    ],
)
def test_a_bad_request_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        requests(*overrides.split())
